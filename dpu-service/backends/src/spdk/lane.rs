//! One reactor's queue pair: its slots, and the task that polls it while commands are in flight.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use forebay_block::IoError;
use forebay_nvme::Status;
use forebay_reactor::{Instant, Reactor};
use forebay_spdk_sys::{Command, Queue};
use tokio::sync::Semaphore;

use super::Shared;

/// The most commands that one operation has in flight: the largest read or write, whole.
const WAVE: usize = forebay_block::MAX_IO_BYTES.div_ceil(Queue::SLOT_BYTES);
/// Once the queue has been still for this long, it is polled at the reactor's idle interval.
const SPIN: Duration = Duration::from_millis(2);
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// As in Linux's driver.
// limit: spdk.time-out
pub(super) const TIME_OUT: Duration = Duration::from_secs(30);

enum Slot {
    Vacant,
    Awaited(Option<Waker>),
    /// Still with the drive, though its caller has gone.
    Abandoned,
    Done(Result<(), IoError>),
}

pub(super) struct Lane {
    pub shared: Arc<Shared>,
    reactor: Reactor,
    /// `None` once the drive is closed.
    queue: RefCell<Option<Queue>>,
    /// Each with the time of its last submission.
    slots: RefCell<Vec<(Slot, Instant)>>,
    vacant: RefCell<Vec<usize>>,
    room: Semaphore,
    in_flight: Cell<usize>,
    last_activity: Cell<Instant>,
    is_polled: Cell<bool>,
}

impl Lane {
    pub fn new(shared: Arc<Shared>, reactor: &Reactor, queue: Option<Queue>) -> Rc<Self> {
        let now = reactor.now();
        Rc::new(Self {
            shared,
            reactor: reactor.clone(),
            queue: queue.into(),
            slots: RefCell::new((0..Queue::SLOTS).map(|_| (Slot::Vacant, now)).collect()),
            vacant: RefCell::new((0..Queue::SLOTS).collect()),
            room: Semaphore::new(Queue::SLOTS),
            in_flight: 0.into(),
            last_activity: now.into(),
            is_polled: false.into(),
        })
    }

    /// Runs `count` commands, each of which `prepare` makes from its number and its buffer. `finish` sees
    /// the buffer of each that succeeds. A failure is given once no command is left in flight.
    pub async fn run(
        self: &Rc<Self>,
        count: u64,
        mut prepare: impl FnMut(u64, &mut [u8]) -> Command,
        mut finish: impl FnMut(u64, &[u8]),
    ) -> Result<(), IoError> {
        let waves = async {
            drop(self.working_queue()?);
            for first in (0..count).step_by(WAVE) {
                let len = (count - first).min(WAVE as u64);
                // All at once, so that nobody waits for a slot while holding one.
                self.room.acquire_many(len as u32).await.expect("never closed").forget();
                let claims: heapless::Vec<_, WAVE> =
                    (first..first + len).map(|index| self.start(|buffer| prepare(index, buffer))).collect();
                let mut result = Ok(());
                for (index, claim) in (first..).zip(claims) {
                    let finished = claim.outcome().await.and_then(|()| self.working_queue());
                    result = result.and(finished.map(|mut queue| finish(index, queue.buffer(claim.slot))));
                }
                result?;
            }
            Ok(())
        };
        self.shared.failures.note(waves.await)
    }

    /// Gives up the queue, once abandoned commands have ended.
    pub async fn close(&self) -> Option<Queue> {
        let _all = self.room.acquire_many(Queue::SLOTS as u32).await;
        self.queue.take()
    }

