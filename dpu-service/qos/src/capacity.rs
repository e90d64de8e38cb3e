//! A pool's capacity: the rates that all reactors share, and one flow's lease of them.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};

use crate::arbiter::{Customer, Supply, Want};
use crate::budget::LEASE;
use crate::fair::Pick;
use crate::line::{Line, Ticket};
use crate::meter::Meter;
use crate::share::Amount;
use crate::{Class, Member, Pool, Rates};

/// Unused capacity that carries over, so that a late timer loses none.
const BURST: Duration = Duration::from_millis(4);
/// How far a reservation may draw ahead of the capacity. The latency class may go twice as far.
const ADVANCE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Capacity {
    pub rates: Rates,
    /// For operations and for bytes.
    meters: [Option<Meter>; 2],
    /// The span of the last grant outside the latency class. Nobody urgent should sit it out.
    last_span: Duration,
}

impl Capacity {
    /// A changed rate grants no fresh burst.
    pub fn set_rates(&mut self, rates: Rates) {
        for (meter, rate) in self.meters.iter_mut().zip([rates.iops, rates.bandwidth]) {
            *meter =
                rate.map(|rate| meter.map_or(Meter::new(rate), |old| old.with_rate(rate, old.paid_at())));
        }
        self.rates = rates;
        self.last_span = Duration::ZERO;
    }
}

impl Supply for Capacity {
    fn ready_at(&mut self, _: Want, pick: &Pick, _: Instant) -> Instant {
        let steps = if pick.class == Class::Latency { 2 } else { pick.reserved_since.is_some().into() };
        let paid_at = self.meters.iter().flatten().map(Meter::paid_at).max().unwrap_or_default();
        Instant::ZERO + (paid_at - Instant::ZERO).saturating_sub((ADVANCE + self.last_span) * steps)
    }

    fn take(&mut self, Want { need, held }: Want, pick: &Pick, now: Instant) -> (Amount, Duration) {
        let each = self.rates.span_of(need).unwrap_or(LEASE);
        let count = (LEASE.as_nanos() / each.as_nanos().max(1)).max(1) as u64;
        let amount = Amount {
            ops: (count * need.ops).saturating_sub(held.ops),
            bytes: (count * need.bytes).saturating_sub(held.bytes),
        };
        for (meter, tokens) in self.meters.iter_mut().zip([amount.ops, amount.bytes]) {
            meter.iter_mut().for_each(|meter| meter.sell(tokens, now, BURST));
        }
        let span = self.rates.span_of(amount).unwrap_or_default();
        if pick.class != Class::Latency {
            self.last_span = span;
        }
        (amount, span)
    }
}

/// Runs on one reactor.
pub(crate) struct CapacityLease {
    pool: Arc<Pool>,
    customer: Customer,
    line: Line<Amount>,
    held: Cell<Amount>,
    /// Of the capacity under which `held` was granted.
    generation: Cell<u64>,
    is_served: Cell<bool>,
}

impl CapacityLease {
    pub fn new(reactor: &Reactor, pool: Arc<Pool>, member: Member) -> Rc<Self> {
        Rc::new(Self {
            pool,
            customer: Customer::new(reactor, member),
            line: Line::default(),
            held: Cell::default(),
            generation: Cell::new(0),
            is_served: Cell::new(false),
        })
    }

    /// Pays for a command if nobody is ahead of it and the lease covers it.
    pub fn try_pay(&self, cost: Amount) -> bool {
        !self.is_served.get() && self.spend(cost)
    }

    /// Pays for a command that [`Self::try_pay`] has just refused: at once, or when its ticket passes.
    pub fn pay(self: &Rc<Self>, cost: Amount) -> Option<Ticket<'_, Amount>> {
        if !self.is_served.get() {
            self.ask(cost);
            self.collect();
            if !self.customer.is_asking() && self.spend(cost) {
                return None;
            }
            self.is_served.set(true);
            self.customer.reactor.spawn(self.clone().serve());
        }
        Some(self.line.join(cost))
    }

    fn spend(&self, cost: Amount) -> bool {
        let generation = self.pool.generation();
        if self.generation.replace(generation) != generation {
            self.held.take();
        }
        self.held.get().checked_sub(cost).map(|left| self.held.set(left)).is_some()
    }

    fn ask(&self, need: Amount) {
        self.customer.ask(&self.pool.capacity, Want { need, held: self.held.get() }, |_| {});
    }

    fn collect(&self) {
        self.held.set(self.held.get() + self.customer.collect());
    }

    async fn serve(self: Rc<Self>) {
        loop {
            self.collect();
            while self.line.front().is_some_and(|cost| self.spend(cost)) {
                self.line.pass_front();
            }
            if !self.customer.is_asking() {
                let Some(cost) = self.line.front() else { break };
                self.ask(cost);
            }
            self.customer.wait(&self.pool.capacity, Instant::NEVER).await;
        }
        self.is_served.set(false);
    }
}
