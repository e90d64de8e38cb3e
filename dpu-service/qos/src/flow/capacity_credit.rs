//! One flow's part of its pool's capacity: the tokens that it has been granted, and the commands that wait for more.
//! It runs on the flow's reactor.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use forebay_reactor::{Instant, Reactor};

use crate::cost::Amount;
use crate::pool::arbiter::{Request, Waiter};
use crate::pool::{Member, Pool};
use crate::wait_queue::{Ticket, WaitQueue};

pub(super) struct CapacityCredit {
    pool: Arc<Pool>,
    waiter: Waiter,
    waiting: WaitQueue<Amount>,
    credit: Cell<Amount>,
    /// That of the capacity under which the credit was granted.
    generation: Cell<u64>,
    has_task: Cell<bool>,
}

impl CapacityCredit {
    pub fn new(reactor: &Reactor, pool: Arc<Pool>, member: Member) -> Rc<Self> {
        Rc::new(Self {
            pool,
            waiter: Waiter::new(reactor, member),
            waiting: WaitQueue::default(),
            credit: Cell::default(),
            generation: Cell::new(0),
            has_task: Cell::new(false),
        })
    }

    /// Pays for a command if none is ahead of it and the credit covers it.
    #[inline]
    pub fn try_pay(&self, cost: Amount) -> bool {
        !self.has_task.get() && self.spend(cost)
    }

    /// Pays for a command that [`Self::try_pay`] has just refused: at once, or when its ticket passes.
    pub fn pay(self: &Rc<Self>, cost: Amount) -> Option<Ticket<'_, Amount>> {
        if !self.has_task.get() {
            self.request(cost);
            self.collect();
            if !self.waiter.has_request() && self.spend(cost) {
                return None;
            }
            self.has_task.set(true);
            self.waiter.reactor.spawn(self.clone().serve());
        }
        Some(self.waiting.join(cost))
    }

    #[inline]
    fn spend(&self, cost: Amount) -> bool {
        let generation = self.pool.generation();
        if self.generation.replace(generation) != generation {
            self.credit.set(Amount::default());
        }
        let Some(left) = self.credit.get().checked_sub(cost) else { return false };
        self.credit.set(left);
        true
    }

    fn request(&self, need: Amount) {
        self.waiter.request(
            &self.pool.capacity,
            Request { need, held: self.credit.get(), is_staged: false },
            |_| {},
        );
    }

    fn collect(&self) {
        self.credit.update(|credit| credit + self.waiter.collect());
    }

    async fn serve(self: Rc<Self>) {
        loop {
            self.collect();
            self.waiting.pass_while(|cost| self.spend(cost));
            if !self.waiter.has_request() {
                let Some(cost) = self.waiting.front() else { break };
                self.request(cost);
            }
            self.waiter.wait(&self.pool.capacity, Instant::NEVER).await;
        }
        self.has_task.set(false);
    }
}
