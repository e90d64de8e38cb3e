//! A run's hold on the state folder: the lock, `state.json`, and the file that tells a crash from an orderly stop.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::saved::{FORMAT, State};
use crate::error::Error;
use crate::support::blocking;

const STATE_FILE: &str = "state.json";
/// Exists from the start until an orderly stop.
const RUNNING_FILE: &str = "running";
/// A killed service holds its lock until the kernel has torn it down, so a restart waits a little.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// The state folder, which this service alone holds.
pub(crate) struct StateDir {
    pub path: PathBuf,
    /// It stays locked for as long as the process lives.
    pub lock: File,
}

impl StateDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let open = || {
            if !path.exists() {
                fs::create_dir_all(path)?;
                // Other users must get through to the control socket, whatever the umask.
                fs::set_permissions(path, Permissions::from_mode(0o711))?;
            }
            private().truncate(false).open(path.join("lock"))
        };
        let lock = open().with_context(|| format!("cannot use {path:?} as the state folder"))?;
        for _ in 0..LOCK_ATTEMPTS {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: path.into(), lock }),
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => bail!("cannot lock the state folder {path:?}: {error}"),
            }
        }
        bail!("another service is using the state folder {path:?}; stop it, or choose another --state-dir")
    }

    /// A folder without a state gets an empty one.
    pub fn load(&self) -> Result<State> {
        let path = self.path.join(STATE_FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let state = State::new();
                write(&self.path, &state).with_context(|| format!("cannot write {path:?}"))?;
                return Ok(state);
            }
            result => result.with_context(|| format!("cannot read {path:?}"))?,
        };
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }
        let damaged = || format!("{path:?} is damaged; restore it, or move it away and apply a document");
        let Versioned { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            (1..=FORMAT).contains(&format),
            "{path:?} has format {format}, and this version reads formats 1 to {FORMAT}; run the version that wrote it"
        );
        let mut state: State = serde_json::from_slice(&bytes).with_context(|| {
            format!(
                "{path:?} is damaged, or uses a feature of a later version; run that version, or restore it"
            )
        })?;
        state.format = FORMAT;
        state.forget_ram_uuids();
        Ok(state)
    }

    /// A crash at any point leaves the old state or the new one.
    pub async fn save(&self, state: &State) -> Result<(), Error> {
        let folder = self.path.clone();
        let state = state.clone();
        let written = blocking(move || write(&folder, &state)).await;
        written.map_err(|cause| Error::Save { path: self.path.clone(), cause })
    }
}

/// Call it before any back end is opened. Says whether the last process crashed.
pub(crate) fn note_start(state_folder: &Path) -> Result<bool> {
    let path = state_folder.join(RUNNING_FILE);
    match File::create_new(&path) {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(true),
        Err(error) => Err(error).with_context(|| format!("cannot write {path:?}")),
    }
}

/// Call it once no back end has a write of ours left. If it fails, the next start is only slower.
pub(crate) fn note_stop(state_folder: &Path) {
    let _ = fs::remove_file(state_folder.join(RUNNING_FILE));
}

/// Options that open a file for writing, and create it for our own user alone.
pub(crate) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

/// Writes a draft and renames it, so that a crash leaves the old file or the new one. The caller syncs the folder.
pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let replace = || {
        let mut file = private().truncate(true).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn write(folder: &Path, state: &State) -> io::Result<()> {
    replace_file(&folder.join(STATE_FILE), &serde_json::to_vec_pretty(state)?)?;
    // The new state is in place, so reporting a failure now would leave the service behind its own state.
    if let Err(error) = File::open(folder).and_then(|folder| folder.sync_all()) {
        tracing::error!("cannot sync {folder:?}, so a power cut may bring back the previous state: {error}");
    }
    Ok(())
}
