//! Why attaching failed.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// How long any step of attaching or detaching may take.
// limit: host-shim.patience
pub(crate) const STEP_TIME_OUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Connect(#[from] forebay_control::ConnectError),
    #[error("the service refused: {0}")]
    Refused(String),
    #[error(
        "the client's certificate has lapsed, and its files hold no renewed one ({0}); renew it, and attach again"
    )]
    Lapsed(String),
    /// A refusal that may not last.
    #[error("the service refused: {0}")]
    NotNow(String),
    #[error("the call to the service was cut off: {0}")]
    Interrupted(String),
    #[error("the service no longer has the attachment; attach again")]
    Gone,
    #[error("the service did not answer within {:?}; check that it is running", STEP_TIME_OUT)]
    NoAnswer,
    #[error(
        "cannot get the rings over {0:?}; shared memory takes the service's own machine, and in a container the control socket's whole folder"
    )]
    Link(PathBuf, #[source] io::Error),
    #[error("{0}")]
    Rdma(String),
    #[error("cannot start the control connection")]
    Runtime(#[source] io::Error),
}

impl Error {
    pub(crate) fn unusable() -> Self {
        Self::Refused("it offers rings that this client cannot use; upgrade the client".into())
    }
}

impl From<forebay_rdma_sys::Error> for Error {
    fn from(error: forebay_rdma_sys::Error) -> Self {
        Self::Rdma(error.to_string())
    }
}
