//! A tenant's limits, and the leases that reactors take of them. It takes the time as an argument; any
//! reactor may call it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_reactor::Instant;
use parking_lot::Mutex;

use crate::limits::METERS;
use crate::meter::Meter;
use crate::{Backlog, Cost, Limits};

/// A reactor takes this much of a rate at a time, so that it seldom touches the shared lock.
pub(crate) const LEASE: Duration = Duration::from_micros(50);
/// Lanes that wait take turns. One with small commands buys as much in its turn as the largest that waits, up
/// to this much of the rate.
const LONGEST_TURN: Duration = Duration::from_millis(100);
/// Timers fire a little late. Without this much carry-over, each late wake would lose quota.
// limit: budget.min-burst
const MIN_BURST: Duration = Duration::from_millis(1);
/// For this long, a host's command waits for its turn like any other.
const HOST_PATIENCE: Duration = Duration::from_secs(5);
/// How often after a change of limits hosts may be found to have more waiting than can drain in time.
/// Linux sends its old commands again after a reconnect, before it has taken note of a smaller size.
const SPARE_OVERDRAFTS: u32 = 2;

#[derive(Default)]
struct State {
    limits: Limits,
    meters: [Option<Meter>; METERS],
    /// The generation that brought each one's rate.
    since: [u64; METERS],
    /// The generation in which each last went from no limit to one.
    limited_since: [u64; METERS],
    /// The price of the largest command that waits for each of them, and until when it does.
    largest: [(u64, Instant); METERS],
    spare_overdrafts: u32,
}

impl State {
    /// The meters, at the rates of the present limits.
    fn meters_at(&mut self, now: Instant) -> &mut [Option<Meter>; METERS] {
        for (meter, rate) in self.meters.iter_mut().zip(self.limits.rates()) {
            if meter.map(|meter| meter.rate) != rate {
                *meter = rate.map(|rate| meter.map_or(Meter::new(rate), |old| old.with_rate(rate, now)));
            }
        }
        &mut self.meters
    }
}

/// What one command has been charged.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    pub generation: u64,
    /// When each meter lets it start.
    starts: [Instant; METERS],
}

impl Charge {
    pub fn start(&self) -> Instant {
        self.starts.into_iter().max().unwrap_or_default()
    }
}

/// Tokens that one lane of a reactor has bought and not yet spent.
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
    /// The tokens of all hosts' commands that wait. They guard nothing, so their accesses are relaxed.
    hosts_waiting: [AtomicU64; METERS],
}

/// Counts a host's command as waiting, until it is dropped.
pub(crate) struct HostWait<'a>(&'a Budget, Cost);