    fn working_queue(&self) -> Result<RefMut<'_, Queue>, IoError> {
        RefMut::filter_map(self.queue.borrow_mut(), |queue| {
            queue.as_mut().filter(|queue| queue.namespace().failure().is_none())
        })
        .map_err(|_| IoError::Unreachable)
    }

    /// Submits a command. The caller has taken a permit for it.
    fn start(self: &Rc<Self>, prepare: impl FnOnce(&mut [u8]) -> Command) -> Claim<'_> {
        let slot = self.vacant.borrow_mut().pop().expect("a permit stands for a vacancy");
        let submitted = self.working_queue().and_then(|mut queue| {
            let command = prepare(queue.buffer(slot));
            Ok(queue.submit(slot, command)?)
        });
        let now = self.reactor.now();
        let state = if submitted.is_ok() { Slot::Awaited(None) } else { Slot::Done(submitted) };
        self.slots.borrow_mut()[slot] = (state, now);
        if submitted.is_ok() {
            self.in_flight.set(self.in_flight.get() + 1);
            self.last_activity.set(now);
            if !self.is_polled.replace(true) {
                self.reactor.spawn(self.clone().poll_until_idle());
            }
        }
        Claim { lane: self, slot }
    }

    async fn poll_until_idle(self: Rc<Self>) {
        let mut next_check = self.reactor.now() + CHECK_PERIOD;
        loop {
            let now = self.reactor.now();
            let is_due = now >= next_check;
            if is_due {
                next_check = now + CHECK_PERIOD;
            }
            self.poll(now, is_due);
            if self.in_flight.get() == 0 {
                return self.is_polled.set(false);
            }
            match now - self.last_activity.get() < SPIN {
                true => self.reactor.yield_now().await,
                false => self.reactor.next_poll().await,
            }
        }
    }

    /// Collects completions and, with `check`, gives up on a drive that has stopped answering.
    fn poll(&self, now: Instant, check: bool) {
        let Ok(mut queue) = self.working_queue() else {
            return self
                .flying()
                .into_iter()
                .for_each(|(slot, _)| self.complete(slot, Err(IoError::Unreachable)));
        };
        let polled = queue.poll(|slot, status| {
            self.last_activity.set(now);
            let status = Status(status);
            self.complete(slot, if status.is_success() { Ok(()) } else { Err(status.into()) });
        });
        let waited = check.then(|| self.flying().into_iter().map(|(_, since)| now - since).max()).flatten();
        let namespace = queue.namespace();
        match (polled, waited) {
            (Err(error), _) => namespace.give_up(&format!("a queue pair failed ({error})")),
            (_, Some(waited)) if waited >= TIME_OUT => {
                namespace.give_up(&format!("a command got no answer within {TIME_OUT:?}"));
            }
            (_, Some(waited)) if waited >= CHECK_PERIOD => namespace.check_status(),
            _ => return,
        }
        if let Some(failure) = namespace.failure() {
            tracing::error!(backend = self.shared.name, "{failure}");
        }
    }

    /// The slots that the drive has, and since when.
    fn flying(&self) -> heapless::Vec<(usize, Instant), { Queue::SLOTS }> {
        let slots = self.slots.borrow();
        let flying =
            slots.iter().enumerate().filter(|(_, it)| matches!(it.0, Slot::Awaited(_) | Slot::Abandoned));
        flying.map(|(slot, (_, since))| (slot, *since)).collect()
    }

    fn complete(&self, slot: usize, result: Result<(), IoError>) {
        self.in_flight.set(self.in_flight.get() - 1);
        match self.replace(slot, Slot::Done(result)) {
            Slot::Awaited(waker) => waker.into_iter().for_each(Waker::wake),
            _ => self.vacate(slot),
        }
    }

    fn replace(&self, slot: usize, state: Slot) -> Slot {
        std::mem::replace(&mut self.slots.borrow_mut()[slot].0, state)
    }

    fn vacate(&self, slot: usize) {
        self.replace(slot, Slot::Vacant);
        self.vacant.borrow_mut().push(slot);
        self.room.add_permits(1);
    }
}

/// A caller's interest in a slot. Whichever of it and the completion comes last frees the slot.
struct Claim<'a> {
    lane: &'a Lane,
    slot: usize,
}

impl Claim<'_> {
    async fn outcome(&self) -> Result<(), IoError> {
        poll_fn(|cx| match &mut self.lane.slots.borrow_mut()[self.slot].0 {
            Slot::Done(result) => Poll::Ready(*result),
            state => {
                *state = Slot::Awaited(Some(cx.waker().clone()));
                Poll::Pending
            }
        })
        .await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Slot::Done(_) = self.lane.replace(self.slot, Slot::Abandoned) {
            self.lane.vacate(self.slot);
        }
    }
}
