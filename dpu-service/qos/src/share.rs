//! What a tenant is promised in a pool, and the units in which a pool is shared out.

use std::num::NonZeroU64;
use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::terms::{Class, Rates, Share};

impl Class {
    pub(crate) const ALL: [Self; 3] = [Self::Latency, Self::Standard, Self::Bulk];
}

/// How long `tokens` take at `rate` a second, if there is one.
pub(crate) fn time_for(tokens: u64, rate: Option<NonZeroU64>) -> Option<Duration> {
    let nanos = (u128::from(tokens) * 1_000_000_000).div_ceil(rate?.get().into());
    Some(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
}

impl Rates {
    /// How long `amount` takes at these rates, unless there are none.
    pub(crate) fn span_of(self, amount: Amount) -> Option<Duration> {
        time_for(amount.ops, self.iops).max(time_for(amount.bytes, self.bandwidth))
    }

    /// What a reservation of these rates holds of a pool. Where it names one rate, it holds the same part
    /// of the other, and it holds nothing of a rate that the capacity lacks.
    pub(crate) fn booked_in(self, capacity: Self) -> Self {
        let same_part = |part: Option<NonZeroU64>, whole: Option<NonZeroU64>, of: Option<NonZeroU64>| {
            let rate = u128::from(part?.get()) * u128::from(of?.get()) / u128::from(whole?.get());
            NonZeroU64::new(rate.clamp(1, u64::MAX.into()) as u64)
        };
        let Self { iops, bandwidth } = capacity;
        Self {
            iops: iops.and(self.iops).or(same_part(self.bandwidth, bandwidth, iops)),
            bandwidth: bandwidth.and(self.bandwidth).or(same_part(self.iops, iops, bandwidth)),
        }
    }
}

/// One party to a pool. All flows made from copies of it have one account there.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub(crate) id: u64,
    pub share: Share,
}

impl Member {
    pub fn new(share: Share) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), share }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub ops: u64,
    pub bytes: u64,
}

impl Amount {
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
