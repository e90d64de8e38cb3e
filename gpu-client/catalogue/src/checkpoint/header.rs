//! The header of a safetensors file: a 64-bit length, then JSON that says where each tensor's bytes follow. The format's
//! own library reads and writes the JSON.

use std::collections::{BTreeMap, HashMap};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::tensor::Tensor;
use crate::{Disk, Error, File};

/// The limit of the safetensors library.
// limit: safetensors.header-bytes
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;
// limit: safetensors.dimensions
const MAX_DIMENSIONS: usize = 64;
const METADATA: &str = "__metadata__";
/// Most headers take one read.
const FIRST_READ_BYTES: u64 = 64 << 10;

fn check_dimensions(key: &str, shape: &[usize]) -> Result<(), String> {
    match shape.len() {
        count if count > MAX_DIMENSIONS => {
            Err(format!("the tensor {key:?} has {count} dimensions, and the limit is {MAX_DIMENSIONS}"))
        }
        _ => Ok(()),
    }
}

/// What the headers of one or more files say.
#[derive(Default)]
pub(super) struct Contents {
    pub tensors: Vec<Tensor>,
    pub metadata: Option<BTreeMap<String, String>>,
}

impl Contents {
    pub fn append(&mut self, later: Self) {
        self.tensors.extend(later.tensors);
        if let Some(mut metadata) = later.metadata {
            metadata.extend(self.metadata.take().unwrap_or_default());
            self.metadata = Some(metadata);
        }
    }
}

/// Without a file it reads the volume's raw bytes, which may go on after the tensors.
pub(super) fn read(disk: &dyn Disk, file: Option<&File>) -> Result<Contents, Error> {
    let object = file.map(File::object);
    let size = object.map_or(disk.size_bytes(), |object| object.size_bytes);
    let fault = |what: String| {
        let place = file.map_or("the start of".into(), |file| format!("{:?} in", file.name));
        Error::Malformed(format!("{place} volume {:?} is not a proper safetensors file: {what}", disk.name()))
    };
    let read = |offset, bytes: &mut [u8]| match object {
        Some(object) => disk.read_object(object, offset, bytes),
        None => disk.read(offset, bytes),
    };
    let mut bytes = vec![0; size.min(FIRST_READ_BYTES) as usize];
    read(0, &mut bytes)?;
    let len = bytes.first_chunk().map_or(0, |len| u64::from_le_bytes(*len));
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(fault("it is a Git LFS pointer; fetch the file itself".into()));
    } else if file.is_none()
        && !(2..=MAX_HEADER_BYTES).contains(&len)
        && matches!(crate::usage(disk), Ok(Some(_)))
    {
        return Err(fault("it holds a store; name one of its files".into()));
    } else if len < 2 || len > size.saturating_sub(8) {
        return Err(fault(format!("it has {size} bytes, and claims a header of {len}")));
    } else if len > MAX_HEADER_BYTES {
        return Err(fault(format!("it claims a header of {len} bytes, and the limit is {MAX_HEADER_BYTES}")));
    }
    let base = 8 + len;
    let known = bytes.len().min(base as usize);
    bytes.resize(base as usize, 0);
    read(known as u64, &mut bytes[known..])?;

    let header: Metadata = serde_json::from_slice(&bytes[8..]).map_err(|error| fault(error.to_string()))?;
    let described = base.saturating_add(header.data_len() as u64);
    if described > size || (file.is_some() && described < size) {
        return Err(fault(format!("it has {size} bytes, and its header describes {described}")));
    }
    let describe = |key: String| {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } =
            header.info(&key).expect("it is listed").clone();
        check_dimensions(&key, &shape).map_err(fault)?;
        // The library lets any shape pass that starts with a 0, but no framework can make such a tensor.
        let bits =
            shape.iter().fold(dtype.bitsize() as u128, |bits, len| bits.saturating_mul(*len.max(&1) as u128));
        if bits >= 1 << 66 {
            return Err(fault(format!("the tensor {key:?} cannot have the shape {shape:?}")));
        }
        Ok(Tensor {
            key,
            dtype: dtype.to_string(),
            shape,
            object,
            bytes: base + start as u64..base + end as u64,
        })
    };
    Ok(Contents {
        tensors: header.offset_keys().into_iter().map(describe).collect::<Result<_, Error>>()?,
        metadata: header.metadata().clone().map(BTreeMap::from_iter),
    })
}

/// A tensor that is to be saved.
pub struct TensorSpec {
    pub key: String,
    /// The format's name for its type, such as `BF16`.
    pub dtype: String,
    pub shape: Vec<usize>,
}

/// The start of a new file.
pub struct Header {
    pub bytes: Vec<u8>,
    /// Where each tensor lies in the file, in the order in which they were given.
    pub offsets: Vec<u64>,
    pub file_bytes: u64,
}

impl Header {
    /// The widest types come first, which aligns all tensors.
    pub fn compose(tensors: &[TensorSpec], metadata: Option<HashMap<String, String>>) -> Result<Self, Error> {
        Self::try_compose(tensors, metadata).map_err(Error::Invalid)
    }

    fn try_compose(
        tensors: &[TensorSpec],
        metadata: Option<HashMap<String, String>>,
    ) -> Result<Self, String> {
        let mut order = Vec::new();
        for (position, TensorSpec { key, dtype, shape }) in tensors.iter().enumerate() {
            check_dimensions(key, shape)?;
            let dtype: Dtype =
                serde_json::from_value(dtype.as_str().into()).map_err(|error| error.to_string())?;
            if key == METADATA {
                return Err(format!("{key:?} cannot be the key of a tensor"));
            }
            order.push((dtype, key, shape, position));
        }
        order.sort_by_key(|(dtype, key, ..)| (std::cmp::Reverse(dtype.bitsize()), *key));
        let mut starts = vec![0; tensors.len()];
        let mut infos = Vec::new();
        let mut end = 0usize;
        for (dtype, key, shape, position) in order {
            let bits = shape.iter().try_fold(dtype.bitsize(), |bits, len| bits.checked_mul(*len));
            starts[position] = end;
            end = bits
                .and_then(|bits| end.checked_add(bits / 8))
                .ok_or(format!("the tensor {key:?} is too large"))?;
            infos.push((
                key.clone(),
                TensorInfo { dtype, shape: shape.clone(), data_offsets: (starts[position], end) },
            ));
        }
        let header = Metadata::new(metadata, infos).map_err(|error| error.to_string())?;
        let mut text = serde_json::to_vec(&header).map_err(|error| error.to_string())?;
        // The format allows trailing spaces. With them, the data starts on a block.
        text.resize((8 + text.len()).next_multiple_of(4096) - 8, b' ');
        let len = text.len() as u64;
        if len > MAX_HEADER_BYTES {
            return Err(format!("the header would have {len} bytes, and the limit is {MAX_HEADER_BYTES}"));
        }
        Ok(Self {
            bytes: [&len.to_le_bytes(), &text[..]].concat(),
            offsets: starts.into_iter().map(|start| 8 + len + start as u64).collect(),
            file_bytes: 8 + len + end as u64,
        })
    }
}
