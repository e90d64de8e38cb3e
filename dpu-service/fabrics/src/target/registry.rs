//! Which subsystems, listeners and controllers exist. One lock guards it, and no I/O command takes it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use forebay_nvme::fabrics::MAX_CONTROLLER_ID;

use super::connections::is_within_share;
use super::controller::Controller;
use super::listener::Port;
use super::subsystem::Subsystem;
use super::{Shared, SubsystemConfig, discovery};

pub(super) struct Registry {
    pub subsystems: BTreeMap<String, Arc<Subsystem>>,
    pub ports: Vec<Arc<Port>>,
    /// An ended controller keeps its ID until its last command has finished.
    controllers: BTreeMap<u16, Weak<Controller>>,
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
    pub fn set_subsystems(
        &mut self,
        shared: &Arc<Shared>,
        configs: Vec<SubsystemConfig>,
    ) -> Vec<Arc<Controller>> {
        let mut previous = std::mem::take(&mut self.subsystems);
        for SubsystemConfig { nqn, tenant, hosts } in configs {
            let kept = previous.remove(&nqn).filter(|old| Arc::ptr_eq(&old.tenant, &tenant));
            let subsystem = kept.unwrap_or_else(|| Subsystem::start(shared, nqn.clone(), tenant));
            subsystem.set_hosts(shared, hosts);
            self.subsystems.insert(nqn, subsystem);
        }
        let is_shut_out = |controller: &Arc<Controller>| {
            controller.subsystem().is_some_and(|subsystem| {
                !self.subsystems.get(&subsystem.nqn).is_some_and(|current| Arc::ptr_eq(current, subsystem))
                    || !subsystem
                        .host(&controller.host_nqn)
                        .is_some_and(|host| host.accepts(&controller.protection))
            })
        };
        let ended: Vec<_> = self.controllers().filter(is_shut_out).filter(|it| it.shut_out()).collect();
        self.live_controllers().for_each(|controller| controller.review_secrets());
        self.discovery_changed();
        ended
    }

    /// Tells the hosts whose discovery log is no longer what it was.
    pub fn discovery_changed(&mut self) {
        self.generation += 1;
        for controller in self.live_controllers().filter(|controller| controller.subsystem().is_none()) {
            discovery::announce(self, &controller);
        }
    }

    /// An unused ID and a token for a new controller, which [`Self::insert`] must follow, unless the
    /// subsystem has its share of the IDs. Discovery is one subsystem.
    pub fn next_controller(&mut self, nqn: &str) -> Option<(u16, u64)> {
        self.controllers.retain(|_, controller| controller.strong_count() > 0);
        let (first, count) = (*self.controller_ids.start(), self.controller_ids.len() as u32);
        let (mut held, mut free) = (0, count as usize);
        for controller in self.controllers().filter(|it| self.controller_ids.contains(&it.id)) {
            (held, free) = (held + usize::from(controller.subsystem_nqn() == nqn), free - 1);
        }
        if !is_within_share(held, free) {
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

    pub fn insert(&mut self, controller: &Arc<Controller>) {
        self.controllers.insert(controller.id, Arc::downgrade(controller));
    }

    pub fn controller(&self, id: u16) -> Option<Arc<Controller>> {
        self.controllers.get(&id)?.upgrade()
    }

    /// Those that are still draining too.
    pub fn controllers(&self) -> impl Iterator<Item = Arc<Controller>> {
        self.controllers.values().filter_map(Weak::upgrade)
    }

    pub fn live_controllers(&self) -> impl Iterator<Item = Arc<Controller>> {
        self.controllers().filter(|controller| !controller.has_ended())
    }
}
