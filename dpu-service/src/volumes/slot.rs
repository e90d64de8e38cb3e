//! A volume's place in the running service, and the steps that put it online and take it off.

use std::sync::Arc;

use forebay_block::IoError;
use forebay_cipher::Gcm;
use forebay_volume::Volume;
use uuid::Uuid;

use super::{Placement, Prepared, Problem, cipher};
use crate::Service;

#[derive(Clone)]
pub(crate) struct Slot {
    /// If the UUID is not known yet, this is a stand-in that never goes online.
    pub volume: Arc<Volume>,
    condition: Result<Online, Problem>,
}

#[derive(Clone)]
struct Online {
    placement: Placement,
    read_only: bool,
    cache_bytes: Option<u64>,
    gcm: Option<Arc<Gcm>>,
}

impl Slot {
    pub fn waiting(name: &str, uuid: Option<Uuid>, problem: Problem) -> Self {
        Self { volume: Volume::new(name, uuid.unwrap_or_else(Uuid::new_v4)), condition: Err(problem) }
    }

    pub fn placement(&self) -> Option<&Placement> {
        self.condition.as_ref().ok().map(|online| &online.placement)
    }

    /// The volume's cipher, if that is GCM and the volume is online.
    pub fn gcm(&self) -> Option<&Arc<Gcm>> {
        self.condition.as_ref().ok()?.gcm.as_ref()
    }

    pub fn problem(&self) -> Option<&Problem> {
        self.condition.as_ref().err()
    }

    /// Whether the volume can become `prepared` without going offline.
    pub fn can_become(&self, prepared: &Prepared) -> bool {
        self.condition.as_ref().is_ok_and(|online| {
            prepared.was_used
                && prepared.held_by.is_none()
                && prepared.preempts.is_none()
                && online.placement.store.continues_as(&prepared.placement.store)
                && online.read_only == prepared.read_only
                && self.volume.uuid() == prepared.uuid
                && online.placement.extent.end <= prepared.placement.extent.end
        })
    }

    /// Records why a volume that is not online stays so.
    pub fn wait(&mut self, problem: Problem) {
        if self.problem() != Some(&problem) {
            tracing::warn!(volume = self.volume.name(), "{}: {}", problem.state, problem.reason);
        }
        self.condition = Err(problem);
    }

    /// Makes the volume `prepared`: it is either closed, or [`Self::can_become`] that. Returns whether
    /// hosts should look at it again.
    pub async fn open(&mut self, service: &Service, prepared: Prepared) -> Result<bool, Problem> {
        if let Ok(online) = &self.condition
            && Arc::ptr_eq(&online.placement.store, &prepared.placement.store)
            && online.placement.extent == prepared.placement.extent
            && online.cache_bytes == prepared.cipher.cache_bytes()
        {
            return Ok(false);
        }
        if self.volume.uuid() != prepared.uuid {
            self.volume = Volume::new(self.volume.name(), prepared.uuid);
        }
        let paused = self.volume.pause().await;
        let opening = async {
            if let Some(device) = paused.clone() {
                let closed = service.on_reactor(move |reactor| device.close(&reactor)).await;
                closed.map_err(|error| {
                    Problem::unreachable(format!("unflushed writes may be lost: {error}"))
                })?;
            }
            cipher::open(service, &self.volume, &prepared).await
        };
        let (device, gcm) = match opening.await {
            Ok(opened) => opened,
            Err(problem) => {
                self.volume.take_offline().await;
                self.wait(problem.clone());
                return Err(problem);
            }
        };
        match paused {
            Some(_) => self.volume.resume(device),
            None => self.volume.bring_online(device),
        }
        tracing::info!(volume = self.volume.name(), size_bytes = prepared.size_bytes, "online");
        let Prepared { placement, read_only, cipher, .. } = prepared;
        self.condition = Ok(Online { placement, read_only, cache_bytes: cipher.cache_bytes(), gcm });
        Ok(true)
    }

    /// Drains and flushes. The back end stays open, for [`super::Batch::finish`] to close.
    pub async fn close(&mut self, service: &Service) -> Result<(), IoError> {
        let Some(device) = self.volume.take_offline().await else { return Ok(()) };
        self.condition = Err(Problem::unreachable("it is closed"));
        let closed = service.on_reactor(move |reactor| device.close(&reactor)).await;
        closed.inspect_err(|error| tracing::error!(volume = self.volume.name(), "cannot flush: {error}"))
    }
}
