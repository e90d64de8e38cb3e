//! A reactor's timers. They run on its thread.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use crate::{Instant, Reactor};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    serial: u64,
    slot: usize,
}

/// Cancelling leaves an entry in the heap, where its serial number no longer matches its slot's.
#[derive(Default)]
pub(crate) struct Timers {
    heap: BinaryHeap<Reverse<(Instant, Key)>>,
    slots: Vec<Option<(u64, Waker)>>,
    vacant: Vec<usize>,
    serial: u64,
}

fn is_live(slots: &[Option<(u64, Waker)>], key: Key) -> bool {
    slots[key.slot].as_ref().is_some_and(|(serial, _)| *serial == key.serial)
}

impl Timers {
    fn insert(&mut self, deadline: Instant, waker: Waker) -> Key {
        if self.heap.len() > 2 * (self.slots.len() - self.vacant.len()) + 64 {
            self.heap.retain(|Reverse((_, key))| is_live(&self.slots, *key));
        }
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.serial += 1;
        let key = Key { serial: self.serial, slot };
        self.slots[slot] = Some((key.serial, waker));
        self.heap.push(Reverse((deadline, key)));
        key
    }

    fn remove(&mut self, key: Key) -> Option<Waker> {
        let (_, waker) = self.slots[key.slot].take_if(|(serial, _)| *serial == key.serial)?;
        self.vacant.push(key.slot);
        Some(waker)
    }

    pub fn next_deadline(&mut self) -> Option<Instant> {
        while let Some(&Reverse((deadline, key))) = self.heap.peek() {
            if is_live(&self.slots, key) {
                return Some(deadline);
            }
            self.heap.pop();
        }
        None
    }

    pub fn fire(&mut self, now: Instant) {
        while let Some(&Reverse((_, key))) = self.heap.peek().filter(|entry| entry.0.0 <= now) {
            self.heap.pop();
            if let Some(waker) = self.remove(key) {
                waker.wake();
            }
        }
    }
}

/// The error of [`Reactor::timeout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut;

/// Finishes at a deadline.
#[must_use = "a sleep does nothing until it is awaited"]
pub struct Sleep {
    reactor: Reactor,
    deadline: Instant,
    key: Option<Key>,
}

impl Sleep {
    pub(crate) fn new(reactor: Reactor, deadline: Instant) -> Self {
        Self { reactor, deadline, key: None }
    }

    /// Moves the deadline. It takes effect at the next poll.
    pub fn reset(&mut self, deadline: Instant) {
        self.deadline = deadline;
        if let Some(key) = self.key.take() {
            self.reactor.timers().remove(key);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if this.reactor.now() >= this.deadline {
            return Poll::Ready(());
        }
        let mut timers = this.reactor.timers();
        match this.key.and_then(|key| timers.slots[key.slot].as_mut().filter(|slot| slot.0 == key.serial)) {
            Some((_, waker)) => waker.clone_from(cx.waker()),
            None => this.key = Some(timers.insert(this.deadline, cx.waker().clone())),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.reset(Instant::NEVER);
    }
}
