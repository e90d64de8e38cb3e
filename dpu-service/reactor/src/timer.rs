//! A reactor's timers. They run on its thread.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::time::{Clock, Instant};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    serial: u64,
    slot: usize,
}

/// Each timer that is set, with its serial number.
#[derive(Default)]
struct Wakers(Slab<(u64, Waker)>);

impl Wakers {
    fn get(&mut self, key: Key) -> Option<&mut Waker> {
        let (serial, waker) = self.0.get_mut(key.slot)?;
        (*serial == key.serial).then_some(waker)
    }

    fn remove(&mut self, key: Key) -> Option<Waker> {
        self.get(key)?;
        Some(self.0.remove(key.slot).1)
    }
}

/// Cancelling leaves an entry in the heap, where its serial number no longer matches its slot's.
#[derive(Default)]
struct State {
    heap: BinaryHeap<Reverse<(Instant, Key)>>,
    wakers: Wakers,
    serial: u64,
}

impl State {
    fn insert(&mut self, deadline: Instant, waker: Waker) -> Key {
        if self.heap.len() > 2 * self.wakers.0.len() + 64 {
            self.heap.retain(|Reverse((_, key))| self.wakers.get(*key).is_some());
        }
        self.serial += 1;
        let key = Key { serial: self.serial, slot: self.wakers.0.insert((self.serial, waker)) };
        self.heap.push(Reverse((deadline, key)));
        key
    }
}

pub(crate) struct Timers {
    clock: Arc<dyn Clock>,
    state: RefCell<State>,
}

impl Timers {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, state: RefCell::default() }
    }

    pub fn sleep_until(self: &Rc<Self>, deadline: Instant) -> Sleep {
        Sleep { timers: self.clone(), deadline, key: None }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let mut state = self.state.borrow_mut();
        while let Some(&Reverse((deadline, key))) = state.heap.peek() {
            if state.wakers.get(key).is_some() {
                return Some(deadline);
            }
            state.heap.pop();
        }
        None
    }

    pub fn fire(&self, now: Instant) {
        let mut state = self.state.borrow_mut();
        while let Some(&Reverse((deadline, key))) = state.heap.peek()
            && deadline <= now
        {
            state.heap.pop();
            if let Some(waker) = state.wakers.remove(key) {
                waker.wake();
            }
        }
    }
}

/// The error of [`crate::Reactor::timeout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut;

/// Finishes at a deadline.
#[must_use = "a sleep does nothing until it is awaited"]
pub struct Sleep {
    timers: Rc<Timers>,
    deadline: Instant,
    key: Option<Key>,
}

impl Sleep {
    /// Moves the deadline. It takes effect at the next poll.
    pub fn reset(&mut self, deadline: Instant) {
        self.deadline = deadline;
        if let Some(key) = self.key.take() {
            self.timers.state.borrow_mut().wakers.remove(key);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if this.timers.clock.now() >= this.deadline {
            return Poll::Ready(());
        }
        let mut state = this.timers.state.borrow_mut();
        match this.key.and_then(|key| state.wakers.get(key)) {
            Some(waker) => waker.clone_from(cx.waker()),
            None => this.key = Some(state.insert(this.deadline, cx.waker().clone())),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.reset(Instant::NEVER);
    }
}
