//! Where one tenant's commands wait for its limits on one reactor. Runs on that reactor's thread.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Op, Reactor};

use crate::budget::{Charge, Lease};
use crate::line::{Line, Waiting};
use crate::{Budget, Cost, Direction};

/// How soon a waiting command notices that the limits have changed.
const RECHECK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
struct Want {
    cost: Cost,
    arrived: Instant,
    /// The budget's count when the command arrived.
    overdrafts: u64,
}

/// Commands of one kind pass in order. Only the first is charged, which bounds what is sold ahead.
#[derive(Default)]
struct Lane {
    line: Line<Want>,
    /// Its own, so that large commands do not spend what small ones have waited for.
    lease: RefCell<Lease>,
    is_served: Cell<bool>,
}

struct Inner {
    reactor: Reactor,
    budget: Arc<Budget>,
    is_for_hosts: bool,
    /// Reads, writes and the rest queue apart, so that a limit on one does not hold up the others.
    lanes: [Lane; 3],
}

pub struct Gate {
    inner: Rc<Inner>,
    pub(crate) waiting: Rc<Waiting>,
}

impl Gate {
    pub fn new(reactor: &Reactor, budget: Arc<Budget>) -> Self {
        Self { inner: Inner::new(reactor, budget, false), waiting: Rc::default() }
    }

    /// A gate to the same budget for commands that time out if they wait for too long. They wait apart
    /// from this gate's, and for no longer than their [`crate::Backlog`] takes.
    #[must_use]
    pub fn for_hosts(&self) -> Self {
        let inner = Inner::new(self.reactor(), self.inner.budget.clone(), true);
        Self { inner, waiting: self.waiting.clone() }
    }

    pub(crate) fn reactor(&self) -> &Reactor {
        &self.inner.reactor
    }

    /// Whether any command is being held back, here or in a flow that was made from this gate.
    pub fn is_throttling(&self) -> bool {
        self.waiting.any()
    }

    /// Runs `work` only if [`Self::admit`] would let it pass without a look at the clock or the shared
    /// budget. It is charged if it says that it ran, and that is the result.
    #[inline]
    pub fn run_now(&self, cost: Cost, work: impl FnOnce() -> bool) -> bool {
        let lane = &self.inner.lanes[kind_of(cost)];
        !lane.is_served.get() && self.inner.budget.run_on_lease(&mut lane.lease.borrow_mut(), cost, work)
    }

    /// Waits until the limits allow the command, and returns how long that took. Dropping the future
    /// takes the command out of the line.
    pub async fn admit(&self, cost: Cost) -> Duration {
        let kind = kind_of(cost);
        let lane = &self.inner.lanes[kind];
        if !lane.is_served.get() {
            let charge = self.inner.charge(lane, cost);
            if charge.start() == Instant::ZERO || charge.start() <= self.reactor().now() {
                return Duration::ZERO;
            }
            lane.is_served.set(true);
            self.reactor().spawn(self.inner.clone().serve(kind, lane.line.front_number(), charge));
        }
        Op::new(async move {
            let (budget, arrived) = (&self.inner.budget, self.reactor().now());
            let _counted = self.inner.is_for_hosts.then(|| budget.host_waits(cost));
            self.waiting.on(&lane.line.join(Want { cost, arrived, overdrafts: budget.overdrafts() })).await;
            self.reactor().now() - arrived
        })
        .await
    }
}

#[inline]
fn kind_of(cost: Cost) -> usize {
    match cost {
        Cost::Transfer { direction: Direction::Read, .. } => 0,
        Cost::Transfer { direction: Direction::Write, .. } => 1,
        Cost::Metadata { .. } => 2,
    }
}

impl Inner {
    fn new(reactor: &Reactor, budget: Arc<Budget>, is_for_hosts: bool) -> Rc<Self> {
        Rc::new(Self { reactor: reactor.clone(), budget, is_for_hosts, lanes: Default::default() })
    }

    #[inline]
    fn charge(&self, lane: &Lane, cost: Cost) -> Charge {
        self.budget.charge(&mut lane.lease.borrow_mut(), cost, || self.reactor.now())
    }

    /// `charge` is that of the command whose number in the line is `charged`.
    async fn serve(self: Rc<Self>, kind: usize, mut charged: u64, mut charge: Charge) {
        let (lane, budget) = (&self.lanes[kind], &self.budget);
        let mut now = self.reactor.now();
        while let Some(Want { cost, arrived, overdrafts }) = lane.line.front() {
            let is_charged = charged == lane.line.front_number();
            if self.is_for_hosts && overdrafts != budget.overdrafts() {
                if !is_charged {
                    budget.lend(cost, now);
                }
                lane.line.pass_front();
            } else if !is_charged {
                (charged, charge) = (lane.line.front_number(), self.charge(lane, cost));
            } else if charge.generation != budget.generation() {
                charge = budget.revise(&mut lane.lease.borrow_mut(), cost, charge, now);
            } else if charge.start() <= now || (self.is_for_hosts && budget.is_overdue(now - arrived, now)) {
                lane.line.pass_front();
            } else {
                self.reactor.sleep_until(charge.start().min(now + RECHECK)).await;
                now = self.reactor.now();
            }
        }
        lane.is_served.set(false);
    }
}
