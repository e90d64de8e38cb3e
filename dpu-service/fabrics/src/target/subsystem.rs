//! A tenant as a subsystem: who may connect, and what hosts have been told of its namespaces. Shared by
//! all reactors; its watcher runs on the first.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_block::{Geometry, Health};
use forebay_nvme::log::AnaState;
use forebay_reactor::Reactor;
use forebay_volume::{Export, Tenant};
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::controller::Controller;
use super::events::Event;
use super::listener::Port;
use super::reservation::Reservations;
use super::{HostConfig, MAX_NSID, Shared};
use crate::holds::Holds;

/// How often back ends are asked whether they can be reached.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);

/// A namespace stays listed while its volume is offline, or hosts would remove their device for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NamespaceView {
    pub uuid: Uuid,
    /// The latest known, if the volume has ever been online.
    pub geometry: Option<Geometry>,
    reachable: bool,
    /// Whether it can become unreachable without a word from the control plane.
    remote: bool,
}

impl NamespaceView {
    fn new(export: &Export, previous: Option<&Self>) -> Self {
        let (uuid, device) = (export.volume.uuid(), export.volume.device());
        let current = device.as_ref().map(|device| device.geometry());
        let current = current
            .map(|geometry| Geometry { read_only: geometry.read_only || export.read_only, ..geometry });
        let remembered =
            previous.filter(|previous| previous.uuid == uuid).and_then(|previous| previous.geometry);
        let report = device.map(|device| device.report());
        let remote = report.as_ref().is_some_and(|report| !report.paths.is_empty());
        // A failing local disk is no better through another controller, so hosts should see its errors.
        let reachable = report.is_some_and(|report| !remote || !matches!(report.health, Health::Failed(_)));
        Self { uuid, geometry: current.or(remembered), reachable, remote }
    }

    pub fn ana_state(&self, port: &Port) -> AnaState {
        if self.reachable { port.ana_state() } else { AnaState::INACCESSIBLE }
    }
}

pub(super) type Namespaces = Arc<BTreeMap<u32, NamespaceView>>;

struct Published {
    exports: watch::Receiver<Arc<BTreeMap<u32, Export>>>,
    namespaces: Namespaces,
}

struct Listed {
    config: Arc<HostConfig>,
    /// The host's writes wait while a queue that it has lost still has writes at a device.
    holds: Arc<Holds>,
}

pub(super) struct Subsystem {
    pub nqn: String,
    pub tenant: Arc<Tenant>,
    pub reservations: Reservations,
    /// Anyone who claims a host's NQN can have us do Diffie-Hellman, so that is done for one at a time.
    pub strangers_turn: tokio::sync::Mutex<()>,
    /// The same for queues that have TLS or have proved a secret before, which no stranger may delay.
    pub known_hosts_turn: tokio::sync::Mutex<()>,
    hosts: Mutex<BTreeMap<String, Listed>>,
    controllers: Mutex<Vec<Weak<Controller>>>,
    published: Mutex<Published>,
}

impl Subsystem {
    pub fn start(shared: &Shared, nqn: String, tenant: Arc<Tenant>) -> Arc<Self> {
        let (mut exports, changes) = (tenant.watch(), tenant.watch());
        exports.mark_changed();
        let this = Arc::new(Self {
            nqn,
            tenant,
            reservations: Reservations::default(),
            strangers_turn: Default::default(),
            known_hosts_turn: Default::default(),
            hosts: Mutex::default(),
            controllers: Mutex::default(),
            published: Mutex::new(Published { exports, namespaces: Arc::default() }),
        });
        let weak = Arc::downgrade(&this);
        drop(shared.reactors[0].call(move |reactor| Self::watch(reactor, weak, changes)));
        this
    }

    async fn watch<T>(reactor: Reactor, this: Weak<Self>, mut changes: watch::Receiver<T>) {
        loop {
            let woken = reactor.timeout(HEALTH_INTERVAL, changes.changed()).await;
            let Some(this) = this.upgrade() else { return };
            let has_remote = || this.namespaces().values().any(|view| view.remote);
            if woken.is_ok() || (!this.controllers().is_empty() && has_remote()) {
                this.refresh();
            }
        }
    }

    pub fn set_hosts(&self, configs: Vec<HostConfig>) {
        let mut hosts = self.hosts.lock();
        let list = |config: HostConfig| {
            let holds = hosts.get(&config.nqn).map(|listed| listed.holds.clone()).unwrap_or_default();
            (config.nqn.clone(), Listed { config: Arc::new(config), holds })
        };
        *hosts = configs.into_iter().map(list).collect();
    }

    pub fn host_count(&self) -> usize {
        self.hosts.lock().len()
    }

    pub fn host(&self, nqn: &str) -> Option<Arc<HostConfig>> {
        self.hosts.lock().get(nqn).map(|listed| listed.config.clone())
    }

    /// What holds back the writes of a host, if it is listed.
    pub fn holds_of(&self, host_nqn: &str) -> Option<Arc<Holds>> {
        self.hosts.lock().get(host_nqn).map(|listed| listed.holds.clone())
    }

    pub fn add_controller(&self, controller: &Arc<Controller>) {
        let mut controllers = self.controllers.lock();
        controllers.retain(|controller| controller.strong_count() > 0);
        controllers.push(Arc::downgrade(controller));
    }

    /// Those that are still draining too.
    pub fn controllers(&self) -> Vec<Arc<Controller>> {
        self.controllers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn namespaces(&self) -> Namespaces {
        let mut published = self.published.lock();
        if published.exports.has_changed().unwrap_or(false) {
            self.publish(&mut published);
        }
        published.namespaces.clone()
    }

    pub fn refresh(&self) {
        self.publish(&mut self.published.lock());
    }

    /// Looks at the volumes, and tells the controllers what has changed.
    fn publish(&self, published: &mut Published) {
        let exports = published.exports.borrow_and_update().clone();
        let old = &published.namespaces;
        let view = |(&nsid, export)| (nsid, NamespaceView::new(export, old.get(&nsid)));
        let new: BTreeMap<_, _> = exports.range(1..=MAX_NSID).map(view).collect();
        if new == **old {
            return;
        }
        let identity = |view: &NamespaceView| (view.uuid, view.geometry);
        let differs = |nsid: &u32| old.get(nsid).map(identity) != new.get(nsid).map(identity);
        let changed: Vec<_> = old.keys().chain(new.keys()).copied().filter(differs).collect();
        let ana_changed =
            new.iter().any(|(nsid, view)| old.get(nsid).is_none_or(|old| old.reachable != view.reachable));
        for controller in self.controllers() {
            controller.events.namespaces_changed(&changed);
            if ana_changed {
                controller.events.raise(Event::Ana);
            }
        }
        self.reservations.retain(|nsid, uuid| new.get(&nsid).is_some_and(|view| view.uuid == uuid));
        published.namespaces = Arc::new(new);
    }
}
