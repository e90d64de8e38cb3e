//! The target: subsystems, their controllers, and the listeners through which hosts reach them.

mod admin;
mod authentication;
mod bindings;
mod connect;
mod connections;
mod controller;
mod discovery;
mod events;
mod features;
mod handle;
mod identify;
mod io;
mod listener;
mod logs;
mod loss_reports;
mod opening;
mod protection;
mod queue;
mod registry;
mod request;
mod reservation_commands;
mod sizing;
mod stall;
mod subsystem;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use forebay_net::Network;
use forebay_nvme::fabrics::MAX_CONTROLLER_ID;
use forebay_nvme::log::AnaState;
use forebay_reactor::{Handle, RateLimit};
use forebay_volume::{Archive, Tenant};
use parking_lot::Mutex;

pub(crate) use queue::Queue;
pub(crate) use request::Exchange;
pub(crate) use stall::stalled;

use crate::{Credentials, Endpoint};
use connections::Connections;
use registry::Registry;

/// Hosts see no namespace above this.
pub const MAX_NSID: u32 = 4096;
// limit: target.io-queues
const MAX_IO_QUEUES: u16 = 128;
// limit: target.queue-entries
pub(crate) const MAX_QUEUE_ENTRIES: u32 = 256;
const MAX_IN_CAPSULE_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct TargetOptions {
    /// The largest write that may travel with its command: a multiple of 16, up to 64 KiB.
    pub in_capsule_bytes: usize,
    /// Where the choice of controller IDs starts and what sets this run of the target apart from all
    /// others. Random unless a simulation needs to repeat itself.
    pub token: u64,
    /// Keeps which volume each host means by an NSID. Without it, that ends with the target.
    pub archive: Option<Arc<dyn Archive>>,
}

impl Default for TargetOptions {
    fn default() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        // limit: target.in-capsule-bytes
        Self { in_capsule_bytes: 16 << 10, token: high ^ low, archive: None }
    }
}

/// A tenant as hosts see it.
#[derive(Clone)]
pub struct SubsystemConfig {
    pub nqn: String,
    pub tenant: Arc<Tenant>,
    /// The only hosts that may discover it and connect.
    pub hosts: Vec<HostConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostConfig {
    pub nqn: String,
    /// With a TLS key it must use TLS, and with a host's secret it must authenticate. While they are
    /// unavailable it is refused, in a way that hosts retry.
    pub credentials: Option<Credentials>,
    pub requires_tls: bool,
}

/// A host that is taken at its word.
impl From<&str> for HostConfig {
    fn from(nqn: &str) -> Self {
        Self { nqn: nqn.into(), credentials: Some(Credentials::default()), requires_tls: false }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerConfig {
    pub endpoint: Endpoint,
    /// What its controllers report for namespaces that are online.
    pub ana_state: AnaState,
}

impl From<Endpoint> for ListenerConfig {
    fn from(endpoint: Endpoint) -> Self {
        Self { endpoint, ana_state: AnaState::OPTIMIZED }
    }
}

#[derive(Clone, Debug, Default)]
pub struct TargetReport {
    /// In the order they were given.
    pub listeners: Vec<ListenerReport>,
    pub controllers: Vec<ControllerReport>,
    pub connections: usize,
}

#[derive(Clone, Debug)]
pub struct ListenerReport {
    pub endpoint: Endpoint,
    /// The addresses it listens on, at least one, or why it does not listen yet.
    pub bound: Result<Vec<SocketAddr>, Arc<std::io::Error>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerReport {
    pub id: u16,
    pub subsystem_nqn: String,
    /// As the host gave it; it has no control characters.
    pub host_nqn: String,
    pub peer: SocketAddr,
    pub io_queues: usize,
    pub protection: forebay_block::Protection,
}

/// What the target's tasks on all reactors share.
struct Shared {
    reactors: Arc<[Handle]>,
    network: Arc<dyn Network>,
    options: TargetOptions,
    registry: Mutex<Registry>,
    connections: Connections,
    peer_log: RateLimit,
}

/// Dropping it ends its listeners and connections without waiting for them.
pub struct Target(Arc<Shared>);

impl Target {
    /// Makes a target with no listeners and no subsystems, which serves on `reactors`.
    pub fn new(reactors: Arc<[Handle]>, network: Arc<dyn Network>, mut options: TargetOptions) -> Self {
        options.in_capsule_bytes = options.in_capsule_bytes.min(MAX_IN_CAPSULE_BYTES) / 16 * 16;
        let registry = Mutex::new(Registry::new(options.token));
        let (connections, peer_log) = Default::default();
        Self(Arc::new(Shared { reactors, network, options, registry, connections, peer_log }))
    }

    /// Replaces the subsystems. A controller ends if its host or subsystem is no longer listed, if its
    /// NQN now means another tenant, or if it lacks the protection that its host must now have. That takes effect
    /// at once; the future ends when the controllers that this call has shut out can change no more data.
    /// Call it also after a tenant's limits have changed: hosts that could queue too much must reconnect.
    pub fn set_subsystems(
        &self,
        subsystems: Vec<SubsystemConfig>,
    ) -> impl Future<Output = ()> + Send + use<> {
        let shut_out = self.0.registry.lock().set_subsystems(&self.0, subsystems);
        sizing::review(&self.0);
        async move {
            for controller in shut_out {
                controller.drained().await;
            }
        }
    }

    /// Replaces the listeners, and returns once each new one has tried to bind; one that failed keeps
    /// trying. Connections that came through a removed listener are drained and closed.
    pub async fn set_listeners(&self, listeners: Vec<ListenerConfig>) {
        listener::replace(&self.0, listeners).await;
    }

    /// Limits the IDs of new controllers, which by default may be any from 1 to 65,519. Targets that
    /// share an NQN and have ranges that do not overlap never give a host the same ID twice.
    pub fn set_controller_ids(&self, ids: Option<RangeInclusive<u16>>) {
        let (first, last) = ids.map_or((1, MAX_CONTROLLER_ID), RangeInclusive::into_inner);
        self.0.registry.lock().controller_ids = first..=last.min(MAX_CONTROLLER_ID);
    }

    pub fn report(&self) -> TargetReport {
        let registry = self.0.registry.lock();
        TargetReport {
            listeners: registry.ports.iter().map(|port| port.report()).collect(),
            controllers: registry
                .live_controllers()
                .filter(|it| !it.is_unproved())
                .map(|it| it.report())
                .collect(),
            connections: self.0.connections.count(),
        }
    }

    /// Stops listening, answers the commands that have reached a device, and closes every connection.
    /// Hosts send their other commands again, to another path or after a restart.
    pub async fn shutdown(&self) {
        self.set_listeners(Vec::new()).await;
        self.0.connections.all_closed().await;
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let mut registry = self.0.registry.lock();
        std::mem::take(&mut registry.ports).iter().for_each(|port| port.close(&self.0));
        registry.set_subsystems(&self.0, Vec::new());
    }
}
