//! One queue of any transport: its commands in flight, and how they are aborted and drained. Runs on
//! one reactor; others reach it through a [`super::handle::QueueHandle`].

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt::Display;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use forebay_nvme::{Command, Completion, Status};
use forebay_reactor::{Instant, Op, Reactor};
use tokio::sync::{Mutex, Notify, mpsc, oneshot};

use super::admin;
use super::authentication::{self, Gate};
use super::connections::Connection;
use super::controller::Controller;
use super::handle::Order;
use super::io::{self, IoContext};
use super::protection::Tls;
use super::request::{Exchange, Request};

/// How long a new connection has to get through Connect.
// limit: queue.connect-timeout
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// What Connect made of a queue.
pub(super) struct Binding {
    pub controller: Arc<Controller>,
    pub qid: u16,
    pub entries: u32,
    pub flow_control: bool,
    pub io: Option<IoContext>,
    /// An I/O queue counts against its tenant's cap.
    pub _claim: Option<forebay_volume::Claim>,
}

#[derive(Default)]
struct Slot {
    cid: u16,
    nsid: u32,
    /// Set while the command waits for something that it may be taken out of.
    waker: Option<Waker>,
    abortable: bool,
    aborted: bool,
    storing: bool,
    /// Whether someone waits for its store to end.
    awaited: bool,
}

