//! Bounds the copying and ciphering that lower classes start in one turn of a reactor, while a latency
//! tenant uses that reactor or their pool. Runs on its thread.

use std::cell::Cell;
use std::rc::Rc;

use forebay_reactor::{Instant, Reactor};

use crate::line::{Line, Ticket};
use crate::pool::PRESENCE;

/// A turn starts no more work once it has started this much.
pub const TURN_BYTES: usize = 32 << 10;
/// A command costs about as much as a block, however short it is.
const MIN_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Turnstile {
    /// Until when a latency tenant counts as present.
    engaged_until: Cell<Option<Instant>>,
    line: Line<usize>,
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
    pub fn enter(self: &Rc<Self>, reactor: &Reactor, len_bytes: usize) -> Option<Ticket<'_, usize>> {
        if self.line.is_empty() && self.spend(len_bytes) {
            return None;
        }
        if !self.is_served.replace(true) {
            reactor.spawn(self.clone().serve(reactor.clone()));
        }
        Some(self.line.join(len_bytes))
    }

    fn spend(&self, len_bytes: usize) -> bool {
        let has_room = self.spent.get() < TURN_BYTES;
        if has_room {
            self.spent.set(self.spent.get() + len_bytes.max(MIN_BYTES));
        }
        has_room
    }

    async fn serve(self: Rc<Self>, reactor: Reactor) {
        loop {
            self.spent.set(0);
            while self.line.front().is_some_and(|len_bytes| self.spend(len_bytes)) {
                self.line.pass_front();
            }
            if self.line.is_empty() {
                return self.is_served.set(false);
            }
            reactor.yield_now().await;
        }
    }
}
