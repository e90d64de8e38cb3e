//! Waiting for the connection manager and for completions. Runs on a reactor.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use forebay_rdma_sys::{
    Completion, CompletionQueue, Device, Endpoint, Event, Listener, Notifications, Request,
};
use forebay_reactor::{Reactor, Readiness};

pub fn poll_event(endpoint: &Readiness<Endpoint>, cx: &mut Context<'_>) -> Poll<io::Result<Event>> {
    endpoint.poll_read(cx, |endpoint| endpoint.try_event()?.ok_or(io::ErrorKind::WouldBlock.into()))
}

pub async fn next_event(endpoint: &Readiness<Endpoint>) -> io::Result<Event> {
    poll_fn(|cx| poll_event(endpoint, cx)).await
}

/// An error of kind `AddrNotAvailable` means that the listener's device is gone.
pub async fn next_request(listener: &Readiness<Listener>) -> io::Result<Request> {
    poll_fn(|cx| {
        listener.poll_read(cx, |listener| listener.try_request()?.ok_or(io::ErrorKind::WouldBlock.into()))
    })
    .await
}

/// A completion queue that one task waits for. It is polled while completions keep coming, and asks for an
/// interrupt only once they have stopped.
pub struct Completions {
    queue: Arc<CompletionQueue>,
    notifications: Readiness<Notifications>,
    armed: Cell<bool>,
    empty_polls: Cell<u32>,
}

impl Completions {
    /// How many turns of the reactor find the queue empty before the task sleeps.
    const PATIENCE: u32 = 32;

    pub fn new(reactor: &Reactor, device: &Arc<Device>, entries: u32) -> io::Result<Self> {
        let (queue, notifications) = CompletionQueue::with_notifications(device, entries)?;
        let notifications = Readiness::new(reactor, notifications)?;
        Ok(Self { queue, notifications, armed: Cell::new(false), empty_polls: Cell::new(0) })
    }

    pub fn queue(&self) -> &Arc<CompletionQueue> {
        &self.queue
    }

    /// Fills the start of `space` with at least one completion, and says how many.
    pub fn poll(&self, cx: &mut Context<'_>, space: &mut [Completion]) -> Poll<io::Result<usize>> {
        loop {
            let count = self.queue.poll(space)?.len();
            if count > 0 {
                self.empty_polls.set(0);
                return Poll::Ready(Ok(count));
            }
            if self.empty_polls.get() < Self::PATIENCE {
                self.empty_polls.set(self.empty_polls.get() + 1);
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if self.armed.get() {
                ready!(self.notifications.poll_read(cx, Notifications::take))?;
                self.armed.set(false);
            } else {
                self.notifications.get_ref().arm()?;
                self.armed.set(true);
            }
        }
    }
}
