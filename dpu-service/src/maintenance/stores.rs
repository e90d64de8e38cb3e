//! Keeps the volumes' stores: it opens them, reclaims what ended attachments have left, and has their logs written and
//! their free space trimmed. Runs on Tokio.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_volume::{SessionId, Volume};
use tokio::task::JoinHandle;

use crate::volumes::Volumes;

// limit: store.upkeep-interval
const TICK: Duration = Duration::from_millis(250);
/// The pause after a step that has failed.
const PAUSE: Duration = Duration::from_secs(1);

/// Each volume gets a task of its own, so that one that is stuck delays no other.
pub(crate) async fn run(volumes: Arc<Volumes>, is_over: impl Fn(&SessionId) -> bool) {
    let mut tasks: HashMap<String, JoinHandle<()>> = HashMap::new();
    let mut announced = HashMap::new();
    while !volumes.live.is_stopping() {
        tasks.retain(|_, task| !task.is_finished());
        let snapshot = volumes.live.snapshot();
        let before = std::mem::take(&mut announced);
        for (name, handle) in &snapshot.volumes {
            let volume = &handle.volume;
            if volume.is_store() {
                announced.insert(name.clone(), volume.kind());
                volume.end_sessions(&is_over);
            }
            if announced.get(name) != before.get(name) {
                snapshot.notify_hosts(name);
            }
            if volume.needs_store_upkeep() && !tasks.contains_key(name) {
                tasks.insert(name.clone(), tokio::spawn(keep(volumes.clone(), volume.clone())));
            }
        }
        drop(snapshot);
        tokio::time::sleep(TICK).await;
    }
}

async fn keep(volumes: Arc<Volumes>, volume: Arc<Volume>) {
    let live = volumes.live.clone();
    let work = move |reactor| async move {
        let is_wanted = || !live.is_stopping();
        loop {
            match volume.keep_store(&reactor, &is_wanted).await {
                Ok(true) if is_wanted() => {}
                outcome => return outcome.is_ok(),
            }
        }
    };
    // The volume's health shows why.
    if !volumes.backends.reactors.run(work).await {
        tokio::time::sleep(PAUSE).await;
    }
}
