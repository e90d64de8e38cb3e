//! Which subsystems, listeners and controllers exist. One lock guards it, and no I/O command takes it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use forebay_net::Network;
use forebay_net::address::Transport;
use forebay_nvme::admin::AsyncEvent;
use forebay_nvme::fabrics::{DISCOVERY_NQN, MAX_CONTROLLER_ID};
use forebay_reactor::{Handle, RateLimit};
use parking_lot::Mutex;

use super::connections::{Connections, is_within_share};
use super::controller::{Controller, Kind};
use super::discovery::Listing;
use super::port::Port;
use super::subsystem::Subsystem;
use crate::security::psk::{Psk, parties_of};
use crate::target::config::{SubsystemConfig, TargetOptions};

/// What the target's tasks on all reactors share.
pub(crate) struct Shared {
    pub reactors: Arc<[Handle]>,
    pub network: Arc<dyn Network>,
    pub options: TargetOptions,
    pub registry: Mutex<Registry>,
    pub connections: Arc<Connections>,
    pub peer_log: RateLimit,
}

impl Shared {
    /// The TLS PSKs with this identity. For discovery, a host may use its key of any subsystem.
    pub fn find_psks(&self, identity: &str) -> Vec<Psk> {
        const MAX_KEYS: usize = 8;
        let Some(parties) = parties_of(identity) else { return Vec::new() };
        let mut keys = Vec::new();
        let registry = self.registry.lock();
        let named: Vec<_> = match parties.subsystem {
            DISCOVERY_NQN => registry.subsystems.values().collect(),
            nqn => registry.subsystems.get(nqn).into_iter().collect(),
        };
        for key in named.iter().filter_map(|subsystem| subsystem.host(parties.host)?.tls_key().cloned()) {
            if keys.len() < MAX_KEYS && !keys.contains(&key) {
                keys.push(key);
            }
        }
        drop(registry);
        keys.iter().flat_map(|key| Psk::derive(key, parties)).filter(|psk| psk.identity == identity).collect()
    }
}

pub(crate) struct Registry {
    pub subsystems: BTreeMap<String, Arc<Subsystem>>,
    pub ports: Vec<Arc<Port>>,
    /// An ended controller keeps its ID until its last command has finished. One for discovery has no
    /// subsystem.
    controllers: BTreeMap<u16, (Weak<Controller>, Weak<Subsystem>)>,
    pub controller_ids: RangeInclusive<u16>,
    /// Steps through the IDs, so that one is not soon used again.
    id_cursor: u32,
    last_controller_token: u64,
    /// The discovery log's GENCTR.
    pub generation: u64,
}

impl Registry {
    pub fn new(token: u64) -> Self {
        Self {
            subsystems: BTreeMap::new(),
            ports: Vec::new(),
            controllers: BTreeMap::new(),
            controller_ids: 1..=MAX_CONTROLLER_ID,
            id_cursor: token as u32,
            last_controller_token: 0,
            generation: 0,
        }
    }

    /// Returns the controllers that it has shut out, which may not have drained.
    pub fn set_subsystems(&mut self, shared: &Shared, configs: Vec<SubsystemConfig>) -> Vec<Arc<Controller>> {
        let mut previous = std::mem::take(&mut self.subsystems);
        for SubsystemConfig { nqn, tenant, hosts } in configs {
            let kept = previous.remove(&nqn).filter(|old| Arc::ptr_eq(&old.tenant, &tenant));
            let subsystem =
                kept.unwrap_or_else(|| Subsystem::start(&shared.reactors[0], nqn.clone(), tenant));
            subsystem.set_hosts(&shared.options.archive, hosts);
            self.subsystems.insert(nqn, subsystem);
        }
        let may_stay = |controller: &Controller| {
            let current = self.subsystems.get(controller.subsystem_nqn());
            let subsystem = current.filter(|subsystem| self.is_member(controller, subsystem));
            let host = subsystem.and_then(|subsystem| subsystem.host(&controller.host_nqn));
            controller.is_discovery() || host.is_some_and(|host| host.accepts(&controller.protection))
        };
        let ended: Vec<_> = self.controllers().filter(|it| !may_stay(it) && it.shut_out()).collect();
        self.live_controllers().for_each(|controller| controller.review_secrets());
        self.discovery_changed();
        ended
    }

