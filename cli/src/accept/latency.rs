//! Latency percentiles, in which each read counts for as long as it was in flight.
//!
//! A thread issues nothing while it waits. Counted once each, the few reads that sat through a stall would
//! vanish among the many quick ones, however long it lasted.

use forebay_kernels::load::{BUCKETS, Tally, bucket_ns};
use serde::Serialize;

/// The latencies of one or more tallies.
pub struct Histogram([u64; BUCKETS]);

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tail {
    pub operations: u64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    pub max_seconds: f64,
}

fn middle_seconds(bucket: usize) -> f64 {
    bucket_ns(bucket) / 1e9
}

impl Histogram {
    pub const EMPTY: Self = Self([0; BUCKETS]);

    pub fn of(tally: &Tally) -> Self {
        Self(tally.latencies)
    }

    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(more.0).for_each(|(total, count)| *total += count);
    }

    /// None without a read.
    pub fn tail(&self) -> Option<Tail> {
        self.tail_of_slowest(1.0)
    }

    /// The percentiles within the slowest reads that fill `part` of the time. No such part has higher ones.
    pub fn tail_of_slowest(&self, part: f64) -> Option<Tail> {
        let mut total = 0.0;
        let waited_up_to: [f64; BUCKETS] = std::array::from_fn(|bucket| {
            total += self.0[bucket] as f64 * middle_seconds(bucket);
            total
        });
        let within = |share: f64| {
            let waited = (1.0 - (1.0 - share) * part) * total;
            middle_seconds(waited_up_to.partition_point(|it| *it < waited))
        };
        Some(Tail {
            operations: self.0.iter().sum(),
            p50_seconds: within(0.5),
            p90_seconds: within(0.9),
            p99_seconds: within(0.99),
            p999_seconds: within(0.999),
            max_seconds: middle_seconds(self.0.iter().rposition(|count| *count > 0)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    /// What the kernel reports for so many reads of so many nanoseconds.
    fn tally(reads: &[(u64, u64)]) -> Tally {
        let mut tally = Tally::new_zeroed();
        tally.operations = reads.iter().map(|(count, _)| count).sum();
        for (count, ns) in reads {
            tally.latencies[8 * ns.ilog2() as usize + (ns >> (ns.ilog2() - 3) & 7) as usize] += count;
        }
        tally
    }

    #[track_caller]
    fn assert_near(seconds: f64, expected: f64) {
        assert!((seconds / expected - 1.0).abs() < 0.07, "{seconds} s is not near {expected} s");
    }

    #[test]
    fn a_stall_counts_for_as_long_as_it_lasted() {
        // Four threads read for 25 s, and are then frozen for 4 s.
        let mut all = Histogram::of(&tally(&[(100_000, 1_000_000)]));
        all.add(&Histogram::of(&tally(&[(4, 4_000_000_000)])));
        let tail = all.tail().unwrap();
        assert_eq!(tail.operations, 100_004);
        assert_near(tail.p50_seconds, 0.001);
        assert_near(tail.p90_seconds, 4.0);
        assert_near(tail.p99_seconds, 4.0);

        // One of 0.1 s is less than a hundredth of their time.
        let tail = Histogram::of(&tally(&[(100_000, 1_000_000), (4, 100_000_000)])).tail().unwrap();
        assert_near(tail.p99_seconds, 0.001);
        assert_near(tail.p999_seconds, 0.1);
        assert_near(tail.max_seconds, 0.1);
    }

    #[test]
    fn quiet_time_in_a_launch_does_not_dilute_a_short_checkpoint() {
        // A checkpoint takes 5 ms of a launch of a second, and slows reads from 10 µs to 1 ms.
        let launch = Histogram::of(&tally(&[(99_500, 10_000), (5, 1_000_000)]));
        assert_near(launch.tail().unwrap().p99_seconds, 10e-6);
        assert_near(launch.tail_of_slowest(0.005).unwrap().p99_seconds, 0.001);
    }

    #[test]
    fn even_reads_have_the_latency_that_their_tally_gives() {
        for ns in [8, 13_800, 2_500_000, 60_000_000_000] {
            let tally = tally(&[(3, ns)]);
            let tail = Histogram::of(&tally).tail().unwrap();
            assert!((tail.p99_seconds * 1e9 / tally.latency_ns(0.99) - 1.0).abs() < 1e-9);
        }
        assert!(Histogram::EMPTY.tail().is_none());
    }
}
