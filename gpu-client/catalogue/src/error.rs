//! Why a store cannot be read or changed. The first text of each error is the volume's name, unless it says otherwise.

use std::io;
use std::path::PathBuf;

use forebay_calls::{Kind, NameFault};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("cannot read {0:?}: {1}")]
    Source(PathBuf, io::Error),
    #[error("volume {0:?} holds other data than a store")]
    Foreign(String),
    #[error("volume {0:?} holds {1}")]
    OtherKind(String, Kind),
    #[error("the store of volume {0:?} has version {1}, which is newer than the service")]
    Newer(String, u32),
    #[error("the index of the store in volume {0:?} is damaged")]
    Damaged(String),
    #[error("volume {0:?} has no file or folder {1:?}")]
    NotFound(String, String),
    /// It has the file's name.
    #[error("{0:?} cannot be a name: {1}")]
    BadName(String, NameFault),
    #[error("volume {0:?} has no room for {1}")]
    Full(String, String),
    #[error("{1:?} in volume {0:?} was replaced or removed while it was in use")]
    Replaced(String, String),
    /// Among the hashes that were asked for.
    #[error("the block at position {0} is not stored")]
    Missing(usize),
    #[error("the block at position {0} is not pinned")]
    NotPinned(usize),
    /// A checkpoint that is stored is not a proper one.
    #[error("{0}")]
    Malformed(String),
    /// What was asked for cannot be.
    #[error("{0}")]
    Invalid(String),
    #[error("volume {0:?} {1}")]
    Refused(String, forebay_calls::Error),
}

impl Error {
    pub(crate) fn of(volume: &str, refusal: forebay_calls::Error) -> Self {
        use forebay_calls::Error::*;
        let volume = volume.to_owned();
        match refusal {
            Foreign => Self::Foreign(volume),
            OtherKind(kind) => Self::OtherKind(volume, kind),
            Newer(version) => Self::Newer(volume, version),
            Damaged => Self::Damaged(volume),
            NotFound(name) => Self::NotFound(volume, name),
            BadName(name, fault) => Self::BadName(name, fault),
            Full { wanted_bytes, free_bytes } => {
                let rule = "a file keeps its space until its replacement is published, and while it is open";
                Self::Full(volume, format!("{wanted_bytes} more bytes: {free_bytes} are free, and {rule}"))
            }
            other => Self::Refused(volume, other),
        }
    }

    /// Whether erasing the volume would end it.
    pub fn is_of_contents(&self) -> bool {
        matches!(self, Self::Foreign(_) | Self::OtherKind(..) | Self::Damaged(_))
    }
}
