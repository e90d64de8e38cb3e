//! The initiator: a remote namespace, reached over one or more paths, as a block device.
//!
//! One reactor, the device's home, runs a task per path that connects, keeps the controller alive and
//! follows its events. Each reactor that does I/O has its own queue to each controller.

mod admin;
mod association;
mod cache;
mod channel;
mod claim;
mod device;
mod discovery;
mod lanes;
mod namespace;
mod options;
mod path;
mod protection;
pub(crate) mod slots;
mod supervisor;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crc_fast::CrcAlgorithm;
use forebay_block::{Device, IoBuf};
use forebay_net::{Network, Route};
use forebay_nvme::tcp::Digests;
use forebay_nvme::{Command, Completion};
use forebay_reactor::{Handle, Instant, Op, Reactor};
use parking_lot::Mutex;
use uuid::Uuid;

pub use claim::{Process, RegistrationError, RegistrationRequest, Takeover};
pub use options::{InitiatorOptions, OptionsError};

use crate::security::psk::Psk;
use crate::{Credentials, PathAddress, Transport};
use device::{Core, Remote};
use forebay_nvme::fabrics::is_nqn;
use options::DigestRequest;

/// The most paths that one device has, listed or discovered.
// limit: initiator.paths
const MAX_PATHS: usize = 16;

/// What a transport needs to know of a queue.
#[derive(Clone, Copy)]
pub(crate) struct QueueSetup {
    pub transport: Transport,
    pub route: Route,
    pub is_admin: bool,
    pub qid: u16,
    /// Zero for an admin queue.
    pub cntlid: u16,
    /// The commands that may be in flight; more wait their turn.
    pub depth: u8,
    pub in_capsule_bytes: usize,
    pub digests: DigestRequest,
    /// A command that takes longer closes the queue.
    pub timeout: Duration,
}

/// The queue closed before the command completed.
pub(crate) struct Lost {
    /// Whether the controller may have the command, and may yet carry it out.
    pub was_sent: bool,
}

/// A transport's connection to a controller, on one reactor. Dropping it closes it.
pub(crate) trait QueuePair {
    /// Runs a command, for which the transport fills in the ID and the data pointer. `buf` is lent as to
    /// a [`forebay_block::Channel`]. A success means that all of it was moved intact.
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>>;

    /// Closes the queue and sends nothing more.
    fn close(&self, cause: &str);

    /// Waits until the queue has closed, and says why it did.
    fn closed(&self) -> Op<'_, String>;
}

/// A transport's new connection.
pub(crate) struct Opened {
    pub queue: Box<dyn QueuePair>,
    /// Empty without TLS.
    pub cipher_suite: String,
    /// Those that the target agreed to.
    pub digests: Digests,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum OpenError {
    /// That of TLS, which another key might get through.
    #[error("{0}")]
    Handshake(String),
    #[error("{0}")]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Options(#[from] OptionsError),
    #[error("a remote namespace needs 1 to {MAX_PATHS} paths")]
    PathCount,
    #[error("{0:?} is not an NQN")]
    BadNqn(String),
    /// Lists each path with its cause. A later attempt may succeed.
    #[error("no path is up: {0}")]
    Unreachable(String),
    #[error("the paths do not lead to one namespace: {0}")]
    Mismatch(String),
}

/// This service as a host.
struct Host {
    reactors: Arc<[Handle]>,
    network: Arc<dyn Network>,
    nqn: String,
    process: Process,
    /// By the namespace's identity and the slice's host identifier.
    registrations: Mutex<BTreeMap<(String, Uuid), Weak<claim::Registration>>>,
    /// By when an earlier process of this host had crashed, if one did.
    crashed: OnceLock<Instant>,
}

impl Host {
    async fn open_queue(
        &self,
        reactor: &Reactor,
        address: SocketAddr,
        setup: QueueSetup,
        psk: Option<&Psk>,
    ) -> Result<Opened, OpenError> {
        crate::transport::open(reactor, &*self.network, address, setup, psk).await
    }
}

#[derive(Clone)]
pub struct RemoteNamespace {
    remote: Arc<Remote>,
}

impl RemoteNamespace {
    pub fn device(&self) -> Arc<dyn Device> {
        self.remote.clone()
    }

    /// Its UUID, else its NGUID, else its EUI-64, with the kind: `UUID 7d0c…`. Volumes' UUIDs are
    /// derived from this text, so its form must not change.
    pub fn identifier(&self) -> Option<String> {
        self.remote.core.namespace.get()?.identifier()
    }

