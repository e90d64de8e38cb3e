//! Posts a link's reads and writes, and reaps their completions. Runs on the link's reactor.
//!
//! All that one turn asks for is posted at once, and only the last request is signalled: a queue pair
//! completes in order, so that one stands for all.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_queue::{DataPointer, RINGS_REGION};
use forebay_rdma::{PoolKeys, poll_event};
use forebay_rdma_sys::{Action, Completion, Endpoint, Event, Local, Remote, Work};
use forebay_reactor::{Op, Reactor, Readiness};

use super::{Connection, Regions, SENDS};
use crate::{Link, LinkDown, LinkOp, Place};

/// A device's own retries can outlast any deadline, and would hold the tenant's buffers meanwhile.
const SILENCE: Duration = Duration::from_secs(15);

enum Request {
    Word { to: Remote, word: [u8; 8] },
    Transfer { remote: Remote, local: Local, is_write: bool, loan: usize },
}

/// A buffer that the device may be using. It stays here even if its operation is dropped.
#[derive(Default)]
struct Loan {
    buf: IoBuf,
    waker: Option<Waker>,
    result: Option<Result<(), LinkDown>>,
    abandoned: bool,
}

#[derive(Default)]
struct State {
    /// In order. The first `posted` are with the device, and the very first has the id `completed`.
    requests: VecDeque<Request>,
    posted: usize,
    completed: u64,
    loans: Vec<Loan>,
    vacant: Vec<usize>,
    pump: Option<Waker>,
    /// The link has been dropped, and only its last words remain to be sent.
    closing: bool,
    down: bool,
}

impl State {
    fn push(&mut self, request: Request) {
        self.requests.push_back(request);
        self.pump.take().into_iter().for_each(Waker::wake);
    }

    fn finish(&mut self, count: usize, result: Result<(), LinkDown>) {
        for _ in 0..count {
            if let Some(Request::Transfer { loan, .. }) = self.requests.pop_front() {
                self.loans[loan].result = Some(result);
                self.loans[loan].waker.take().into_iter().for_each(Waker::wake);
                if self.loans[loan].abandoned {
                    self.end_loan(loan);
                }
            }
        }
        self.posted = self.posted.saturating_sub(count);
        self.completed += count as u64;
    }

    fn end_loan(&mut self, loan: usize) -> IoBuf {
        self.vacant.push(loan);
        std::mem::take(&mut self.loans[loan]).buf
    }
}

struct Wire {
    state: Rc<RefCell<State>>,
    regions: Regions,
    keys: Rc<PoolKeys>,
    orders_writes: bool,
}

pub(super) fn start(connection: Connection, reactor: &Reactor, orders_writes: bool) -> Rc<dyn Link> {
    let (state, keys) =
        (Rc::new(RefCell::new(State::default())), PoolKeys::of(connection.queue_pair.domain()));
    let wire =
        Wire { state: state.clone(), regions: connection.regions.clone(), keys: keys.clone(), orders_writes };
    let (pump, ours) = (Pump { connection, state, _keys: keys }, reactor.clone());
    reactor.spawn(async move {
        let state = pump.state.clone();
        if let Err(error) = pump.run(&ours).await {
            tracing::warn!("an RDMA link has failed: {error}");
        }
        // With the queue pair gone, the device has let go of every buffer.
        drop(pump);
        let mut state = state.borrow_mut();
        let left = state.requests.len();
        state.down = true;
        state.finish(left, Err(LinkDown));
    });
    Rc::new(wire)
}

/// Its fields are dropped in this order, so the buffers and their keys outlive the queue pair.
struct Pump {
    connection: Connection,
    state: Rc<RefCell<State>>,
    _keys: Rc<PoolKeys>,
}

