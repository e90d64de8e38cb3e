//! The steps that all maintenance shares: lock the volume, find its cipher, and word a refusal.

use std::fmt::Display;
use std::sync::Arc;

use forebay_block::Device;
use forebay_cipher::Gcm;
use forebay_document::Volume;

use crate::access::{Audit, Authorizer, Caller, RequiredRole};
use crate::error::{Error, clip};
use crate::live::{Live, Snapshot};
use crate::state::format_of;
use crate::support::{Lock, Reactors};
use crate::volumes::{Opener, Volumes};

pub(crate) struct Maintenance {
    pub live: Arc<Live>,
    pub authorizer: Authorizer,
    pub audit: Arc<Audit>,
    pub reactors: Reactors,
    pub volumes: Arc<Volumes>,
    pub opener: Arc<Opener>,
}

impl Maintenance {
    /// Takes the lock of the volume `name`, if `caller` is still an admin after the changes that went before.
    pub(super) async fn lock(&self, caller: &Caller, name: &str) -> Result<Lock, Error> {
        let lock = self.volumes.locks.lock(name).await;
        self.authorizer.authorize(caller, RequiredRole::Admin).map(|_| lock)
    }

    pub(super) fn log(&self, caller: &Caller, task: Task<'_>, result: &Result<impl serde::Serialize, Error>) {
        match result {
            Ok(reply) => {
                let details = serde_json::json!({ "volume": task.name, "result": reply });
                self.audit.done(caller, task.action, details);
            }
            Err(error) => self.audit.refused(caller, task.action, error),
        }
    }
}

/// What is being done to which volume.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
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
