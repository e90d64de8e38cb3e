//! A host's commands in flight on one queue of any transport, between their callers and the connection's
//! task. Runs on the queue's reactor.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use forebay_block::{IoBuf, Permits};
use forebay_nvme::{Command, Completion, Opcode};
use forebay_reactor::{Op, Reactor};
use tokio::sync::Notify;

use super::{Lost, QueuePair, QueueSetup};

/// A command times out after this many whole ticks of its queue's clock.
const TIMEOUT_TICKS: u32 = 8;

/// What a transport shares between the callers of a queue and the task that drives it.
pub(crate) trait Carrier: 'static {
    /// What it keeps for each command.
    type Progress: Default;

    fn slots(&self) -> &Slots<Self::Progress>;

    /// Whether it can read straight into memory that a tenant shares. Writes never come in such memory.
    fn fills_shared_buffers(&self) -> bool;

    /// Sends the command of a slot that has just been taken.
    fn start(&self, index: usize, slot: &mut Slot<Self::Progress>);
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Vacant,
    Awaited,
    /// Its caller has gone, but the controller may still have the command.
    Abandoned,
}

#[derive(Default)]
pub(crate) struct Slot<P> {
    /// Its ID has the slot's index in the low byte, and above it a count of the slot's uses.
    pub command: Command,
    pub buf: IoBuf,
    pub was_sent: bool,
    /// Whether the transport still needs the buffer, whatever the controller has said.
    pub in_use: bool,
    pub completion: Option<Completion>,
    pub progress: P,
    phase: Phase,
    /// The ticks since it started, unless it may take for ever.
    age: Option<u32>,
    waker: Option<Waker>,
}

impl<P> Slot<P> {
    fn is_finished(&self) -> bool {
        self.completion.is_some() && !self.in_use
    }
}

pub(crate) struct Slots<P> {
    pub all: RefCell<Vec<Slot<P>>>,
    vacant: RefCell<Vec<usize>>,
    /// A permit for each vacant slot, so that commands get them in order.
    permits: Permits,
    /// Why the queue has closed.
    cause: OnceCell<String>,
    closing: Notify,
    driver: RefCell<Waker>,
    is_released: Cell<bool>,
}

impl<P: Default> Slots<P> {
    pub fn new(depth: u8) -> Self {
        let slot = |index: u8| Slot {
            command: Command { cid: u16::from(index).into(), ..Command::default() },
            ..Slot::default()
        };
        Self {
            all: RefCell::new((0..depth).map(slot).collect()),
            vacant: RefCell::new((0..depth.into()).rev().collect()),
            permits: Permits::new(depth.into()),
            cause: OnceCell::new(),
            closing: Notify::new(),
            driver: RefCell::new(Waker::noop().clone()),
            is_released: Cell::new(false),
        }
    }

    /// The slot of a command that the controller has and has not completed.
    pub fn find(&self, cid: u16) -> Option<usize> {
        let index = usize::from(cid as u8);
        let is_it = |it: &Slot<P>| it.was_sent && it.command.cid.get() == cid && it.completion.is_none();
        self.all.borrow().get(index).is_some_and(is_it).then_some(index)
    }

    /// Changes a slot, and hands it to its caller, or frees it, if that finishes it.
    pub fn update(&self, index: usize, change: impl FnOnce(&mut Slot<P>)) {
        let slot = &mut self.all.borrow_mut()[index];
        change(slot);
        if !slot.is_finished() && !self.is_released.get() {
            return;
        }
        slot.waker.take().into_iter().for_each(Waker::wake);
        if slot.phase == Phase::Abandoned {
            *slot = Slot { command: slot.command, ..Slot::default() };
            self.vacant.borrow_mut().push(index);
            self.permits.give(1);
        }
    }

    /// Whether the controller owes an answer, other than to a command that may take for ever.
    pub fn has_unanswered(&self) -> bool {
        self.all.borrow().iter().any(|slot| slot.age.is_some() && slot.completion.is_none())
    }

    /// Lets no further command start. The first cause stays.
    pub fn close(&self, cause: &str) {
        self.cause.get_or_init(|| cause.into());
        self.permits.close();
        self.closing.notify_waiters();
        self.driver.borrow().wake_by_ref();
    }

    pub async fn closed(&self) -> String {
        loop {
            match self.cause.get() {
                Some(cause) => return cause.clone(),
                None => self.closing.notified().await,
            }
        }
    }

