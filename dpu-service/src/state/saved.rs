//! What survives a restart, and the folder that holds it.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use forebay_document::{Backend, Document, Volume};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Error;
use crate::state::usage::{Usage, VacatedSpace};

/// Format 1 lacks only fields that have defaults.
const FORMAT: u64 = 2;
const STATE_FILE: &str = "state.json";
/// A killed service holds its lock until the kernel has torn it down, so a restart waits a little.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct State {
    format: u64,
    /// Rises with each apply that changes something.
    pub generation: u64,
    /// Names this service, in its default host NQN and as the writer of GCM volumes.
    pub service_id: Uuid,
    /// Every volume in it has its NSID, and its UUID once that is known.
    #[serde(with = "as_export")]
    pub document: Document,
    /// The volumes whose storage has been in use. If its file is gone, such a one has lost data.
    pub used: BTreeMap<String, Usage>,
    #[serde(default)]
    pub vacated: VacatedSpace,
    /// For each tenant and NSID, the volume that has it or had it last.
    pub nsid_holders: BTreeMap<String, BTreeMap<u32, String>>,
    /// The ports that listeners on port 0 were given, so that hosts find them again after a restart.
    pub ports: BTreeMap<String, u16>,
}

impl State {
    pub fn new() -> Self {
        Self {
            format: FORMAT,
            generation: 0,
            service_id: Uuid::new_v4(),
            document: Document::default(),
            used: BTreeMap::new(),
            vacated: VacatedSpace::default(),
            nsid_holders: BTreeMap::new(),
            ports: BTreeMap::new(),
        }
    }

    /// Notes that the volume `name`, which was `before`, no longer has the data that it had, nor its UUID.
    pub fn give_up_data(&mut self, name: &str, before: &Volume) {
        let Some(usage) = self.used.remove(name) else { return };
        if before.backend != Backend::Ram {
            self.vacated.add(name, before, &usage);
        }
        if let Some(volume) = self.document.volumes.get_mut(name) {
            volume.uuid.take_if(|uuid| Some(*uuid) == before.uuid);
            volume
                .key_fingerprint
                .take_if(|fingerprint| Some(&*fingerprint) == usage.key_fingerprint.as_ref());
        }
    }

    /// No document holds the UUID of a volume in `ram:`, since that must not outlast its data. Gives the
    /// volumes that had one.
    pub fn forget_ram_uuids(&mut self) -> Vec<String> {
        let in_ram = self.document.volumes.iter_mut().filter(|(_, volume)| volume.backend == Backend::Ram);
        in_ram.filter_map(|(name, volume)| volume.uuid.take().map(|_| name.clone())).collect()
    }

    pub fn with_document(&self, document: Document) -> Self {
        Self { document, ..self.clone() }
    }

    pub fn check_generation(&self, expected: Option<u64>) -> Result<(), Error> {
        match expected {
            Some(expected) if expected != self.generation => {
                Err(Error::Stale { expected, current: self.generation })
            }
            _ => Ok(()),
        }
    }
}

/// The document is saved as its export, so that there is one writer and one reader of documents.
mod as_export {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(document: &Document, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(document)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Document, D::Error> {
        let text = String::deserialize(deserializer)?;
        let (document, _) =
            forebay_document::parse(text.as_bytes(), Path::new("/")).map_err(D::Error::custom)?;
        Ok(document)
    }
}

/// The state folder, which this service alone holds.
pub(crate) struct StateDir {
    path: PathBuf,
    lock: File,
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

    /// It stays locked for as long as the process lives.
    pub fn lock_file(&self) -> &File {
        &self.lock
    }

    pub fn path(&self) -> &Path {
        &self.path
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
        let (folder, state) = (self.path.clone(), state.clone());
        let written = crate::service::blocking(move || write(&folder, &state)).await;
        written.map_err(|cause| Error::Save { path: self.path.clone(), cause })
    }
}

/// Options that open a file for writing, and create it for our own user alone.
pub(crate) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

fn write(folder: &Path, state: &State) -> io::Result<()> {
    let draft = folder.join("state.json.new");
    let replace = || {
        let mut file = private().truncate(true).open(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(state)?)?;
        file.sync_all()?;
        fs::rename(&draft, folder.join(STATE_FILE))
    };
    replace().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    // The new state is in place, so reporting a failure now would leave the service behind its own state.
    if let Err(error) = File::open(folder).and_then(|folder| folder.sync_all()) {
        tracing::error!("cannot sync {folder:?}, so a power cut may bring back the previous state: {error}");
    }
    Ok(())
}
