//! The table of commands in flight, between the tasks that wait for them and the task that drives a queue.
//!
//! A device may use a command's memory until it has finished the command, and a caller may be dropped at any
//! time. So the table owns each command, and frees its slot only when the driver has finished it and the
//! caller has let go, in either order. A table belongs to one reactor, and allocates nothing in steady use.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use crate::permits::{Closed, Permits};

enum Phase {
    /// The waker is the caller's, once it waits.
    Running(Option<Waker>),
    /// The command is still running, but its caller has gone.
    Abandoned,
    Finished,
}

struct Entry<T> {
    command: T,
    phase: Phase,
}

/// Unlike a `slab::Slab`, it builds and drops its entries in place. They are large.
struct Slots<T> {
    entries: Vec<Option<Entry<T>>>,
    vacant: Vec<usize>,
}

impl<T> Slots<T> {
    fn with_capacity(capacity: usize) -> RefCell<Self> {
        RefCell::new(Self { entries: Vec::with_capacity(capacity), vacant: Vec::with_capacity(capacity) })
    }

    #[cold]
    fn add(&mut self) -> usize {
        self.entries.push(None);
        self.entries.len() - 1
    }

    #[inline]
    fn occupied(&mut self, slot: usize) -> &mut Entry<T> {
        self.entries[slot].as_mut().expect("the slot has a command")
    }

    fn running(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten().filter_map(Entry::running)
    }
}

/// `T` is all that a queue keeps for one command: its buffer, its progress and its result.
pub struct InFlight<T> {
    slots: RefCell<Slots<T>>,
    /// A permit for each vacant slot, if the depth is bounded.
    vacancies: Option<Permits>,
    running_count: Cell<usize>,
}

/// A table that grows as needed, for a queue whose depth is bounded elsewhere.
impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self { slots: Slots::with_capacity(0), vacancies: None, running_count: Cell::new(0) }
    }
}

impl<T> InFlight<T> {
    /// A table whose slots are numbered below `depth`. Each [`Self::start`] needs a slot from
    /// [`Self::acquire`].
    pub fn with_depth(depth: usize) -> Self {
        let slots = Slots::with_capacity(depth);
        Self { slots, vacancies: Some(Permits::new(depth)), running_count: Cell::new(0) }
    }

    /// Waits, in order of arrival, until `count` slots are set aside for the caller.
    pub async fn acquire(&self, count: usize) -> Result<(), Closed> {
        match &self.vacancies {
            Some(vacancies) if !vacancies.try_take(count) => vacancies.take(count).await,
            _ => Ok(()),
        }
    }

    /// Sets one slot aside, if that needs no wait.
    #[inline]
    pub fn try_acquire(&self) -> bool {
        self.vacancies.as_ref().is_none_or(|vacancies| vacancies.try_take(1))
    }

    /// Gives back slots that were acquired and not used.
    pub fn release(&self, count: usize) {
        if let Some(vacancies) = &self.vacancies {
            vacancies.give(count);
        }
    }

    /// Fails each [`Self::acquire`] of a bounded table from now on. Running commands are not affected.
    pub fn close(&self) {
        if let Some(vacancies) = &self.vacancies {
            vacancies.close();
        }
    }