    /// Runs the work of the connection's task, unless the queue closes first. Unlike [`Self::closed`], it
    /// takes no lock at each poll.
    pub async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| {
            self.driver.borrow_mut().clone_from(cx.waker());
            match self.cause.get() {
                Some(_) => Poll::Ready(None),
                None => work.as_mut().poll(cx).map(Some),
            }
        })
        .await
    }

    /// Gives every caller of a closed queue its buffer back. Nothing else may have or touch one any more.
    pub fn release_all(&self) {
        self.is_released.set(true);
        let depth = self.all.borrow().len();
        (0..depth).for_each(|index| self.update(index, |_| {}));
    }

    /// Ages the commands that are running, and says whether one is late.
    fn tick(&self) -> bool {
        let mut slots = self.all.borrow_mut();
        let mut ages = slots.iter_mut().filter(|slot| !slot.is_finished()).filter_map(|it| it.age.as_mut());
        ages.any(|age| {
            *age += 1;
            *age > TIMEOUT_TICKS
        })
    }
}

/// Makes a queue pair of a connection, and starts its clock.
pub(crate) fn queue_pair(
    reactor: &Reactor,
    carrier: Rc<impl Carrier>,
    setup: QueueSetup,
) -> Box<dyn QueuePair> {
    let (timed, clock) = (carrier.clone(), reactor.clone());
    reactor.spawn(async move {
        let slots = timed.slots();
        while clock.timeout(setup.timeout / TIMEOUT_TICKS, slots.closed()).await.is_err() {
            if slots.tick() {
                slots.close(&format!("a command took longer than {:?}", setup.timeout));
            }
        }
    });
    Box::new(Queue { carrier, is_admin: setup.is_admin })
}

struct Queue<C: Carrier> {
    carrier: Rc<C>,
    is_admin: bool,
}

impl<C: Carrier> Queue<C> {
    async fn run(&self, command: Command, buf: &mut IoBuf) -> Result<Completion, Lost> {
        let slots = self.carrier.slots();
        slots.permits.take(1).await.map_err(|_| Lost { was_sent: false })?;
        let bounces = buf.is_shared() && !self.carrier.fills_shared_buffers();
        let lent = if bounces { IoBuf::new(buf.len()) } else { std::mem::take(buf) };
        let claim = Claim { slots, index: self.start(command, lent) };
        let (outcome, returned) = poll_fn(|cx| {
            let slot = &mut slots.all.borrow_mut()[claim.index];
            if slot.is_finished() || slots.is_released.get() {
                let outcome = slot.completion.ok_or(Lost { was_sent: slot.was_sent });
                return Poll::Ready((outcome, std::mem::take(&mut slot.buf)));
            }
            slot.waker = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
        if !bounces {
            *buf = returned;
        } else if outcome.as_ref().is_ok_and(|completion| completion.status().is_success()) {
            buf.copy_from_slice(&returned);
        }
        outcome
    }

    /// Starts a command in a vacant slot, for which the caller has taken a permit.
    fn start(&self, mut command: Command, buf: IoBuf) -> usize {
        let slots = self.carrier.slots();
        let index = slots.vacant.borrow_mut().pop().expect("a permit stands for a vacant slot");
        let slot = &mut slots.all.borrow_mut()[index];
        let is_untimed =
            self.is_admin && matches!(command.opcode, Opcode::ASYNC_EVENT_REQUEST | Opcode::FENCE);
        command.cid = ((slot.command.cid.get() + 0x100) & 0x7fff).into();
        *slot =
            Slot { phase: Phase::Awaited, command, buf, age: (!is_untimed).then_some(0), ..Slot::default() };
        self.carrier.start(index, slot);
        index
    }
}

impl<C: Carrier> QueuePair for Queue<C> {
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>> {
        Op::new(self.run(command, buf))
    }

    fn close(&self, cause: &str) {
        self.carrier.slots().close(cause);
    }

    fn closed(&self) -> Op<'_, String> {
        Op::new(self.carrier.slots().closed())
    }
}

impl<C: Carrier> Drop for Queue<C> {
    fn drop(&mut self) {
        self.close("the queue was dropped");
    }
}

/// A caller's hold on a slot.
struct Claim<'a, P: Default> {
    slots: &'a Slots<P>,
    index: usize,
}

impl<P: Default> Drop for Claim<'_, P> {
    fn drop(&mut self) {
        self.slots.update(self.index, |slot| (slot.phase, slot.waker) = (Phase::Abandoned, None));
    }
}
