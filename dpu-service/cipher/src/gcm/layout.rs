//! Where things lie on the back end.
//!
//! ```text
//! | header, map, challenge (1 MiB) | header, map (1 MiB) | region 0 | region 1 | ...
//! region: | 32 metadata pages | 2048 data blocks |
//! ```

use std::ops::Range;

// limit: gcm.bytes
pub const MAX_VOLUME_BYTES: u64 = 60 << 40;
pub const BLOCK_BYTES: usize = 4096;
pub const BLOCK: u64 = BLOCK_BYTES as u64;
/// The blocks whose slots share a metadata page.
pub const PAGE_BLOCKS: usize = 64;
pub const REGION_PAGES: u64 = 32;
pub const REGION_BLOCKS: u64 = REGION_PAGES * PAGE_BLOCKS as u64;
/// The data that a region holds, and its metadata.
pub const REGION_BYTES: u64 = REGION_BLOCKS * BLOCK;
pub const REGION_METADATA_BYTES: usize = REGION_PAGES as usize * BLOCK_BYTES;
/// Where the two copies of the header start. A copy of the map follows each.
pub const COPIES: [u64; 2] = [0, 1 << 20];
/// The last block before the second copy, which even the largest map leaves free.
pub const CHALLENGE: u64 = COPIES[1] - BLOCK;
pub const FIRST_REGION: u64 = 2 << 20;
const REGION_SPAN: u64 = (REGION_PAGES + REGION_BLOCKS) * BLOCK;

pub fn page_offset(page: u64) -> u64 {
    FIRST_REGION + page / REGION_PAGES * REGION_SPAN + page % REGION_PAGES * BLOCK
}

pub fn data_offset(block: u64) -> u64 {
    FIRST_REGION + block / REGION_BLOCKS * REGION_SPAN + (REGION_PAGES + block % REGION_BLOCKS) * BLOCK
}

/// The most blocks that a back end of this size can hold.
pub fn blocks_within(backend_bytes: u64) -> u64 {
    let room = backend_bytes.saturating_sub(FIRST_REGION);
    room / REGION_SPAN * REGION_BLOCKS + (room % REGION_SPAN / BLOCK).saturating_sub(REGION_PAGES)
}

/// Neighbouring blocks of one metadata page, which are neighbours on the back end too.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first: u64,
    pub count: usize,
}

impl Run {
    pub fn single(block: u64) -> Self {
        Self { first: block, count: 1 }
    }

    pub fn split(blocks: Range<u64>) -> impl Iterator<Item = Self> {
        let mut first = blocks.start;
        std::iter::from_fn(move || {
            let end = (first + 1).next_multiple_of(PAGE_BLOCKS as u64).min(blocks.end);
            let run = (first < end).then(|| Self { first, count: (end - first) as usize });
            first = end;
            run
        })
    }

    /// The runs of a read, each with its part of the buffer.
    pub fn over(offset: u64, mut buf: &mut [u8]) -> impl Iterator<Item = (Self, &mut [u8])> {
        Self::split(blocks_of(offset, buf.len() as u64))
            .map(move |run| (run, buf.split_off_mut(..run.len_bytes()).expect("the runs cover the buffer")))
    }

    /// The longest runs of its blocks that are `wanted`.
    pub fn parts_where(self, wanted: impl Fn(u64) -> bool) -> impl Iterator<Item = Self> {
        let mut rest = self.blocks();
        std::iter::from_fn(move || {
            let first = rest.find(|block| wanted(*block))?;
            Some(Self { first, count: 1 + rest.by_ref().take_while(|block| wanted(*block)).count() })
        })
    }

    pub fn page(self) -> u64 {
        self.first / PAGE_BLOCKS as u64
    }

    pub fn region(self) -> u64 {
        self.first / REGION_BLOCKS
    }

    pub fn offset(self) -> u64 {
        data_offset(self.first)
    }

    pub fn len_bytes(self) -> usize {
        self.count * BLOCK_BYTES
    }

    pub fn blocks(self) -> Range<u64> {
        self.first..self.first + self.count as u64
    }

    /// The blocks' places in their page.
    pub fn places(self) -> Range<usize> {
        place_of(self.first)..place_of(self.first) + self.count
    }

    /// The same, a bit for each.
    pub fn mask(self) -> u64 {
        u64::MAX >> (PAGE_BLOCKS - self.count) << place_of(self.first)
    }
}

/// A block's index within its metadata page.
pub fn place_of(block: u64) -> usize {
    block as usize % PAGE_BLOCKS
}

pub fn blocks_of(offset: u64, len_bytes: u64) -> Range<u64> {
    offset / BLOCK..(offset + len_bytes) / BLOCK
}

/// Where block `index` lies in a buffer of whole blocks.
pub fn block_range(index: usize) -> Range<usize> {
    index * BLOCK_BYTES..(index + 1) * BLOCK_BYTES
}

/// The positions of the bits that are set, lowest first.
pub fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lowest)
    })
}