    /// Enters the command that `make` builds from the number of its slot. `make` must not use the table.
    #[inline(always)]
    pub fn start(&self, make: impl FnOnce(usize) -> T) -> Pending<'_, T> {
        let mut slots = self.slots.borrow_mut();
        let slot = slots.vacant.pop().unwrap_or_else(|| slots.add());
        let entry @ None = &mut slots.entries[slot] else { unreachable!("the slot is vacant") };
        *entry = Some(Entry { command: make(slot), phase: Phase::Running(None) });
        self.running_count.update(|count| count + 1);
        Pending { table: self, slot }
    }

    /// Whether no command is running. Finished ones may still wait for their callers.
    pub fn is_idle(&self) -> bool {
        self.running_count.get() == 0
    }

    /// The command in `slot`, if one is running there. A peer may have chosen the number.
    #[inline]
    pub fn running(&self, slot: usize) -> Option<RefMut<'_, T>> {
        RefMut::filter_map(self.slots.borrow_mut(), |slots| slots.entries.get_mut(slot)?.as_mut()?.running())
            .ok()
    }

    /// Calls `visit` with each running command. `visit` must not use the table.
    pub fn for_each_running(&self, visit: impl FnMut(&mut T)) {
        self.slots.borrow_mut().running().for_each(visit);
    }

    /// Whether `test` holds for any running command. `test` must not use the table.
    pub fn any_running(&self, mut test: impl FnMut(&T) -> bool) -> bool {
        self.slots.borrow_mut().running().any(|it| test(it))
    }

    /// Ends the running command in `slot`, after `record` has stored its result. The device must be done
    /// with the command's memory.
    pub fn finish(&self, slot: usize, record: impl FnOnce(&mut T)) {
        let mut slots = self.slots.borrow_mut();
        let entry = slots.occupied(slot);
        record(entry.running().expect("a command finishes once"));
        self.running_count.update(|count| count - 1);
        match std::mem::replace(&mut entry.phase, Phase::Finished) {
            Phase::Running(Some(waker)) => waker.wake(),
            Phase::Running(None) | Phase::Finished => {}
            Phase::Abandoned => self.vacate(&mut slots, slot),
        }
    }

    /// Does [`Self::finish`] for every running command, once the queue is gone.
    pub fn finish_all(&self, mut record: impl FnMut(&mut T)) {
        let count = self.slots.borrow().entries.len();
        for slot in (0..count).filter(|slot| self.running(*slot).is_some()) {
            self.finish(slot, &mut record);
        }
    }

    #[inline]
    fn vacate(&self, slots: &mut Slots<T>, slot: usize) {
        slots.entries[slot] = None;
        slots.vacant.push(slot);
        self.release(1);
    }
}

impl<T> Entry<T> {
    fn running(&mut self) -> Option<&mut T> {
        (!matches!(self.phase, Phase::Finished)).then_some(&mut self.command)
    }
}

/// The caller's handle on a command. Dropping it abandons the command, and does not stop it.
pub struct Pending<'a, T> {
    table: &'a InFlight<T>,
    slot: usize,
}

impl<T> Pending<'_, T> {
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Waits until the command has finished. The result borrows the whole table, so drop it before waiting
    /// again.
    pub fn finished(&self) -> impl Future<Output = RefMut<'_, T>> {
        poll_fn(|cx| self.poll_finished(cx))
    }

    #[inline(always)]
    pub fn poll_finished(&self, cx: &Context<'_>) -> Poll<RefMut<'_, T>> {
        let mut entry = RefMut::map(self.table.slots.borrow_mut(), |slots| slots.occupied(self.slot));
        if let Phase::Running(waker) = &mut entry.phase {
            *waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(RefMut::map(entry, |entry| &mut entry.command))
    }
}

impl<T> Drop for Pending<'_, T> {
    fn drop(&mut self) {
        let mut slots = self.table.slots.borrow_mut();
        match &mut slots.occupied(self.slot).phase {
            Phase::Finished => self.table.vacate(&mut slots, self.slot),
            phase => *phase = Phase::Abandoned,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_abandoned_command_keeps_its_slot_and_its_memory_until_it_has_finished() {
        let table = InFlight::with_depth(1);
        let memory = Rc::new(());
        assert_eq!(table.acquire(1).now_or_never(), Some(Ok(())));
        drop(table.start(|_| memory.clone()));
        assert_eq!(Rc::strong_count(&memory), 2);
        assert_eq!(table.acquire(1).now_or_never(), None);
        assert!(!table.is_idle());

        table.finish(0, |_| {});
        assert!(table.is_idle());
        assert_eq!(Rc::strong_count(&memory), 1);
        assert_eq!(table.acquire(1).now_or_never(), Some(Ok(())));
    }

    #[test]
    fn a_finished_command_keeps_its_slot_and_its_result_until_its_caller_lets_go() {
        let table = InFlight::default();
        let first = table.start(|_| "sent");
        assert!(first.finished().now_or_never().is_none());
        table.finish(first.slot(), |state| *state = "done");
        assert!(table.running(first.slot()).is_none());

        let second = table.start(|_| "sent");
        assert_ne!(first.slot(), second.slot());
        table.finish_all(|state| *state = "lost");
        assert_eq!(*first.finished().now_or_never().unwrap(), "done");
        assert_eq!(*second.finished().now_or_never().unwrap(), "lost");
    }
}
