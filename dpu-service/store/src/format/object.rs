//! Where an object's bytes lie.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::disk::BLOCK;

// limit: store.object-bytes
pub(crate) const MAX_OBJECT_BYTES: u64 = 1 << 44;

/// Blocks that follow each other in the object and in the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// Its first block in the volume.
    pub start: u64,
    /// How many blocks the object has up to its end, so that a binary search finds an offset.
    pub total: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Object {
    pub size_bytes: u64,
    pub extents: SmallVec<[Extent; 1]>,
}

impl Object {
    pub fn contiguous(start: u64, size_bytes: u64) -> Self {
        let extent = (size_bytes > 0).then_some(Extent { start, total: size_bytes.div_ceil(BLOCK) });
        Self { size_bytes, extents: extent.into_iter().collect() }
    }

    pub fn blocks(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.total)
    }

    /// Whether the other methods can rely on it, wherever it has come from.
    pub fn is_well_formed(&self) -> bool {
        self.size_bytes <= MAX_OBJECT_BYTES
            && self.blocks() == self.size_bytes.div_ceil(BLOCK)
            && self.extents.first().is_none_or(|first| first.total > 0)
            && self.extents.is_sorted_by(|earlier, later| earlier.total < later.total)
            && self.extents.iter().all(|extent| extent.start < 1 << 50)
    }

    /// Its blocks in the volume.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.extents.iter().scan(0, |before, extent| {
            Some(extent.start..extent.start + extent.total - std::mem::replace(before, extent.total))
        })
    }

    pub fn append(&mut self, blocks: Range<u64>) {
        let total = self.blocks() + (blocks.end - blocks.start);
        let count = self.extents.len();
        let before_last = count.checked_sub(2).map_or(0, |index| self.extents[index].total);
        match self.extents.last_mut() {
            Some(last) if last.start + last.total - before_last == blocks.start => last.total = total,
            _ => self.extents.push(Extent { start: blocks.start, total }),
        }
    }

    fn index_at(&self, offset: u64) -> usize {
        self.extents.partition_point(|extent| extent.total * BLOCK <= offset)
    }

    /// The whole blocks of an extent, as bytes of the object, and where they start in the volume.
    fn extent(&self, index: usize) -> (Range<u64>, u64) {
        let Extent { start, total } = self.extents[index];
        let before = index.checked_sub(1).map_or(0, |earlier| self.extents[earlier].total);
        (before * BLOCK..total * BLOCK, start * BLOCK)
    }

    /// The object's bytes in the extent that has the one at `offset`, and where they start in the volume.
    pub fn extent_at(&self, offset: u64) -> (Range<u64>, u64) {
        let (blocks, start) = self.extent(self.index_at(offset));
        (blocks.start..blocks.end.min(self.size_bytes), start)
    }

    /// The bytes of the volume that hold `bytes` of the object, in order. Those lie within its blocks.
    pub fn locate(&self, bytes: Range<u64>) -> SmallVec<[Range<u64>; 2]> {
        let mut index = self.index_at(bytes.start);
        let mut pieces = SmallVec::new();
        let mut next = bytes.start;
        while next < bytes.end {
            let (blocks, start) = self.extent(index);
            let offset = start + (next - blocks.start);
            let len = bytes.end.min(blocks.end) - next;
            pieces.push(offset..offset + len);
            next += len;
            index += 1;
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_found_across_extents_and_neighbours_merge() {
        let mut object = Object { size_bytes: 5 * BLOCK - 1, ..Object::default() };
        [10..12, 3..4, 4..5, 20..21].into_iter().for_each(|blocks| object.append(blocks));
        assert!(object.is_well_formed());
        assert_eq!(Vec::from_iter(object.ranges()), [10..12, 3..5, 20..21]);
        assert_eq!(object.extent_at(2 * BLOCK), (2 * BLOCK..4 * BLOCK, 3 * BLOCK));
        assert_eq!(object.extent_at(4 * BLOCK + 7), (4 * BLOCK..5 * BLOCK - 1, 20 * BLOCK));
        assert_eq!(
            object.locate(2 * BLOCK - 1..4 * BLOCK + 7)[..],
            [12 * BLOCK - 1..12 * BLOCK, 3 * BLOCK..5 * BLOCK, 20 * BLOCK..20 * BLOCK + 7]
        );
    }
}
