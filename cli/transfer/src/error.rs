//! Why a copy was refused, or broke off.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] forebay_gpu_client::Error),
    #[error(transparent)]
    Catalogue(#[from] forebay_catalogue::Error),
    #[error(transparent)]
    Control(#[from] forebay_admin::Error),
    #[error(
        "volume {0:?} is read-only for this tenant; only its owner may write, and only without `read_only` in \
         the document"
    )]
    ReadOnly(String),
    #[error(transparent)]
    Volume(io::Error),
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    #[error("cannot write {0:?}")]
    Write(PathBuf, #[source] io::Error),
    #[error("stopped after {0} bytes")]
    Stopped(u64, #[source] Box<Error>),
    #[error(
        "{len} bytes at offset {offset} do not fit in volume {volume:?}, which has {size}; copy less, lower \
         --offset, or raise the volume's `size` and apply"
    )]
    OutOfRange { volume: String, size: u64, offset: u64, len: u64 },
    #[error("{0:?} is a folder; `forebay files put` stores those")]
    FolderAsBytes(PathBuf),
    #[error("{0:?} is a folder, and only a file can go to standard output; name a new folder")]
    FolderToStream(String),
    #[error("{0:?} exists; name a new or empty folder")]
    Exists(PathBuf),
}

/// For `map_err`, where `path` is being written.
pub fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
    |cause| Error::Write(path.into(), cause)
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
