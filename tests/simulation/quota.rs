//! Checks a rate from the clients' side.
//!
//! A stall bunches completions, so they alone prove nothing. But a command that was both submitted and
//! completed within a span was admitted in it.

use std::num::NonZeroU64;
use std::time::Duration;

use forebay_reactor::Instant;

#[derive(Default)]
pub struct Quota {
    rate: Option<NonZeroU64>,
    burst: Duration,
    /// What reactors may have bought before a span began.
    slack: u64,
    since: Instant,
    /// Each command's submission and cost, in order of submission.
    served: Vec<(Instant, u64)>,
}

impl Quota {
    pub fn new(rate: Option<NonZeroU64>, burst: Duration, slack: u64, since: Instant) -> Self {
        Self { rate, burst, slack, since, served: Vec::new() }
    }

    /// Judges every span that ends `now`, with a command's success. Says whether one has used its rate up.
    pub fn count(&mut self, name: &str, submitted: Instant, now: Instant, cost: u64) -> bool {
        let Some(rate) = self.rate else { return false };
        if submitted <= self.since {
            return false;
        }
        self.served.insert(self.served.partition_point(|(other, _)| *other < submitted), (submitted, cost));
        let mut used = 0;
        let mut is_reached = false;
        for (count, (start, cost)) in self.served.iter().rev().enumerate() {
            let earned = |span: Duration| (span.as_secs_f64() * rate.get() as f64) as u64;
            let span = now - *start;
            used += cost;
            assert!(
                used <= earned(span + self.burst) + self.slack,
                "{name}: {used} in {span:?}, at {rate} a second"
            );
            is_reached |= count >= 10 && 10 * used >= 9 * earned(span);
        }
        is_reached
    }
}
