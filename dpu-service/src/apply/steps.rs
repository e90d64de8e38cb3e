//! What an apply does to volumes: prepares all that change, and later puts them in place. Runs on Tokio.

use std::collections::BTreeMap;

use forebay_document::Fault;
use futures_util::future::join_all;

use crate::Service;
use crate::keys::Keys;
use crate::live::Live;
use crate::state::State;
use crate::volumes::{Batch, Prepared, Problem, Slot, Supplies};

/// The volumes that are new, changed or waiting, and how far each has come.
pub(super) type Steps = BTreeMap<String, Result<Prepared, Problem>>;

pub(super) async fn prepare(
    service: &Service,
    live: &Live,
    next: &mut State,
    batch: &mut Batch<'_>,
) -> Result<Steps, Fault> {
    let is_online = |name: &String| live.volumes.get(name).is_some_and(|slot| slot.problem().is_none());
    let is_changed = |next: &State, name: &String| match (
        live.state.document.volumes.get(name),
        next.document.volumes.get(name),
    ) {
        (Some(old), Some(new)) => storage_differs(old, new),
        _ => true,
    };
    live.volumes.keys().filter(|name| is_changed(next, name)).for_each(|name| batch.vacate(name));
    let mut pending: Vec<_> =
        next.document.volumes.keys().map(|name| (is_changed(next, name), name.clone())).collect();
    pending.retain(|(changed, name)| *changed || !is_online(name));
    // Saved volumes claim their places first, so that a newcomer gets the blame for an overlap. Writers
    // go before readers, who may need a file that they create.
    pending.sort_by_key(|(changed, name)| (*changed, next.document.volumes[name].read_only));

    let keys = Keys::default();
    let gather = |(_, name): &'_ (bool, String)| {
        let (name, spec, keys) = (name.clone(), &next.document.volumes[name], &keys);
        async move { Supplies::gather(service, live, keys, &name, spec).await }
    };
    let gathered = join_all(pending.iter().map(gather).collect::<Vec<_>>()).await;
    gathered.iter().flatten().for_each(|supplies| batch.adopt(supplies));

    let mut steps = Steps::new();
    for ((changed, name), supplies) in pending.into_iter().zip(gathered) {
        let step = match supplies {
            Ok(supplies) => batch.prepare(next, &name, supplies).await,
            Err(problem) => Err(problem),
        };
        if let Err(problem) = &step
            && changed
        {
            // A working volume is not given up for a version of itself that does not work, and a new
            // size is saved only once the back end has it.
            let old_size = live.state.document.volumes.get(&name).map(|old| old.size_bytes);
            let resized = old_size != Some(next.document.volumes[&name].size_bytes);
            if problem.refuses || (next.used.contains_key(&name) && (is_online(&name) || resized)) {
                return Err(fault(&name, problem.clone()));
            }
        }
        steps.insert(name, step);
    }
    Ok(steps)
}

/// Whether the volume must be prepared anew. Who may use it, and its pool, are no concern of its back end.
fn storage_differs(old: &forebay_document::Volume, new: &forebay_document::Volume) -> bool {
    let (tenant, readers) = (old.tenant.clone(), old.readers.clone());
    *old != forebay_document::Volume {
        tenant,
        readers,
        scratch: old.scratch,
        pool: old.pool.clone(),
        ..new.clone()
    }
}

/// Nothing here can refuse the document, which is saved by now. What fails comes back as a warning.
pub(super) async fn commit(service: &Service, live: &mut Live, steps: Steps) -> Vec<String> {
    let mut warnings = Vec::new();
    // All closing comes first: another volume may be about to take over the same storage.
    for (name, slot) in &mut live.volumes {
        let stays = match steps.get(name) {
            Some(step) => step.as_ref().is_ok_and(|prepared| slot.can_become(prepared)),
            None => live.state.document.volumes.contains_key(name),
        };
        if !stays && let Err(error) = slot.close(service).await {
            warnings.push(format!("volume {name:?} could not be flushed: {error}"));
        }
    }
    live.volumes.retain(|name, _| live.state.document.volumes.contains_key(name));

    let mut altered = Vec::new();
    for (name, step) in steps {
        let uuid = live.state.document.volumes[&name].uuid;
        let new = || Slot::waiting(&name, uuid, Problem::unreachable("it has not been opened yet"));
        let slot = live.volumes.entry(name.clone()).or_insert_with(new);
        let outcome = match step {
            Ok(prepared) => slot.open(service, prepared).await,
            Err(problem) => {
                slot.wait(problem.clone());
                Err(problem)
            }
        };
        if let Err(problem) = &outcome {
            warnings.push(warning(&name, problem));
        }
        if outcome != Ok(false) {
            altered.push(name);
        }
    }
    live.update_tenants();
    altered.iter().for_each(|name| live.announce(name));
    warnings
}

pub(super) fn fault(name: &str, problem: Problem) -> Fault {
    Fault::in_volume(name, problem.field, problem.reason)
}

pub(super) fn warning(name: &str, problem: &Problem) -> String {
    format!("volume {name:?} is {}: {}", problem.state, problem.reason)
}

pub(super) fn taken_from(steps: &Steps) -> BTreeMap<String, String> {
    steps
        .iter()
        .filter_map(|(name, step)| Some((name.clone(), step.as_ref().ok()?.held_by.clone()?)))
        .collect()
}
