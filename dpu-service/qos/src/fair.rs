//! Decides whose turn it is: reservations that are due, then classes by their shares, then the tenants
//! of that class by weight. It takes the time as an argument.
//!
//! Classes and tenants each carry a tag, which advances by their service over their weight, and the
//! lowest tag goes next. Reserved service advances no tag, so weights divide only what is left.

use std::collections::VecDeque;
use std::time::Duration;

use forebay_reactor::Instant;

use crate::share::Amount;
use crate::{Class, Member, Rates};

/// How classes that all wait divide the service. This is the bound on starvation.
const CLASS_WEIGHTS: [u32; 3] = [16, 4, 1];
/// How far the tag of a class that was absent may lag. Higher classes lag more, and so come back first.
const CLASS_LAGS: [Duration; 3] =
    [Duration::from_millis(2), Duration::from_millis(1), Duration::from_micros(500)];
/// The service that a tenant may catch up on. It is absent for a moment after each grant, or while its
/// reactor is held up, and must not lose its share by that.
const TENANT_LAG: Duration = Duration::from_millis(40);
/// The same for a reservation.
const RESERVE_LAG: Duration = Duration::from_millis(50);
/// Reservations get at most this many times the service of the others who wait, however much they have
/// booked and however little the back ends deliver.
const RESERVE_WEIGHT: u32 = 32;
/// An account that has been idle for this long has no credit that a new one lacks.
const FORGET_AFTER: Duration = Duration::from_secs(1);

/// Nanoseconds of service for each unit of weight, with 16 bits of fraction.
type Tag = u128;

fn tag_of(span: Duration, weight: u32) -> Tag {
    (span.as_nanos() << 16) / u128::from(weight)
}

struct Account<T> {
    member: Member,
    tag: Tag,
    /// What its reservation holds of this pool.
    reserve: Rates,
    /// When the reservation is next due.
    reserved_until: Instant,
    last_served: Instant,
    asks: VecDeque<T>,
}

#[derive(Clone, Copy, Default)]
struct Rank {
    tag: Tag,
    /// The highest tag at which one of its tenants was served.
    tenant_time: Tag,
}

#[derive(Clone, Copy)]
pub(crate) struct Pick {
    account: usize,
    pub class: Class,
    /// Since when its reservation has been due, if that is why it was picked.
    pub reserved_since: Option<Instant>,
    /// Whether reservations have had all the service for as long as they may.
    pub is_starved: bool,
    /// When another reservation falls due, which may change the pick.
    pub holds_until: Instant,
}

pub(crate) struct FairQueue<T> {
    accounts: Vec<Account<T>>,
    ranks: [Rank; 3],
    /// The highest tag at which a class was served.
    class_time: Tag,
    capacity: Rates,
    /// The service that reservations may still get before somebody else must, unless that is now.
    headway: Option<Duration>,
    next_sweep: Instant,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            accounts: Vec::new(),
            ranks: Default::default(),
            class_time: 0,
            capacity: Rates::default(),
            headway: Some(Duration::ZERO),
            next_sweep: Instant::ZERO,
        }
    }
}

impl<T> FairQueue<T> {
    /// Sets what reservations are parts of.
    pub fn set_capacity(&mut self, capacity: Rates) {
        self.capacity = capacity;
        self.accounts.iter_mut().for_each(|it| it.reserve = it.member.share.reserve.booked_in(capacity));
    }

    pub fn push(&mut self, member: Member, ask: T, now: Instant) {
        if now >= self.next_sweep {
            self.next_sweep = now + FORGET_AFTER;
            self.accounts.retain(|it| {
                !it.asks.is_empty() || now < it.last_served.max(it.reserved_until) + FORGET_AFTER
            });
        }
        let index = self.accounts.iter().position(|account| account.member.id == member.id);
        let index = index.unwrap_or_else(|| {
            let (reserve, asks) = (member.share.reserve.booked_in(self.capacity), VecDeque::new());
            self.accounts.push(Account {
                member,
                tag: 0,
                reserve,
                reserved_until: now,
                last_served: now,
                asks,
            });
            self.accounts.len() - 1
        });
        let (account, class) = (&mut self.accounts[index], member.share.class as usize);
        if account.member.share != member.share {
            (account.member, account.tag, account.reserved_until) = (member, 0, now);
            account.reserve = member.share.reserve.booked_in(self.capacity);
        }
        let rank = &mut self.ranks[class];
        rank.tag = rank.tag.max(self.class_time.saturating_sub(tag_of(CLASS_LAGS[class], 1)));
        let lag = tag_of(TENANT_LAG, member.share.weight.get());
        account.tag = account.tag.max(rank.tenant_time.saturating_sub(lag));
        account.asks.push_back(ask);
    }

    pub fn pick(&self, now: Instant) -> Option<(Pick, &T)> {
        let (mut due, mut holds_until) = (None, Instant::NEVER);
        let mut lowest = None;
        for (index, account) in self.accounts.iter().enumerate().filter(|(_, it)| !it.asks.is_empty()) {
            if account.reserve != Rates::default() {
                if account.reserved_until <= now {
                    let order = (account.reserved_until, index);
                    due = Some(due.unwrap_or(order).min(order));
                    continue;
                }
                holds_until = holds_until.min(account.reserved_until);
            }
            let class = account.member.share.class;
            let order = (self.ranks[class as usize].tag, class, account.tag, index);
            lowest = Some(lowest.unwrap_or(order).min(order));
        }
        let is_starved = self.headway.is_none() && lowest.is_some();
        let (reserved_since, index) = match due.filter(|_| !is_starved) {
            Some((since, index)) => (Some(since), index),
            None => (None, lowest?.3),
        };
        let account = &self.accounts[index];
        let class = account.member.share.class;
        Some((Pick { account: index, class, reserved_since, is_starved, holds_until }, account.asks.front()?))
    }

    /// Takes out the ask that was picked, which gets `amount` and so `span` of the resource's time.
    pub fn serve(&mut self, pick: Pick, amount: Amount, span: Duration, now: Instant) -> T {
        let (account, class) = (&mut self.accounts[pick.account], pick.class as usize);
        account.last_served = now;
        if let Some(since) = pick.reserved_since {
            let oldest = Instant::ZERO + (now - Instant::ZERO).saturating_sub(RESERVE_LAG);
            let reserved = account.reserve.span_of(amount).unwrap_or_default();
            self.headway = self.headway.and_then(|left| left.checked_sub(span));
            account.reserved_until = since.max(oldest) + reserved;
        } else {
            self.headway = Some(span * RESERVE_WEIGHT);
            let rank = &mut self.ranks[class];
            self.class_time = self.class_time.max(rank.tag);
            rank.tenant_time = rank.tenant_time.max(account.tag);
            rank.tag += tag_of(span, CLASS_WEIGHTS[class]);
            account.tag += tag_of(span, account.member.share.weight.get());
        }
        account.asks.pop_front().expect("only an account that asks is picked")
    }
}
