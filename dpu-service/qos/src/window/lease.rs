//! One flow's part of a window. Runs on the flow's reactor.
//!
//! While the window has room to spare, the flow uses its part again and again without the lock. Once
//! others wait, what completes goes back, in one batch for each turn of the reactor.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};

use crate::arbiter::{Customer, Want};
use crate::line::{Line, Ticket};
use crate::share::Amount;
use crate::{Member, Pool, SLICE_BYTES};

/// How long a flow keeps a part that it is not using.
const LINGER: Duration = Duration::from_micros(100);
/// A back end that completes nothing for this long must not keep the pool's others out of the window.
const STALL: Duration = Duration::from_millis(100);

pub(crate) struct WindowLease {
    pool: Arc<Pool>,
    customer: Customer,
    line: Line<Amount>,
    /// Ours, and not in use.
    spare: Cell<u64>,
    in_flight: Cell<u64>,
    /// In flight too, but given back in a stall.
    written_off: Cell<u64>,
    has_moved: Cell<bool>,
    is_served: Cell<bool>,
}

impl WindowLease {
    pub fn new(reactor: &Reactor, pool: Arc<Pool>, member: Member) -> Rc<Self> {
        Rc::new(Self {
            pool,
            customer: Customer::new(reactor, member),
            line: Line::default(),
            spare: Cell::new(0),
            in_flight: Cell::new(0),
            written_off: Cell::new(0),
            has_moved: Cell::new(false),
            is_served: Cell::new(false),
        })
    }

    /// Takes room for `piece`: at once, or when the ticket passes.
    pub fn enter(self: &Rc<Self>, piece: Amount) -> Option<Ticket<'_, Amount>> {
        if self.line.is_empty() {
            if !self.pool.window.is_short() && self.spend(piece) {
                return None;
            }
            match self.is_served.replace(true) {
                true => self.customer.nudge(),
                false => self.customer.reactor.spawn(self.clone().serve()),
            }
        }
        Some(self.line.join(piece))
    }

    pub fn leave(&self, bytes: u64) {
        let forgiven = bytes.min(self.written_off.get());
        self.written_off.set(self.written_off.get() - forgiven);
        self.in_flight.set(self.in_flight.get() - (bytes - forgiven));
        let had_spare = self.spare.replace(self.spare.get() + bytes - forgiven) > 0;
        self.has_moved.set(true);
        if !had_spare || !self.line.is_empty() || self.pool.window.is_short() {
            self.customer.nudge();
        }
    }

    fn spend(&self, piece: Amount) -> bool {
        let Some(left) = self.spare.get().checked_sub(piece.bytes) else { return false };
        self.spare.set(left);
        self.in_flight.set(self.in_flight.get() + piece.bytes);
        true
    }

    fn pass_all_covered(&self) {
        while self.line.front().is_some_and(|piece| self.spend(piece)) {
            self.line.pass_front();
        }
    }

    /// The first piece in line, and those behind it that make no more than a slice together.
    fn next_batch(&self) -> Amount {
        self.line.gather(Amount::default(), |sum, piece| {
            Some(sum + piece).filter(|more| sum.bytes == 0 || more.bytes <= SLICE_BYTES as u64)
        })
    }

    async fn serve(self: Rc<Self>) {
        let (window, reactor) = (&self.pool.window, &self.customer.reactor);
        let (mut last_moved, mut was_idle_since) = (reactor.now(), None);
        loop {
            let now = reactor.now();
            let granted = self.customer.collect().bytes;
            let mut surplus = if window.is_short() { self.spare.take() } else { 0 };
            self.spare.set(self.spare.get() + granted);
            if self.has_moved.take() || self.in_flight.get() + self.written_off.get() == 0 {
                last_moved = now;
            }
            let is_stalled = now - last_moved >= STALL;
            if is_stalled {
                self.written_off.set(self.written_off.get() + self.in_flight.get());
                surplus += self.in_flight.take();
            } else {
                self.pass_all_covered();
            }
            let has_lingered = was_idle_since.is_some_and(|since| now - since >= LINGER);
            if has_lingered || window.is_short() || !self.line.is_empty() {
                surplus += self.spare.take();
            }
            was_idle_since = (self.spare.get() > 0).then(|| was_idle_since.unwrap_or(now));

            if !self.line.is_empty() && !self.customer.is_asking() && !is_stalled {
                let want = Want { need: self.next_batch(), held: Amount::default() };
                self.customer.ask(window, want, |window| window.give_back(surplus, now));
            } else if surplus > 0 {
                window.update(now, |window| window.give_back(surplus, now));
            }
            let holds = self.spare.get() + self.in_flight.get() + self.written_off.get() > 0;
            if !holds && self.line.is_empty() && !self.customer.is_asking() {
                return self.is_served.set(false);
            }
            let deadline = match was_idle_since {
                Some(since) => since + LINGER,
                None if self.in_flight.get() > 0 => last_moved + STALL,
                None => Instant::NEVER,
            };
            self.customer.wait(window, deadline).await;
        }
    }
}
