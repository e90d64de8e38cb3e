//! How other threads reach a reactor.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::Reactor;

type Job = Box<dyn FnOnce(&Reactor) + Send>;

pub(crate) enum Message {
    Wake(u32),
    Run(Job),
}

pub(crate) struct Inbox {
    /// Wakes, which the data path sends without a lock or an allocation.
    wakes: ArrayQueue<u32>,
    /// Jobs, and the wakes that found `wakes` full.
    slow: Mutex<Vec<Message>>,
    has_slow: AtomicBool,
    asleep: AtomicBool,
    stopped: AtomicBool,
    pub bell: OwnedFd,
    /// A statistic that only the reactor writes, so every access is relaxed.
    pub busy_nanos: CachePadded<AtomicU64>,
}

impl Inbox {
    pub fn wake_task(&self, index: u32) {
        match self.wakes.push(index) {
            Ok(()) => self.ring(),
            Err(index) => self.push(Message::Wake(index)),
        }
    }

    fn push(&self, message: Message) {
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

    pub fn drain(&self, mut deliver: impl FnMut(Message)) {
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

/// The address of a reactor. Jobs allocate, so they are for set-up: per I/O, wake a task instead.
#[derive(Clone)]
pub struct Handle {
    index: usize,
    pub(crate) inbox: Arc<Inbox>,
}

impl Handle {
    pub(crate) fn group(count: usize) -> io::Result<Arc<[Self]>> {
        let new = |index| {
            let inbox = Inbox {
                wakes: ArrayQueue::new(4096),
                slow: Mutex::default(),
                has_slow: false.into(),
                asleep: false.into(),
                stopped: false.into(),
                bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
                busy_nanos: CachePadded::default(),
            };
            Ok(Self { index, inbox: Arc::new(inbox) })
        };
        (0..count).map(new).collect()
    }

    /// The reactor's place in [`Reactor::peers`].
    pub fn index(&self) -> usize {
        self.index
    }

    /// The time that the reactor has spent in turns that did work, so neither polling in vain nor asleep.
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.inbox.busy_nanos.load(Ordering::Relaxed))
    }

    /// Runs `job` on the reactor, after the jobs sent before it. A stopped reactor drops it.
    pub fn send(&self, job: impl FnOnce(&Reactor) + Send + 'static) {
        self.inbox.push(Message::Run(Box::new(job)));
    }

    /// Starts a task on the reactor at once. The result is `None` if the reactor stops first.
    pub fn call<S, F>(&self, start: S) -> impl Future<Output = Option<F::Output>> + Send + use<S, F>
    where
        S: FnOnce(Reactor) -> F + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        let (reply, result) = tokio::sync::oneshot::channel();
        self.send(move |reactor| {
            let future = start(reactor.clone());
            reactor.spawn(async move { drop(reply.send(future.await)) });
        });
        async move { result.await.ok() }
    }
}
