//! The remote namespace as a [`Device`], and the state that its tasks on all reactors share.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use forebay_block::{Channel, Device, Geometry, Health, IoError, IoOp, Report};
use forebay_nvme::tcp::Digests;
use forebay_reactor::{Instant, Op, PerReactor, Reactor};
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::association::Association;
use super::channel::RemoteChannel;
use super::claim::Registration;
use super::lanes::Lanes;
use super::namespace::Description;
use super::path::{Path, Role};
use super::{Host, InitiatorOptions};
use crate::holds::{Hold, Holds};
use crate::{Credentials, Transport};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Life {
    Open,
    /// Controllers are shut down in order.
    Closing,
    /// Connections just close.
    Dropped,
}

#[derive(Default)]
pub(super) struct Counters {
    pub connects: AtomicU64,
    pub retries: AtomicU64,
    pub fenced_by_command: AtomicU64,
    pub fenced_by_time: AtomicU64,
}

/// Counts events after which every controller must be flushed, whether or not it has been written through.
pub(super) struct Sweeps {
    count: AtomicU64,
    /// The least count for which a sweep is owed.
    owed_from: AtomicU64,
}

impl Sweeps {
    fn new(is_owed: bool) -> Self {
        Self { count: 0.into(), owed_from: u64::from(!is_owed).into() }
    }

    pub fn add(&self) {
        self.count.fetch_add(1, Ordering::SeqCst);
    }

    /// The count, if a sweep is owed.
    pub fn owed(&self) -> Option<u64> {
        let count = self.count.load(Ordering::SeqCst);
        (count >= self.owed_from.load(Ordering::SeqCst)).then_some(count)
    }

    /// Records a sweep that began when [`Self::owed`] gave `owed`.
    pub fn note_done(&self, owed: Option<u64>) {
        self.owed_from.fetch_max(owed.map_or(0, |count| count + 1), Ordering::SeqCst);
    }
}

pub(super) struct Core {
    pub host: Arc<Host>,
    pub options: InitiatorOptions,
    pub credentials: watch::Sender<Credentials>,
    /// Which way of deriving the TLS key last worked.
    pub psk_hint: AtomicUsize,
    pub host_id: Uuid,
    /// Set by the first claim.
    pub registration: OnceLock<Arc<Registration>>,
    /// Hold writes back until the controllers of a process that crashed have expired. `None` once it is
    /// known that a claim will fence them instead.
    pub crash_holds: Mutex<Option<Vec<(Instant, Hold)>>>,
    /// Set by the first path that comes up.
    pub namespace: OnceLock<Description>,
    pub paths: Mutex<Vec<Arc<Path>>>,
    /// Holds writes back while a controller that did not answer one is not fenced.
    pub holds: Arc<Holds>,
    pub counters: Counters,
    /// Each path's task holds a receiver for as long as it runs.
    pub life: watch::Sender<Life>,
    changes: watch::Sender<()>,
    losses: AtomicU64,
    /// The losses that a flush has failed for. After a crash a sweep is owed from the start, since the
    /// process that crashed may have written through any controller.
    pub reported_losses: Sweeps,
    /// Writes that failed, or that an earlier writer left: what they stored can be read, and must then stay.
    pub strays: Sweeps,
}

impl Core {
    pub fn new(host: Arc<Host>, host_id: Uuid, options: InitiatorOptions, credentials: Credentials) -> Self {
        Self {
            reported_losses: Sweeps::new(host.crashed.get().is_some()),
            host,
            options,
            credentials: watch::Sender::new(credentials),
            psk_hint: 0.into(),
            host_id,
            registration: OnceLock::new(),
            crash_holds: Mutex::new(Some(Vec::new())),
            namespace: OnceLock::new(),
            paths: Mutex::default(),
            holds: Arc::default(),
            counters: Counters::default(),
            life: watch::Sender::new(Life::Open),
            changes: watch::Sender::new(()),
            losses: 0.into(),
            strays: Sweeps::new(false),
        }
    }

    pub fn geometry(&self) -> Geometry {
        self.namespace.get().expect("a device exists only once a path has been up").geometry
    }

    pub fn paths(&self) -> Vec<Arc<Path>> {
        self.paths.lock().clone()
    }

    pub fn associations(&self) -> Vec<Arc<Association>> {
        self.paths.lock().iter().filter_map(|path| path.association()).collect()
    }

    /// Tells watchers that a path or the device's life has changed.
    pub fn announce(&self) {
        self.changes.send_replace(());
    }

