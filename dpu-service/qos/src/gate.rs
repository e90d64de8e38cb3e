//! Where one tenant's commands wait on one reactor. Runs on that reactor's thread.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};
use tokio::sync::Mutex;

use crate::budget::Lease;
use crate::{Budget, Cost, Direction};

/// How soon a waiting command notices that the limits have changed.
const RECHECK: Duration = Duration::from_millis(20);

/// Commands of one kind pass in order. Only the first is charged, which bounds the tenant's debt.
#[derive(Default)]
struct Line {
    head: Mutex<()>,
    waiting: Cell<u32>,
}

pub struct Gate {
    reactor: Reactor,
    budget: Arc<Budget>,
    lease: RefCell<Lease>,
    /// Reads, writes and the rest queue apart, so that a limit on one does not hold up the others.
    lines: [Line; 3],
}

impl Gate {
    pub fn new(reactor: &Reactor, budget: Arc<Budget>) -> Self {
        Self { reactor: reactor.clone(), budget, lease: RefCell::default(), lines: Default::default() }
    }

    /// Whether any command is being held back.
    pub fn is_throttling(&self) -> bool {
        self.lines.iter().any(|line| line.waiting.get() > 0)
    }

    /// Waits until the quota allows the command, and returns how long that took. Dropping the future
    /// takes the command out of the line.
    pub async fn admit(&self, cost: Cost) -> Duration {
        let line = &self.lines[match cost {
            Cost::Transfer { direction: Direction::Read, .. } => 0,
            Cost::Transfer { direction: Direction::Write, .. } => 1,
            Cost::Metadata => 2,
        }];
        let charged = (line.waiting.get() == 0).then(|| self.charge(cost));
        if charged.is_some_and(|(_, start)| start == Instant::ZERO || start <= self.reactor.now()) {
            return Duration::ZERO;
        }
        forebay_reactor::Op::new(self.wait(line, cost, charged)).await
    }

    fn charge(&self, cost: Cost) -> (u64, Instant) {
        let generation = self.budget.generation();
        (generation, self.budget.charge(&mut self.lease.borrow_mut(), cost, || self.reactor.now()))
    }

    async fn wait(&self, line: &Line, cost: Cost, charged: Option<(u64, Instant)>) -> Duration {
        struct Waiting<'a>(&'a Cell<u32>);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.set(self.0.get() - 1);
            }
        }
        line.waiting.set(line.waiting.get() + 1);
        let _waiting = Waiting(&line.waiting);
        let arrived = self.reactor.now();
        let _head = line.head.lock().await;
        let (mut generation, mut start) = charged.unwrap_or_else(|| self.charge(cost));
        loop {
            let now = self.reactor.now();
            if now >= start {
                return now - arrived;
            }
            self.reactor.sleep_until(start.min(now + RECHECK)).await;
            if generation != self.budget.generation() {
                (generation, start) = self.charge(cost);
            }
        }
    }
}
