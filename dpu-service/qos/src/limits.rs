//! What a tenant is allowed, and what a command costs.

use std::num::NonZeroU64;
use std::time::Duration;

/// Rates a second; `None` is unlimited. A command must fit every limit that applies to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Reads and writes together.
    pub iops: Option<NonZeroU64>,
    pub read_iops: Option<NonZeroU64>,
    pub write_iops: Option<NonZeroU64>,
    /// Bytes of whole blocks, read and written together.
    pub bandwidth: Option<NonZeroU64>,
    pub read_bandwidth: Option<NonZeroU64>,
    pub write_bandwidth: Option<NonZeroU64>,
    /// Flushes, trims, write-zeroes and admin commands, which count against no other limit.
    pub metadata_ops: Option<NonZeroU64>,
    /// How much unused quota may be saved up.
    pub burst: Duration,
}

pub(crate) const METERS: usize = 7;

impl Limits {
    pub(crate) fn rates(&self) -> [Option<NonZeroU64>; METERS] {
        [
            self.iops,
            self.read_iops,
            self.write_iops,
            self.bandwidth,
            self.read_bandwidth,
            self.write_bandwidth,
            self.metadata_ops,
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// The price of one command of a host, however the service splits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Transfer { direction: Direction, len_bytes: u64 },
    Metadata,
}

impl Cost {
    /// Tokens owed to each meter, in the order of [`Limits::rates`].
    pub(crate) fn tokens(self) -> [u64; METERS] {
        match self {
            Self::Transfer { direction: Direction::Read, len_bytes } => [1, 1, 0, len_bytes, len_bytes, 0, 0],
            Self::Transfer { direction: Direction::Write, len_bytes } => {
                [1, 0, 1, len_bytes, 0, len_bytes, 0]
            }
            Self::Metadata => [0, 0, 0, 0, 0, 0, 1],
        }
    }
}
