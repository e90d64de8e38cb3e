//! Which reads and writes are timed, and histograms of their times. Each reactor keeps its own, and any
//! thread may sum them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_qos::{Class, Flow, SLICE_BYTES};
use forebay_reactor::{Instant, Reactor};

use crate::stats::Counter;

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
    /// For admission.
    pub waited: Duration,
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
    /// If this command is to be timed: the time, and its weight.
    #[inline]
    pub fn take(&self, reactor: &Reactor, flow: &Flow, len_bytes: usize) -> Option<(Instant, u32)> {
        let is_large = len_bytes >= SLICE_BYTES;
        if !is_large && self.to_skip.get() > 0 && !flow.is_unnoticed() {
            self.to_skip.set(self.to_skip.get() - 1);
            return None;
        }
        let now = reactor.now();
        flow.note(now);
        Some((now, if is_large { 1 } else { self.plan_next(flow.class(), now) }))
    }

    /// Runs `work` only if the command is not to be timed, and counts it if it says that it ran.
    #[inline]
    pub fn run_untimed(&self, len_bytes: usize, work: impl FnOnce() -> bool) -> bool {
        let ran = len_bytes < SLICE_BYTES && self.to_skip.get() > 0 && work();
        self.to_skip.set(self.to_skip.get() - u32::from(ran));
        ran
    }

    fn plan_next(&self, class: Class, now: Instant) -> u32 {
        let weight = 1 + self.skipped.get() - self.to_skip.get();
        let (gap, aim) =
            (now - self.last.replace(now), if class == Class::Latency { LATENCY_GAP } else { GAP });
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

/// One reactor's histograms of one tenant, in the order of the fields of [`Latencies`].
#[repr(align(128))]
pub(crate) struct Recorder([[Counter; BUCKETS]; 4]);

impl Default for Recorder {
    fn default() -> Self {
        Self(std::array::from_fn(|_| std::array::from_fn(|_| Counter::default())))
    }
}

impl Recorder {
    pub fn record(&self, weight: u32, throttle: Duration, cipher: Duration, back_end: Duration) {
        for (counts, time) in self.0.iter().zip([throttle + cipher + back_end, throttle, cipher, back_end]) {
            counts[bucket_of(time)].add(weight.into());
        }
    }
}

/// One reactor's histogram of one volume.
#[repr(align(128))]
pub(crate) struct Totals([Counter; BUCKETS]);

impl Default for Totals {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Counter::default()))
    }
}

impl Totals {
    pub fn record(&self, weight: u32, time: Duration) {
        self.0[bucket_of(time)].add(weight.into());
    }

    pub fn sum(all: &[Arc<Self>]) -> Histogram {
        histogram(|bucket| all.iter().map(|it| it.0[bucket].get()).sum())
    }
}

fn histogram(count: impl Fn(usize) -> u64) -> Histogram {
    (0..BUCKETS).map(|bucket| (nanos_of(bucket), count(bucket))).filter(|it| it.1 > 0).collect()
}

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
    pub(crate) fn sum(recorders: &[Arc<Recorder>]) -> Self {
        let [total, throttle, cipher, back_end] = std::array::from_fn(|part| {
            histogram(|bucket| recorders.iter().map(|it| it.0[part][bucket].get()).sum())
        });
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
