//! Control addresses, and connecting to one. Runs on the caller's Tokio runtime.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

/// What `sockaddr_un` holds, less the terminating zero.
const MAX_PATH_BYTES: usize = 107;

/// Where a service takes control calls: `unix:PATH`, or a bare path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the control address is empty; give unix:PATH")]
    Empty,
    #[error("control over TCP ({0:?}) is not supported by this version; give unix:PATH")]
    Tcp(String),
    #[error(
        "the socket path {0:?} is longer than {MAX_PATH_BYTES} bytes; choose a shorter one with --control"
    )]
    TooLong(PathBuf),
    #[error("no service is listening at {0:?}; start forebayd, or check --control and FOREBAY_CONTROL")]
    NoService(PathBuf),
    #[error("cannot connect to {0:?}")]
    Socket(PathBuf, #[source] io::Error),
    #[error("what listens at {0:?} does not answer as a Forebay service")]
    Handshake(PathBuf, #[source] tonic::transport::Error),
}

impl Address {
    pub fn unix(path: impl Into<PathBuf>) -> Result<Self, ConnectError> {
        let path = path.into();
        match path.as_os_str().len() {
            0 => Err(ConnectError::Empty),
            1..=MAX_PATH_BYTES => Ok(Self(path)),
            _ => Err(ConnectError::TooLong(path)),
        }
    }

    /// The socket's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The socket beside it over which the service hands out shared-memory rings.
    pub fn link_path(&self) -> PathBuf {
        match self.0.extension() {
            Some(extension) if extension == "sock" => self.0.with_extension("link"),
            _ => self.0.with_added_extension("link"),
        }
    }

    /// A channel for any client of [`crate::v1`]. It reconnects by itself after a restart.
    pub async fn connect(&self) -> Result<Channel, ConnectError> {
        let path = self.0.clone();
        // Made here, because tonic would bury the reason for a failure.
        let mut first = Some(UnixStream::connect(&path).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                ConnectError::NoService(path.clone())
            }
            _ => ConnectError::Socket(path.clone(), error),
        })?);
        let connector = tower::service_fn(move |_| {
            let (first, path) = (first.take(), path.clone());
            async move {
                match first {
                    Some(stream) => Ok(TokioIo::new(stream)),
                    None => UnixStream::connect(path).await.map(TokioIo::new),
                }
            }
        });
        // The URI only fills the `:authority` header.
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
        channel.map_err(|error| ConnectError::Handshake(self.0.clone(), error))
    }
}

impl FromStr for Address {
    type Err = ConnectError;

    fn from_str(text: &str) -> Result<Self, ConnectError> {
        if let Some(path) = text.strip_prefix("unix:") {
            // gRPC tools write an absolute path as unix:///PATH.
            return Self::unix(path.strip_prefix("//").unwrap_or(path));
        }
        let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if text.contains("://") || (has_port && !text.contains('/')) {
            return Err(ConnectError::Tcp(text.into()));
        }
        Self::unix(text)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unix:{}", self.0.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_told_from_a_host_and_port() {
        for text in ["unix:/run/f.sock", "unix:///run/f.sock", "/run/f.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().path(), Path::new("/run/f.sock"));
        }
        assert_eq!("./odd:80".parse::<Address>().unwrap().path(), Path::new("./odd:80"));
        for text in ["localhost:7000", "[::1]:7000", "https://localhost"] {
            assert!(matches!(text.parse::<Address>(), Err(ConnectError::Tcp(_))), "{text}");
        }
        assert!(matches!("x".repeat(108).parse::<Address>(), Err(ConnectError::TooLong(_))));
    }
}
