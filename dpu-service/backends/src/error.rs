//! Why a back end cannot be set up. The caller adds the name of the volume.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("a size of {size_bytes} bytes is not a positive multiple of the {block_size}-byte block")]
    BadSize { size_bytes: u64, block_size: u32 },
    #[error("an offset of {offset} bytes is not a multiple of the {block_size}-byte block")]
    BadOffset { offset: u64, block_size: u32 },
    #[error("the slice ends at byte {end}, but the back end has only {size_bytes} bytes")]
    BeyondEnd { end: u128, size_bytes: u64 },
    #[error(
        "{size_bytes} bytes of RAM are more than the {limit_bytes} that this service can have; \
         choose a smaller size or a file"
    )]
    TooMuchRam { size_bytes: u64, limit_bytes: u64 },
    #[error(
        "this RAM back end can grow to {limit_bytes} bytes, not to {size_bytes}: at most {growth} times its first \
         size, within the service's memory"
    )]
    CannotGrow { size_bytes: u64, limit_bytes: u64, growth: u64 },
    #[error("cannot map {size_bytes} bytes of RAM: {cause}")]
    Map { size_bytes: u64, cause: io::Error },
    #[error("{0:?} does not exist; it is created only for a writable volume with a size")]
    Missing(PathBuf),
    #[error("{0:?} is empty; remove it, and it is created with the volume's size")]
    Empty(PathBuf),
    #[error("{0:?} has been cut short, so all I/O fails; restore it, and restart the service")]
    CutShort(PathBuf),
    #[error("{0:?} is neither a regular file nor a block device")]
    NotStorage(PathBuf),
    #[error("{path:?} has blocks of {block_size} bytes; only 512 and 4096 are supported")]
    BadBlockSize { path: PathBuf, block_size: u32 },
    #[error("{0:?} is held by another writer or is mounted; stop that user, or make the volume read-only")]
    Locked(PathBuf),
    #[error(
        "spdk: needs a service that was built with `--features spdk`, and this one was not; \
         file:/dev/disk/by-id/… reaches a drive through Linux"
    )]
    NoSpdk,
    #[error("cannot use {name}: {reason}")]
    Drive { name: String, reason: String },
    #[error("cannot {action} {path:?}: {cause}{}", remedy(cause))]
    Os { action: &'static str, path: PathBuf, cause: io::Error },
}

impl BackendError {
    pub(crate) fn os(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self + Copy {
        move |cause| Self::Os { action, path: path.into(), cause }
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise the service's hard limit on open files",
        _ => "",
    }
}