    /// Tells the hosts whose discovery log is no longer what it was.
    pub fn discovery_changed(&mut self) {
        self.generation += 1;
        for controller in self.live_controllers() {
            let Kind::Discovery(known) = &controller.kind else { continue };
            let current = self.listings(&controller.host_nqn, controller.local);
            let mut known = known.lock();
            if *known != current {
                *known = current;
                controller.events.raise(AsyncEvent::DISCOVERY_CHANGED);
            }
        }
    }

    /// The log's records for a host that reached us at `local`.
    pub fn listings(&self, host_nqn: &str, local: SocketAddr) -> Vec<Listing> {
        let mut addresses = Vec::new();
        for port in &self.ports {
            for address in port.report().bound.unwrap_or_default() {
                // Of a wildcard's many addresses we know one that works for this host, in one family.
                if !address.ip().is_unspecified() {
                    addresses.push((port, address));
                } else if address.is_ipv4() == local.is_ipv4() {
                    addresses.push((port, SocketAddr::new(local.ip(), address.port())));
                }
            }
        }
        let visible = self.subsystems.values().filter_map(|it| Some((it, it.host(host_nqn)?)));
        visible
            .flat_map(|(subsystem, host)| {
                addresses.iter().map(move |&(port, address)| Listing {
                    nqn: subsystem.nqn.clone(),
                    port_id: port.id,
                    transport: port.endpoint.transport,
                    address,
                    requires_tls: host.must_use_tls(),
                })
            })
            .filter(|listing| !(listing.requires_tls && listing.transport == Transport::Rdma))
            .collect()
    }

    /// An unused ID and a token for a new controller, which [`Self::insert`] must follow, unless the
    /// subsystem has its share of the IDs. Discovery is one subsystem.
    pub fn next_controller(&mut self, nqn: &str) -> Option<(u16, u64)> {
        self.controllers.retain(|_, (controller, _)| controller.strong_count() > 0);
        let first = *self.controller_ids.start();
        let count = self.controller_ids.len() as u32;
        let in_range: Vec<_> = self.controllers().filter(|it| self.controller_ids.contains(&it.id)).collect();
        let held = in_range.iter().filter(|it| it.subsystem_nqn() == nqn).count();
        if !is_within_share(held, count as usize - in_range.len()) {
            return None;
        }
        let mut candidates = (0..count).map(|_| {
            self.id_cursor = (self.id_cursor % count + 1) % count;
            first + self.id_cursor as u16
        });
        let id = candidates.find(|id| !self.controllers.contains_key(id))?;
        self.last_controller_token += 1;
        Some((id, self.last_controller_token))
    }

    pub fn insert(&mut self, controller: &Arc<Controller>, subsystem: Option<&Arc<Subsystem>>) {
        let subsystem = subsystem.map(Arc::downgrade).unwrap_or_default();
        self.controllers.insert(controller.id, (Arc::downgrade(controller), subsystem));
    }

    pub fn controller(&self, id: u16) -> Option<(Arc<Controller>, Option<Arc<Subsystem>>)> {
        let (controller, subsystem) = self.controllers.get(&id)?;
        Some((controller.upgrade()?, subsystem.upgrade()))
    }

    /// Whether the controller is of this very subsystem, and not of an earlier one with the same NQN.
    pub fn is_member(&self, controller: &Controller, subsystem: &Arc<Subsystem>) -> bool {
        self.controllers.get(&controller.id).is_some_and(|(_, own)| own.as_ptr() == Arc::as_ptr(subsystem))
    }

    /// Those that are still draining too.
    pub fn controllers(&self) -> impl Iterator<Item = Arc<Controller>> {
        self.controllers.values().filter_map(|(controller, _)| controller.upgrade())
    }

    pub fn live_controllers(&self) -> impl Iterator<Item = Arc<Controller>> {
        self.controllers().filter(|controller| !controller.has_ended())
    }
}
