//! Why private services could not be started.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a temporary folder; set TMPDIR")]
    Folder(#[source] io::Error),
    #[error("set TMPDIR to a shorter path")]
    SocketPath(#[source] forebay_control::ConnectError),
    #[error("cannot start a service")]
    Io(#[from] io::Error),
    #[error("the {name} service did not start: {log}")]
    NotStarted { name: &'static str, log: String },
    #[error("the storage target cannot listen: {0}")]
    NotListening(String),
    #[error("a service can have 1 to {most} cores here, not {wanted}")]
    Cores { wanted: usize, most: usize },
    #[error("no RoCE device of this machine is up with an IP address; `forebay check` says more")]
    NoRoce,
    #[error(transparent)]
    Rdma(#[from] forebay_host_shim::Error),
    #[error(transparent)]
    Key(#[from] forebay_cipher::KeyError),
    #[error(transparent)]
    Control(#[from] forebay_admin::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
