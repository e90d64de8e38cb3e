//! Where one tenant's commands wait for its limits on one reactor. Runs on that reactor's thread.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Op, Reactor};

use crate::budget::Lease;
use crate::line::{Line, Waiting};
use crate::{Budget, Cost, Direction};

/// How soon a waiting command notices that the limits have changed.
const RECHECK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
struct Want {
    cost: Cost,
    /// The budget's count when the command arrived.
    overdrafts: u64,
}

/// What the first of a line has been charged.
#[derive(Clone, Copy)]
struct Charge {
    number: u64,
    generation: u64,
    start: Instant,
}

/// Commands of one kind pass in order. Only the first is charged, which bounds what is sold ahead.
#[derive(Default)]
struct Lane {
    line: Line<Want>,
    is_served: Cell<bool>,
}

struct Inner {
    reactor: Reactor,
    budget: Arc<Budget>,
    lease: RefCell<Lease>,
    /// Reads, writes and the rest queue apart, so that a limit on one does not hold up the others.
    lanes: [Lane; 3],
}

pub struct Gate {
    inner: Rc<Inner>,
    pub(crate) waiting: Rc<Waiting>,
}

impl Gate {
    pub fn new(reactor: &Reactor, budget: Arc<Budget>) -> Self {
        let inner =
            Inner { reactor: reactor.clone(), budget, lease: RefCell::default(), lanes: Default::default() };
        Self { inner: Rc::new(inner), waiting: Rc::default() }
    }

    pub(crate) fn reactor(&self) -> &Reactor {
        &self.inner.reactor
    }

    /// Whether any command is being held back, here or in a flow that was made from this gate.
    pub fn is_throttling(&self) -> bool {
        self.waiting.any()
    }

    /// Waits until the limits allow the command, and returns how long that took. Dropping the future
    /// takes the command out of the line.
    pub async fn admit(&self, cost: Cost) -> Duration {
        let kind = match cost {
            Cost::Transfer { direction: Direction::Read, .. } => 0,
            Cost::Transfer { direction: Direction::Write, .. } => 1,
            Cost::Metadata => 2,
        };
        let lane = &self.inner.lanes[kind];
        if !lane.is_served.get() {
            let charge = self.inner.charge(lane, cost);
            if charge.start == Instant::ZERO || charge.start <= self.reactor().now() {
                return Duration::ZERO;
            }
            lane.is_served.set(true);
            self.reactor().spawn(self.inner.clone().serve(kind, charge));
        }
        Op::new(async move {
            let arrived = self.reactor().now();
            self.waiting.on(&lane.line.join(Want { cost, overdrafts: self.inner.budget.overdrafts() })).await;
            self.reactor().now() - arrived
        })
        .await
    }
}

impl Inner {
    fn charge(&self, lane: &Lane, cost: Cost) -> Charge {
        let generation = self.budget.generation();
        let start = self.budget.charge(&mut self.lease.borrow_mut(), cost, || self.reactor.now());
        Charge { number: lane.line.front_number(), generation, start }
    }

    async fn serve(self: Rc<Self>, kind: usize, mut charge: Charge) {
        let lane = &self.lanes[kind];
        let mut now = self.reactor.now();
        while let Some(Want { cost, overdrafts }) = lane.line.front() {
            let is_charged = charge.number == lane.line.front_number();
            if overdrafts != self.budget.overdrafts() {
                if !is_charged {
                    self.budget.lend(cost, now);
                }
                lane.line.pass_front();
            } else if !is_charged || charge.generation != self.budget.generation() {
                charge = self.charge(lane, cost);
            } else if charge.start <= now {
                lane.line.pass_front();
            } else {
                self.reactor.sleep_until(charge.start.min(now + RECHECK)).await;
                now = self.reactor.now();
            }
        }
        lane.is_served.set(false);
    }
}