    pub fn watch(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn is_open(&self) -> bool {
        *self.life.borrow() == Life::Open
    }

    fn advance_to(&self, life: Life) {
        self.life.send_modify(|current| *current = life.max(*current));
        self.announce();
    }

    pub fn note_loss(&self) {
        self.losses.fetch_add(1, Ordering::SeqCst);
    }

    /// Runs `flush`, and fails if there has been a loss that no flush had reported when this one began.
    pub async fn reporting_losses(
        &self,
        flush: impl Future<Output = Result<(), IoError>>,
    ) -> Result<(), IoError> {
        let reported = self.reported_losses.count.load(Ordering::SeqCst);
        let result = flush.await;
        let losses = self.losses.load(Ordering::SeqCst);
        self.reported_losses.count.fetch_max(losses, Ordering::SeqCst);
        result.and(if losses > reported { Err(IoError::LostWrites) } else { Ok(()) })
    }

    /// Each path that cannot carry I/O, and why.
    pub fn troubles(&self) -> String {
        let paths = self.paths();
        let routes = paths.iter().filter(|path| path.role != Role::Extra);
        routes.filter_map(|path| path.trouble()).collect::<Vec<_>>().join("; ")
    }

    /// The digests that every connected TCP path has.
    fn digests_in_use(&self) -> Digests {
        let associations = self.associations();
        let queues = associations.iter().map(|association| association.facts.queue);
        let over_tcp = queues.filter(|queue| queue.transport == Transport::Tcp);
        let common = over_tcp.map(|queue| queue.digests.wanted.into_bits()).reduce(|all, next| all & next);
        Digests::from_bits(common.unwrap_or(0))
    }

    fn health(&self) -> Health {
        let (paths, troubles) = (self.paths(), self.troubles());
        let routes = paths.iter().filter(|path| path.role != Role::Extra);
        let live: Vec<_> = routes.filter_map(|path| path.association()).collect();
        // A Forebay target names itself. Of any other we know only its address.
        let far_end = |association: &Association| {
            association.facts.fence.map(|fence| fence.target_token).ok_or(association.facts.address.ip())
        };
        if !live.iter().any(|association| association.is_usable()) {
            Health::Failed(format!("no path is usable: {troubles}"))
        } else if !troubles.is_empty() {
            Health::Degraded(format!("not every path is usable: {troubles}"))
        } else if self.is_unregistered() {
            Health::Degraded(
                "its target has no room for another registrant, so other services cannot see this slice"
                    .into(),
            )
        } else if live.len() > 1 && live.iter().all(|other| far_end(other) == far_end(&live[0])) {
            Health::Degraded("all paths end at one controller, so its failure would end them all".into())
        } else {
            Health::Healthy
        }
    }
}

pub(super) struct Remote {
    pub core: Arc<Core>,
    lanes: PerReactor<Lanes>,
}

impl Remote {
    pub fn new(core: Arc<Core>) -> Self {
        Self { core, lanes: PerReactor::default() }
    }

    pub fn lanes_on(&self, reactor: &Reactor) -> Rc<Lanes> {
        self.lanes.get_or_init(reactor, || Lanes::start(reactor, self.core.clone()))
    }

    pub fn channel_on(self: Arc<Self>, reactor: &Reactor) -> RemoteChannel {
        let lanes = self.lanes_on(reactor);
        RemoteChannel::new(self, lanes)
    }
}

impl Device for Remote {
    fn geometry(&self) -> Geometry {
        self.core.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(self.channel_on(reactor))
    }

    fn report(&self) -> Report {
        let counters = &self.core.counters;
        let digests = self.core.digests_in_use();
        let digests = match (digests.header(), digests.data()) {
            (false, false) => "",
            (true, false) => ", header digests",
            (false, true) => ", data digests",
            (true, true) => ", header and data digests",
        };
        let counters = [
            ("connects", &counters.connects),
            ("retries", &counters.retries),
            ("fenced_by_command", &counters.fenced_by_command),
            ("fenced_by_time", &counters.fenced_by_time),
            ("cache_losses", &self.core.losses),
        ];
        let uses =
            |transport| self.core.paths().iter().any(|path| path.address.endpoint.transport == transport);
        Report {
            engine: match (uses(Transport::Rdma), uses(Transport::Tcp)) {
                (true, true) => format!("NVMe/RDMA and NVMe/TCP{digests}"),
                (true, false) => "NVMe/RDMA".into(),
                (false, _) => format!("NVMe/TCP{digests}"),
            },
            health: self.core.health(),
            paths: self.core.paths().iter().map(|path| path.report()).collect(),
            counters: counters.map(|(name, counter)| (name, counter.load(Ordering::Relaxed))).into(),
        }
    }

    fn loss_count(&self) -> u64 {
        self.core.losses.load(Ordering::SeqCst) + self.core.registration.get().map_or(0, |it| it.lapses())
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let (core, reactor) = (self.core.clone(), reactor.clone());
        Op::new(async move {
            let flushed = RemoteChannel::flush_device(&self, &reactor).await;
            // Whoever opens the namespace next must not be overtaken either.
            core.holds.cleared().await;
            self.stop_writing(&reactor).await;
            core.advance_to(Life::Closing);
            core.life.closed().await;
            flushed
        })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.core.advance_to(Life::Dropped);
    }
}
