//! Opens the saved volumes at a start, and tries those that wait again until they work. Each has a task of
//! its own, so that one slow key or target delays no other. Runs on Tokio.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::task::{Id, JoinSet};
use tokio::time::Instant;

use super::{Admitted, Checked, Problem, Request, Slot, Supplies, check};
use crate::Service;
use crate::live::snapshot::Live;
use crate::secrets::cache::Keys;

const TICK: Duration = Duration::from_millis(500);
/// The pause between tries doubles up to this.
const MAX_PAUSE: Duration = Duration::from_secs(8);

type Candidate = (Checked, oneshot::Sender<Result<Admitted, Problem>>);

#[derive(Default)]
pub(crate) struct Opener {
    hurry: Notify,
    /// Those that wait for the turn. Whoever gets it admits them all, so that many share one save.
    candidates: Mutex<Vec<Candidate>>,
}

impl Opener {
    /// Has every volume that waits tried at once.
    pub fn hurry(&self) {
        self.hurry.notify_one();
    }
}

struct Schedule {
    pause: Duration,
    due: Instant,
    running: Option<Id>,
}

pub(crate) async fn run(service: Arc<Service>) {
    let mut tasks = JoinSet::new();
    let mut schedules: HashMap<String, Schedule> = HashMap::new();
    let mut is_hurried = true;
    while !service.is_stopping() {
        let now = Instant::now();
        while let Some(ended) = tasks.try_join_next_with_id() {
            let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
            if let Some(schedule) = schedules.values_mut().find(|schedule| schedule.running == Some(id)) {
                let pause = (schedule.pause * 2).clamp(TICK, MAX_PAUSE);
                *schedule = Schedule { pause, due: now + (pause - TICK), running: None };
            }
        }
        let live = service.live();
        schedules.retain(|name, _| live.volumes.get(name).is_some_and(|slot| !slot.is_online()));
        let keys = Arc::new(Keys::default());
        for (name, _) in live.volumes.iter().filter(|(_, slot)| !slot.is_online()) {
            let schedule = schedules.entry(name.clone());
            let schedule = schedule.or_insert(Schedule { pause: Duration::ZERO, due: now, running: None });
            let is_busy = schedule.running.is_some() || service.volumes.locks.users(name) > 0;
            if !is_busy && (is_hurried || schedule.due <= now) {
                let trying = try_volume(service.clone(), keys.clone(), name.clone());
                schedule.running = Some(tasks.spawn(trying).id());
            }
        }
        drop((live, keys));
        is_hurried = tokio::time::timeout(TICK, service.volumes.opener.hurry.notified()).await.is_ok();
    }
    // A volume must not be left half open.
    tasks.detach_all();
}

/// Waits until every volume has been tried once.
pub(crate) async fn all_tried(service: &Service) {
    while service.live().volumes.values().any(|slot| slot.volume.is_opening()) {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

async fn try_volume(service: Arc<Service>, keys: Arc<Keys>, name: String) {
    let live = service.live();
    let Some(spec) = live.state.document.volumes.get(&name) else { return };
    let supplies = Supplies::gather(&service, &live, &keys, &name, spec).await;
    drop(keys);
    let _lock = service.volumes.locks.lock(&name).await;
    let now = service.live();
    let is_unchanged = now.state.document.volumes.get(&name).is_some_and(|it| !it.must_reopen_for(spec));
    if is_unchanged && !now.volumes[&name].is_online() && !service.is_stopping() {
        let _ = open_waiting(&service, &name, supplies).await;
    } else if let Ok(supplies) = supplies {
        supplies.discard(&service).await;
    }
}

/// Puts a waiting volume online, or records why it still waits. The caller has its lock.
pub(crate) async fn open_waiting(
    service: &Service,
    name: &str,
    supplies: Result<Supplies, Problem>,
) -> Result<(), Problem> {
    let was_opening = service.live().volumes[name].volume.is_opening();
    let opening = async {
        let checked = check(service, Request::as_saved(name, &service.live()), supplies?).await?;
        let admitted = admit(service, checked).await?;
        admitted.checked.notes.iter().for_each(|note| tracing::warn!(volume = name, "{note}"));
        let slot = service.live().volumes[name].clone();
        slot.open(service, admitted).await.map(drop)
    };
    let opened = opening.await;
    let live = service.live();
    if let Err(problem) = &opened {
        live.volumes[name].wait(problem.clone());
    }
    if opened.is_ok() || was_opening {
        live.announce(name);
    }
    opened
}

async fn admit(service: &Service, checked: Checked) -> Result<Admitted, Problem> {
    let candidates = || service.volumes.opener.candidates.lock().expect("nothing panics under it");
    let (answer, admitted) = oneshot::channel();
    candidates().push((checked, answer));
    let turn = service.turn().await;
    let batch = std::mem::take(&mut *candidates());
    if let Ok(turn) = turn
        && !batch.is_empty()
    {
        turn.publish(admit_all(service, batch).await);
    }
    admitted.await.unwrap_or_else(|_| Err(Problem::unreachable("the service is stopping")))
}

/// Gives the service as it then is. The answers are sent last, so no task goes on before that is published.
async fn admit_all(service: &Service, mut batch: Vec<Candidate>) -> Live {
    let live = service.live();
    let mut after = Live::clone(&live);
    let mut admission = service.volumes.claims.admission(&live.state.document, &BTreeSet::new());
    // Volumes that have their data claim their places first, so that a newcomer gets the blame for an overlap.
    batch.sort_by_key(|(checked, _)| checked.continuity);
    let mut answers = Vec::new();
    for (checked, answer) in batch {
        let deciding = async {
            let uuid = admission.decide(&after.state, &checked)?;
            checked.prepare_storage(service, uuid).await.map(|()| uuid)
        };
        let decided = deciding.await;
        answers.push((decided.map(|uuid| admission.record(&mut after.state, checked, uuid)), answer));
    }
    if after.state != live.state
        && let Err(error) = service.state_dir.save(&after.state).await
    {
        for (_, answer) in answers {
            let _ = answer.send(Err(Problem::unreachable(&error)));
        }
        return Live::clone(&live);
    }

    let mut replaced = Vec::new();
    for admitted in answers.iter().filter_map(|(admitted, _)| admitted.as_ref().ok()) {
        let name = &admitted.checked.placement.volume;
        admitted.checked.placement.store.keep();
        if after.volumes[name].uuid() != Some(admitted.uuid) {
            replaced.extend(after.volumes.insert(name.clone(), Slot::new(name, Some(admitted.uuid))));
        }
    }
    if !replaced.is_empty() {
        after.update_tenants();
        replaced.iter().for_each(|slot| slot.volume.set_opening(false));
    }
    for (admitted, answer) in answers {
        let _ = answer.send(admitted);
    }
    after
}
