//! The token arithmetic of one rate. It takes the time as an argument.

use std::num::NonZeroU64;
use std::time::Duration;

use forebay_reactor::Instant;

const NANOS: u128 = 1_000_000_000;
/// While there is debt, each sale pays off one part in this many on top.
const REPAYMENT: u128 = 4;
/// Debt beyond this many seconds of the rate is forgiven.
const MAX_DEBT_SECONDS: u128 = 60;

/// It records the time up to which tokens are sold, scaled by the rate so that no fraction of a token
/// is ever lost.
#[derive(Clone, Copy)]
pub(crate) struct Meter {
    pub rate: NonZeroU64,
    sold_until: u128,
    debt: u128,
}

impl Meter {
    pub fn new(rate: NonZeroU64) -> Self {
        Self { rate, sold_until: 0, debt: 0 }
    }

    /// Goes on at another rate. Savings keep their length in time, and what is owed keeps its tokens.
    pub fn with_rate(self, rate: NonZeroU64, now: Instant) -> Self {
        let unearned = self.sold_until.saturating_sub(self.scaled(now));
        let mut next = Self::new(rate);
        next.sold_until = next.scaled(self.paid_at().min(now)) + unearned;
        next.debt = self.debt.min(next.max_debt());
        next
    }

    fn max_debt(&self) -> u128 {
        MAX_DEBT_SECONDS * NANOS * u128::from(self.rate.get())
    }

    fn scaled(&self, at: Instant) -> u128 {
        u128::from(at.as_nanos()) * u128::from(self.rate.get())
    }

    pub fn tokens_in(&self, span: Duration) -> u64 {
        (u128::from(self.rate.get()) * span.as_nanos() / NANOS) as u64
    }

    /// When all that was sold has been earned.
    pub fn paid_at(&self) -> Instant {
        Instant::from_nanos(self.sold_until.div_ceil(self.rate.get().into()).try_into().unwrap_or(u64::MAX))
    }

    pub fn sell(&mut self, tokens: u64, now: Instant, burst: Duration) {
        let oldest_saving = self.scaled(now).saturating_sub(burst.as_nanos() * u128::from(self.rate.get()));
        let price = u128::from(tokens) * NANOS;
        let repaid = self.debt.min(price / REPAYMENT);
        self.debt -= repaid;
        self.sold_until = self.sold_until.max(oldest_saving) + price + repaid;
    }

    /// Gives `tokens` on debt, and turns into debt what was sold but is not yet earned.
    pub fn lend(&mut self, tokens: u64, now: Instant) {
        let unearned = self.sold_until.saturating_sub(self.scaled(now));
        self.sold_until -= unearned;
        self.debt = (self.debt + unearned + u128::from(tokens) * NANOS).min(self.max_debt());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A bucket that is asked often must not lose fractions of a token, nor overflow when asked rarely.
    #[test]
    fn a_backlog_is_granted_rate_times_time_at_any_rate_and_spacing() {
        for rate in [1, 3, 20_000, 999_983, 100_000_000_000] {
            for spacing_ns in [1, 777, 1_000_003, 3_600_000_000_000u64] {
                let mut meter = Meter::new(NonZeroU64::new(rate).unwrap());
                let mut granted = 0u128;
                for step in 1..=1000 {
                    let now = Instant::from_nanos(step * spacing_ns);
                    let available = (meter.scaled(now) - meter.sold_until) / NANOS;
                    meter.sell(available as u64, now, Duration::from_secs(7200));
                    assert!(meter.paid_at() <= now);
                    granted += available;
                }
                assert_eq!(granted, u128::from(rate) * u128::from(1000 * spacing_ns) / NANOS);
            }
        }
    }
}
