//! Weighted fair queueing, in two levels and with reserved rates. It takes the time as an argument.
//!
//! The next to be served is a tenant whose reserved rate is due, if there is one. Otherwise it is the class with the
//! lowest *virtual time*, and in it the tenant with the lowest. A virtual time advances by the service received
//! divided by the weight. Reserved service advances none, so weights divide only what is left. This is start-time
//! fair queueing, with the reservation tags of mClock.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_reactor::Instant;

use crate::cost::Amount;
use crate::terms::{Class, Rates, Share};

/// How classes that all wait divide the service. This is the bound on starvation.
const CLASS_WEIGHTS: [u32; 3] = [16, 4, 1];
/// How far the virtual time of a class that was absent may lag. Higher classes lag more, and so come back first.
const CLASS_LAGS: [Duration; 3] =
    [Duration::from_millis(2), Duration::from_millis(1), Duration::from_micros(500)];
/// The service that a tenant may catch up on. It is absent for a moment after each grant, or while its
/// reactor is held up, and must not lose its share by that.
const TENANT_LAG: Duration = Duration::from_millis(40);
/// The same for a reserved rate.
const RESERVE_LAG: Duration = Duration::from_millis(50);
/// Reserved rates get at most this many times the service of the others who wait, however much is
/// reserved and however little the back ends deliver.
const RESERVE_WEIGHT: u32 = 32;
/// An account that has been idle for this long has no credit that a new one lacks.
const FORGET_AFTER: Duration = Duration::from_secs(1);

/// Nanoseconds of service for each unit of weight, with 16 bits of fraction.
type VirtualTime = u128;

fn virtual_time(service: Duration, weight: u32) -> VirtualTime {
    (service.as_nanos() << 16) / u128::from(weight)
}

/// A tenant as pools know it. All flows that are made from copies of it have one account there.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    id: u64,
    pub share: Share,
}

impl Default for Member {
    fn default() -> Self {
        Self::new(Share::default())
    }
}

impl Member {
    pub fn new(share: Share) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), share }
    }

    /// Its reserved rates in a pool. Where it names one rate, it holds the same part of the other, and it
    /// holds nothing of a rate that the capacity lacks.
    fn reserve_in(&self, Rates { iops, bandwidth }: Rates) -> Rates {
        let same_part = |part: Option<NonZeroU64>, whole: Option<NonZeroU64>, of: Option<NonZeroU64>| {
            let rate = u128::from(part?.get()) * u128::from(of?.get()) / u128::from(whole?.get());
            NonZeroU64::new(rate.clamp(1, u64::MAX.into()) as u64)
        };
        let reserve = self.share.reserve;
        Rates {
            iops: iops.and(reserve.iops).or(same_part(reserve.bandwidth, bandwidth, iops)),
            bandwidth: bandwidth.and(reserve.bandwidth).or(same_part(reserve.iops, iops, bandwidth)),
        }
    }
}

struct Account<T> {
    member: Member,
    time: VirtualTime,
    reserve: Rates,
    /// When its reserved rate entitles it to more.
    reserve_due: Instant,
    last_served: Instant,
    requests: VecDeque<T>,
}

#[derive(Clone, Copy, Default)]
struct ClassState {
    time: VirtualTime,
    /// The highest virtual time at which one of its tenants was served.
    tenant_clock: VirtualTime,
}

/// Who is next, and why.
#[derive(Clone, Copy)]
pub(crate) struct Pick {
    account: usize,
    pub class: Class,
    /// Since when its reserved rate has been due, if that is why it was picked.
    pub reserved_since: Option<Instant>,
    /// Whether reserved rates have had all the service for as long as they may.
    pub is_starved: bool,
    /// When another reserved rate falls due, which may change the pick.
    pub holds_until: Instant,
}

pub(crate) struct FairQueue<T> {
    accounts: Vec<Account<T>>,
    classes: [ClassState; 3],
    /// The highest virtual time at which a class was served.
    class_clock: VirtualTime,
    capacity: Rates,
    /// The service that reserved rates may still get before somebody else must, unless that is now.
    reserve_budget: Option<Duration>,
    next_sweep: Instant,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            accounts: Vec::new(),
            classes: Default::default(),
            class_clock: 0,
            capacity: Rates::default(),
            reserve_budget: Some(Duration::ZERO),
            next_sweep: Instant::ZERO,
        }
    }
}

