//! A host's commands in flight on one queue of either transport, between their callers and the connection's
//! task. Runs on the queue's reactor.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};

use forebay_block::{InFlight, IoBuf};
use forebay_nvme::{Command, Completion, Opcode};
use forebay_reactor::{Op, Reactor};
use tokio::sync::Notify;

use super::error::Error;
use super::host_queue::{Lost, QueuePair, QueueSetup};

/// A command times out after this many whole ticks of its queue's clock.
const TIMEOUT_TICKS: u32 = 8;

/// What a transport shares between the callers of a queue and the task that drives it.
pub(super) trait HostConnection: 'static {
    /// What it keeps for each command.
    type Progress: Default;

    fn commands(&self) -> &HostCommands<Self::Progress>;

    /// Whether it can read straight into memory that a tenant shares. Writes never come in such memory.
    fn fills_shared_buffers(&self) -> bool;

    /// Sends a command that is entering `slot`. It must not use [`Self::commands`].
    fn start(&self, slot: usize, submitted: &mut Submitted<Self::Progress>);
}

#[derive(Default)]
pub(super) struct Submitted<P> {
    pub command: Command,
    pub buf: IoBuf,
    pub was_sent: bool,
    /// Whether the transport still needs the buffer, whatever the controller has said.
    pub in_use: bool,
    pub completion: Option<Completion>,
    pub progress: P,
    /// The ticks since it started, unless it may take for ever.
    age: Option<u32>,
}

pub(super) struct HostCommands<P> {
    in_flight: InFlight<Submitted<P>>,
    /// Each slot's latest command ID. The low byte is the slot, and the rest counts its uses, so that a late
    /// answer is not taken for that of the slot's next command.
    ids: Box<[Cell<u16>]>,
    /// Why the queue has closed.
    cause: OnceCell<Arc<Error>>,
    closing: Notify,
    driver: RefCell<Waker>,
}

impl<P> HostCommands<P> {
    pub fn new(depth: u8) -> Self {
        Self {
            in_flight: InFlight::with_depth(depth.into()),
            ids: (0..depth.into()).map(Cell::new).collect(),
            cause: OnceCell::new(),
            closing: Notify::new(),
            driver: RefCell::new(Waker::noop().clone()),
        }
    }

    /// The slot of a command that the controller has and has not completed.
    pub fn find(&self, cid: u16) -> Option<usize> {
        let slot = usize::from(cid as u8);
        let found = self.in_flight.running(slot)?;
        (found.was_sent && found.command.cid.get() == cid && found.completion.is_none()).then_some(slot)
    }

    pub fn get(&self, slot: usize) -> RefMut<'_, Submitted<P>> {
        self.in_flight.running(slot).expect("a transport forgets a command once it has finished")
    }

    /// Changes a command, and hands it back to its caller if that finishes it.
    pub fn update(&self, slot: usize, change: impl FnOnce(&mut Submitted<P>)) {
        let mut submitted = self.get(slot);
        change(&mut submitted);
        if submitted.completion.is_some() && !submitted.in_use {
            drop(submitted);
            self.in_flight.finish(slot, |_| {});
        }
    }

    /// Whether the controller owes an answer, other than to a command that may take for ever.
    pub fn has_unanswered(&self) -> bool {
        self.in_flight.any_running(|it| it.age.is_some() && it.completion.is_none())
    }

    /// Lets no further command start. The first cause stays.
    pub fn close(&self, cause: Error) {
        self.cause.get_or_init(|| cause.into());
        self.in_flight.close();
        self.closing.notify_waiters();
        self.driver.borrow().wake_by_ref();
    }

    pub async fn closed(&self) -> Arc<Error> {
        loop {
            match self.cause.get() {
                Some(cause) => return cause.clone(),
                None => self.closing.notified().await,
            }
        }
    }

    /// Runs the work of the connection's task, unless the queue closes first. Unlike [`Self::closed`], it
    /// takes no lock at each poll.
    pub async fn while_open<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|cx| {
            self.driver.borrow_mut().clone_from(cx.waker());
            match self.cause.get() {
                Some(_) => Poll::Ready(None),
                None => work.as_mut().poll(cx).map(Some),
            }
        })
        .await
    }

    /// Gives every caller of a closed queue its buffer back. Nothing else may have or touch one any more.
    pub fn release_all(&self) {
        self.in_flight.finish_all(|_| {});
    }
}

/// Makes a queue pair of a connection, and starts the clock that times its commands out.
pub(super) fn queue_pair(
    reactor: &Reactor,
    connection: Rc<impl HostConnection>,
    setup: QueueSetup,
) -> Box<dyn QueuePair> {
    let timed = connection.clone();
    let clock = reactor.clone();
    reactor.spawn(async move {
        let commands = timed.commands();
        while clock.timeout(setup.timeout / TIMEOUT_TICKS, commands.closed()).await.is_err() {
            commands.in_flight.for_each_running(|it| it.age = it.age.map(|age| age + 1));
            if commands.in_flight.any_running(|it| it.age > Some(TIMEOUT_TICKS)) {
                commands.close(Error::Timeout(setup.timeout));
            }
        }
    });
    Box::new(HostQueue { connection, is_admin: setup.qid == 0 })
}

struct HostQueue<C: HostConnection> {
    connection: Rc<C>,
    is_admin: bool,
}

impl<C: HostConnection> HostQueue<C> {
    async fn run(&self, mut command: Command, buf: &mut IoBuf) -> Result<Completion, Lost> {
        let HostCommands { in_flight, ids, .. } = self.connection.commands();
        in_flight.acquire(1).await.map_err(|_| Lost { was_sent: false })?;
        let bounces = buf.is_shared() && !self.connection.fills_shared_buffers();
        let is_untimed =
            self.is_admin && matches!(command.opcode, Opcode::ASYNC_EVENT_REQUEST | Opcode::FENCE);
        let pending = in_flight.start(|slot| {
            ids[slot].update(|cid| (cid + 0x100) & 0x7fff);
            command.cid = ids[slot].get().into();
            let buf = if bounces { IoBuf::new(buf.len()) } else { std::mem::take(buf) };
            let mut submitted =
                Submitted { command, buf, age: (!is_untimed).then_some(0), ..Default::default() };
            self.connection.start(slot, &mut submitted);
            submitted
        });
        let mut finished = pending.finished().await;
        if !bounces {
            *buf = std::mem::take(&mut finished.buf);
        } else if finished.completion.is_some_and(|completion| completion.status().is_success()) {
            buf.copy_from_slice(&finished.buf);
        }
        finished.completion.ok_or(Lost { was_sent: finished.was_sent })
    }
}

impl<C: HostConnection> QueuePair for HostQueue<C> {
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>> {
        Op::new(self.run(command, buf))
    }

    fn close(&self) {
        self.connection.commands().close(Error::Dropped);
    }

    fn closed(&self) -> Op<'_, Arc<Error>> {
        Op::new(self.connection.commands().closed())
    }
}

impl<C: HostConnection> Drop for HostQueue<C> {
    fn drop(&mut self) {
        self.close();
    }
}
