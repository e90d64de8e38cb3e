//! Latency percentiles, in which each read counts for as long as it was in flight.
//!
//! A thread issues nothing while it waits. Counted once each, the few reads that sat through a stall would
//! vanish among the many quick ones, however long it lasted.

use forebay_admin::percentile;
use forebay_kernels::load::{BUCKETS, bucket_ns};
use serde::Serialize;

/// How many reads fell in each of the kernel's buckets, over one or more launches.
pub struct Histogram(pub [u64; BUCKETS]);

#[derive(Clone, Copy, Default, Serialize)]
pub struct Percentiles {
    pub operations: u64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    pub max_seconds: f64,
}

impl Histogram {
    pub const EMPTY: Self = Self([0; BUCKETS]);

    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(more.0).for_each(|(total, count)| *total += count);
    }

    /// The percentiles within the slowest reads that fill `part` of the time. No such part has higher ones.
    /// There are none without a read.
    pub fn percentiles(&self, part: f64) -> Option<Percentiles> {
        let latencies = (0..BUCKETS).map(|bucket| bucket_ns(bucket) / 1e9);
        let waited = latencies.zip(self.0).map(|(seconds, count)| (seconds, seconds * count as f64));
        let within = |share: f64| percentile(waited.clone(), 1.0 - (1.0 - share) * part);
        Some(Percentiles {
            operations: self.0.iter().sum(),
            p50_seconds: within(0.5)?,
            p90_seconds: within(0.9)?,
            p99_seconds: within(0.99)?,
            p999_seconds: within(0.999)?,
            max_seconds: within(1.0)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the kernel reports for so many reads of so many nanoseconds.
    fn histogram(reads: &[(u64, u64)]) -> Histogram {
        let mut histogram = Histogram::EMPTY;
        for (count, ns) in reads {
            histogram.0[8 * ns.ilog2() as usize + (ns >> (ns.ilog2() - 3) & 7) as usize] += count;
        }
        histogram
    }

    #[track_caller]
    fn assert_near(seconds: f64, expected: f64) {
        assert!((seconds / expected - 1.0).abs() < 0.07, "{seconds} s is not near {expected} s");
    }

    #[test]
    fn a_stall_counts_for_as_long_as_it_lasted() {
        // Four threads read for 25 s, and are then frozen for 4 s.
        let mut all = histogram(&[(100_000, 1_000_000)]);
        all.add(&histogram(&[(4, 4_000_000_000)]));
        let tail = all.percentiles(1.0).unwrap();
        assert_eq!(tail.operations, 100_004);
        assert_near(tail.p50_seconds, 0.001);
        assert_near(tail.p90_seconds, 4.0);
        assert_near(tail.p99_seconds, 4.0);

        // One of 0.1 s is less than a hundredth of their time.
        let tail = histogram(&[(100_000, 1_000_000), (4, 100_000_000)]).percentiles(1.0).unwrap();
        assert_near(tail.p99_seconds, 0.001);
        assert_near(tail.p999_seconds, 0.1);
        assert_near(tail.max_seconds, 0.1);
    }

    #[test]
    fn quiet_time_in_a_launch_does_not_dilute_a_short_checkpoint() {
        // A checkpoint takes 5 ms of a launch of a second, and slows reads from 10 µs to 1 ms.
        let launch = histogram(&[(99_500, 10_000), (5, 1_000_000)]);
        assert_near(launch.percentiles(1.0).unwrap().p99_seconds, 10e-6);
        assert_near(launch.percentiles(0.005).unwrap().p99_seconds, 0.001);
    }

    #[test]
    fn even_reads_have_their_own_latency() {
        for ns in [8, 13_800, 2_500_000, 60_000_000_000] {
            assert_near(histogram(&[(3, ns)]).percentiles(1.0).unwrap().p99_seconds, ns as f64 / 1e9);
        }
        assert!(Histogram::EMPTY.percentiles(1.0).is_none());
    }
}
