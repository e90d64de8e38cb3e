//! The latency of the highest class's commands on an otherwise idle back end, as TCP's base round-trip time. The
//! congestion window counts a command as slow if it takes much longer.

use std::time::Duration;

const KEPT: usize = 256;
/// The bound is worked out again after this many new samples.
const REFRESH: usize = 16;
/// A command is slow beyond this multiple of the 95th percentile of those that were alone.
const TOLERANCE: f64 = 1.35;
/// On a back end that answers in microseconds, less than this is noise.
const MIN_MARGIN: Duration = Duration::from_micros(20);

pub(super) struct Baseline {
    /// A ring of the latest latencies of commands that were alone.
    alone: [Duration; KEPT],
    count: usize,
    /// A command that takes longer is slow.
    pub bound: Duration,
    /// The part of the commands that is slow even alone, which no smaller window would help.
    pub slow_share: f64,
}

impl Default for Baseline {
    fn default() -> Self {
        Self { alone: [Duration::ZERO; KEPT], count: 0, bound: Duration::from_secs(3600), slow_share: 0.0 }
    }
}

fn bound_for(usual: Duration) -> Duration {
    usual.mul_f64(TOLERANCE).max(usual + MIN_MARGIN)
}

impl Baseline {
    pub fn record(&mut self, latency: Duration, was_alone: bool) {
        if self.count < REFRESH {
            // Until there are enough, the quickest command is the best guess.
            self.bound = self.bound.min(bound_for(latency));
        }
        if !was_alone {
            return;
        }
        self.alone[self.count % KEPT] = latency;
        self.count += 1;
        if self.count.is_multiple_of(REFRESH) {
            let mut copy = self.alone;
            let kept = &mut copy[..self.count.min(KEPT)];
            self.bound = bound_for(*kept.select_nth_unstable((kept.len() - 1) * 95 / 100).1);
            let slow = kept.iter().filter(|latency| **latency > self.bound).count();
            self.slow_share = slow as f64 / kept.len() as f64;
        }
    }
}
