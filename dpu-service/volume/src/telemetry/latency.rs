//! Which reads and writes are timed, and histograms of their times. Each reactor keeps its own, and any
//! thread may sum them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_qos::{CHUNK_BYTES, Class, Flow};
use forebay_reactor::{Instant, Reactor};

use super::stats::Counter;

/// Samples aim to be this far apart, for each tenant and reactor.
const GAP: Duration = Duration::from_millis(1);
/// Closer for the latency class, whose samples steer the window.
const LATENCY_GAP: Duration = Duration::from_micros(50);
/// At least one command in twice this many is sampled.
const MAX_STRIDE: u32 = 64;

/// Each doubling of time has two to the power of this many buckets.
const PRECISION_BITS: u32 = 3;
/// Times count in units of two to the power of this many nanoseconds.
const UNIT_BITS: u32 = 6;
/// Enough for two minutes. Longer times count as that.
const BUCKETS: usize = 232;

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    /// How many commands it stands for.
    pub weight: u32,
    pub arrived: Instant,
    /// When admission ended.
    pub granted: Instant,
}

/// Picks so few commands that reading the clock for them costs nothing to speak of.
#[derive(Default)]
pub(crate) struct Sampler {
    to_skip: Cell<u32>,
    stride: Cell<u32>,
    skipped: Cell<u32>,
    last: Cell<Instant>,
    noise: Cell<u32>,
}

impl Sampler {
    /// Starts a sample if this command is to be timed.
    #[inline]
    pub fn take(&self, reactor: &Reactor, flow: &Flow, len_bytes: usize) -> Option<Sample> {
        let is_large = len_bytes >= CHUNK_BYTES;
        if !is_large && self.to_skip.get() > 0 && !flow.is_unannounced() {
            self.to_skip.set(self.to_skip.get() - 1);
            return None;
        }
        let now = reactor.now();
        flow.announce(now);
        let weight = if is_large { 1 } else { self.plan_next(flow.class, now) };
        Some(Sample { weight, arrived: now, granted: now })
    }

    fn plan_next(&self, class: Class, now: Instant) -> u32 {
        let weight = 1 + self.skipped.get() - self.to_skip.get();
        let gap = now - self.last.replace(now);
        let aim = if class == Class::Latency { LATENCY_GAP } else { GAP };
        self.stride.set(match self.stride.get() {
            stride if gap < aim => (2 * stride + 1).min(MAX_STRIDE),
            stride if gap < 2 * aim => stride,
            stride if gap < 16 * aim => stride / 2,
            _ => 0,
        });
        // At random, or a client's batches might always have the same place sampled.
        self.noise.set(self.noise.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
        self.skipped.set((self.noise.get() >> 16) % (2 * self.stride.get() + 1));
        self.to_skip.set(self.skipped.get());
        weight
    }
}

fn bucket_of(time: Duration) -> usize {
    let units = u64::try_from(time.as_nanos() >> UNIT_BITS).unwrap_or(u64::MAX);
    let shift = units.checked_ilog2().unwrap_or(0).saturating_sub(PRECISION_BITS);
    (((shift as usize) << PRECISION_BITS) + (units >> shift) as usize).min(BUCKETS - 1)
}

/// The middle of a bucket, except that the first stands for zero.
fn nanos_of(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    let steps = (bucket - (shift << PRECISION_BITS)) as u64;
    if bucket == 0 { 0 } else { (2 * steps + 1) << (shift as u32 + UNIT_BITS - 1) }
}

/// One reactor's part of a [`Histogram`].
#[repr(align(128))]
pub(crate) struct LocalHistogram([Counter; BUCKETS]);

impl Default for LocalHistogram {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Counter::default()))
    }
}

impl LocalHistogram {
    pub fn record(&self, weight: u32, time: Duration) {
        self.0[bucket_of(time)].add(weight.into());
    }

    pub fn sum<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Histogram {
        let count = |bucket: usize| parts.clone().map(|part| part.0[bucket].get()).sum();
        (0..BUCKETS).map(|bucket| (nanos_of(bucket), count(bucket))).filter(|(_, count)| *count > 0).collect()
    }
}

/// One reactor's histograms of one tenant, in the order of the fields of [`Latencies`].
pub(crate) type LocalLatencies = [LocalHistogram; 4];

/// For times in nanoseconds, to within 7 % or 64 ns, an estimate of how many commands took that long.
pub type Histogram = BTreeMap<u64, u64>;

/// Of the reads and writes that have succeeded since the service started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// The sum of the other three. It leaves out the transfer to or from the client.
    pub total: Histogram,
    /// Held back by the scheduler, before the device got any of it.
    pub throttle: Histogram,
    /// Spent computing in an encrypted device.
    pub cipher: Histogram,
    pub back_end: Histogram,
}

impl Latencies {
    pub(crate) fn sum(shards: &[Arc<LocalLatencies>]) -> Self {
        let [total, throttle, cipher, back_end] =
            std::array::from_fn(|field| LocalHistogram::sum(shards.iter().map(|shard| &shard[field])));
        Self { total, throttle, cipher, back_end }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_stands_for_times_near_its_own() {
        for nanos in
            std::iter::successors(Some(1u64), |it| Some(it + it / 50 + 1)).take_while(|it| it >> 37 == 0)
        {
            let shown = nanos_of(bucket_of(Duration::from_nanos(nanos)));
            assert!(shown.abs_diff(nanos) <= (nanos * 7 / 100).max(64), "{nanos} shows as {shown}");
        }
        assert_eq!(bucket_of(Duration::MAX), BUCKETS - 1);
    }
}
