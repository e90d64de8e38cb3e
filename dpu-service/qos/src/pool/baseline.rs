//! The latency of the highest class's commands on an otherwise idle back end, as TCP's base round-trip time. The
//! congestion window counts a command as slow if it takes much longer.

use std::time::Duration;

use crate::cost::Direction;

const KEPT: usize = 512;
/// The bound is worked out again after this many new samples.
const REFRESH: usize = 16;
/// Lower classes may add this part to the 99th percentile of the commands that were alone.
const TOLERANCE: f64 = 0.22;
/// Where those vary, they may add this many times the distance from their median, as TCP's time-out allows for the
/// variance. On such a back end any other traffic shows in the tail, and a tighter bound would only leave it idle.
const JITTER_FACTOR: f64 = 2.0;
/// Even so they may add no more than this part.
const MAX_TOLERANCE: f64 = 0.8;
/// A few outliers count as no more than this many times the 95th percentile.
const MAX_TAIL: u32 = 2;
/// On a back end that answers in microseconds, less than this is noise.
const MIN_MARGIN: Duration = Duration::from_micros(20);

/// Commands that should take about as long as each other. Each kind has a baseline of its own, or a tenant's writes
/// would excuse its slow reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CommandKind {
    direction: Direction,
    /// Up to 4 KiB it is zero, and then rises with each factor of four.
    size_step: u32,
}

impl CommandKind {
    pub fn new(direction: Direction, len_bytes: usize) -> Self {
        Self { direction, size_step: len_bytes.div_ceil(4096).next_power_of_two().ilog2().div_ceil(2) }
    }
}

pub(super) struct Baseline {
    pub kind: CommandKind,
    /// A ring of the latest latencies of commands that were alone, in nanoseconds.
    alone: [u32; KEPT],
    count: usize,
    pub median: Duration,
    /// A command that takes longer is slow.
    pub bound: Duration,
    /// The part of the bound that is left to lower classes.
    pub margin: Duration,
    /// The part of the commands that is slow even alone, which no smaller window would help.
    pub slow_share: f64,
}

fn margin_for(median: Duration, tail: Duration) -> Duration {
    let jitter = (tail - median).mul_f64(JITTER_FACTOR);
    jitter.clamp(tail.mul_f64(TOLERANCE), tail.mul_f64(MAX_TOLERANCE)).max(MIN_MARGIN)
}

impl Baseline {
    pub fn new(kind: CommandKind) -> Self {
        let bound = Duration::from_secs(3600);
        Self { kind, alone: [0; KEPT], count: 0, bound, median: bound, margin: MIN_MARGIN, slow_share: 0.0 }
    }

    pub fn is_measured(&self) -> bool {
        self.count >= REFRESH
    }

    pub fn record(&mut self, latency: Duration, was_alone: bool) {
        if !self.is_measured() {
            // Until there are enough, the quickest command is the best guess.
            self.bound = self.bound.min(latency + margin_for(latency, latency));
        }
        if !was_alone {
            return;
        }
        self.alone[self.count % KEPT] = latency.as_nanos().try_into().unwrap_or(u32::MAX);
        self.count += 1;
        if self.count.is_multiple_of(REFRESH) {
            self.refresh();
        }
    }

    fn refresh(&mut self) {
        let mut copy = self.alone;
        let kept = &mut copy[..self.count.min(KEPT)];
        let last = kept.len() - 1;
        let [median, p95, p99] = [50, 95, 99]
            .map(|percent| Duration::from_nanos((*kept.select_nth_unstable(last * percent / 100).1).into()));
        let tail = p99.min(MAX_TAIL * p95);
        self.median = median;
        self.margin = margin_for(median, tail);
        self.bound = tail + self.margin;
        let slow = kept.iter().filter(|nanos| u128::from(**nanos) > self.bound.as_nanos()).count();
        self.slow_share = slow as f64 / kept.len() as f64;
    }
}
