//! Tries again the volumes and hosts that wait, until they work.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{Id, JoinSet};

use crate::keys::Keys;

use crate::Service;
use crate::live::Live;
use crate::service::Turn;
use crate::volumes::{Batch, Problem, Supplies};

const TICK: Duration = Duration::from_millis(500);
/// The pause between tries doubles up to this many ticks.
const MAX_PAUSE_TICKS: u64 = 16;

#[derive(Default)]
struct Schedule {
    pause_ticks: u64,
    due_tick: u64,
    running: Option<Id>,
}

/// Each volume gets a task of its own, so that one slow key or target delays no other.
pub(crate) async fn run(service: Arc<Service>) {
    let mut tasks = JoinSet::new();
    tasks.spawn(crate::secrets::retry(service.clone()));
    let mut schedules: HashMap<String, Schedule> = HashMap::new();
    for tick in 0u64.. {
        tokio::time::sleep(TICK).await;
        while let Some(ended) = tasks.try_join_next_with_id() {
            let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
            if let Some(schedule) = schedules.values_mut().find(|schedule| schedule.running == Some(id)) {
                let pause_ticks = (schedule.pause_ticks * 2).clamp(1, MAX_PAUSE_TICKS);
                *schedule = Schedule { pause_ticks, due_tick: tick + pause_ticks - 1, running: None };
            }
        }
        let live = service.live();
        schedules.retain(|name, _| live.volumes.get(name).is_some_and(|slot| slot.problem().is_some()));
        let keys = Arc::new(Keys::default());
        for (name, _) in live.volumes.iter().filter(|(_, slot)| slot.problem().is_some()) {
            let schedule = schedules.entry(name.clone()).or_default();
            if schedule.running.is_none() && schedule.due_tick <= tick {
                let trying = try_volume(service.clone(), keys.clone(), name.clone());
                schedule.running = Some(tasks.spawn(trying).id());
            }
        }
    }
}

async fn try_volume(service: Arc<Service>, keys: Arc<Keys>, name: String) {
    let live = service.live();
    let Some(spec) = live.state.document.volumes.get(&name) else { return };
    if live.volumes[&name].problem().is_none() {
        return;
    }
    let supplies = Supplies::gather(&service, &live, &keys, &name, spec).await;
    let turn = service.turn().await;
    let now = service.live();
    match (turn, supplies) {
        (Ok(turn), supplies)
            if now.state.document.volumes.get(&name) == Some(spec)
                && now.volumes[&name].problem().is_some() =>
        {
            let _ = open_waiting(&service, &turn, &name, supplies).await;
        }
        (_, Ok(supplies)) => supplies.discard(&service).await,
        (_, Err(_)) => {}
    }
}

/// Puts a waiting volume online, or records why it still waits.
pub(crate) async fn open_waiting(
    service: &Service,
    turn: &Turn<'_>,
    name: &str,
    supplies: Result<Supplies, Problem>,
) -> Result<(), Problem> {
    let live = service.live();
    if let Err(problem) = &supplies
        && live.volumes[name].problem() == Some(problem)
    {
        return Err(problem.clone());
    }
    let mut after = Live::clone(&live);
    let mut slot = live.volumes[name].clone();
    let mut batch = Batch::new(service, &live, false);
    let preparing = async {
        let supplies = supplies?;
        batch.adopt(&supplies);
        let prepared = batch.prepare(&mut after.state, name, supplies).await?;
        prepared.placement.store.grow(prepared.placement.extent.end).await?;
        if after.state != live.state {
            service.state_dir.save(&after.state).await.map_err(Problem::unreachable)?;
        }
        Ok(prepared)
    };
    let result = match preparing.await {
        Ok(prepared) => {
            let opened = slot.open(service, prepared).await;
            after.volumes.insert(name.into(), slot);
            let _ = batch.finish(&after).await;
            after.update_tenants();
            opened.map(|_| after.announce(name))
        }
        Err(problem) => {
            let _ = batch.finish(&live).await;
            slot.wait(Problem::clone(&problem));
            after.state = live.state.clone();
            after.volumes.insert(name.into(), slot);
            Err(problem)
        }
    };
    turn.publish(after);
    result
}
