//! A tenant: its quota and its namespaces, shared by all threads, and its view on each reactor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_nvme::Status;
use forebay_qos::{Budget, Caps, Cost, FrontEnd, Gate, Ledger, Limits, Member, Memory, Share};
use forebay_reactor::{Instant, PerReactor, Reactor};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::latency::{Recorder, Sampler};
use crate::stats::{Shard, Shards};
use crate::{AdminGrant, Latencies, Namespace, Stats, Volume};

/// Any one volume's part of this holds the largest command.
const MIN_POOLED_BYTES: u32 = 2 << 20;

/// A tenant's contract, apart from its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub share: Share,
    pub caps: Caps,
    /// The payload that it may have in flight on each reactor, which is 2 MiB at least. A tenant that
    /// reaches it waits for its own commands, and for nobody else's.
    pub pooled_bytes: u32,
}

impl Default for Terms {
    fn default() -> Self {
        // Room for fifteen attachments of the largest size.
        let caps = Caps { pinned_bytes: Some(4 << 30), ..Caps::default() };
        Self { share: Share::default(), caps, pooled_bytes: 32 << 20 }
    }
}

/// A volume as one tenant may use it.
#[derive(Clone)]
pub struct Export {
    pub volume: Arc<Volume>,
    pub read_only: bool,
}

type Exports = Arc<BTreeMap<u32, Export>>;

struct Shared {
    exports: watch::Sender<Exports>,
    member: Member,
    terms: Mutex<Terms>,
    /// Rises after each change of `exports` or `terms`; cheaper to check for each command than they are.
    version: AtomicU64,
}

pub struct Tenant {
    name: String,
    budget: Arc<Budget>,
    shared: Arc<Shared>,
    ledger: Arc<Ledger>,
    stats: Shards,
    latencies: Shards<Recorder>,
    views: PerReactor<TenantIo>,
    host_views: PerReactor<TenantIo>,
}

