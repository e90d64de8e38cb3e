//! What follows a change of a GCM volume's keys: its writer re-encrypts it, and its readers open it again.
//! The header says that either is due, so both also follow a restart. Runs on Tokio.

use std::collections::HashMap;
use std::sync::Arc;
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
// limit: rekeying.steps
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
                tasks.insert(name.clone(), tokio::spawn(reencrypt(volumes.clone(), name.clone())));
            }
        }
        tokio::time::sleep(TICK).await;
    }
}

fn is_due(gcm: &Gcm) -> bool {
    gcm.reencrypted_bytes().is_some() && !gcm.geometry().read_only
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
async fn reencrypt(volumes: Arc<Volumes>, name: String) {
    let mut pause = TICK;
    while !volumes.live.is_stopping() {
        let Some(handle) = volumes.live.snapshot().volumes.get(&name).cloned() else { return };
        let Some(gcm) = handle.gcm().filter(|gcm| is_due(gcm)) else { return };
        match step(&volumes.backends.reactors, handle.volume, gcm.clone()).await {
            Ok(false) => return,
            Ok(true) if is_due(&gcm) => pause = TICK,
            Ok(true) => tracing::info!(volume = name, "re-encrypted"),
            Err(error) => {
                if pause == TICK {
                    tracing::warn!(volume = name, "its re-encryption is held up: {error}");
                }
                pause = MAX_PAUSE.min(pause * 2);
                drop(gcm);
                tokio::time::sleep(pause).await;
            }
        }
    }
}

/// Says whether the volume was there to take it.
async fn step(reactors: &Reactors, volume: Arc<Volume>, gcm: Arc<Gcm>) -> Result<bool, CipherError> {
    let permit = STEPS.acquire().await;
    let step = |reactor| async move {
        let background = Background::new(&reactor, &volume);
        let Some(hold) = background.hold() else { return Ok(false) };
        let rewritten_bytes =
            gcm.reencrypt_step(&reactor, async |len_bytes| hold.chunk(len_bytes).await).await?;
        drop((hold, gcm, permit));
        // They were read and written.
        background.pay(2 * rewritten_bytes).await;
        Ok(true)
    };
    reactors.run(step).await
}
