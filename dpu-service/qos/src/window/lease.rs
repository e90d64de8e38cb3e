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
/// A flow that completes nothing for this long has stalled. What it has in flight is written off, so that
/// it keeps nobody out of the window. Until something completes, the flow takes no room: after each such
/// span some pieces pass without, twice as many each time. So a piece that hangs holds up no others, and
/// none is said to be throttled for long when all hang.
const STALL: Duration = Duration::from_millis(100);

pub(crate) struct WindowLease {
    pool: Arc<Pool>,
    customer: Customer,
    line: Line<Amount>,
    /// Ours, and not in use.
    spare: Cell<u64>,
    in_flight: Cell<u64>,
    /// The pieces whose numbers in the line were lower hold no room.
    written_off_before: Cell<u64>,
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
            written_off_before: Cell::new(0),
            has_moved: Cell::new(false),
            is_served: Cell::new(false),
        })
    }

    /// Takes room for `piece` when the ticket passes, which may be at once.
    pub fn enter(self: &Rc<Self>, piece: Amount) -> Ticket<'_, Amount> {
        let (is_first, ticket) = (self.line.is_empty(), self.line.join(piece));
        if is_first {
            if !self.pool.window.is_short() && self.spend(piece) {
                self.line.pass_front();
            } else if self.is_served.replace(true) {
                self.customer.nudge();
            } else {
                self.customer.reactor.spawn(self.clone().serve());
            }
        }
        ticket
    }

    /// Gives back the room of a piece, if its ticket has passed.
    pub fn leave(&self, ticket: &Ticket<'_, Amount>, bytes: u64) {
        if !ticket.has_passed() {
            return;
        }
        let bytes = if ticket.number() < self.written_off_before.get() { 0 } else { bytes };
        self.in_flight.set(self.in_flight.get() - bytes);
        let had_spare = self.spare.replace(self.spare.get() + bytes) > 0;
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
        // In a stall, how many pieces may pass next.
        let mut trials = None;
        loop {
            let now = reactor.now();
            let granted = self.customer.collect().bytes;
            let mut surplus = if window.is_short() { self.spare.take() } else { 0 };
            self.spare.set(self.spare.get() + granted);
            if self.has_moved.take() || (self.in_flight.get() == 0 && trials.is_none()) {
                (last_moved, trials) = (now, None);
            }
            if now - last_moved >= STALL && (self.in_flight.get() > 0 || !self.line.is_empty()) {
                let count: usize = trials.unwrap_or(1);
                (0..count).take_while(|_| !self.line.is_empty()).for_each(|_| self.line.pass_front());
                (last_moved, trials) = (now, Some(if self.line.is_empty() { count } else { 2 * count }));
                self.written_off_before.set(self.line.front_number());
                surplus += self.in_flight.take();
            }
            let is_stalled = trials.is_some();
            if !is_stalled {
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
            let holds = self.spare.get() + self.in_flight.get() > 0 || is_stalled;
            if !holds && self.line.is_empty() && !self.customer.is_asking() {
                return self.is_served.set(false);
            }
            let deadline = match was_idle_since {
                Some(since) => since + LINGER,
                None if self.in_flight.get() > 0 || (is_stalled && !self.line.is_empty()) => {
                    last_moved + STALL
                }
                None => Instant::NEVER,
            };
            self.customer.wait(window, deadline).await;
        }
    }
}
