//! Bounds the copying and ciphering that lower classes start in one turn of a reactor, while a latency
//! tenant uses that reactor or their pool. Runs on its thread.
//!
//! Work that has to wait goes by class and weight, so a long backlog holds up only its own lane.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};

use crate::Member;
use crate::fair::FairQueue;
use crate::line::{Line, Ticket};
use crate::pool::PRESENCE;
use crate::share::Amount;

/// A turn starts no more work once it has started this much.
pub const TURN_BYTES: usize = 32 << 10;
/// A command costs about as much as a block, however short it is.
const MIN_BYTES: usize = 4096;

/// Work of one tenant that passes in order.
pub(crate) struct Lane {
    member: Member,
    line: Line<usize>,
    /// Whether the turnstile's queue has it, which is so at least while its line is not empty.
    is_queued: Cell<bool>,
}

impl Lane {
    pub fn new(member: Member) -> Rc<Self> {
        Rc::new(Self { member, line: Line::default(), is_queued: Cell::new(false) })
    }
}

#[derive(Default)]
pub(crate) struct Turnstile {
    /// Until when a latency tenant counts as present.
    engaged_until: Cell<Option<Instant>>,
    queue: RefCell<FairQueue<Rc<Lane>>>,
    spent: Cell<usize>,
    is_served: Cell<bool>,
}

impl Turnstile {
    pub fn is_engaged(&self) -> bool {
        self.engaged_until.get().is_some()
    }

    pub fn note(&self, is_latency: bool, now: Instant) {
        let until = if is_latency { Some(now + PRESENCE) } else { self.engaged_until.get() };
        self.engaged_until.set(until.filter(|until| now < *until));
    }

    /// Books work on `len_bytes`: for this turn, or for that in which the ticket passes.
    pub fn enter<'a>(
        self: &Rc<Self>,
        reactor: &Reactor,
        lane: &'a Rc<Lane>,
        len_bytes: usize,
    ) -> Option<Ticket<'a, usize>> {
        let len_bytes = len_bytes.max(MIN_BYTES);
        if !self.is_served.get() {
            if self.spent.get() < TURN_BYTES {
                self.spent.set(self.spent.get() + len_bytes);
                return None;
            }
            self.is_served.set(true);
            reactor.spawn(self.clone().serve(reactor.clone()));
        }
        if !lane.is_queued.replace(true) {
            self.queue.borrow_mut().push(lane.member, lane.clone(), reactor.now());
        }
        Some(lane.line.join(len_bytes))
    }

    /// Lets one turn's work pass, and says whether more is waiting.
    fn turn(&self, now: Instant) -> bool {
        let mut queue = self.queue.borrow_mut();
        self.spent.set(0);
        while let Some((pick, lane)) = queue.pick(now) {
            if self.spent.get() >= TURN_BYTES {
                return true;
            }
            let len_bytes = lane.line.front().inspect(|_| lane.line.pass_front()).unwrap_or(0);
            self.spent.set(self.spent.get() + len_bytes);
            // At a byte a microsecond, a tenant that was absent may catch up on about one turn.
            let lane = queue.serve(pick, Amount::default(), Duration::from_micros(len_bytes as u64), now);
            match lane.line.is_empty() {
                true => lane.is_queued.set(false),
                false => queue.push(lane.member, lane, now),
            }
        }
        false
    }

    async fn serve(self: Rc<Self>, reactor: Reactor) {
        while self.turn(reactor.now()) {
            reactor.yield_now().await;
        }
        self.is_served.set(false);
    }
}