impl<T> FairQueue<T> {
    /// Sets what reserved rates are parts of.
    pub fn set_capacity(&mut self, capacity: Rates) {
        self.capacity = capacity;
        self.accounts.iter_mut().for_each(|account| account.reserve = account.member.reserve_in(capacity));
    }

    pub fn push(&mut self, member: Member, request: T, now: Instant) {
        if now >= self.next_sweep {
            self.next_sweep = now + FORGET_AFTER;
            self.accounts.retain(|it| {
                !it.requests.is_empty() || now < it.last_served.max(it.reserve_due) + FORGET_AFTER
            });
        }
        let capacity = self.capacity;
        let open = |requests| {
            let reserve = member.reserve_in(capacity);
            Account { member, time: 0, reserve, reserve_due: now, last_served: now, requests }
        };
        let index = self.accounts.iter().position(|account| account.member.id == member.id);
        let index = index.unwrap_or_else(|| {
            self.accounts.push(open(VecDeque::new()));
            self.accounts.len() - 1
        });
        let account = &mut self.accounts[index];
        if account.member.share != member.share {
            *account = open(std::mem::take(&mut account.requests));
        }
        let class = &mut self.classes[member.share.class as usize];
        let class_lag = virtual_time(CLASS_LAGS[member.share.class as usize], 1);
        class.time = class.time.max(self.class_clock.saturating_sub(class_lag));
        let tenant_lag = virtual_time(TENANT_LAG, member.share.weight.get());
        account.time = account.time.max(class.tenant_clock.saturating_sub(tenant_lag));
        account.requests.push_back(request);
    }

    pub fn pick(&self, now: Instant) -> Option<(Pick, &T)> {
        let mut holds_until = Instant::NEVER;
        let mut most_overdue = None;
        let mut lowest = None;
        for (index, account) in self.accounts.iter().enumerate().filter(|(_, it)| !it.requests.is_empty()) {
            if account.reserve != Rates::default() {
                if account.reserve_due <= now {
                    let order = (account.reserve_due, index);
                    most_overdue = Some(most_overdue.unwrap_or(order).min(order));
                    continue;
                }
                holds_until = holds_until.min(account.reserve_due);
            }
            let class = account.member.share.class;
            let order = (self.classes[class as usize].time, class, account.time, index);
            lowest = Some(lowest.unwrap_or(order).min(order));
        }
        let is_starved = self.reserve_budget.is_none() && lowest.is_some();
        let (reserved_since, account) = match most_overdue {
            Some((since, index)) if !is_starved => (Some(since), index),
            _ => (None, lowest?.3),
        };
        let Account { member, requests, .. } = &self.accounts[account];
        let pick = Pick { account, class: member.share.class, reserved_since, is_starved, holds_until };
        Some((pick, requests.front()?))
    }

    /// Takes out the request that was picked. It gets `amount`, which is so much `service` of the resource's time.
    pub fn serve(&mut self, pick: Pick, amount: Amount, service: Duration, now: Instant) -> T {
        let account = &mut self.accounts[pick.account];
        account.last_served = now;
        if let Some(since) = pick.reserved_since {
            self.reserve_budget = self.reserve_budget.and_then(|left| left.checked_sub(service));
            let reserved = amount.time_at(account.reserve).unwrap_or_default();
            account.reserve_due = since.max(now - RESERVE_LAG) + reserved;
        } else {
            self.reserve_budget = Some(service * RESERVE_WEIGHT);
            let class = &mut self.classes[pick.class as usize];
            self.class_clock = self.class_clock.max(class.time);
            class.tenant_clock = class.tenant_clock.max(account.time);
            class.time += virtual_time(service, CLASS_WEIGHTS[pick.class as usize]);
            account.time += virtual_time(service, account.member.share.weight.get());
        }
        account.requests.pop_front().expect("only an account with a request is picked")
    }
}
