//! The steps that all maintenance shares: lock the volume, find its cipher, and word a refusal.

use std::fmt::Display;
use std::sync::Arc;

use forebay_block::Device;
use forebay_cipher::Gcm;
use forebay_document::Volume;

use crate::access::{Authorizer, Caller, RequiredRole};
use crate::error::{Error, clip};
use crate::live::Snapshot;
use crate::state::format_of;
use crate::support::Lock;
use crate::volumes::{Opener, Volumes};

pub(super) const NO_HEADER: &str = "it is a shared cache, which has no header; to start anew, give it another `key` or open it with `erase_volume`";

pub(crate) struct Maintenance {
    pub authorizer: Authorizer,
    pub volumes: Arc<Volumes>,
    pub opener: Arc<Opener>,
}

impl Maintenance {
    /// Takes the volume's lock, if the caller is still an admin after the changes that went before.
    pub(super) async fn lock(&self, task: Task<'_>) -> Result<Lock, Error> {
        let lock = self.volumes.locks.lock(task.name).await;
        self.authorizer.authorize(task.caller, RequiredRole::Admin).map(|_| lock)
    }

    pub(super) fn log(&self, task: Task<'_>, result: &Result<impl serde::Serialize, Error>) {
        match result {
            Ok(reply) => {
                let details = serde_json::json!({ "volume": task.name, "result": reply });
                self.authorizer.audit.done(task.caller, task.action, details);
            }
            Err(error) => self.authorizer.audit.refused(task.caller, task.action, error),
        }
    }
}

/// Who does what to which volume.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub caller: &'a Caller,
    pub action: &'static str,
    pub name: &'a str,
}

impl Task<'_> {
    pub fn refuse(self, reason: impl Display) -> Error {
        Error::Maintenance { action: self.action, volume: self.name.into(), reason: reason.to_string() }
    }

    pub fn spec(self, snapshot: &Snapshot) -> Result<&Volume, Error> {
        snapshot.state.document.volumes.get(self.name).ok_or_else(|| Error::NoVolume(clip(self.name)))
    }

    /// The volume's cipher, if that is GCM and the volume is online.
    pub fn gcm(self, snapshot: &Snapshot) -> Result<Arc<Gcm>, Error> {
        let spec = self.spec(snapshot)?;
        let handle = &snapshot.volumes[self.name];
        handle.gcm().ok_or_else(|| match handle.problem() {
            Some(problem) if format_of(spec).needs_formatting() => {
                self.refuse(format!("it is {}: {problem}", problem.state))
            }
            _ if handle.volume.shared_cache().is_some() => self.refuse(NO_HEADER),
            _ => self.refuse(format!("its cipher is {}, and this takes aes-256-gcm", spec.cipher)),
        })
    }

    pub fn writable_gcm(self, snapshot: &Snapshot) -> Result<Arc<Gcm>, Error> {
        let gcm = self.gcm(snapshot)?;
        if gcm.geometry().read_only {
            return Err(self.refuse("it is read-only here; ask the service that writes it"));
        }
        Ok(gcm)
    }
}
