//! Reactors that take turns on the calling thread, in a seeded order and on a virtual clock.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::{Clock, Handle, Instant, Reactor};

const IDLE_POLL: Duration = Duration::from_micros(200);
/// Virtual time after which a task that has not finished is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
struct VirtualClock(AtomicU64);

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        Instant::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

/// Time passes only when every reactor is idle. Dropping the simulation crashes all its services.
pub struct Simulation {
    clock: Arc<VirtualClock>,
    reactors: RefCell<Vec<Reactor>>,
    seed: u64,
    is_repeatable: bool,
    random: Cell<u64>,
    cpu: Rc<Cell<Duration>>,
    /// The reactors that are using CPU time, and until when.
    busy: RefCell<Vec<(Reactor, Instant)>>,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        Self {
            clock: Arc::default(),
            reactors: RefCell::default(),
            seed,
            is_repeatable: false,
            random: Cell::new(seed),
            cpu: Rc::default(),
            busy: RefCell::default(),
        }
    }

    /// One whose seed decides its history to the nanosecond. Tokio's `watch` wakes its waiters in a random order,
    /// so here the order of wakes counts for nothing.
    pub fn repeatable(seed: u64) -> Self {
        let mut simulation = Self::new(seed);
        simulation.is_repeatable = true;
        simulation
    }

    /// What a task adds to this is CPU time: its reactor gets no further turn until that has passed.
    pub fn cpu(&self) -> Rc<Cell<Duration>> {
        self.cpu.clone()
    }

    fn busy_until(&self, reactor: &Reactor) -> Option<Instant> {
        let is_same = |other: &Reactor| std::ptr::eq(other.handle(), reactor.handle());
        self.busy.borrow().iter().find(|(other, _)| is_same(other)).map(|(_, until)| *until)
    }

    /// Adds the reactors of one service, which are each other's peers.
    pub fn add_service(&self, count: usize) -> Vec<Reactor> {
        self.add_service_polling(count, IDLE_POLL)
    }

    /// The same with another [`Reactor::idle_poll`]. A long one makes idle virtual time cheap.
    pub fn add_service_polling(&self, count: usize, idle_poll: Duration) -> Vec<Reactor> {
        let peers = Handle::group(count).expect("descriptors for the reactors");
        let new = |index| Reactor::new(index, peers.clone(), self.clock.clone(), idle_poll);
        let added: Vec<_> =
            (0..count).map(new).collect::<Result<_, _>>().expect("descriptors for the reactors");
        if self.is_repeatable {
            added.iter().for_each(Reactor::run_tasks_by_slot);
        }
        self.reactors.borrow_mut().extend(added.iter().cloned());
        added
    }

    /// Ends the service that `member` belongs to, as `kill -9` would: its tasks never run again. Call
    /// it from outside the service.
    pub fn crash(&self, member: &Reactor) {
        let belongs = |reactor: &mut Reactor| Arc::ptr_eq(reactor.peers(), member.peers());
        let crashed: Vec<_> = self.reactors.borrow_mut().extract_if(.., belongs).collect();
        crashed.iter().for_each(Reactor::tear_down);
    }

    /// Runs all services until `task`, which runs on `reactor`, has finished.
    ///
    /// # Panics
    /// If the task can never finish.
    pub fn block_on<T: 'static>(&self, reactor: &Reactor, task: impl Future<Output = T> + 'static) -> T {
        let result = Rc::new(Cell::new(None));
        let slot = result.clone();
        reactor.spawn(async move { slot.set(Some(task.await)) });
        let give_up = self.clock.now() + PATIENCE;
        loop {
            let worked = self.step();
            if let Some(output) = result.take() {
                return output;
            }
            if !worked {
                assert!(self.advance(give_up), "the simulation is stuck (seed {})", self.seed);
            }
        }
    }

    /// Runs all services for `span` of virtual time.
    pub fn run_for(&self, span: Duration) {
        let end = self.clock.now() + span;
        while self.step() || self.advance(end) {}
        self.clock.0.store(end.as_nanos(), Ordering::Relaxed);
    }

    /// Gives reactors a turn each, from a random one on, until one of them has done some work.
    fn step(&self) -> bool {
        let count = self.reactors.borrow().len();
        // SplitMix64.
        self.random.set(self.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mixed = (self.random.get() ^ (self.random.get() >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let first = ((mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize;
        self.busy.borrow_mut().retain(|(_, until)| *until > self.clock.now());
        let is_free = |reactor: &Reactor| self.busy_until(reactor).is_none();
        let turn = |offset: usize| {
            let reactor = self.reactors.borrow()[(first + offset) % count].clone();
            let worked = is_free(&reactor) && reactor.turn();
            if !self.cpu.get().is_zero() {
                self.busy.borrow_mut().push((reactor, self.clock.now() + self.cpu.take()));
            }
            worked
        };
        (0..count).any(turn)
            || self
                .reactors
                .borrow()
                .iter()
                .any(|reactor| is_free(reactor) && !reactor.handle().inbox.is_empty())
    }

    /// Moves the clock to the next event, unless there is none up to `limit`.
    fn advance(&self, limit: Instant) -> bool {
        let wake_time = |reactor: &Reactor| self.busy_until(reactor).or_else(|| reactor.wake_time());
        let next = self.reactors.borrow().iter().filter_map(wake_time).min();
        let Some(next) = next.filter(|next| *next <= limit) else { return false };
        self.clock.0.fetch_max(next.as_nanos(), Ordering::Relaxed);
        true
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        self.reactors.take().iter().for_each(Reactor::tear_down);
    }
}
