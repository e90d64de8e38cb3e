//! Tells a start after a crash from one after an orderly stop.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

/// Exists in the state folder from the start until an orderly stop.
const MARKER: &str = "running";

/// Call it before any back end is opened. Says whether the last process crashed.
pub(crate) fn note_start(state_folder: &Path) -> Result<bool> {
    let path = state_folder.join(MARKER);
    match File::create_new(&path) {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(true),
        Err(error) => Err(error).with_context(|| format!("cannot write {path:?}")),
    }
}

/// Call it once no back end has a write of ours left. If it fails, the next start is only slower.
pub(crate) fn note_stop(state_folder: &Path) {
    let _ = fs::remove_file(state_folder.join(MARKER));
}
