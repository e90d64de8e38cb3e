//! A tenant: its quota and its namespaces, shared by all threads, and its view on each reactor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_nvme::Status;
use forebay_qos::{Budget, Gate, Limits};
use forebay_reactor::{PerReactor, Reactor};
use tokio::sync::{Semaphore, watch};

use crate::stats::{Shard, Shards};
use crate::{Namespace, Stats, Volume};

/// The payload that one tenant may have in flight on one reactor. A tenant that reaches it waits for
/// its own commands, and for nobody else's.
const MEMORY_BYTES: usize = 32 << 20;

/// A volume as one tenant may use it.
#[derive(Clone)]
pub struct Export {
    pub volume: Arc<Volume>,
    pub read_only: bool,
}

type Exports = Arc<BTreeMap<u32, Export>>;

struct Shared {
    exports: watch::Sender<Exports>,
    /// Rises after each change of `exports`; cheaper to check for each command than the channel is.
    version: AtomicU64,
}

pub struct Tenant {
    name: String,
    budget: Arc<Budget>,
    shared: Arc<Shared>,
    stats: Shards,
    views: PerReactor<TenantIo>,
}

impl Tenant {
    pub fn new(name: impl Into<String>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            budget: Arc::new(Budget::new(limits)),
            shared: Arc::new(Shared { exports: watch::Sender::default(), version: AtomicU64::new(0) }),
            stats: Shards::default(),
            views: PerReactor::default(),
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

    /// The tenant's view on `reactor`, which all its queues there share.
    pub fn io(&self, reactor: &Reactor) -> Rc<TenantIo> {
        self.views.get_or_init(reactor, || {
            let admission = Admission {
                reactor: reactor.clone(),
                gate: Gate::new(reactor, self.budget.clone()),
                memory: Semaphore::new(MEMORY_BYTES),
                stats: self.stats.of_reactor(reactor.index()),
            };
            Rc::new(TenantIo {
                shared: self.shared.clone(),
                admission: Rc::new(admission),
                version: Cell::new(0),
                namespaces: RefCell::default(),
            })
        })
    }
}

/// What all of a tenant's namespaces on one reactor share.
pub(crate) struct Admission {
    pub reactor: Reactor,
    pub gate: Gate,
    pub memory: Semaphore,
    pub stats: Arc<Shard>,
}

/// A tenant on one reactor.
pub struct TenantIo {
    shared: Arc<Shared>,
    admission: Rc<Admission>,
    version: Cell<u64>,
    namespaces: RefCell<BTreeMap<u32, Rc<Namespace>>>,
}

impl TenantIo {
    /// Looks up a namespace. Do so for each command, since namespaces come and go.
    pub fn namespace(&self, nsid: u32) -> Result<Rc<Namespace>, Status> {
        let version = self.shared.version.load(Ordering::Acquire);
        if self.version.replace(version) != version {
            self.namespaces.borrow_mut().clear();
        }
        if let Some(namespace) = self.namespaces.borrow().get(&nsid).filter(|namespace| namespace.is_online())
        {
            return Ok(namespace.clone());
        }
        let export = self.shared.exports.borrow().get(&nsid).cloned();
        let export = export.ok_or(Status::INVALID_NAMESPACE.do_not_retry())?;
        let namespace =
            Rc::new(Namespace::open(export, self.admission.clone()).ok_or(Status::NAMESPACE_NOT_READY)?);
        self.namespaces.borrow_mut().insert(nsid, namespace.clone());
        Ok(namespace)
    }

    /// Whether the quota is holding back any of the tenant's commands on this reactor.
    pub fn is_throttling(&self) -> bool {
        self.admission.gate.is_throttling()
    }
}
