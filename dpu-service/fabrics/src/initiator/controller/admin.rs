//! A controller's admin queue: bringing the controller up, keeping it alive and shutting it down. Runs
//! on its devices' home reactor.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{IoBuf, Protection};
use forebay_net::address::{Endpoint, Transport};
use forebay_nvme::admin::{AsyncEvent, Feature, GetLog, Identify, Notices};
use forebay_nvme::fabrics::{Capabilities, Configuration, ControllerStatus, Property};
use forebay_nvme::identify::{self, Cns, VendorData};
use forebay_nvme::tcp::ADMIN_IN_CAPSULE_BYTES;
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode};
use forebay_reactor::{Instant, Reactor};
use zerocopy::FromBytes;

use super::auth_policy::Authenticator;
use super::connector::Connector;
use crate::initiator::error::PathError;
use crate::security::Credentials;
use crate::security::psk::Psk;
use crate::transport::{self, QueuePair, QueueSetup};

const ENTRIES: u8 = 32;
const STATUS_POLL: Duration = Duration::from_millis(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// The least that is allowed for a controller's commands to end after its keep-alive time has run out.
const GRACE: Duration = Duration::from_secs(1);

const ENABLED: Configuration = Configuration::new().with_iosqes(6).with_iocqes(4).with_enable(true);

pub(crate) struct Admin {
    pub reactor: Reactor,
    pub queue: QueuePair,
    pub cntlid: u16,
    pub capabilities: Capabilities,
    pub identity: Box<identify::Controller>,
    pub psk: Option<Arc<Psk>>,
    /// As it was when the controller came up.
    pub protection: Protection,
    /// What it came up with.
    pub credentials: Credentials,
    keep_alive: Duration,
    /// When the controller last restarted its keep-alive timer, at the latest.
    acknowledged: Cell<Instant>,
    /// Whether a Keep Alive is on its way, and may yet restart that timer.
    unacknowledged: Cell<bool>,
}

async fn within<T>(
    reactor: &Reactor,
    limit: Duration,
    step: impl Future<Output = Result<T, PathError>>,
) -> Result<T, PathError> {
    reactor.timeout(limit, step).await.map_err(|_| PathError::ConnectTimeout(limit))?
}

impl Admin {
    /// Gets a new, running controller from the first of the endpoint's addresses that gives one.
    pub async fn connect(
        reactor: &Reactor,
        connector: &Connector,
        endpoint: &Endpoint,
        nqn: &str,
    ) -> Result<Self, PathError> {
        let limit = connector.options.connect_timeout();
        let addresses = transport::resolve(reactor, &*connector.network, endpoint, limit).await;
        let mut causes = Vec::new();
        for address in addresses.map_err(|error| Arc::new(transport::Error::Io(error)))? {
            let attempt = async {
                let opening = Self::open(reactor, connector, endpoint.transport, address, nqn);
                within(reactor, limit, opening).await?.enable(limit).await
            };
            match attempt.await {
                Ok(admin) => return Ok(admin),
                Err(cause) => causes.push(cause),
            }
        }
        Err(PathError::Addresses(causes))
    }

    async fn open(
        reactor: &Reactor,
        connector: &Connector,
        transport: Transport,
        address: SocketAddr,
        nqn: &str,
    ) -> Result<Self, PathError> {
        let options = &connector.options;
        let setup = QueueSetup {
            transport,
            address,
            route: options.route,
            qid: 0,
            cntlid: 0,
            depth: ENTRIES - 1,
            in_capsule_bytes: ADMIN_IN_CAPSULE_BYTES,
            digests: options.digests(false),
            timeout: options.io_timeout.max(options.connect_timeout()),
        };
        let credentials = connector.credentials.borrow().clone();
        let (queue, psk) = connector.open_admin(reactor, &credentials, nqn, setup).await?;
        let connected = connector.connect(&queue, nqn).await?;
        let authenticates = connected.needs_authentication();
        let authenticator = Authenticator { reactor, connector, queue: &queue, nqn, authenticates };
        let dhchap = authenticator.prove(&credentials).await?;
        let mut this = Self {
            cntlid: connected.cntlid(),
            psk,
            protection: Protection { tls: queue.cipher_suite.clone(), dhchap },
            credentials,
            reactor: reactor.clone(),
            queue,
            capabilities: Capabilities::new(),
            identity: Box::default(),
            keep_alive: options.keep_alive,
            acknowledged: Cell::new(reactor.now()),
            unacknowledged: Cell::new(false),
        };
        this.capabilities =
            Capabilities::from_bits(this.run("reading CAP", Property::CAPABILITIES.get()).await?);
        Ok(this)
    }

    /// Each command may take `limit`. To become ready, the controller also has the time that it asks for.
    async fn enable(mut self, limit: Duration) -> Result<Self, PathError> {
        // Linux rounds CAP.TO up to whole seconds, which never gives more than this.
        let ready_within =
            limit.max(Duration::from_millis(500) * (u32::from(self.capabilities.timeout_500ms()) + 1));
        let enabling = self.configure(ENABLED, |status| status.ready(), limit);
        self.reactor
            .timeout(ready_within, enabling)
            .await
            .map_err(|_| PathError::NotReady(ready_within))??;
        let identity = within(&self.reactor, limit, self.identify(Cns::CONTROLLER, 0, false)).await?;
        *self.identity = identity;
        Ok(self)
    }

    /// Sets CC, and waits for CSTS to follow. Each command may take `limit`.
    async fn configure(
        &self,
        configuration: Configuration,
        is_done: fn(ControllerStatus) -> bool,
        limit: Duration,
    ) -> Result<(), PathError> {
        let run = |what, command| within(&self.reactor, limit, self.run(what, command));
        let value = configuration.with_page_size(self.capabilities.mpsmin()).into_bits();
        run("setting CC", Property::CONFIGURATION.set(value.into())).await?;
        loop {
            match ControllerStatus::from_bits(run("reading CSTS", Property::STATUS.get()).await? as u32) {
                status if status.fatal() => return Err(PathError::Fatal),
                status if is_done(status) => return Ok(()),
                _ => self.reactor.sleep(STATUS_POLL).await,
            }
        }
    }

    pub async fn shut_down(&self) {
        // The connection closes next whatever comes of this, and all data has been flushed.
        let shutdown =
            self.configure(ENABLED.with_shutdown(1), |status| status.shut_down(), SHUTDOWN_TIMEOUT);
        let _ = self.reactor.timeout(SHUTDOWN_TIMEOUT, shutdown).await;
    }

    /// Runs a command without data, which must succeed, and returns its result.
    pub async fn run(&self, what: &'static str, command: Command) -> Result<u64, PathError> {
        self.transfer(what, command, &mut IoBuf::default()).await
    }

    async fn transfer(
        &self,
        what: &'static str,
        command: Command,
        buf: &mut IoBuf,
    ) -> Result<u64, PathError> {
        let completion = self.queue.submit(command, buf).await?;
        match completion.status {
            status if status.is_success() => Ok(completion.result),
            status => Err(PathError::Failed { what, status }),
        }
    }

    /// `T` is 4,096 bytes long. `is_in_use` says that the namespace has been found to be the right one.
    pub async fn identify<T: FromBytes>(&self, cns: Cns, nsid: u32, is_in_use: bool) -> Result<T, PathError> {
        let mut data = IoBuf::new(Identify::DATA_BYTES);
        let mut command = Identify { cns, nsid, csi: 0 }.command();
        // Otherwise the writes that are on their way could reach another volume that has taken the NSID.
        if is_in_use && self.vendor_data().is_some() {
            command.cdw15 = Identify::ONLY_CHECKS.into();
        }
        self.transfer("Identify", command, &mut data).await?;
        Ok(T::read_from_bytes(&data).expect("the size of Identify's data"))
    }

    /// A number of the controller's smallest pages, given by its logarithm, in bytes. Zero is no limit.
    pub fn pages_to_bytes(&self, log2: u8) -> u64 {
        let shift = 12 + u32::from(self.capabilities.mpsmin()) + u32::from(log2);
        if log2 == 0 { u64::MAX } else { 1u64.checked_shl(shift).unwrap_or(u64::MAX) }
    }

    /// Reads part of a log, in as many commands as the controller needs.
    pub async fn log(&self, whole: GetLog) -> Result<Vec<u8>, PathError> {
        let piece_bytes = self.pages_to_bytes(self.identity.mdts).min(256 << 10);
        let mut log = Vec::new();
        for done in (0..whole.len_bytes).step_by(piece_bytes as usize) {
            let len_bytes = piece_bytes.min(whole.len_bytes - done);
            let retain_event = whole.retain_event || done + len_bytes < whole.len_bytes;
            let command = GetLog { offset: whole.offset + done, len_bytes, retain_event, ..whole }
                .command(ALL_NAMESPACES);
            let mut piece = IoBuf::new(len_bytes as usize);
            self.transfer("Get Log Page", command, &mut piece).await?;
            log.extend_from_slice(&piece);
        }
        Ok(log)
    }

    /// Enables those of the notices that the controller has, and says whether it has any.
    pub async fn enable_notices(&self, wanted: Notices) -> Result<bool, PathError> {
        let offered = wanted.into_bits() & self.identity.oaes.get();
        if offered != 0 {
            self.run("enabling events", Feature::ASYNC_EVENTS.set(offered)).await?;
        }
        Ok(offered != 0)
    }

    pub async fn next_event(&self) -> Result<AsyncEvent, PathError> {
        let result = self.run("waiting for events", Command::new(Opcode::ASYNC_EVENT_REQUEST, 0)).await?;
        Ok(AsyncEvent::from_bits(result as u32))
    }

    /// Keeps the controller alive for as long as it answers, and then says what went wrong.
    pub async fn keep_alive(&self) -> PathError {
        let pause = self.keep_alive / 4;
        loop {
            if let Ok(cause) = self.reactor.timeout(pause, self.queue.closed()).await {
                return cause.into();
            }
            self.unacknowledged.set(true);
            let command = self.run("Keep Alive", Command::new(Opcode::KEEP_ALIVE, 0));
            match self.reactor.timeout(self.keep_alive - pause, command).await {
                Ok(Ok(_)) => self.acknowledged.set(self.reactor.now()),
                Ok(Err(cause)) => return cause,
                Err(_) => return PathError::KeepAliveTimeout(self.keep_alive),
            }
            self.unacknowledged.set(false);
        }
    }

    /// Asks for `count` I/O queues, and says how many the controller grants.
    pub async fn request_queues(&self, count: usize) -> Result<usize, PathError> {
        let request = Feature::NUMBER_OF_QUEUES.set((count as u32 - 1) * 0x1_0001);
        let counts = self.run("asking for queues", request).await?;
        Ok(usize::from((counts as u16).min((counts >> 16) as u16)) + 1)
    }

    /// What a Forebay target says of itself.
    pub fn vendor_data(&self) -> Option<&VendorData> {
        Some(&self.identity.vendor).filter(|vendor| vendor.signature == VendorData::SIGNATURE)
    }

    /// When the controller, whose queues we have just closed, must have given up its commands.
    pub fn expiry(&self) -> Instant {
        let periods = 1 + u32::from(self.unacknowledged.get());
        match self.vendor_data() {
            Some(_) => self.acknowledged.get() + self.keep_alive * periods + self.grace(),
            None => self.reactor.now() + self.longest_life(),
        }
    }

    /// How long a controller like this one can outlive its host, if nothing else is known. Other targets
    /// count any command as a sign of life, or look at their timer only once per period.
    pub fn longest_life(&self) -> Duration {
        // A controller rounds the keep-alive time up to its timer's steps, which may be as long as 10 s.
        let step_ms = (u64::from(self.identity.kas.get()) * 100).max(1);
        let period = Duration::from_millis((self.keep_alive.as_millis() as u64).next_multiple_of(step_ms));
        period * 2 + self.grace()
    }

    fn grace(&self) -> Duration {
        GRACE.max(Duration::from_millis(self.identity.cqt.get().into()))
    }
}
