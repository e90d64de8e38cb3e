//! One flow's part of its pool's congestion window, and the chunks that wait for more. It runs on the flow's reactor.
//!
//! While the window has room to spare, the flow uses its part again and again without the lock. Once
//! others wait, what completes goes back, in one batch for each turn of the reactor.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};

use crate::cost::Amount;
use crate::pool::arbiter::{Arbiter, Request, Waiter};
use crate::pool::window::Window;
use crate::pool::{Member, Pool};
use crate::wait_queue::{Ticket, WaitQueue};

/// Staged writes get room for so many bytes at a time, which is what a page of GCM's tags covers. Chunks that
/// entered the cipher one by one would each store that page again.
const STAGED_BYTES: u64 = 256 << 10;
/// How long a flow keeps room that it is not using.
const LINGER: Duration = Duration::from_micros(100);
/// A flow that completes nothing for this long has stalled. What it has in flight stops counting, so that
/// it keeps nobody out of the window. Until something completes, the flow takes no room: after each such
/// span some chunks pass without, twice as many each time. So a chunk that hangs holds up no others, and
/// none is said to be throttled for long when all hang.
const STALL: Duration = Duration::from_millis(100);

/// What takes the room, and in which window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    /// Chunks that go to the back end as they are, in the congestion window.
    Direct,
    /// Chunks that go into a cipher whose calls are at the level below, in the same window.
    Staged,
    /// Those calls, in the back-end window.
    BackEnd,
}

pub(super) struct WindowCredit {
    pool: Arc<Pool>,
    level: Level,
    waiter: Waiter,
    waiting: WaitQueue<Amount>,
    /// The bytes of the window that the flow holds: those that are not in use, and those that are.
    spare: Cell<u64>,
    in_flight: Cell<u64>,
    /// Chunks with lower numbers in the queue were in flight at a stall, and hold no room.
    counts_from: Cell<u64>,
    /// Whether a chunk has completed since the task last looked.
    has_progressed: Cell<bool>,
    has_task: Cell<bool>,
}

impl WindowCredit {
    pub fn new(reactor: &Reactor, pool: Arc<Pool>, member: Member, level: Level) -> Rc<Self> {
        Rc::new(Self {
            pool,
            level,
            waiter: Waiter::new(reactor, member),
            waiting: WaitQueue::default(),
            spare: Cell::new(0),
            in_flight: Cell::new(0),
            counts_from: Cell::new(0),
            has_progressed: Cell::new(false),
            has_task: Cell::new(false),
        })
    }

    fn window(&self) -> &Arbiter<Window> {
        if self.level == Level::BackEnd { &self.pool.back_end_window } else { &self.pool.window }
    }

    /// Takes room for `chunk` when the ticket passes, which may be at once.
    pub fn enter(self: &Rc<Self>, chunk: Amount) -> Ticket<'_, Amount> {
        let is_first = self.waiting.is_empty();
        let ticket = self.waiting.join(chunk);
        if is_first {
            if !self.window().is_contended() && self.spend(chunk) {
                self.waiting.pass_front();
            } else if self.has_task.replace(true) {
                self.waiter.wake();
            } else {
                self.waiter.reactor.spawn(self.clone().serve());
            }
        }
        ticket
    }

    /// Gives back the room of a chunk, if its ticket has passed.
    pub fn leave(&self, ticket: &Ticket<'_, Amount>, bytes: u64) {
        if !ticket.has_passed() {
            return;
        }
        let bytes = if ticket.number < self.counts_from.get() { 0 } else { bytes };
        self.in_flight.update(|in_flight| in_flight - bytes);
        let had_spare = self.spare.replace(self.spare.get() + bytes) > 0;
        self.has_progressed.set(true);
        if !had_spare || !self.waiting.is_empty() || self.window().is_contended() {
            self.waiter.wake();
        }
    }

    fn spend(&self, chunk: Amount) -> bool {
        let Some(left) = self.spare.get().checked_sub(chunk.bytes) else { return false };
        self.spare.set(left);
        self.in_flight.update(|in_flight| in_flight + chunk.bytes);
        true
    }

    /// Asks for the first call in the queue, and for those behind it that make no more than a batch together.
    fn next_request(&self) -> Request {
        let most_bytes =
            if self.level == Level::Staged { STAGED_BYTES } else { self.pool.chunk_bytes() as u64 };
        let need = self.waiting.fold_while(Amount::default(), |sum, chunk| {
            Some(sum + chunk).filter(|more| sum.bytes == 0 || more.bytes <= most_bytes)
        });
        Request { need, held: Amount::default(), is_staged: self.level == Level::Staged }
    }

    /// Lets `count` chunks pass without room. Returns how many may pass the next time.
    fn pass_stalled(&self, count: usize) -> usize {
        for _ in 0..count {
            self.waiting.pass_front();
        }
        self.counts_from.set(self.waiting.front_number());
        if self.waiting.is_empty() { count } else { 2 * count }
    }

    /// Trades room with the window, for as long as the flow holds or wants any.
    async fn serve(self: Rc<Self>) {
        let window = self.window();
        let mut last_progress = self.waiter.reactor.now();
        let mut spare_since = None;
        // During a stall, how many chunks may pass next.
        let mut stall = None;
        loop {
            let now = self.waiter.reactor.now();
            let granted = self.waiter.collect().bytes;
            let mut surplus = if window.is_contended() { self.spare.take() } else { 0 };
            self.spare.update(|spare| spare + granted);

            if self.has_progressed.take() || (self.in_flight.get() == 0 && stall.is_none()) {
                last_progress = now;
                stall = None;
            } else if now - last_progress >= STALL && (self.in_flight.get() > 0 || !self.waiting.is_empty()) {
                last_progress = now;
                stall = Some(self.pass_stalled(stall.unwrap_or(1)));
                surplus += self.in_flight.take();
            }
            if stall.is_none() {
                self.waiting.pass_while(|chunk| self.spend(chunk));
            }

            let is_waiting = !self.waiting.is_empty();
            if is_waiting || window.is_contended() || spare_since.is_some_and(|since| now - since >= LINGER) {
                surplus += self.spare.take();
            }
            spare_since = (self.spare.get() > 0).then(|| spare_since.unwrap_or(now));
            let give_back = |window: &mut Window| window.give_back(surplus, self.level == Level::Staged, now);
            if is_waiting && !self.waiter.has_request() && stall.is_none() {
                self.waiter.request(window, self.next_request(), give_back);
            } else if surplus > 0 {
                window.update(now, give_back);
            }

            let holds_room = self.spare.get() + self.in_flight.get() > 0;
            if !holds_room && !is_waiting && stall.is_none() && !self.waiter.has_request() {
                return self.has_task.set(false);
            }
            let deadline = match spare_since {
                Some(since) => since + LINGER,
                None if holds_room || (stall.is_some() && is_waiting) => last_progress + STALL,
                None => Instant::NEVER,
            };
            self.waiter.wait(window, deadline).await;
        }
    }
}
