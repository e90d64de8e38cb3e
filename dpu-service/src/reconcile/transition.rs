//! What a saved change does to volumes: closes those that go, and opens those that come. Runs on Tokio.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use forebay_block::Health;
use futures_util::future::join_all;

use super::warning;
use crate::Service;
use crate::live::snapshot::Live;
use crate::support::locks::Lock;
use crate::target::Settling;
use crate::volumes::{Admitted, Problem, Slot};

/// The volumes that a change opens, each admitted or with its reason to wait.
pub(super) type Steps = BTreeMap<String, Result<Admitted, Problem>>;

pub(super) struct Transition {
    /// The slots of volumes that are dropped, or have other data now.
    retired: Vec<Slot>,
    steps: Vec<(Slot, Result<Admitted, Problem>)>,
    locks: HashMap<String, Lock>,
    /// What the change has started on the NVMe-oF target.
    pub settling: Vec<Settling>,
}

impl Transition {
    /// Gives `live` the slots and the tenants of its new document. Commands for a new slot wait until it opens.
    pub fn begin(live: &mut Live, steps: Steps) -> Self {
        let document = &live.state.document;
        let dropped = live.volumes.extract_if(.., |name, _| !document.volumes.contains_key(name));
        let mut transition = Self {
            retired: dropped.map(|(_, slot)| slot).collect(),
            steps: Vec::new(),
            locks: HashMap::new(),
            settling: Vec::new(),
        };
        for (name, step) in steps {
            let uuid = match &step {
                Ok(admitted) => {
                    admitted.checked.placement.store.keep();
                    Some(admitted.uuid)
                }
                Err(_) => document.volumes[&name].uuid.filter(|_| live.state.used.contains_key(&name)),
            };
            if live.volumes.get(&name).is_none_or(|slot| slot.uuid() != uuid) {
                transition.retired.extend(live.volumes.insert(name.clone(), Slot::new(&name, uuid)));
            }
            transition.steps.push((live.volumes[&name].clone(), step));
        }
        live.update_tenants();
        transition
    }

    /// Each lock is let go once its volume is done.
    pub fn with_locks(self, locks: HashMap<String, Lock>) -> Self {
        Self { locks, ..self }
    }

    /// Gives a warning for each thing that failed.
    pub async fn run(mut self, service: Arc<Service>) -> Vec<String> {
        let settling = join_all(std::mem::take(&mut self.settling));
        let (_, mut warnings) = tokio::join!(settling, self.close_and_open(&service));
        for (endpoint, _, health) in service.listeners.report(&service.live().state) {
            if let Health::Failed(reason) = health {
                warnings.push(format!("listener {endpoint} is down: {reason}"));
            }
        }
        warnings
    }

    async fn close_and_open(mut self, service: &Service) -> Vec<String> {
        // All closing comes first: another volume may be about to take over the same storage.
        let mut closing = Vec::new();
        for slot in &self.retired {
            closing.push(close(service, slot, None));
        }
        for (slot, step) in self.steps.iter().filter(|(slot, _)| slot.is_online()) {
            match step {
                Ok(admitted) if slot.can_become(admitted) => {}
                Ok(_) => closing.push(close(service, slot, Some(Problem::opening()))),
                Err(problem) => closing.push(close(service, slot, Some(problem.clone()))),
            }
        }
        let mut warnings: Vec<_> = join_all(closing).await.into_iter().flatten().collect();

        let mut opening = Vec::new();
        for (slot, step) in self.steps {
            let lock = self.locks.remove(slot.volume.name());
            opening.push(open(service, slot, step, lock));
        }
        drop(self.locks);
        warnings.extend(join_all(opening).await.into_iter().flatten());
        warnings
    }
}

async fn close(service: &Service, slot: &Slot, waits_for: Option<Problem>) -> Option<String> {
    let closed = match waits_for {
        Some(problem) => slot.close(service, problem).await,
        None => slot.retire(service).await,
    };
    Some(format!("volume {:?} could not be flushed: {}", slot.volume.name(), closed.err()?))
}

async fn open(
    service: &Service,
    slot: Slot,
    step: Result<Admitted, Problem>,
    lock: Option<Lock>,
) -> Option<String> {
    let name = slot.volume.name();
    let outcome = match step {
        Ok(admitted) => slot.open(service, admitted).await,
        Err(problem) => {
            slot.wait(problem.clone());
            Err(problem)
        }
    };
    if outcome != Ok(false) {
        service.live().announce(name);
    }
    drop(lock);
    let problem = outcome.err()?;
    if problem.is_opening() {
        service.volumes.opener.hurry();
    }
    Some(warning(name, &problem))
}
