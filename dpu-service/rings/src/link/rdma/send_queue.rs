//! Queues a link's reads and writes as work requests, until they have completed. Runs on the link's reactor.
//!
//! All that one turn asks for is posted at once, and only the last request is signalled: a queue pair
//! completes in order, so that one stands for all.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker, ready};

use forebay_block::{InFlight, IoBuf, Slab};
use forebay_queue::{DataPointer, RINGS_REGION};
use forebay_rdma::PoolKeys;
use forebay_rdma_sys::{Action, Local, QueuePair, Remote, Work};
use forebay_reactor::Op;

use super::regions::Regions;
use crate::link::interface::{Link, LinkDown, LinkOp, Place};

/// The most work requests that one queue pair has outstanding.
pub(super) const SENDS: u32 = 512;

enum Request {
    Word { to: Remote, word: [u8; 8] },
    Transfer { action: Action<'static>, slot: usize },
}

/// A buffer that the device may be using. It stays in the table even if its operation is dropped.
struct Transfer {
    buf: IoBuf,
    result: Result<(), LinkDown>,
}

#[derive(Default)]
struct State {
    /// In order. The first `posted` are with the device, and the very first has the id `completed`.
    requests: VecDeque<Request>,
    posted: usize,
    completed: u64,
    /// The id of the latest read of dormant rings.
    dormant_read: Option<u64>,
    driver: Option<Waker>,
    /// The link has been dropped, and only its last words remain to be sent.
    is_closing: bool,
    is_down: bool,
}

impl State {
    fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}

pub(super) struct SendQueue {
    state: RefCell<State>,
    transfers: InFlight<Transfer>,
    keys: Rc<PoolKeys>,
}

impl SendQueue {
    pub fn new(keys: Rc<PoolKeys>) -> Self {
        Self { state: RefCell::default(), transfers: InFlight::default(), keys }
    }

    /// Whether there are requests, or else the link has been dropped.
    pub fn poll_requests(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut state = self.state.borrow_mut();
        state.driver.get_or_insert_with(|| cx.waker().clone());
        let has_requests = !state.requests.is_empty();
        if has_requests || state.is_closing { Poll::Ready(has_requests) } else { Poll::Pending }
    }

    pub fn has_posted(&self) -> bool {
        self.state.borrow().posted > 0
    }

    /// Whether the one request that is outstanding is a read of dormant rings.
    pub fn is_dormant(&self) -> bool {
        let state = self.state.borrow();
        state.requests.len() == 1 && state.dormant_read == Some(state.completed)
    }

    /// Posts as many requests as there is room for.
    ///
    /// # Safety
    /// Until `queue_pair` is gone, the queue must live, and be told of a completion only once that has happened.
    pub unsafe fn post(&self, queue_pair: &QueuePair) -> io::Result<()> {
        let state = &mut *self.state.borrow_mut();
        let batch = state.posted..state.requests.len().min(SENDS as usize);
        state.posted = batch.end;
        let work = batch.clone().map(|index| {
            let (action, inline) = match state.requests[index] {
                Request::Word { to, ref word } => {
                    (Action::Write { from: Local::unregistered(word), to }, true)
                }
                Request::Transfer { action, .. } => (action, false),
            };
            Work::new(state.completed + index as u64, action).inline(inline).signalled(index + 1 == batch.end)
        });
        // SAFETY: words are inline, and the table keeps each buffer until its request has completed.
        Ok(unsafe { queue_pair.post(work) }?)
    }

    /// Completes the request with this id, and all before it.
    pub fn complete_through(&self, id: u64) {
        let mut state = self.state.borrow_mut();
        let count = (id + 1 - state.completed) as usize;
        for request in state.requests.drain(..count) {
            if let Request::Transfer { slot, .. } = request {
                self.transfers.finish(slot, |transfer| transfer.result = Ok(()));
            }
        }
        state.posted -= count;
        state.completed = id + 1;
    }

    /// Fails all transfers, and those to come.
    pub fn fail_all(&self) {
        self.state.borrow_mut().is_down = true;
        self.transfers.finish_all(|transfer| transfer.result = Err(LinkDown));
    }

    fn push(&self, request: Request) {
        let mut state = self.state.borrow_mut();
        state.requests.push_back(request);
        state.wake_driver();
    }
}

pub(super) struct RdmaLink {
    pub queue: Rc<SendQueue>,
    pub regions: Regions,
    pub failure: Arc<OnceLock<String>>,
}

impl RdmaLink {
    /// `None` if the link is down, or the client has released the region while its command was in the service.
    fn locate(&self, region: u32, offset: u64, len_bytes: usize) -> Option<Remote> {
        if self.queue.state.borrow().is_down { None } else { self.regions.locate(region, offset, len_bytes) }
    }

    fn fail(&self, error: &forebay_rdma_sys::Error) -> LinkDown {
        let _ = self.failure.set(format!("the service {error}"));
        LinkDown
    }

    /// Queues the transfer at once, so that those made together are posted together, unless its buffer has no key yet.
    fn transfer<'a>(&'a self, region: u32, offset: u64, buf: &'a mut IoBuf, is_write: bool) -> LinkOp<'a> {
        let Some(remote) = self.locate(region, offset, buf.len()) else { return Op::ready(Err(LinkDown)) };
        if let Some(slab) = self.queue.keys.missing(buf) {
            return self.register_and_transfer(slab, region, offset, buf, is_write);
        }
        let local = match self.queue.keys.local(buf) {
            Ok(local) => local,
            Err(error) => return Op::ready(Err(self.fail(&error))),
        };
        let pending =
            self.queue.transfers.start(|_| Transfer { buf: std::mem::take(buf), result: Err(LinkDown) });
        let action = match is_write {
            true => Action::Write { from: local, to: remote },
            false => Action::Read { from: remote, into: local },
        };
        self.queue.push(Request::Transfer { action, slot: pending.slot() });
        Op::new(poll_fn(move |cx| {
            let mut transfer = ready!(pending.poll_finished(cx));
            std::mem::swap(buf, &mut transfer.buf);
            Poll::Ready(transfer.result)
        }))
    }

    #[cold]
    fn register_and_transfer<'a>(
        &'a self,
        slab: Arc<Slab>,
        region: u32,
        offset: u64,
        buf: &'a mut IoBuf,
        is_write: bool,
    ) -> LinkOp<'a> {
        Op::new(async move {
            self.queue.keys.register(slab).await.map_err(|error| self.fail(&error))?;
            self.transfer(region, offset, buf, is_write).await
        })
    }
}

impl Link for RdmaLink {
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        data.region != RINGS_REGION && self.regions.locate(data.region, data.offset, len_bytes).is_some()
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        match from {
            Place::Rings(offset) => self.transfer(RINGS_REGION, offset, buf, false),
            Place::Data(data) => self.transfer(data.region, data.offset, buf, false),
        }
    }

    fn read_dormant<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        let mut state = self.queue.state.borrow_mut();
        state.dormant_read = Some(state.completed + state.requests.len() as u64);
        drop(state);
        self.read(from, buf)
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        self.transfer(to.region, to.offset, buf, true)
    }

    fn post(&self, offset: u64, word: u64) {
        if let Some(to) = self.locate(RINGS_REGION, offset, 8) {
            self.queue.push(Request::Word { to, word: word.to_le_bytes() });
        }
    }

    /// Payload regions are relaxed. Nor would strict ones do, since a NIC's firmware can relax every write, and
    /// verbs do not tell whether it does.
    fn orders_writes(&self) -> bool {
        false
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        let mut state = self.queue.state.borrow_mut();
        state.is_closing = true;
        state.wake_driver();
    }
}
