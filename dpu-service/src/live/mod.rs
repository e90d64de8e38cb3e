//! What is running. [`Live`] publishes an immutable [`Snapshot`] for readers, and has the commit lock under which
//! writers save and publish the next one.

mod publisher;
mod snapshot;
mod volume;

pub(crate) use publisher::{CommitGuard, Live, MAX_EVENT_BACKLOG};
pub(crate) use snapshot::Snapshot;
pub(crate) use volume::{Online, VolumeHandle};
