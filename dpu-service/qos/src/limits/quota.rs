//! A tenant's token buckets, and the caches in which reactors keep batches of their tokens. It takes the time as an
//! argument, and any reactor may call it.
//!
//! Each change of the limits starts a new *generation*. Caches and waiting commands compare that number with their
//! own, and so catch up without being told.

use std::time::Duration;

use forebay_reactor::Instant;
#[cfg(not(loom))]
use {
    parking_lot::Mutex,
    std::sync::atomic::{AtomicU64, Ordering},
};

use super::host_timeout::debt::Debt;
use crate::cost::{BUCKETS, Cost, Tokens, bucket_rates};
#[cfg(loom)]
use crate::sync::{AtomicU64, Mutex, Ordering};
use crate::terms::Limits;
use crate::token_bucket::{BATCH, TokenBucket};

/// Queues that wait for one bucket take turns. One with small commands takes as much in its turn as the largest
/// command that waits, up to this much of the rate.
const LONGEST_TURN: Duration = Duration::from_millis(100);
/// Timers fire a little late. Without this much carry-over, each late wake would lose quota.
// limit: budget.min-burst
const MIN_BURST: Duration = Duration::from_millis(1);

/// One of a tenant's limits.
#[derive(Default)]
struct Limit {
    /// `None` while it is unlimited.
    bucket: Option<TokenBucket>,
    debt: Debt,
    /// The generation that brought its rate.
    changed_in: u64,
    /// The generation in which it last went from unlimited to limited.
    imposed_in: u64,
    /// The tokens of the largest command that waits for it, and until when that command waits.
    largest: u64,
    largest_until: Instant,
}

#[derive(Default)]
struct State {
    limits: Limits,
    burst: Duration,
    each: [Limit; BUCKETS],
}

impl State {
    /// The limits, with their buckets at the present rates. The control plane has no clock to do that with.
    fn at(&mut self, now: Instant) -> &mut [Limit; BUCKETS] {
        for (limit, rate) in self.each.iter_mut().zip(bucket_rates(&self.limits)) {
            match (&mut limit.bucket, rate) {
                (Some(bucket), Some(rate)) if bucket.rate == rate => {}
                (Some(bucket), Some(rate)) => {
                    *bucket = bucket.with_rate(rate, now);
                    limit.debt.forgive_excess(bucket);
                }
                _ => {
                    limit.bucket = rate.map(TokenBucket::new);
                    limit.debt = Debt::default();
                }
            }
        }
        &mut self.each
    }
}

/// What one command has been charged.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    pub generation: u64,
    /// When each bucket lets it start.
    starts: [Instant; BUCKETS],
}

impl Charge {
    pub fn start(&self) -> Instant {
        self.starts.into_iter().max().unwrap_or_default()
    }
}

/// Tokens that one queue of a reactor has taken from the buckets and not yet spent.
#[derive(Default)]
pub(crate) struct TokenCache {
    generation: u64,
    tokens: Tokens,
    /// When the tokens will have been earned, or zero if they had been when they were taken.
    usable_at: [Instant; BUCKETS],
}

/// One tenant's limits across all its volumes, queues and reactors. By default it has none.
#[derive(Default)]
pub struct Quota {
    state: Mutex<State>,
    /// Relaxed: whoever sees a new number takes the lock before it spends.
    generation: AtomicU64,
}

impl Quota {
    pub fn limits(&self) -> Limits {
        self.state.lock().limits
    }

    /// Takes effect at once, also for commands that are waiting. A changed limit grants no fresh burst.
    pub fn set_limits(&self, limits: Limits) {
        let mut state = self.state.lock();
        if state.limits == limits {
            return;
        }
        let generation = self.generation.fetch_add(1, Ordering::Relaxed) + 1;
        let changes = bucket_rates(&state.limits).into_iter().zip(bucket_rates(&limits));
        for (limit, (old, _)) in state.each.iter_mut().zip(changes).filter(|(_, (old, new))| old != new) {
            limit.changed_in = generation;
            limit.largest = 0;
            if old.is_none() {
                limit.imposed_in = generation;
            }
        }
        state.limits = limits;
    }

    /// Sets the size of the buckets: for how long unused quota may be saved up.
    pub fn set_burst(&self, burst: Duration) {
        self.state.lock().burst = burst;
    }

