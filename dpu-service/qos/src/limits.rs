//! What a tenant is allowed, and what a command costs.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::share::time_for;
use crate::terms::Limits;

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
            self.metadata_ops.or_else(|| self.small_writes()),
        ]
    }

    fn small_writes(&self) -> Option<NonZeroU64> {
        let bandwidth = [self.bandwidth, self.write_bandwidth].into_iter().flatten().min();
        let blocks = bandwidth.and_then(|bytes| NonZeroU64::new(bytes.get().div_ceil(4096)));
        [self.iops, self.write_iops, blocks].into_iter().flatten().min()
    }

    /// How long it takes to earn `tokens` of each meter, with a fifth of each rate going elsewhere: to pay
    /// off debt, or to the tenant's rings.
    pub(crate) fn drain_time(&self, tokens: [u64; METERS]) -> Duration {
        let spans = tokens.into_iter().zip(self.rates()).filter_map(|(tokens, rate)| time_for(tokens, rate));
        spans.max().unwrap_or_default() * 5 / 4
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
    Transfer {
        direction: Direction,
        len_bytes: u64,
    },
    /// One operation, unless it clears more than hosts are asked to in one command.
    Metadata {
        ops: u64,
    },
}

impl Cost {
    /// Tokens owed to each meter, in the order of [`Limits::rates`].
    pub(crate) fn tokens(self) -> [u64; METERS] {
        match self {
            Self::Transfer { direction: Direction::Read, len_bytes } => [1, 1, 0, len_bytes, len_bytes, 0, 0],
            Self::Transfer { direction: Direction::Write, len_bytes } => {
                [1, 0, 1, len_bytes, 0, len_bytes, 0]
            }
            Self::Metadata { ops } => [0, 0, 0, 0, 0, 0, ops],
        }
    }
}
