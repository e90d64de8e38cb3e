//! The messages that other threads send to a reactor, and the handshake by which it never sleeps through one.

use std::io;
use std::os::fd::OwnedFd;

use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use rustix::event::{EventfdFlags, eventfd};
#[cfg(not(loom))]
use {
    parking_lot::Mutex,
    std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence},
};

#[cfg(loom)]
use crate::sync::{AtomicBool, AtomicU64, Mutex, Ordering, fence};

pub(crate) enum Message<J> {
    Wake(u32),
    Run(J),
}

/// `J` is the type of a job.
pub(crate) struct Inbox<J> {
    /// Wakes, which the data path sends without a lock or an allocation.
    wakes: ArrayQueue<u32>,
    /// Jobs, and the wakes that found `wakes` full.
    slow: Mutex<Vec<Message<J>>>,
    has_slow: AtomicBool,
    asleep: AtomicBool,
    stopped: AtomicBool,
    pub bell: OwnedFd,
    /// A statistic that only the reactor writes, so every access is relaxed.
    pub busy_nanos: CachePadded<AtomicU64>,
}

/// What a waker needs of an inbox, on another thread than the reactor's.
pub(crate) trait RemoteWake: Send + Sync {
    fn wake_task(&self, index: u32);
}

impl<J: Send> RemoteWake for Inbox<J> {
    fn wake_task(&self, index: u32) {
        match self.wakes.push(index) {
            Ok(()) => self.ring(),
            Err(index) => self.push(Message::Wake(index)),
        }
    }
}

impl<J> Inbox<J> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            wakes: ArrayQueue::new(4096),
            slow: Mutex::default(),
            has_slow: false.into(),
            asleep: false.into(),
            stopped: false.into(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            busy_nanos: CachePadded::default(),
        })
    }

    pub fn push(&self, message: Message<J>) {
        let mut slow = self.slow.lock();
        // Relaxed, as in `stop` and `drain`: the lock orders these flags.
        if !self.stopped.load(Ordering::Relaxed) {
            slow.push(message);
            self.has_slow.store(true, Ordering::Relaxed);
        }
        drop(slow);
        self.ring();
    }

    fn ring(&self) {
        // Pairs with the fence in `sleep_if_empty`: it sees our message, or we see its flag.
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            // The only failure is a full counter, which wakes the reactor just as well.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wakes.is_empty() && !self.has_slow.load(Ordering::Relaxed)
    }

    /// Runs `sleep`, which must return when `bell` is readable, unless a message is waiting.
    pub fn sleep_if_empty(&self, sleep: impl FnOnce()) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if self.is_empty() && !self.is_stopped() {
            sleep();
        }
        self.asleep.store(false, Ordering::Relaxed);
    }

    pub fn drain(&self, mut deliver: impl FnMut(Message<J>)) {
        for _ in 0..self.wakes.len() {
            let Some(index) = self.wakes.pop() else { break };
            deliver(Message::Wake(index));
        }
        if self.has_slow.load(Ordering::Relaxed) {
            let mut slow = self.slow.lock();
            self.has_slow.store(false, Ordering::Relaxed);
            let messages = std::mem::take(&mut *slow);
            drop(slow);
            messages.into_iter().for_each(deliver);
        }
    }

    pub fn stop(&self) {
        let mut slow = self.slow.lock();
        self.stopped.store(true, Ordering::Relaxed);
        let unsent = std::mem::take(&mut *slow);
        drop(slow);
        drop(unsent);
        self.ring();
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }
}