impl Pump {
    /// Ends when the client disconnects, or the link has been dropped and has nothing left to send.
    async fn run(&self, reactor: &Reactor) -> io::Result<()> {
        let endpoint = Readiness::new(reactor, self.connection.endpoint.clone())?;
        let mut silent_since = None;
        while poll_fn(|cx| self.poll_work(&endpoint, cx)).await? {
            self.post()?;
            if self.reap()? || self.state.borrow().posted == 0 {
                silent_since = None;
            } else if reactor.now() - *silent_since.get_or_insert_with(|| reactor.now()) > SILENCE {
                return Err(io::Error::other(format!("the client has not answered for {SILENCE:?}")));
            }
            if self.state.borrow().posted > 0 {
                reactor.next_poll().await;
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
        let mut state = self.state.borrow_mut();
        state.pump.get_or_insert_with(|| cx.waker().clone());
        if state.requests.is_empty() && !state.closing {
            Poll::Pending
        } else {
            Poll::Ready(Ok(!state.requests.is_empty()))
        }
    }

    fn post(&self) -> io::Result<()> {
        let state = &mut *self.state.borrow_mut();
        let batch = state.posted..state.requests.len().min(SENDS as usize);
        state.posted = batch.end;
        let work = batch.clone().map(|index| {
            let (action, inline) = match state.requests[index] {
                Request::Word { to, ref word } => {
                    (Action::Write { from: Local::unregistered(word), to }, true)
                }
                Request::Transfer { remote, local, is_write: true, .. } => {
                    (Action::Write { from: local, to: remote }, false)
                }
                Request::Transfer { remote, local, .. } => {
                    (Action::Read { from: remote, into: local }, false)
                }
            };
            Work::new(state.completed + index as u64, action).inline(inline).signalled(index + 1 == batch.end)
        });
        // SAFETY: words are inline, and a loan keeps each buffer until its request has completed or the
        // queue pair is gone.
        Ok(unsafe { self.connection.queue_pair.post(work) }?)
    }

    /// Says whether anything has completed.
    fn reap(&self) -> io::Result<bool> {
        let mut space = [Completion::default(); 8];
        let completions = self.connection.completions.poll(&mut space)?;
        for completion in completions {
            completion.result().map_err(io::Error::other)?;
            let mut state = self.state.borrow_mut();
            let count = completion.id() + 1 - state.completed;
            state.finish(count as usize, Ok(()));
        }
        Ok(!completions.is_empty())
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.connection.endpoint.disconnect();
    }
}

impl Wire {
    /// Queues the transfer at once, so that those made together are posted together.
    fn transfer<'a>(&'a self, region: u32, offset: u64, buf: &'a mut IoBuf, is_write: bool) -> LinkOp<'a> {
        let mut state = self.state.borrow_mut();
        // The client may have released the region while its command was in the service.
        let Some(remote) = self.regions.locate(region, offset, buf.len()).filter(|_| !state.down) else {
            return Op::ready(Err(LinkDown));
        };
        let Ok(local) =
            self.keys.local(buf).inspect_err(|error| tracing::warn!("an RDMA link has failed: {error}"))
        else {
            return Op::ready(Err(LinkDown));
        };
        let loan = state.vacant.pop().unwrap_or_else(|| {
            state.loans.push(Loan::default());
            state.loans.len() - 1
        });
        state.loans[loan].buf = std::mem::take(buf);
        state.push(Request::Transfer { remote, local, is_write, loan });
        Op::new(Lent { state: &self.state, loan, home: buf })
    }
}

struct Lent<'a> {
    state: &'a RefCell<State>,
    loan: usize,
    home: &'a mut IoBuf,
}

impl Future for Lent<'_> {
    type Output = Result<(), LinkDown>;

    fn poll(self: std::pin::Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let loan = &mut this.state.borrow_mut().loans[this.loan];
        let Some(result) = loan.result else {
            loan.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        *this.home = std::mem::take(&mut loan.buf);
        Poll::Ready(result)
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        match state.loans[self.loan].result {
            Some(_) => drop(state.end_loan(self.loan)),
            None => state.loans[self.loan].abandoned = true,
        }
    }
}

impl Link for Wire {
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        data.region != RINGS_REGION && self.regions.locate(data.region, data.offset, len_bytes).is_some()
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        match from {
            Place::Rings(offset) => self.transfer(RINGS_REGION, offset, buf, false),
            Place::Data(data) => self.transfer(data.region, data.offset, buf, false),
        }
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        self.transfer(to.region, to.offset, buf, true)
    }

    fn post(&self, offset: u64, word: u64) {
        let mut state = self.state.borrow_mut();
        if let Some(to) = self.regions.locate(RINGS_REGION, offset, 8).filter(|_| !state.down) {
            state.push(Request::Word { to, word: word.to_le_bytes() });
        }
    }

    fn orders_writes(&self) -> bool {
        self.orders_writes
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        state.closing = true;
        state.pump.take().into_iter().for_each(Waker::wake);
    }
}
