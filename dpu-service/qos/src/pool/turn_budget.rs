//! The fifth stage: bounds the copying and ciphering that lower classes start in one turn of a reactor, while a
//! latency tenant uses that reactor or their pool. It runs on that reactor's thread.
//!
//! Work that has to wait goes by weighted fair queueing, so a long backlog holds up only its own queue.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};

use super::fair_queue::{FairQueue, Member};
use crate::cost::Amount;
use crate::wait_queue::{Ticket, WaitQueue};

/// A turn starts no more work once it has started this much.
pub const TURN_BYTES: usize = 32 << 10;
/// A command costs about as much as a block, however short it is.
const MIN_BYTES: usize = 4096;

/// Work of one tenant that passes in order.
pub(crate) struct TurnQueue {
    member: Member,
    waiting: WaitQueue<usize>,
    /// Whether the fair queue has it, which is so at least while work waits in it.
    is_queued: Cell<bool>,
}

impl TurnQueue {
    pub fn new(member: Member) -> Rc<Self> {
        Rc::new(Self { member, waiting: WaitQueue::default(), is_queued: Cell::new(false) })
    }
}

#[derive(Default)]
pub(crate) struct TurnBudget {
    /// Until when a latency tenant counts as present on this reactor.
    enforced_until: Cell<Option<Instant>>,
    fair_queue: RefCell<FairQueue<Rc<TurnQueue>>>,
    spent_bytes: Cell<usize>,
    has_task: Cell<bool>,
}

impl TurnBudget {
    #[inline]
    pub fn is_enforced(&self) -> bool {
        self.enforced_until.get().is_some()
    }

    pub fn enforce_until(&self, until: Instant) {
        self.enforced_until.set(Some(until));
    }

    pub fn expire(&self, now: Instant) {
        self.enforced_until.update(|until| until.filter(|until| now < *until));
    }

    /// Books work on `len_bytes`: for this turn, or for that in which the ticket passes.
    pub fn enter<'a>(
        self: &Rc<Self>,
        reactor: &Reactor,
        queue: &'a Rc<TurnQueue>,
        len_bytes: usize,
    ) -> Option<Ticket<'a, usize>> {
        let len_bytes = len_bytes.max(MIN_BYTES);
        if !self.has_task.get() {
            if self.spent_bytes.get() < TURN_BYTES {
                self.spent_bytes.update(|spent| spent + len_bytes);
                return None;
            }
            self.has_task.set(true);
            reactor.spawn(self.clone().serve(reactor.clone()));
        }
        if !queue.is_queued.replace(true) {
            self.fair_queue.borrow_mut().push(queue.member, queue.clone(), reactor.now());
        }
        Some(queue.waiting.join(len_bytes))
    }

    /// Lets one turn's work pass, and says whether more is waiting.
    fn turn(&self, now: Instant) -> bool {
        let mut fair_queue = self.fair_queue.borrow_mut();
        self.spent_bytes.set(0);
        while let Some((pick, queue)) = fair_queue.pick(now) {
            if self.spent_bytes.get() >= TURN_BYTES {
                return true;
            }
            let len_bytes = queue.waiting.front().unwrap_or(0);
            queue.waiting.pass_front();
            self.spent_bytes.update(|spent| spent + len_bytes);
            // At a byte a microsecond, a tenant that was absent may catch up on about one turn.
            let queue =
                fair_queue.serve(pick, Amount::default(), Duration::from_micros(len_bytes as u64), now);
            match queue.waiting.is_empty() {
                true => queue.is_queued.set(false),
                false => fair_queue.push(queue.member, queue, now),
            }
        }
        false
    }

    async fn serve(self: Rc<Self>, reactor: Reactor) {
        while self.turn(reactor.now()) {
            reactor.yield_now().await;
        }
        self.has_task.set(false);
    }
}