impl Drop for HostWait<'_> {
    fn drop(&mut self) {
        self.0.count_waiting(self.1, AtomicU64::fetch_sub);
    }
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

    /// Takes effect at once, also for commands that are waiting. A changed limit grants no fresh burst.
    pub fn set_limits(&self, limits: Limits) {
        let mut state = self.state.lock();
        if state.limits == limits {
            return;
        }
        // Relaxed, as are the loads: whoever sees the new number takes the lock before it spends.
        let generation = self.generation.fetch_add(1, Ordering::Relaxed) + 1;
        for (index, rate) in limits.rates().into_iter().enumerate() {
            let old = state.limits.rates()[index];
            if old.is_none() && rate.is_some() {
                state.limited_since[index] = generation;
            }
            if old != rate {
                state.since[index] = generation;
                state.largest[index] = Default::default();
            }
        }
        (state.limits, state.spare_overdrafts) = (limits, SPARE_OVERDRAFTS);
    }

    /// Lets the hosts' commands that are waiting now pass on debt, which later ones pay off with a fifth of
    /// the rate.
    pub fn overdraw(&self, now: Instant) {
        self.state.lock().meters_at(now).iter_mut().flatten().for_each(|meter| meter.lend(0, now));
        // Relaxed: the number guards nothing.
        self.overdrafts.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn host_waits(&self, cost: Cost) -> HostWait<'_> {
        self.count_waiting(cost, AtomicU64::fetch_add);
        HostWait(self, cost)
    }

    fn count_waiting(&self, cost: Cost, change: fn(&AtomicU64, u64, Ordering) -> u64) {
        for (count, tokens) in self.hosts_waiting.iter().zip(cost.tokens()).filter(|it| it.1 > 0) {
            change(count, tokens, Ordering::Relaxed);
        }
    }

    /// Whether a host's command that has been charged and has `waited` goes now, ahead of its turn. It does
    /// once it has waited for as long as all that hosts have waiting takes. So it drains in the time that
    /// Connect allowed for, whatever else is in the lines, and hosts gain no more than the limits by it.
    pub(crate) fn is_overdue(&self, waited: Duration, now: Instant) -> bool {
        if waited < HOST_PATIENCE {
            return false;
        }
        let mut state = self.state.lock();
        let waiting = self.hosts_waiting.each_ref().map(|count| count.load(Ordering::Relaxed));
        let is_overdue = waited >= state.limits.drain_time(waiting);
        if !is_overdue && waited >= Backlog::DRAIN && state.spare_overdrafts > 0 {
            state.spare_overdrafts -= 1;
            drop(state);
            self.overdraw(now);
        }
        is_overdue
    }

    pub(crate) fn overdrafts(&self) -> u64 {
        self.overdrafts.load(Ordering::Relaxed)
    }

    pub(crate) fn lend(&self, cost: Cost, now: Instant) {
        for (meter, tokens) in self.state.lock().meters_at(now).iter_mut().zip(cost.tokens()) {
            meter.iter_mut().for_each(|meter| meter.lend(tokens, now));
        }
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn charge(&self, lease: &mut Lease, cost: Cost, now: impl Fn() -> Instant) -> Charge {
        self.spend(lease, cost.tokens(), now)
    }

    /// Runs `work` if the lease already holds usable tokens for it, and charges it if it says that it ran.
    #[inline]
    pub(crate) fn run_on_lease(&self, lease: &mut Lease, cost: Cost, work: impl FnOnce() -> bool) -> bool {
        let owed = cost.tokens();
        let covers = |meter: usize| {
            owed[meter] == 0
                || (owed[meter] <= lease.tokens[meter] && lease.usable_at[meter] == Instant::ZERO)
        };
        let ran = lease.generation == self.generation() && (0..METERS).all(covers) && work();
        if ran {
            lease.tokens.iter_mut().zip(owed).for_each(|(held, owed)| *held -= owed);
        }
        ran
    }

    /// Brings a waiting command up to the limits that have changed since `old`. It pays only a limit that is
    /// new: a changed one has taken over what it owed.
    pub(crate) fn revise(&self, lease: &mut Lease, cost: Cost, old: Charge, now: Instant) -> Charge {
        let mut state = self.state.lock();
        let meters = *state.meters_at(now);
        let mut revised = Charge { generation: self.generation(), ..old };
        let mut owed = [0; METERS];
        for (index, start) in revised.starts.iter_mut().enumerate() {
            if state.limited_since[index] > old.generation {
                owed[index] = cost.tokens()[index];
                *start = Instant::ZERO;
            } else if state.since[index] > old.generation && *start > now {
                *start = meters[index].map_or(Instant::ZERO, |meter| meter.paid_at());
            }
        }
        drop(state);
        for (start, new) in revised.starts.iter_mut().zip(self.spend(lease, owed, || now).starts) {
            *start = new.max(*start);
        }
        revised
    }

    #[inline]
    fn spend(&self, lease: &mut Lease, owed: [u64; METERS], now: impl Fn() -> Instant) -> Charge {
        if lease.generation != self.generation() {
            self.renew(lease);
        }
        if owed.iter().zip(&lease.tokens).any(|(owed, held)| owed > held) {
            self.top_up(lease, &owed, now());
        }
        let mut starts = [Instant::ZERO; METERS];
        for meter in (0..METERS).filter(|meter| owed[*meter] > 0) {
            lease.tokens[meter] -= owed[meter];
            starts[meter] = lease.usable_at[meter];
        }
        Charge { generation: lease.generation, starts }
    }

    /// Drops the tokens of meters whose rate has changed.
    #[cold]
    fn renew(&self, lease: &mut Lease) {
        let state = self.state.lock();
        for meter in (0..METERS).filter(|meter| state.since[*meter] > lease.generation) {
            (lease.tokens[meter], lease.usable_at[meter]) = (0, Instant::ZERO);
        }
        lease.generation = self.generation();
    }

    fn top_up(&self, lease: &mut Lease, owed: &[u64; METERS], now: Instant) {
        let mut state = self.state.lock();
        state.meters_at(now);
        let State { limits, meters, largest, .. } = &mut *state;
        let burst = limits.burst.max(MIN_BURST);
        for (index, (meter, largest)) in meters.iter_mut().zip(largest).enumerate() {
            let missing = owed[index].saturating_sub(lease.tokens[index]);
            match meter {
                None => lease.tokens[index] = u64::MAX,
                Some(meter) if missing > 0 => {
                    let is_largest = owed[index] >= largest.0 || largest.1 <= now;
                    let turn = if is_largest { 0 } else { largest.0.min(meter.tokens_in(LONGEST_TURN)) };
                    let tokens = missing.max(meter.tokens_in(LEASE)).max(turn);
                    meter.sell(tokens, now, burst);
                    let paid_at = meter.paid_at();
                    if is_largest {
                        *largest = (owed[index], paid_at);
                    }
                    lease.tokens[index] += tokens;
                    lease.usable_at[index] = Some(paid_at).filter(|at| *at > now).unwrap_or_default();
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
        assert_eq!((0..500).filter(|_| budget.charge(&mut lease, read, || now).start() <= now).count(), 100);
    }
}
