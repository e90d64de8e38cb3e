//! Tells a start after a crash from one after an orderly stop.

use std::fs::{self, File};
use std::io::ErrorKind;

use anyhow::{Context, Result};

use crate::Service;

/// Exists in the state folder from the start until an orderly stop.
const MARKER: &str = "running";

/// Call it before any back end is opened. Says whether the last process crashed.
pub(crate) async fn note_start(service: &Service) -> Result<bool> {
    let path = service.state_dir.path().join(MARKER);
    match File::create_new(&path) {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            tracing::warn!(
                "the last run did not stop in order; writes to NVMe-oF back ends wait until it is fenced"
            );
            service.initiator.follow_crash(service.on_reactor(|reactor| async move { reactor.now() }).await);
            Ok(true)
        }
        Err(error) => Err(error).with_context(|| format!("cannot write {path:?}")),
    }
}

/// Call it once no back end has a write of ours left. If it fails, the next start is only slower.
pub(crate) fn note_stop(service: &Service) {
    let _ = fs::remove_file(service.state_dir.path().join(MARKER));
}