    #[inline]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }

    /// Charges a command only if the cache holds usable tokens for it. This needs neither the lock nor the clock.
    #[inline]
    pub(crate) fn try_charge(&self, cache: &mut TokenCache, cost: Cost) -> bool {
        let owed = cost.tokens();
        let is_covered = |at: usize| {
            owed[at] == 0 || (owed[at] <= cache.tokens[at] && cache.usable_at[at] == Instant::ZERO)
        };
        if cache.generation != self.generation() || !(0..BUCKETS).all(is_covered) {
            return false;
        }
        cache.tokens.iter_mut().zip(owed).for_each(|(held, owed)| *held -= owed);
        true
    }

    /// Charges a command, which may then have to wait. It refills the cache if it must.
    pub(crate) fn charge(&self, cache: &mut TokenCache, owed: Tokens, now: Instant) -> Charge {
        if cache.generation != self.generation() {
            self.drop_stale_tokens(cache);
        }
        if owed.iter().zip(&cache.tokens).any(|(owed, held)| owed > held) {
            self.refill(cache, owed, now);
        }
        cache.tokens.iter_mut().zip(owed).for_each(|(held, owed)| *held -= owed);
        let starts = std::array::from_fn(|at| if owed[at] > 0 { cache.usable_at[at] } else { Instant::ZERO });
        Charge { generation: cache.generation, starts }
    }

    /// Brings a waiting command up to the limits that have changed since `old`. It pays only a limit that is
    /// new: a changed one has taken over what it owed.
    pub(crate) fn revise(&self, cache: &mut TokenCache, cost: Cost, old: Charge, now: Instant) -> Charge {
        let mut state = self.state.lock();
        let mut revised = Charge { generation: self.generation(), ..old };
        let mut owed = [0; BUCKETS];
        for (at, (limit, start)) in state.at(now).iter().zip(&mut revised.starts).enumerate() {
            if limit.imposed_in > old.generation {
                owed[at] = cost.tokens()[at];
                *start = Instant::ZERO;
            } else if limit.changed_in > old.generation && *start > now {
                *start = limit.bucket.map_or(Instant::ZERO, |bucket| bucket.empty_until());
            }
        }
        drop(state);
        for (start, new) in revised.starts.iter_mut().zip(self.charge(cache, owed, now).starts) {
            *start = new.max(*start);
        }
        revised
    }

    /// Takes `tokens` on debt, for an overdraft.
    pub(crate) fn borrow(&self, tokens: Tokens, now: Instant) {
        for (limit, tokens) in self.state.lock().at(now).iter_mut().zip(tokens) {
            if let Some(bucket) = &mut limit.bucket {
                limit.debt.borrow(tokens, bucket, now);
            }
        }
    }

    #[cold]
    fn drop_stale_tokens(&self, cache: &mut TokenCache) {
        let state = self.state.lock();
        for at in (0..BUCKETS).filter(|at| state.each[*at].changed_in > cache.generation) {
            cache.tokens[at] = 0;
            cache.usable_at[at] = Instant::ZERO;
        }
        cache.generation = self.generation();
    }

    fn refill(&self, cache: &mut TokenCache, owed: Tokens, now: Instant) {
        let mut state = self.state.lock();
        let burst = state.burst.max(MIN_BURST);
        for (at, limit) in state.at(now).iter_mut().enumerate() {
            let missing = owed[at].saturating_sub(cache.tokens[at]);
            match &mut limit.bucket {
                None => cache.tokens[at] = u64::MAX,
                Some(bucket) if missing > 0 => {
                    let is_largest = owed[at] >= limit.largest || limit.largest_until <= now;
                    let turn = if is_largest { 0 } else { limit.largest.min(bucket.tokens_in(LONGEST_TURN)) };
                    let batch = missing.max(bucket.tokens_in(BATCH)).max(turn);
                    bucket.take(limit.debt.add_surcharge(batch), now, burst);
                    let earned_at = bucket.empty_until();
                    if is_largest {
                        limit.largest = owed[at];
                        limit.largest_until = earned_at;
                    }
                    cache.tokens[at] += batch;
                    cache.usable_at[at] = if earned_at > now { earned_at } else { Instant::ZERO };
                }
                Some(_) => {}
            }
        }
    }
}
