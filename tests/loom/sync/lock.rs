//! loom's lock with parking_lot's interface. Weakened, it does not lock.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};

use crate::check::{Plain, is_caller_weakened};

#[derive(Default)]
pub struct Mutex<T> {
    lock: loom::sync::Mutex<()>,
    witness: Plain,
    value: UnsafeCell<T>,
}

// SAFETY: a model's threads take turns on one real thread, and only a guard reaches the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct Guard<'a, T> {
    mutex: &'a Mutex<T>,
    _held: Option<loom::sync::MutexGuard<'a, ()>>,
}

impl<T> Mutex<T> {
    #[track_caller]
    pub fn lock(&self) -> Guard<'_, T> {
        let _held = (!is_caller_weakened()).then(|| self.lock.lock().unwrap());
        self.witness.write(0);
        Guard { mutex: self, _held }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: we hold the lock, or the witness has failed the model at any overlap.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: we hold the lock, or the witness has failed the model at any overlap.
        unsafe { &mut *self.mutex.value.get() }
    }
}

pub struct Backoff;

impl Backoff {
    pub fn new() -> Self {
        Self
    }

    pub fn snooze(&self) {
        loom::thread::yield_now();
    }
}
