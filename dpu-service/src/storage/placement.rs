//! The part of an open back end that one volume takes.

use std::ops::Range;
use std::sync::Arc;

use forebay_backends::{BackendError, Slice};
use forebay_block::{Device, IoError};
use forebay_cipher::{Gcm, Key};
use uuid::Uuid;

use super::OpenBackend;
use crate::problem::Problem;
use crate::state::intersection;

pub(crate) struct Placement {
    pub volume: String,
    /// That of this service, under which it registers as a writer.
    pub service_id: Uuid,
    pub backend: Arc<OpenBackend>,
    /// The volume's data and metadata. It may reach past the back end's present end.
    pub extent: Range<u64>,
    /// The UUID in the GCM header that it writes on a remote namespace. That is all that gives away
    /// another volume which reaches the same place through a namespace with another identifier, or none.
    pub remote_header: Option<Uuid>,
}

impl Placement {
    /// As much of the extent as the back end has at present.
    pub fn slice(&self) -> Result<Arc<dyn Device>, Problem> {
        let Range { start, end } = self.extent;
        let present = end.min(self.backend.size_bytes()).checked_sub(start).filter(|len| *len > 0);
        Ok(Slice::new(self.backend.device(), start, present)?)
    }

    pub fn check_fits(&self) -> Result<(), Problem> {
        let size_bytes = self.backend.size_bytes();
        match self.extent.end <= size_bytes {
            true => Ok(()),
            false => Err(BackendError::BeyondEnd { end: self.extent.end.into(), size_bytes }.into()),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.backend.key == other.backend.key && intersection(&self.extent, &other.extent).is_some()
    }

    /// Writes the header of an empty GCM volume.
    pub async fn format(&self, key: Arc<Key>, uuid: Uuid) -> Result<(), Problem> {
        let slice = self.slice()?;
        let format = move |reactor| async move { Gcm::format(&reactor, &slice, &key, uuid, None).await };
        self.backend.reactors.run(format).await?;
        Ok(())
    }

    /// Gives up the space, and closes the back end unless another volume has it.
    pub async fn release(self: Arc<Self>) -> Result<(), IoError> {
        match Arc::into_inner(self) {
            Some(placement) => placement.backend.release().await,
            None => Ok(()),
        }
    }
}
