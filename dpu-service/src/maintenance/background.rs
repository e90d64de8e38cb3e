//! The work that a GCM volume's header calls for, and which so also follows a restart. A writer recovers from a crash
//! and re-encrypts after a change of keys, and a reader opens the volume again. Runs on Tokio.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_block::Device;
use forebay_cipher::{CipherError, Gcm};
use forebay_volume::{Background, Volume};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::problem::Problem;
use crate::support::Reactors;
use crate::volumes::Volumes;

const TICK: Duration = Duration::from_millis(250);
/// The pause after a step that has failed doubles up to this.
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// How many volumes take a step at once. Each keeps what it has written until the step's flush.
// limit: background.steps
static STEPS: Semaphore = Semaphore::const_new(16);

/// Each volume gets a task of its own, so that one that is stuck delays no other.
pub(crate) async fn run(volumes: Arc<Volumes>) {
    let mut tasks: HashMap<String, JoinHandle<()>> = HashMap::new();
    while !volumes.live.is_stopping() {
        tasks.retain(|_, task| !task.is_finished());
        for (name, handle) in &volumes.live.snapshot().volumes {
            let Some(gcm) = handle.gcm() else { continue };
            if tasks.contains_key(name) {
                continue;
            }
            if gcm.must_reopen() {
                tasks.insert(name.clone(), tokio::spawn(close_reader(volumes.clone(), name.clone())));
            } else if is_due(&gcm) {
                tasks.insert(name.clone(), tokio::spawn(work_on(volumes.clone(), name.clone())));
            }
        }
        tokio::time::sleep(TICK).await;
    }
}

fn is_due(gcm: &Gcm) -> bool {
    gcm.needs_recovery() || (gcm.reencrypted_bytes().is_some() && !gcm.geometry().read_only)
}

/// That wipes its keys. It is then tried again like any volume that waits, and shows what it lacks.
async fn close_reader(volumes: Arc<Volumes>, name: String) {
    let _lock = volumes.locks.lock(&name).await;
    let snapshot = volumes.live.snapshot();
    let Some(handle) = snapshot.volumes.get(&name) else { return };
    if handle.gcm().is_some_and(|gcm| gcm.must_reopen()) {
        let problem = Problem::unreachable("its writer has erased it or changed its key");
        volumes.close_for_retry(handle, problem).await;
    }
}

/// Ends when the work is done, or the volume is not online.
async fn work_on(volumes: Arc<Volumes>, name: String) {
    let mut pause = TICK;
    let mut recovered_bytes = 0;
    let mut opened = Weak::new();
    while !volumes.live.is_stopping() {
        let Some(handle) = volumes.live.snapshot().volumes.get(&name).cloned() else { return };
        let Some(gcm) = handle.gcm().filter(|gcm| is_due(gcm)) else { return };
        if !opened.ptr_eq(&Arc::downgrade(&gcm)) {
            opened = Arc::downgrade(&gcm);
            recovered_bytes = 0;
        }
        let work = if gcm.reencrypted_bytes().is_some() { "re-encryption" } else { "recovery" };
        match step(&volumes.backends.reactors, handle.volume, gcm.clone(), recovered_bytes).await {
            Ok(None) => return,
            Ok(Some(position)) => {
                recovered_bytes = position;
                pause = TICK;
                if !is_due(&gcm) {
                    tracing::info!(volume = name, "its {work} has finished");
                }
            }
            Err(error) => {
                if pause == TICK {
                    tracing::warn!(volume = name, "its {work} is held up: {error}");
                }
                pause = MAX_PAUSE.min(pause * 2);
                drop(gcm);
                tokio::time::sleep(pause).await;
            }
        }
    }
}

/// A re-encryption goes first. Returns how far the recovery has got, if the volume was there to take the step.
async fn step(
    reactors: &Reactors,
    volume: Arc<Volume>,
    gcm: Arc<Gcm>,
    mut recovered_bytes: u64,
) -> Result<Option<u64>, CipherError> {
    let permit = STEPS.acquire().await;
    let step = move |reactor| async move {
        let background = Background::new(&reactor, &volume);
        let Some(hold) = background.hold() else { return Ok(None) };
        let throttle = async |len_bytes| hold.chunk(len_bytes).await;
        let moved_bytes = match gcm.reencrypted_bytes() {
            // They were read and written.
            Some(_) => 2 * gcm.reencrypt_step(&reactor, throttle).await?,
            None => gcm.recover_step(&reactor, &mut recovered_bytes, throttle).await?,
        };
        drop((hold, gcm, permit));
        background.pay(moved_bytes).await;
        Ok(Some(recovered_bytes))
    };
    reactors.run(step).await
}
