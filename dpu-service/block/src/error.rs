//! Why an I/O failed.

use std::io;

use forebay_nvme::Status;

/// What a caller can act on. The device that knows more logs it and shows it in its report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    #[error("the stored data is damaged or fails its authentication")]
    Corrupt,
    #[error("the back end is out of space")]
    NoSpace,
    #[error("the back end is read-only")]
    ReadOnly,
    #[error("the back end cannot be reached")]
    Unreachable,
    #[error("another writer holds the back end")]
    Fenced,
    #[error("a store, or part of a block, cannot be written while another service writes the volume")]
    SharedBlock,
    #[error("writes that were not yet flushed have been lost")]
    LostWrites,
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Os(i32),
    #[error("the back end answered with NVMe status {0:#x}")]
    Remote(u16),
}

impl From<io::Error> for IoError {
    fn from(error: io::Error) -> Self {
        const EIO: i32 = 5;
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoSpace,
            io::ErrorKind::ReadOnlyFilesystem => Self::ReadOnly,
            _ => Self::Os(error.raw_os_error().unwrap_or(EIO)),
        }
    }
}

/// The status is that of a command which failed on a drive or a remote target.
impl From<Status> for IoError {
    fn from(status: Status) -> Self {
        match status.kind() {
            Status::UNRECOVERED_READ_ERROR => Self::Corrupt,
            Status::CAPACITY_EXCEEDED => Self::NoSpace,
            Status::NAMESPACE_WRITE_PROTECTED => Self::ReadOnly,
            Status::RESERVATION_CONFLICT => Self::Fenced,
            _ => Self::Remote(status.0),
        }
    }
}
