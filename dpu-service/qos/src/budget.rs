//! The token arithmetic. It takes the time as an argument; any reactor may call it.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_reactor::Instant;
use parking_lot::Mutex;

use crate::limits::METERS;
use crate::{Cost, Limits};

const NANOS: u128 = 1_000_000_000;
/// A reactor takes this much of a rate at a time, so that it seldom touches the shared lock.
const LEASE: Duration = Duration::from_micros(50);
/// Timers fire a little late. Without this much carry-over, each late wake would lose quota.
const MIN_BURST: Duration = Duration::from_millis(1);

/// One limit. It records the time up to which tokens are sold, scaled by the rate so that no fraction
/// of a token is ever lost.
#[derive(Clone, Copy)]
struct Meter {
    rate: NonZeroU64,
    sold_until: u128,
}

impl Meter {
    fn scaled(&self, at: Instant) -> u128 {
        u128::from(at.as_nanos()) * u128::from(self.rate.get())
    }

    /// When all that was sold has been earned.
    fn paid_at(&self) -> Instant {
        Instant::from_nanos(self.sold_until.div_ceil(self.rate.get().into()).try_into().unwrap_or(u64::MAX))
    }

    fn sell(&mut self, tokens: u64, now: Instant, burst: Duration) {
        let oldest_saving = self.scaled(now).saturating_sub(burst.as_nanos() * u128::from(self.rate.get()));
        self.sold_until = self.sold_until.max(oldest_saving) + u128::from(tokens) * NANOS;
    }
}

#[derive(Default)]
struct State {
    limits: Limits,
    meters: [Option<Meter>; METERS],
}

/// Tokens that one reactor has bought and not yet spent.
#[derive(Default)]
pub(crate) struct Lease {
    generation: u64,
    tokens: [u64; METERS],
    /// Tokens are bought ahead of time, and may be spent once they have been earned.
    usable_at: [Instant; METERS],
}

/// One tenant's quota across all its volumes, queues and reactors.
#[derive(Default)]
pub struct Budget {
    state: Mutex<State>,
    generation: AtomicU64,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        let budget = Self::default();
        budget.set_limits(limits);
        budget
    }

    pub fn limits(&self) -> Limits {
        self.state.lock().limits
    }

    /// Takes effect at once, also for commands that are waiting. A changed limit starts with a full burst.
    pub fn set_limits(&self, limits: Limits) {
        let mut state = self.state.lock();
        if state.limits == limits {
            return;
        }
        for (meter, rate) in state.meters.iter_mut().zip(limits.rates()) {
            if meter.map(|meter| meter.rate) != rate {
                *meter = rate.map(|rate| Meter { rate, sold_until: 0 });
            }
        }
        state.limits = limits;
        // Relaxed, as are the loads: whoever sees the new number takes the lock before it spends.
        self.generation.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    /// Charges `cost`, and returns the time before which the command must not start.
    pub(crate) fn charge(&self, lease: &mut Lease, cost: Cost, now: impl Fn() -> Instant) -> Instant {
        let generation = self.generation();
        if lease.generation != generation {
            *lease = Lease { generation, ..Lease::default() };
        }
        let owed = cost.tokens();
        if owed.iter().zip(&lease.tokens).any(|(owed, held)| owed > held) {
            self.top_up(lease, &owed, now());
        }
        let mut start = Instant::ZERO;
        for meter in (0..METERS).filter(|meter| owed[*meter] > 0) {
            lease.tokens[meter] -= owed[meter];
            start = start.max(lease.usable_at[meter]);
        }
        start
    }

    fn top_up(&self, lease: &mut Lease, owed: &[u64; METERS], now: Instant) {
        let mut state = self.state.lock();
        let burst = state.limits.burst.max(MIN_BURST);
        for (index, meter) in state.meters.iter_mut().enumerate() {
            let missing = owed[index].saturating_sub(lease.tokens[index]);
            match meter {
                None => lease.tokens[index] = u64::MAX,
                Some(meter) if missing > 0 => {
                    let batch = u128::from(meter.rate.get()) * LEASE.as_nanos() / NANOS;
                    let tokens = missing.max(batch as u64);
                    meter.sell(tokens, now, burst);
                    lease.tokens[index] += tokens;
                    lease.usable_at[index] = Some(meter.paid_at()).filter(|at| *at > now).unwrap_or_default();
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Direction;

    /// A bucket that is asked often must not lose fractions of a token, nor overflow when asked rarely.
    #[test]
    fn a_backlog_is_granted_rate_times_time_at_any_rate_and_spacing() {
        for rate in [1, 3, 20_000, 999_983, 100_000_000_000] {
            for spacing_ns in [1, 777, 1_000_003, 3_600_000_000_000u64] {
                let mut meter = Meter { rate: NonZeroU64::new(rate).unwrap(), sold_until: 0 };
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

    #[test]
    fn idle_time_saves_up_no_more_than_the_burst() {
        let limits =
            Limits { iops: NonZeroU64::new(1000), burst: Duration::from_millis(100), ..Limits::default() };
        let (budget, mut lease) = (Budget::new(limits), Lease::default());
        let now = Instant::ZERO + Duration::from_secs(3600);
        let read = Cost::Transfer { direction: Direction::Read, len_bytes: 4096 };
        assert_eq!((0..500).filter(|_| budget.charge(&mut lease, read, || now) <= now).count(), 100);
    }
}
