//! A command as either kind of client takes it.

use std::ops::Range;

use forebay_nvme::Status;

use crate::stamps::{self, BLOCK_CELLS, CELL};

/// The longest transfer: more than a capsule or a slice holds.
pub const LONGEST_BLOCKS: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write { fua: bool },
    Zeroes,
    Trim,
    Flush,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub volume: usize,
    pub kind: Kind,
    pub cells: Range<u64>,
    /// Above zero for a write alone.
    pub version: u32,
}

/// The status and a read's buffer, or nothing if the connection was lost first.
pub type Outcome = Option<(Status, Vec<u8>)>;

impl Request {
    pub fn lba(&self) -> u64 {
        self.cells.start / BLOCK_CELLS
    }

    pub fn blocks(&self) -> u32 {
        (self.cells.end.div_ceil(BLOCK_CELLS) - self.lba()) as u32
    }

    pub fn len_bytes(&self) -> usize {
        ((self.cells.end - self.cells.start) * CELL) as usize
    }

    pub fn payload(&self) -> Vec<u8> {
        let cells = self.cells.clone().map(|cell| stamps::content(self.volume, cell, self.version));
        cells.collect::<Vec<_>>().concat()
    }
}
