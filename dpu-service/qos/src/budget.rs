//! A tenant's limits, and the leases that reactors take of them. It takes the time as an argument; any
//! reactor may call it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_reactor::Instant;
use parking_lot::Mutex;

use crate::limits::METERS;
use crate::meter::Meter;
use crate::{Cost, Limits};

/// A reactor takes this much of a rate at a time, so that it seldom touches the shared lock.
pub(crate) const LEASE: Duration = Duration::from_micros(50);
/// Timers fire a little late. Without this much carry-over, each late wake would lose quota.
const MIN_BURST: Duration = Duration::from_millis(1);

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
    overdrafts: AtomicU64,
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
                *meter = rate.map(Meter::new);
            }
        }
        state.limits = limits;
        // Relaxed, as are the loads: whoever sees the new number takes the lock before it spends.
        self.generation.fetch_add(1, Ordering::Relaxed);
    }

    /// Lets the commands that are waiting now pass on debt, which later ones pay off with a fifth of the
    /// rate.
    pub fn overdraw(&self, now: Instant) {
        self.state.lock().meters.iter_mut().flatten().for_each(|meter| meter.lend(0, now));
        // Relaxed: the numbers guard nothing, and a gate that sees one before the other is early by a command.
        self.overdrafts.fetch_add(1, Ordering::Relaxed);
        self.generation.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn overdrafts(&self) -> u64 {
        self.overdrafts.load(Ordering::Relaxed)
    }

    pub(crate) fn lend(&self, cost: Cost, now: Instant) {
        for (meter, tokens) in self.state.lock().meters.iter_mut().zip(cost.tokens()) {
            meter.iter_mut().for_each(|meter| meter.lend(tokens, now));
        }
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
                    let tokens = missing.max(meter.tokens_in(LEASE));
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
    use std::num::NonZeroU64;

    use super::*;
    use crate::Direction;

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