    /// Connected queues prove a new secret in place, and connect again for a new TLS key.
    pub fn set_credentials(&self, credentials: Credentials) {
        self.remote.core.credentials.send_replace(credentials);
    }
}

pub struct Initiator {
    host: Arc<Host>,
    devices: AtomicUsize,
}

impl Initiator {
    /// The host identifier follows from `host_nqn`, so it too is the same after a restart.
    pub fn new(reactors: Arc<[Handle]>, network: Arc<dyn Network>, host_nqn: impl Into<String>) -> Self {
        let nqn = host_nqn.into();
        let hash = |algorithm| crc_fast::checksum(algorithm, nqn.as_bytes());
        let named = nqn.rsplit_once(":uuid:").and_then(|(_, uuid)| uuid.parse().ok());
        let service_id = named.unwrap_or_else(|| {
            Uuid::from_u64_pair(hash(CrcAlgorithm::Crc64Nvme), hash(CrcAlgorithm::Crc64Xz))
        });
        Self::of_process(reactors, network, nqn, Process { service_id, lock: 0, nonce: 0 })
    }

    /// Reservations know a host by its identifier, so one that takes over another's NQN needs its own.
    pub fn of_process(
        reactors: Arc<[Handle]>,
        network: Arc<dyn Network>,
        nqn: String,
        process: Process,
    ) -> Self {
        let host = Host {
            reactors,
            network,
            nqn,
            process,
            registrations: Mutex::default(),
            crashed: OnceLock::new(),
        };
        Self { host: Arc::new(host), devices: AtomicUsize::new(0) }
    }

    /// Says that this host's last process did not close its controllers. Targets may still have writes of
    /// it, so ours wait until those controllers must have expired, unless a claim fences them. Call it
    /// before connecting.
    pub fn follow_crash(&self, now: Instant) {
        let _ = self.host.crashed.set(now);
    }

    /// Tries every path once, and gives a device if any is up. From then on each path reconnects by
    /// itself. The device keeps the size that the namespace has now.
    pub async fn connect(
        &self,
        paths: &[PathAddress],
        options: InitiatorOptions,
    ) -> Result<Arc<dyn Device>, ConnectError> {
        self.open(paths, options, Credentials::default()).await.map(|namespace| namespace.device())
    }

    /// As [`Self::connect`], with secrets, and with more to be had from the result.
    pub async fn open(
        &self,
        paths: &[PathAddress],
        options: InitiatorOptions,
        credentials: Credentials,
    ) -> Result<RemoteNamespace, ConnectError> {
        self.open_as(self.host.process.service_id, paths, options, credentials).await
    }

    /// As [`Self::open`], for the slice that starts at `offset_bytes`. Write to it only after
    /// [`RemoteNamespace::register_writer`].
    pub async fn open_slice(
        &self,
        offset_bytes: u64,
        paths: &[PathAddress],
        options: InitiatorOptions,
        credentials: Credentials,
    ) -> Result<RemoteNamespace, ConnectError> {
        let host_id = Uuid::from_u128(self.host.process.writer_id(offset_bytes).into_bits());
        let namespace = self.open_as(host_id, paths, options, credentials).await?;
        if namespace.fencing_obstacle().is_none() {
            // A process that crashed is still registered as a writer if it had writes under way.
            namespace.remote.core.crash_holds.lock().take();
        }
        Ok(namespace)
    }

    async fn open_as(
        &self,
        host_id: Uuid,
        paths: &[PathAddress],
        options: InitiatorOptions,
        credentials: Credentials,
    ) -> Result<RemoteNamespace, ConnectError> {
        options.check()?;
        if !(1..=MAX_PATHS).contains(&paths.len()) {
            return Err(ConnectError::PathCount);
        }
        if let Some(nqn) = paths.iter().map(|path| &path.nqn).chain([&self.host.nqn]).find(|nqn| !is_nqn(nqn))
        {
            return Err(ConnectError::BadNqn(nqn.clone()));
        }
        let home = self.devices.fetch_add(1, Ordering::Relaxed) % self.host.reactors.len();
        let core = Arc::new(Core::new(self.host.clone(), host_id, options, credentials));
        // Made first, so that its destructor ends the tasks however this call ends.
        let remote = Arc::new(Remote::new(core.clone()));
        let paths = paths.to_vec();
        let started = self.host.reactors[home].call(move |reactor| supervisor::start(reactor, core, paths));
        started.await.unwrap_or_else(|| Err(ConnectError::Unreachable("the service is stopping".into())))?;
        Ok(RemoteNamespace { remote })
    }
}