impl Tenant {
    pub fn new(name: impl Into<String>, limits: Limits) -> Arc<Self> {
        let ledger = Arc::<Ledger>::default();
        ledger.set_caps(Terms::default().caps);
        Arc::new(Self {
            name: name.into(),
            budget: Arc::new(Budget::new(limits)),
            shared: Arc::new(Shared {
                exports: watch::Sender::default(),
                member: Member::new(Share::default()),
                terms: Mutex::default(),
                version: AtomicU64::new(1),
            }),
            ledger,
            latencies: Shards::default(),
            stats: Shards::default(),
            views: PerReactor::default(),
            host_views: PerReactor::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> Limits {
        self.budget.limits()
    }

    pub fn set_limits(&self, limits: Limits) {
        self.budget.set_limits(limits);
    }

    /// Lets the hosts' commands that its limits hold back now pass on debt.
    pub fn overdraw(&self, now: Instant) {
        self.budget.overdraw(now);
    }

    pub fn terms(&self) -> Terms {
        *self.shared.terms.lock()
    }

    /// Applies to the commands that arrive from now on.
    pub fn set_terms(&self, terms: Terms) {
        if std::mem::replace(&mut *self.shared.terms.lock(), terms) != terms {
            self.ledger.set_caps(terms.caps);
            // Pairs with the acquire in `TenantIo::namespace`.
            self.shared.version.fetch_add(1, Ordering::Release);
        }
    }

    /// Where front ends claim connections, queues and pinned memory.
    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub fn latencies(&self) -> Latencies {
        Latencies::sum(&self.latencies.all())
    }

    pub fn stats(&self) -> Stats {
        self.stats.sum()
    }

    /// The tenant's namespaces by NSID, offline ones included.
    pub fn exports(&self) -> Exports {
        self.shared.exports.borrow().clone()
    }

    pub fn set_exports(&self, exports: BTreeMap<u32, Export>) {
        self.shared.exports.send_replace(Arc::new(exports));
        // Pairs with the acquire in `TenantIo::namespace`.
        self.shared.version.fetch_add(1, Ordering::Release);
    }

    /// Tells watchers that one of the tenant's volumes went online or offline, or changed its size.
    pub fn announce(&self) {
        self.shared.exports.send_modify(|_| {});
    }

    /// Signals each [`Self::set_exports`] and [`Self::announce`].
    pub fn watch(&self) -> watch::Receiver<Exports> {
        self.shared.exports.subscribe()
    }

    /// The tenant's view on `reactor`, which all its rings there share.
    pub fn io(&self, reactor: &Reactor) -> Rc<TenantIo> {
        self.views.get_or_init(reactor, || {
            self.view(reactor, FrontEnd::Rings, Gate::new(reactor, self.budget.clone()), Rc::default())
        })
    }

    /// The same for NVMe-oF hosts, whose commands time out and so must not wait behind those of rings.
    pub fn host_io(&self, reactor: &Reactor) -> Rc<TenantIo> {
        self.host_views.get_or_init(reactor, || {
            let rings = &self.io(reactor).admission;
            self.view(reactor, FrontEnd::Hosts, rings.gate.for_hosts(), rings.memory.clone())
        })
    }

    fn view(&self, reactor: &Reactor, front_end: FrontEnd, gate: Gate, memory: Rc<Memory>) -> Rc<TenantIo> {
        let admission = Admission {
            tenant: self.name.clone(),
            reactor: reactor.clone(),
            front_end,
            gate,
            memory,
            sampler: Sampler::default(),
            latencies: self.latencies.of_reactor(reactor.index()),
            stats: self.stats.of_reactor(reactor.index()),
        };
        Rc::new(TenantIo {
            shared: self.shared.clone(),
            admission: Rc::new(admission),
            version: Cell::new(0),
            member: Cell::new(self.shared.member),
            namespaces: RefCell::default(),
        })
    }
}

/// What all of a tenant's namespaces on one reactor share.
pub(crate) struct Admission {
    pub tenant: String,
    pub reactor: Reactor,
    pub front_end: FrontEnd,
    pub gate: Gate,
    pub memory: Rc<Memory>,
    pub sampler: Sampler,
    pub stats: Arc<Shard>,
    pub latencies: Arc<Recorder>,
}

/// A tenant on one reactor.
pub struct TenantIo {
    shared: Arc<Shared>,
    admission: Rc<Admission>,
    version: Cell<u64>,
    member: Cell<Member>,
    namespaces: RefCell<BTreeMap<u32, Rc<Namespace>>>,
}

impl TenantIo {
    /// Looks up a namespace. Do so for each command, since namespaces come and go.
    pub fn namespace(&self, nsid: u32) -> Result<Rc<Namespace>, Status> {
        let version = self.shared.version.load(Ordering::Acquire);
        if self.version.replace(version) != version {
            self.refresh();
        }
        if let Some(namespace) =
            self.namespaces.borrow().get(&nsid).filter(|namespace| namespace.is_current())
        {
            return Ok(namespace.clone());
        }
        let export = self.shared.exports.borrow().get(&nsid).cloned();
        let export = export.ok_or(Status::INVALID_NAMESPACE.do_not_retry())?;
        let namespace = Rc::new(
            Namespace::open(nsid, export, self.admission.clone(), self.member.get())
                .ok_or(Status::NAMESPACE_NOT_READY)?,
        );
        self.namespaces.borrow_mut().insert(nsid, namespace.clone());
        Ok(namespace)
    }

    /// Whether a command that found `nsid` not ready should wait, because its volume is opening. All commands
    /// together wait for one opening no longer than `patience`. After a no, look the namespace up once more.
    pub fn is_opening(&self, nsid: u32, patience: Duration) -> bool {
        // Borrowed throughout, so that a stand-in cannot give way to its successor in between.
        let exports = self.shared.exports.borrow();
        let now = self.admission.reactor.now();
        exports.get(&nsid).is_some_and(|export| export.volume.is_worth_waiting_for(now, patience))
    }

    #[cold]
    fn refresh(&self) {
        self.namespaces.borrow_mut().clear();
        let (terms, mut member) = (*self.shared.terms.lock(), self.member.get());
        member.share = terms.share;
        self.member.set(member);
        self.admission.memory.set_cap(terms.pooled_bytes.max(MIN_POOLED_BYTES).into());
    }

    /// Waits until `metadata_ops` allows an admin command, or one for several namespaces.
    pub async fn admit_admin(&self) -> AdminGrant {
        self.admission.gate.admit(Cost::Metadata { ops: 1 }).await;
        AdminGrant(())
    }

    /// Whether the scheduler is holding back any of the tenant's commands on this reactor.
    pub fn is_throttling(&self) -> bool {
        self.admission.gate.is_throttling()
    }
}
