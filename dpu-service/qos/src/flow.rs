//! One tenant's way into one pool from one reactor. Runs on that reactor's thread.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Op, Reactor};

use crate::capacity::CapacityLease;
use crate::line::{Ticket, Waiting};
use crate::share::Amount;
use crate::turnstile::{Lane, Turnstile};
use crate::window::WindowLease;
use crate::{Class, Gate, Member, Pool};

/// The most that lower classes hand to a cipher or back end at once while a latency tenant is present.
pub const SLICE_BYTES: usize = 32 << 10;

/// Where calls of one kind wait in order, for the window and then for the turnstile.
struct Track {
    window: Rc<WindowLease>,
    lane: Rc<Lane>,
}

pub struct Flow {
    reactor: Reactor,
    pool: Arc<Pool>,
    class: Class,
    waiting: Rc<Waiting>,
    capacity: Rc<CapacityLease>,
    transfers: Track,
    /// A clear takes its steps one after another. Among the transfers, each would wait out their whole backlog.
    clears: Track,
    turnstile: Rc<Turnstile>,
}

impl Flow {
    /// The commands that it holds back show in [`Gate::is_throttling`].
    pub fn new(gate: &Gate, pool: Arc<Pool>, member: Member) -> Self {
        let reactor = gate.reactor();
        let track =
            || Track { window: WindowLease::new(reactor, pool.clone(), member), lane: Lane::new(member) };
        Self {
            reactor: reactor.clone(),
            class: member.share.class,
            waiting: gate.waiting.clone(),
            capacity: CapacityLease::new(reactor, pool.clone(), member),
            transfers: track(),
            clears: track(),
            turnstile: pool.turnstile(reactor),
            pool,
        }
    }

    pub fn class(&self) -> Class {
        self.class
    }

    /// Waits until the pool's capacity allows a read or write, and returns how long that took. Dropping
    /// the future takes the command out of the line.
    pub async fn admit(&self, len_bytes: u64) -> Duration {
        let cost = Amount { ops: 1, bytes: len_bytes };
        if !self.pool.is_capped() || self.capacity.try_pay(cost) {
            return Duration::ZERO;
        }
        Op::new(async move {
            let Some(ticket) = self.capacity.pay(cost) else { return Duration::ZERO };
            let arrived = self.reactor.now();
            self.waiting.on(&ticket).await;
            self.reactor.now() - arrived
        })
        .await
    }

    /// Says that the tenant has a command. Only a sample of its commands need do so, but every one that
    /// finds it [`Self::is_unnoticed`].
    pub fn note(&self, now: Instant) {
        self.pool.note(self.class, now);
        self.turnstile.note(self.class == Class::Latency, now);
    }

    /// Finds out whether higher classes are still present, for work that tells the window nothing of its own.
    pub fn look_around(&self, now: Instant) {
        self.pool.note(Class::Bulk, now);
        self.turnstile.note(false, now);
    }

    /// Whether lower classes have yet to learn that this one is present.
    pub fn is_unnoticed(&self) -> bool {
        self.class < self.pool.top() || (self.class == Class::Latency && !self.turnstile.is_engaged())
    }

    /// Reports that the back end had a sampled command from `started` until `now`.
    pub fn observe(&self, started: Instant, now: Instant) {
        self.pool.observe(self.class, started, now);
    }

    /// Whether the pool has no say in a command: it has no capacity, and no class to tell or to yield to.
    pub fn is_free(&self) -> bool {
        !self.pool.is_capped() && !self.is_unnoticed() && !self.must_yield()
    }

    /// Whether each call to the back end needs a [`Self::piece`].
    pub fn must_yield(&self) -> bool {
        self.class > self.pool.top() || self.must_slice()
    }

    /// Whether those calls must keep within [`SLICE_BYTES`], and work on the reactor needs a
    /// [`Self::pace`]. That goes for all reactors of a latency tenant's pool: one that is away for a long
    /// copy leaves its part of the window unused, and then sends all of it at once.
    pub fn must_slice(&self) -> bool {
        self.class != Class::Latency && (self.turnstile.is_engaged() || self.pool.top() == Class::Latency)
    }

    /// Waits for a turn of the reactor that has time for work on `len_bytes`.
    pub fn pace(&self, len_bytes: usize) -> impl Future<Output = ()> {
        self.pace_on(&self.transfers, len_bytes)
    }

    /// Waits for leave to make one read or write at the back end. Keep it until the call has completed.
    pub fn piece(&self, len_bytes: usize, is_first_of_command: bool) -> impl Future<Output = Piece<'_>> {
        self.piece_on(&self.transfers, len_bytes, is_first_of_command)
    }

    /// The same for one step of a trim or write-zeroes, which counts as a slice at most.
    pub fn clearing_step(&self, len_bytes: u64) -> impl Future<Output = Piece<'_>> {
        self.piece_on(&self.clears, len_bytes.min(SLICE_BYTES as u64) as usize, false)
    }

    async fn pace_on(&self, track: &Track, len_bytes: usize) {
        if self.must_slice()
            && let Some(ticket) = self.turnstile.enter(&self.reactor, &track.lane, len_bytes)
        {
            self.waiting.on(&ticket).await;
        }
    }

    async fn piece_on<'a>(&self, track: &'a Track, len_bytes: usize, is_first_of_command: bool) -> Piece<'a> {
        let mut piece = Piece { window: &track.window, bytes: 0, ticket: None };
        if self.class > self.pool.top() {
            piece.bytes = len_bytes as u64;
            let amount = Amount { ops: is_first_of_command.into(), bytes: piece.bytes };
            self.waiting.on(piece.ticket.insert(track.window.enter(amount))).await;
        }
        self.pace_on(track, len_bytes).await;
        piece
    }
}

/// Room in the pool's window.
#[must_use = "dropping it gives the room back"]
pub struct Piece<'a> {
    window: &'a WindowLease,
    bytes: u64,
    ticket: Option<Ticket<'a, Amount>>,
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = &self.ticket {
            self.window.leave(ticket, self.bytes);
        }
    }
}
