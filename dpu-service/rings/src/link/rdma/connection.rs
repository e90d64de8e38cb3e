//! A client's queue pair, and the task that drives it. That runs on the link's reactor.

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use forebay_rdma::{PoolKeys, poll_event};
use forebay_rdma_sys::{Capacity, Completion, CompletionQueue, Endpoint, Event, QueuePair};
use forebay_reactor::{Reactor, Readiness};

use super::regions::Regions;
use super::send_queue::{RdmaLink, SENDS, SendQueue};
use crate::link::interface::Link;

/// A device's own retries can outlast any deadline, and would hold the tenant's buffers meanwhile.
const SILENCE: Duration = Duration::from_secs(15);

/// For so long, a request that is posted keeps the reactor from sleeping.
const PROMPT: Duration = Duration::from_millis(1);

/// An accepted queue pair on its way to a reactor.
pub struct Connection {
    queue_pair: QueuePair,
    completions: Arc<CompletionQueue>,
    endpoint: Endpoint,
    regions: Regions,
}

impl Connection {
    /// Grants a request that the caller has authenticated.
    pub fn accept(endpoint: Endpoint) -> io::Result<Self> {
        let device = endpoint.device()?;
        let completions = CompletionQueue::new(&device, SENDS)?;
        let capacity = Capacity { sends: SENDS, receives: 0, inline_bytes: 8 };
        let queue_pair = QueuePair::new(&endpoint, &device.shared_domain()?, &completions, capacity)?;
        endpoint.accept(&[])?;
        Ok(Self { queue_pair, completions, endpoint, regions: Regions::new() })
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// Makes it a link of the calling reactor. Only the client knows whether its memory `orders_writes`.
    pub fn link(self, reactor: &Reactor, orders_writes: bool) -> Rc<dyn Link> {
        let queue = Rc::new(SendQueue::new(PoolKeys::of(self.queue_pair.domain())));
        let link = RdmaLink { queue: queue.clone(), regions: self.regions.clone(), orders_writes };
        let driver = Driver { reactor: reactor.clone(), connection: self, queue: queue.clone() };
        reactor.spawn(async move {
            if let Err(error) = driver.run().await {
                tracing::warn!("an RDMA link has failed: {error}");
            }
            // With the queue pair gone, the device has let go of every buffer.
            drop(driver);
            queue.fail_all();
        });
        Rc::new(link)
    }
}

/// Its fields are dropped in this order, so the buffers and their keys outlive the queue pair.
struct Driver {
    reactor: Reactor,
    connection: Connection,
    queue: Rc<SendQueue>,
}

impl Driver {
    /// Ends when the client disconnects, or the link has been dropped and has nothing left to send.
    async fn run(&self) -> io::Result<()> {
        let Self { reactor, connection, queue } = self;
        let endpoint = Readiness::new(reactor, connection.endpoint.clone())?;
        let mut silent_since = None;
        while poll_fn(|cx| self.poll_work(&endpoint, cx)).await? {
            // SAFETY: the queue outlives the queue pair, and is told only of that one's completions.
            unsafe { queue.post(&connection.queue_pair) }?;
            if self.reap()? || !queue.has_posted() {
                silent_since = None;
            } else if reactor.now() - *silent_since.get_or_insert_with(|| reactor.now()) > SILENCE {
                return Err(io::Error::other(format!("the client has not answered for {SILENCE:?}")));
            }
            if silent_since.is_some_and(|since| reactor.now() - since > PROMPT) {
                reactor.next_poll().await;
            } else if queue.has_posted() {
                reactor.next_poll_awake().await;
            }
        }
        Ok(())
    }

    /// Whether there is work, or else the end.
    fn poll_work(&self, endpoint: &Readiness<Endpoint>, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        while let Poll::Ready(event) = poll_event(endpoint, cx)? {
            match event {
                Event::Resolved | Event::Established(_) => {}
                Event::Disconnected | Event::Rejected { .. } => return Poll::Ready(Ok(false)),
                Event::Failed(error) => return Poll::Ready(Err(error.into())),
            }
        }
        self.queue.poll_requests(cx).map(Ok)
    }

    /// Says whether anything has completed.
    fn reap(&self) -> io::Result<bool> {
        let mut space = [Completion::default(); 8];
        let completions = self.connection.completions.poll(&mut space)?;
        for completion in completions {
            completion.result().map_err(io::Error::other)?;
            self.queue.complete_through(completion.id());
        }
        Ok(!completions.is_empty())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.connection.endpoint.disconnect();
    }
}
