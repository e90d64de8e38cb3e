//! What a command costs, in the units of a tenant's limits and in those of a pool.

use std::num::NonZeroU64;
use std::ops::Add;
use std::time::Duration;

use crate::terms::{Limits, Rates};

/// While a latency tenant is present, lower classes hand their commands to a cipher or back end in chunks. They have
/// this size until that tenant's latency shows a better one.
pub const CHUNK_BYTES: usize = 32 << 10;
pub const MIN_CHUNK_BYTES: usize = 16 << 10;

/// A tenant has a token bucket for each of its limits.
pub(crate) const BUCKETS: usize = 7;

/// A number of tokens for each bucket, in the order of [`bucket_rates`].
pub(crate) type Tokens = [u64; BUCKETS];

pub(crate) fn bucket_rates(limits: &Limits) -> [Option<NonZeroU64>; BUCKETS] {
    let Limits { iops, read_iops, write_iops, bandwidth, read_bandwidth, write_bandwidth, .. } = *limits;
    let written_bytes = [bandwidth, write_bandwidth].into_iter().flatten().min();
    let written_blocks = written_bytes.and_then(|bytes| NonZeroU64::new(bytes.get().div_ceil(4096)));
    let small_writes = [iops, write_iops, written_blocks].into_iter().flatten().min();
    let metadata_ops = limits.metadata_ops.or(small_writes);
    [iops, read_iops, write_iops, bandwidth, read_bandwidth, write_bandwidth, metadata_ops]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// What one command costs of its tenant's limits, however the service splits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// A read or write of this many bytes.
    Transfer(Direction, u64),
    /// So many operations that move no data. A command is one, unless it clears more than hosts are asked to.
    Metadata(u64),
}

impl Cost {
    #[inline]
    pub(crate) fn tokens(self) -> Tokens {
        match self {
            Self::Transfer(Direction::Read, bytes) => [1, 1, 0, bytes, bytes, 0, 0],
            Self::Transfer(Direction::Write, bytes) => [1, 0, 1, bytes, 0, bytes, 0],
            Self::Metadata(ops) => [0, 0, 0, 0, 0, 0, ops],
        }
    }
}

/// How long `tokens` take at `rate` a second, if there is one.
pub(crate) fn time_for(tokens: u64, rate: Option<NonZeroU64>) -> Option<Duration> {
    let nanos = (u128::from(tokens) * 1_000_000_000).div_ceil(rate?.get().into());
    Some(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
}

/// What commands cost of a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub ops: u64,
    pub bytes: u64,
}

impl Amount {
    /// How long it takes at these rates, unless there are none.
    pub fn time_at(self, rates: Rates) -> Option<Duration> {
        time_for(self.ops, rates.iops).max(time_for(self.bytes, rates.bandwidth))
    }

    #[inline]
    pub fn checked_sub(self, other: Self) -> Option<Self> {
        Some(Self { ops: self.ops.checked_sub(other.ops)?, bytes: self.bytes.checked_sub(other.bytes)? })
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { ops: self.ops + other.ops, bytes: self.bytes + other.bytes }
    }
}
