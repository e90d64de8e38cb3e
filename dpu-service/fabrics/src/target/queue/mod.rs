//! One connection's queue, of either transport: its controller, its commands and its keep-alive timer.
//!
//! It lives on one reactor. Others reach it through a `QueueHandle`.

mod auth_state;
mod calls;
mod command_table;
mod io_context;
mod request;

pub(crate) use auth_state::{AuthState, TRANSACTION_TIMEOUT};
pub(crate) use io_context::{CheckedNamespace, HostNamespace, IoContext};
pub(crate) use request::{CommandHandle, Reply, Request};

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};
use forebay_volume::CapPermit;
use tokio::sync::{Mutex, Notify, mpsc};

use super::state::{Connection, Controller, Message, Shared, Subsystem, Tls};
use command_table::CommandTable;

/// How long a new connection has to get through Connect.
// limit: queue.connect-timeout
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The controller that Connect has made a queue part of.
pub(crate) struct Membership {
    pub controller: Arc<Controller>,
    /// A discovery controller has none.
    pub subsystem: Option<Arc<Subsystem>>,
    pub qid: u16,
    pub entries: u32,
    pub flow_control: bool,
    pub io: Option<IoContext>,
    /// An I/O queue counts against its tenant's cap.
    pub _permit: Option<CapPermit>,
}

pub(crate) struct Queue {
    pub reactor: Reactor,
    pub shared: Arc<Shared>,
    pub connection: Connection,
    pub member: OnceCell<Membership>,
    pub tls: OnceCell<Tls>,
    pub auth: AuthState,
    pub messages: RefCell<Option<mpsc::UnboundedReceiver<Message>>>,
    pub commands: RefCell<CommandTable>,
    pub received: Cell<u64>,
    pub deadline: Cell<Instant>,
    pub deadline_moved: Notify,
    pub stopped: Cell<bool>,
    pub went_idle: Notify,
    /// Admin commands that give data take turns, which bounds their memory.
    pub reply_turn: Mutex<()>,
}

impl Queue {
    pub fn new(
        reactor: &Reactor,
        shared: Arc<Shared>,
        connection: Connection,
        messages: mpsc::UnboundedReceiver<Message>,
    ) -> Rc<Self> {
        Rc::new(Self {
            reactor: reactor.clone(),
            shared,
            connection,
            member: OnceCell::new(),
            tls: OnceCell::new(),
            auth: AuthState::default(),
            messages: RefCell::new(Some(messages)),
            commands: RefCell::default(),
            received: Cell::new(0),
            deadline: Cell::new(reactor.now() + CONNECT_TIMEOUT),
            deadline_moved: Notify::new(),
            stopped: Cell::new(false),
            went_idle: Notify::new(),
            reply_turn: Mutex::new(()),
        })
    }

    /// What this queue's I/O commands share, if it may run any.
    pub fn io(&self) -> Option<&IoContext> {
        let io = self.member.get()?.io.as_ref()?;
        self.auth.is_done().then_some(io)
    }

    /// Restarts the keep-alive timer, which only an admin queue has, unless it has run out.
    pub fn heard_from_host(&self) {
        let admin = self.member.get().filter(|member| member.qid == 0);
        let span = admin.and_then(|member| member.controller.keep_alive());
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

    /// Logs what the host has done wrong. A host can cause any number of these, so they are rate-limited.
    pub fn warn(&self, cause: &dyn Display) {
        if self.shared.peer_log.allows(self.reactor.now()) {
            let host = self.member.get().map(|member| member.controller.host_nqn.as_str());
            tracing::warn!(peer = %self.connection.peer, host = ?host.unwrap_or("unknown"), "NVMe-oF: {cause}");
        }
    }
}
