//! Why a control call fails, and the one place where that becomes a gRPC status.

use std::io;
use std::path::PathBuf;

use tonic::Code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Document(#[from] forebay_document::Error),
    #[error("the document's folder {0:?} is not an absolute path")]
    RelativeFolder(String),
    #[error("the configuration is at generation {current}, not {expected}; look at it again, then retry")]
    Stale { expected: u64, current: u64 },
    #[error("cannot save the state in {path:?}, so nothing was changed: {cause}")]
    Save { path: PathBuf, cause: io::Error },
    #[error("there is no volume {0:?}; `forebay status` lists them")]
    NoVolume(String),
    #[error("cannot format volume {volume:?}: {reason}")]
    CannotFormat { volume: String, reason: String },
    #[error("cannot {action} volume {volume:?}: {reason}")]
    Upkeep { action: &'static str, volume: String, reason: String },
    #[error("there is no tenant {0:?}")]
    NoTenant(String),
    /// It does not tell a stranger whether the tenant exists.
    #[error("user {uid} may not attach as tenant {tenant:?}; the tenant must exist and list it in `uids`")]
    NotListed { tenant: String, uid: u32 },
    #[error("the service speaks only version {} of the ring layout", forebay_queue::VERSION)]
    RingVersion,
    #[error(transparent)]
    RingShape(#[from] forebay_queue::ShapeError),
    #[error("a tenant may have at most {0} attachments at a time")]
    TooManyAttachments(usize),
    #[error(transparent)]
    OverCap(#[from] forebay_volume::OverCap),
    #[error("{0}")]
    CannotLink(&'static str),
    #[error("there is no such attachment; it has ended or expired")]
    NoAttachment,
    #[error("only root and the service's own user may do this")]
    NotAdmin,
    #[error("the service is stopping")]
    Stopping,
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Document(_) | Error::RelativeFolder(_) => Code::InvalidArgument,
            Error::Stale { .. } => Code::Aborted,
            Error::Save { .. } => Code::Internal,
            Error::NoVolume(_) | Error::NoTenant(_) => Code::NotFound,
            Error::CannotFormat { .. } | Error::Upkeep { .. } => Code::FailedPrecondition,
            Error::NotListed { .. } | Error::NotAdmin => Code::PermissionDenied,
            Error::RingVersion | Error::CannotLink(_) => Code::FailedPrecondition,
            Error::NoAttachment => Code::NotFound,
            Error::RingShape(_) => Code::InvalidArgument,
            Error::TooManyAttachments(_) | Error::OverCap(_) => Code::ResourceExhausted,
            Error::Stopping => Code::Unavailable,
        };
        // The message travels in a header, and clients drop a reply whose headers exceed 8 KiB.
        let mut message = error.to_string();
        message.truncate(message.floor_char_boundary(2048));
        Self::new(code, message)
    }
}
