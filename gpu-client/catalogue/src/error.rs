//! Why a catalogue cannot be read or changed.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("cannot read {0:?}: {1}")]
    Source(PathBuf, io::Error),
    #[error("volume {0:?} holds other data than a catalogue of files")]
    Foreign(String),
    #[error("the catalogue of volume {0:?} has version {1}, which is newer than this program")]
    Newer(String, u32),
    #[error("the catalogue of volume {0:?} is damaged")]
    Damaged(String),
    #[error("volume {0:?} has no file or folder {1:?}")]
    NotFound(String, String),
    #[error("{0:?} cannot be a name: {1}")]
    BadName(String, &'static str),
    #[error("volume {0:?} has no room for {1}")]
    Full(String, String),
    #[error("{1:?} in volume {0:?} was replaced or removed while it was in use")]
    Replaced(String, String),
    #[error("another writer has taken volume {0:?} over, since this one had stalled; nothing was published")]
    LostLease(String),
    #[error("gave up waiting for another writer of volume {0:?}")]
    GaveUp(String),
}