impl Slot {
    /// A command that waits for its data notices only when that has come.
    fn abort(&mut self) {
        self.aborted = true;
        if std::mem::take(&mut self.abortable) {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

#[derive(Default)]
struct Slots {
    all: Vec<Slot>,
    vacant: Vec<usize>,
    awaited: usize,
    settlers: Vec<oneshot::Sender<()>>,
}

pub(crate) struct Queue {
    pub(super) reactor: Reactor,
    pub(super) connection: Connection,
    pub(super) binding: OnceCell<Binding>,
    pub(super) tls: OnceCell<Tls>,
    pub(super) gate: Gate,
    orders: RefCell<Option<mpsc::UnboundedReceiver<Order>>>,
    slots: RefCell<Slots>,
    received: Cell<u64>,
    deadline: Cell<Instant>,
    deadline_moved: Notify,
    stopped: Cell<bool>,
    went_idle: Notify,
    /// Admin commands that give data take turns, which bounds their memory.
    pub(super) reply_turn: Mutex<()>,
}

impl Queue {
    pub(super) fn new(
        reactor: &Reactor,
        connection: Connection,
        orders: mpsc::UnboundedReceiver<Order>,
    ) -> Rc<Self> {
        Rc::new(Self {
            reactor: reactor.clone(),
            connection,
            binding: OnceCell::new(),
            tls: OnceCell::new(),
            gate: Gate::default(),
            orders: RefCell::new(Some(orders)),
            slots: RefCell::default(),
            received: Cell::new(0),
            deadline: Cell::new(reactor.now() + CONNECT_TIMEOUT),
            deadline_moved: Notify::new(),
            stopped: Cell::new(false),
            went_idle: Notify::new(),
            reply_turn: Mutex::new(()),
        })
    }

    /// The data that an I/O command may carry in its capsule, if this is an I/O queue.
    pub fn io_in_capsule_bytes(&self) -> Option<usize> {
        self.binding.get()?.io.as_ref().map(|_| self.connection.shared.options.in_capsule_bytes)
    }

    /// Whether the queue belongs to a controller of a subsystem, and so to a listed host.
    pub fn is_trusted(&self) -> bool {
        self.gate.is_open()
            && self.binding.get().is_some_and(|binding| binding.controller.subsystem().is_some())
    }

    /// A hint that the host is about to submit `command`, which may be anything.
    pub fn announce(&self, command: &Command) {
        if let Some(io) = self.binding.get().and_then(|it| it.io.as_ref()).filter(|_| self.gate.is_open()) {
            io.announce(command);
        }
    }

    /// Starts a command, unless the host has overrun the queue.
    #[must_use]
    pub fn submit(self: &Rc<Self>, command: Command, exchange: impl Exchange) -> bool {
        let Some(index) = self.take_slot(&command) else { return false };
        self.received.set(self.received.get() + 1);
        let request = Request { ticket: Ticket { queue: self.clone(), index }, command, exchange };
        let is_io = self.gate.is_open() && self.binding.get().is_some_and(|binding| binding.io.is_some());
        let mut op = match is_io && command.fabrics_kind().is_none() {
            true => Op::new(io::execute(request)),
            false => Op::new(admin::execute(request)),
        };
        // Many commands never wait, and need no task.
        if Pin::new(&mut op).poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.reactor.spawn(op);
        }
        true
    }

    fn take_slot(&self, command: &Command) -> Option<usize> {
        let mut slots = self.slots.borrow_mut();
        let entries = self.binding.get().map_or(1, |it| match it.qid {
            0 => it.entries,
            _ => it.controller.allowance.slots(it.entries),
        }) as usize;
        let index = slots.vacant.pop().or_else(|| (slots.all.len() < entries).then_some(slots.all.len()))?;
        let fresh = Slot { cid: command.cid.get(), nsid: command.nsid.get(), ..Slot::default() };
        match slots.all.get_mut(index) {
            Some(slot) => *slot = fresh,
            None => slots.all.push(fresh),
        }
        Some(index)
    }

    /// What a completion that goes out now says of the submission queue.
    pub(super) fn id_and_head(&self) -> (u16, u16) {
        self.binding.get().map_or((0, 0), |binding| match binding.flow_control {
            true => (binding.qid, (self.received.get() % u64::from(binding.entries)) as u16),
            false => (binding.qid, Completion::NO_FLOW_CONTROL),
        })
    }

    /// Restarts the keep-alive timer, which only an admin queue has, unless it has run out.
    pub(super) fn heard_from_host(&self) {
        let admin = self.binding.get().filter(|binding| binding.qid == 0);
        let span = admin.and_then(|binding| binding.controller.keep_alive());
        let now = self.reactor.now();
        if now >= self.deadline.get() {
            return;
        }
        self.deadline.set(span.map_or(Instant::NEVER, |span| now + span));
        if let Some(admin) = admin {
            admin.controller.set_expiry(self.deadline.get());
        }
        self.deadline_moved.notify_one();
    }

    /// Carries out orders and keeps time. When it returns, the transport must call [`Self::stop`].
    pub async fn supervise(&self) {
        loop {
            let order = poll_fn(|cx| {
                self.orders.borrow_mut().as_mut().map_or(Poll::Ready(None), |orders| orders.poll_recv(cx))
            });
            tokio::select! {
                biased;
                order = order => match order {
                    Some(Order::Abort { cid, aborted }) => drop(aborted.send(self.abort(cid))),
                    Some(Order::AbortNamespace { nsid, settled }) => {
                        self.slots.borrow_mut().all.iter_mut().filter(|slot| slot.nsid == nsid).for_each(Slot::abort);
                        self.settle(settled);
                    }
                    Some(Order::Settle(settled)) => self.settle(settled),
                    Some(Order::ReviewSecret) => authentication::review(self),
                    Some(Order::Stop) | None => return,
                },
                () = self.deadline_moved.notified() => {}
                () = self.reactor.sleep_until(self.deadline.get().min(self.gate.deadline())) => {
                    let missed = match self.binding.get() {
                        Some(_) if self.gate.deadline() <= self.deadline.get() => "proof of the host's secret",
                        Some(_) => "a Keep Alive",
                        None => "a Connect",
                    };
                    return self.log_fault(&format_args!("{missed} did not arrive in time"));
                }
            }
        }
    }

    pub(super) fn abort(&self, cid: u16) -> bool {
        let mut slots = self.slots.borrow_mut();
        slots.all.iter_mut().find(|slot| slot.abortable && slot.cid == cid).map(Slot::abort).is_some()
    }

    /// Keeps `settled` until the stores that are under way have ended.
    fn settle(&self, settled: oneshot::Sender<()>) {
        let mut slots = self.slots.borrow_mut();
        slots.all.iter_mut().for_each(|slot| slot.awaited = slot.storing);
        slots.awaited = slots.all.iter().filter(|slot| slot.awaited).count();
        if slots.awaited > 0 {
            slots.settlers.push(settled);
        }
    }

    /// Drops the commands that have not reached a device, and lets no other reach one. The host's
    /// writes on other queues wait for the rest, since it may already be sending them again.
    pub fn stop(self: &Rc<Self>) {
        self.stopped.set(true);
        self.slots.borrow_mut().all.iter_mut().filter_map(|slot| slot.waker.take()).for_each(Waker::wake);
        let binding = self.binding.get();
        if let Some(admin) = binding.filter(|binding| binding.qid == 0) {
            admin.controller.end();
        }
        let (settled, answer) = oneshot::channel();
        self.settle(settled);
        let io = binding.and_then(|binding| binding.io.as_ref());
        let hold = io.filter(|_| self.slots.borrow().awaited > 0).map(|io| io.holds.hold());
        let this = self.clone();
        self.reactor.spawn(async move {
            let _ = answer.await;
            drop((hold, this.orders.take()));
        });
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stopped.get()
    }

    /// Waits until the stopped queue has no command left.
    pub async fn idle(&self) {
        let is_idle = || self.slots.borrow().vacant.len() == self.slots.borrow().all.len();
        while !is_idle() {
            self.went_idle.notified().await;
        }
    }

    pub fn log_fault(&self, cause: &dyn Display) {
        if self.connection.shared.peer_log.allows(self.reactor.now()) {
            let host = self.binding.get().map(|binding| binding.controller.host_nqn.as_str());
            tracing::warn!(peer = %self.connection.peer, host = ?host.unwrap_or("unknown"), "NVMe-oF: {cause}");
        }
    }
}

/// A command's place in its queue.
pub(super) struct Ticket {
    pub queue: Rc<Queue>,
    index: usize,
}

impl Ticket {
    fn slot<T>(&self, access: impl FnOnce(&mut Slot) -> T) -> T {
        access(&mut self.queue.slots.borrow_mut().all[self.index])
    }

    /// Runs `wait`, and drops it if the queue stops or, where `abortable`, the host aborts the command.
    pub async fn interruptible<T>(
        &self,
        abortable: bool,
        wait: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let mut wait = pin!(wait);
        poll_fn(|cx| {
            if self.queue.stopped.get() {
                return Poll::Ready(Err(Status::QUEUE_DELETED));
            }
            if abortable && self.slot(|slot| slot.aborted) {
                return Poll::Ready(Err(Status::ABORT_REQUESTED));
            }
            let result = wait.as_mut().poll(cx);
            let waker = result.is_pending().then(|| cx.waker().clone());
            self.slot(|slot| (slot.abortable, slot.waker) = (abortable && waker.is_some(), waker));
            result
        })
        .await
    }

    /// Runs `store`, which changes data, to its end. Draining and fencing wait for it.
    pub async fn storing(&self, store: impl Future<Output = Result<(), Status>>) -> Result<(), Status> {
        if self.queue.stopped.get() {
            return Err(Status::QUEUE_DELETED);
        }
        if self.slot(|slot| slot.aborted) {
            return Err(Status::ABORT_REQUESTED);
        }
        self.slot(|slot| slot.storing = true);
        let result = store.await;
        self.slot(|slot| slot.storing = false);
        if self.slot(|slot| std::mem::take(&mut slot.awaited)) {
            let mut slots = self.queue.slots.borrow_mut();
            slots.awaited -= 1;
            if slots.awaited == 0 {
                slots.settlers.clear();
            }
        }
        result
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.slot(|slot| slot.abortable = false);
        self.queue.slots.borrow_mut().vacant.push(self.index);
        if self.queue.stopped.get() {
            self.queue.went_idle.notify_one();
        }
    }
}
