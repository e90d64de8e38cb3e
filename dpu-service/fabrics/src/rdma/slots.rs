//! A host's commands in flight on one queue, between their callers and the connection's task.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, Waker};

use forebay_block::IoBuf;
use forebay_nvme::{Command, Completion, Transfer};
use tokio::sync::Semaphore;

use super::Orders;
use super::pair::Step;
use crate::initiator::Lost;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Vacant,
    Awaited,
    /// Its caller has gone, but the controller may still have the command.
    Abandoned,
}

#[derive(Default)]
pub(super) struct Slot {
    phase: Phase,
    /// Its ID has the slot's index in the low byte, and above it a count of the slot's uses.
    pub command: Command,
    /// Stays here until the slot is finished or the queue pair is gone.
    pub buf: IoBuf,
    pub was_sent: bool,
    /// The ticks of the connection's clock since it started.
    pub age: u32,
    /// Whether a step that keeps the device at the buffer is not over yet.
    pub in_use: bool,
    pub completion: Option<Completion>,
    waker: Option<Waker>,
}

impl Slot {
    fn is_finished(&self) -> bool {
        self.completion.is_some() && !self.in_use
    }

    pub fn is_running(&self) -> bool {
        self.phase != Phase::Vacant && !self.is_finished()
    }
}

pub(super) enum Order {
    Start(usize),
    Invalidate(usize, Step),
}

pub(super) struct Slots {
    pub all: RefCell<Vec<Slot>>,
    pub orders: Orders<Order>,
    vacant: RefCell<Vec<usize>>,
    /// A permit for each vacant slot, so that commands get them in order.
    permits: Semaphore,
    device_is_gone: Cell<bool>,
}

impl Slots {
    pub fn new(depth: u8) -> Self {
        let slot = |index: u8| Slot {
            command: Command { cid: u16::from(index).into(), ..Command::default() },
            ..Slot::default()
        };
        Self {
            all: RefCell::new((0..depth).map(slot).collect()),
            orders: Orders::new(depth.into()),
            vacant: RefCell::new((0..depth.into()).rev().collect()),
            permits: Semaphore::new(depth.into()),
            device_is_gone: Cell::new(false),
        }
    }

    pub async fn submit(&self, command: Command, buf: &mut IoBuf) -> Result<Completion, Lost> {
        match self.permits.try_acquire() {
            Ok(permit) => permit.forget(),
            Err(_) => self.permits.acquire().await.map_err(|_| Lost { was_sent: false })?.forget(),
        }
        // A tenant's mapping is not registered.
        let bounces = buf.is_shared();
        let mut lent = if bounces { IoBuf::new(buf.len()) } else { std::mem::take(buf) };
        if command.transfer() == Transfer::ToHost {
            // Nothing tells us how much a controller wrote, and the old bytes may be another tenant's.
            lent.fill(0);
        }
        let claim = Claim { slots: self, index: self.occupy(command, lent) };
        self.orders.push(Order::Start(claim.index));
        let (outcome, returned) = poll_fn(|cx| {
            let slot = &mut self.all.borrow_mut()[claim.index];
            if slot.is_finished() || self.device_is_gone.get() {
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

    fn occupy(&self, mut command: Command, buf: IoBuf) -> usize {
        let index = self.vacant.borrow_mut().pop().expect("a permit stands for a vacant slot");
        let slot = &mut self.all.borrow_mut()[index];
        command.cid = ((slot.command.cid.get() + 0x100) & 0x7fff).into();
        *slot = Slot { phase: Phase::Awaited, command, buf, ..Slot::default() };
        index
    }

    /// The slot of a command that the controller has and has not completed.
    pub fn find(&self, cid: u16) -> Option<usize> {
        let index = usize::from(cid as u8);
        let is_it = |slot: &Slot| slot.was_sent && slot.command.cid.get() == cid && slot.completion.is_none();
        self.all.borrow().get(index).is_some_and(is_it).then_some(index)
    }

    /// Changes a slot, and hands it to its caller, or frees it, if that finishes it.
    pub fn update(&self, index: usize, change: impl FnOnce(&mut Slot)) {
        let slot = &mut self.all.borrow_mut()[index];
        change(slot);
        if !slot.is_finished() && !self.device_is_gone.get() {
            return;
        }
        slot.waker.take().into_iter().for_each(Waker::wake);
        if slot.phase == Phase::Abandoned {
            *slot = Slot { command: slot.command, ..Slot::default() };
            self.vacant.borrow_mut().push(index);
            self.permits.add_permits(1);
        }
    }

    /// Lets no further command start.
    pub fn close(&self) {
        self.permits.close();
    }

    /// Gives every caller its buffer back. The queue pair and all exposures must be gone.
    pub fn release_all(&self) {
        self.close();
        self.device_is_gone.set(true);
        let depth = self.all.borrow().len();
        (0..depth).for_each(|index| self.update(index, |_| {}));
    }
}

/// A caller's hold on a slot.
struct Claim<'a> {
    slots: &'a Slots,
    index: usize,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.slots.update(self.index, |slot| (slot.phase, slot.waker) = (Phase::Abandoned, None));
    }
}
