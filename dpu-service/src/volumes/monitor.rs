//! Looks for what has happened to the files of online volumes: a backing file that was deleted, replaced or
//! cut short, and a key file that the next start could not use. Runs on Tokio.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forebay_document::{Backend, Secret, Volume};

use super::Slot;
use super::store::StoreKey;
use crate::Service;
use crate::secrets::cache::Keys;
use crate::service::blocking;

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) async fn run(service: Arc<Service>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let live = service.live();
        let volumes = &live.state.document.volumes;
        let mut displaced =
            examine_files(volumes.iter().map(|(name, spec)| (spec, &live.volumes[name]))).await;
        let keys = Keys::default();
        for (name, spec) in volumes {
            let slot = &live.volumes[name];
            let outlook = match displaced.remove(name) {
                Some(path) => {
                    Some(format!("its file is no longer at {path:?}; put it back, or change `backend`"))
                }
                None => key_fault(&keys, spec, slot).await,
            };
            // A rotation or an apply may be under way, or may have come in between.
            if Arc::ptr_eq(&live, &service.live()) && service.volumes.locks.users(name) == 0 {
                slot.set_outlook(outlook.map(|fault| format!("it will not open again: {fault}")));
            }
        }
    }
}

/// Gives the volumes whose path no longer leads to their file.
async fn examine_files(volumes: impl Iterator<Item = (&Volume, &Slot)>) -> HashMap<String, PathBuf> {
    let mut files = Vec::new();
    for (spec, slot) in volumes {
        if let (Backend::File(path), Some(store)) = (&spec.backend, slot.store()) {
            files.extend(
                store
                    .as_file()
                    .map(|file| (slot.volume.name().to_owned(), path.clone(), store.key, file.clone())),
            );
        }
    }
    if files.is_empty() {
        return HashMap::new();
    }
    blocking(move || {
        let mut displaced = HashMap::new();
        for (name, path, key, file) in files {
            file.examine();
            if StoreKey::of_path(&path).ok() != Some(key) {
                displaced.insert(name, path);
            }
        }
        displaced
    })
    .await
}

/// Commands are not run for this: a key service may count, log or charge each call.
async fn key_fault(keys: &Keys, spec: &Volume, slot: &Slot) -> Option<String> {
    let secret @ Secret::File(path) = spec.cipher.key().filter(|_| slot.is_online())? else { return None };
    let key = match keys.get(secret).await {
        Ok(key) => key,
        Err(problem) => return Some(problem.reason),
    };
    let opens = match slot.gcm() {
        Some(gcm) => gcm.opens_with(&key),
        None => spec.key_fingerprint == Some(key.fingerprint()),
    };
    (!opens).then(|| format!("the key file {path:?} now holds another key"))
}
