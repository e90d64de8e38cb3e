//! Why attaching failed.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Connect(#[from] forebay_control::ConnectError),
    #[error("the service refused: {0}")]
    Refused(String),
    #[error("the service did not answer within {:?}; check that it is running", crate::PATIENCE)]
    NoAnswer,
    #[error("cannot get the rings over {0:?}; a container needs the control socket's whole folder")]
    Link(PathBuf, #[source] io::Error),
    #[error("{0}")]
    Rdma(String),
    #[error("cannot start the control connection")]
    Runtime(#[source] io::Error),
}

impl From<forebay_rdma_sys::Error> for Error {
    fn from(error: forebay_rdma_sys::Error) -> Self {
        Self::Rdma(error.to_string())
    }
}
