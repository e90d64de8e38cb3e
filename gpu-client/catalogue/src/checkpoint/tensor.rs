//! A stored tensor, and the piece of it that one rank reads.

use std::ops::Range;

use crate::{Error, Object};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tensor {
    pub key: String,
    /// The format's name for its type, such as `BF16`.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Its file, or none if it lies in the volume's raw bytes.
    pub object: Option<Object>,
    pub bytes: Range<u64>,
}

/// Runs of bytes that follow each other in memory, and start `stride` bytes apart in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runs {
    pub offset: u64,
    pub count: u64,
    pub len_bytes: u64,
    pub stride: u64,
}

impl Tensor {
    /// The shape and the bytes of a rank's piece, as `torch.chunk` cuts it along `axis`. Without that dimension the
    /// tensor comes whole. Two elements of type F4 count as one, as in PyTorch.
    pub fn piece(&self, axis: Option<i64>, rank: usize, ranks: usize) -> Result<(Vec<usize>, Runs), Error> {
        let mut shape = self.shape.clone();
        if self.dtype == "F4" {
            let odd = || {
                Error::Invalid(format!("the tensor {:?} has the type F4 and an odd last dimension", self.key))
            };
            *shape.last_mut().filter(|last| last.is_multiple_of(2)).ok_or_else(odd)? /= 2;
        }
        let size = self.bytes.end - self.bytes.start;
        let dimensions = shape.len() as i64;
        let Some(axis) = axis.filter(|axis| (-dimensions..dimensions).contains(axis)) else {
            return Ok((shape, Runs { offset: self.bytes.start, count: 1, len_bytes: size, stride: size }));
        };
        let axis = axis.rem_euclid(dimensions) as usize;
        let whole = shape[axis];
        let piece = whole.div_ceil(ranks);
        let first = rank.saturating_mul(piece).min(whole);
        shape[axis] = piece.min(whole - first);
        if size == 0 {
            return Ok((shape, Runs { offset: self.bytes.start, count: 0, len_bytes: 0, stride: 0 }));
        }
        let count = shape[..axis].iter().product::<usize>() as u64;
        let step = size / (count * whole as u64);
        let offset = self.bytes.start + first as u64 * step;
        let runs = Runs { offset, count, len_bytes: shape[axis] as u64 * step, stride: whole as u64 * step };
        Ok((shape, runs))
    }
}
