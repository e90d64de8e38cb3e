//! A control socket: its life in the file system, and the connections that it admits.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::Stream;
use rustix::fs::{Access, access};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::server::{Connected, UdsConnectInfo};

/// So that no user can take all of the service's descriptors.
const MAX_CONNECTIONS_PER_USER: usize = 256;

/// Makes sure that a socket can be bound at `path` later. One that a dead service left is removed.
pub(crate) async fn clear(path: &Path) -> Result<()> {
    let context = || format!("cannot make the control socket {path:?}");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    access(folder, Access::WRITE_OK | Access::EXEC_OK).with_context(context)?;
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error).with_context(context),
        Ok(found) if found.file_type().is_socket() => {}
        Ok(_) => bail!("{path:?} exists and is not a socket; choose another path with --control"),
    }
    match UnixStream::connect(path).await {
        Ok(_) => bail!("another service is listening at {path:?}; stop it, or choose another --control"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).with_context(context)
        }
        Err(error) => Err(error).with_context(context),
    }
}

/// Removes the socket when dropped, unless somebody has replaced it.
pub(crate) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Anybody may connect: each call checks its caller's uid.
pub(crate) fn bind(path: &Path) -> Result<(SocketFile, impl Stream<Item = io::Result<Connection>> + use<>)> {
    let bind = || {
        let listener = UnixListener::bind(path)?;
        let file = SocketFile { path: path.into(), inode: fs::symlink_metadata(path)?.ino() };
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        io::Result::Ok((file, listener))
    };
    let (file, listener) = bind().with_context(|| format!("cannot make the control socket {path:?}"))?;
    let connections =
        futures_util::stream::unfold((listener, Seats::default()), |(listener, mut seats)| async {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => {
                        if let Some(seat) = stream.peer_cred().ok().and_then(|peer| seats.take(peer.uid())) {
                            return Some((Ok(Connection { stream, _seat: seat }), (listener, seats)));
                        }
                    }
                    // Out of descriptors, most likely, and trying again at once would spin.
                    Err(error) => {
                        tracing::warn!("cannot accept a control connection: {error}");
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        });
    Ok((file, connections))
}

/// Counts each user's connections, each of which holds a clone of the user's `Arc`.
#[derive(Default)]
struct Seats(HashMap<u32, Arc<()>>);

impl Seats {
    fn take(&mut self, uid: u32) -> Option<Arc<()>> {
        self.0.retain(|_, seats| Arc::strong_count(seats) > 1);
        let seats = self.0.entry(uid).or_default();
        (Arc::strong_count(seats) <= MAX_CONNECTIONS_PER_USER).then(|| seats.clone())
    }
}

pub(crate) struct Connection {
    pub stream: UnixStream,
    _seat: Arc<()>,
}

impl Connected for Connection {
    type ConnectInfo = UdsConnectInfo;

    fn connect_info(&self) -> UdsConnectInfo {
        self.stream.connect_info()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_at_the_limit_keeps_out_nobody_else() {
        let mut seats = Seats::default();
        let mut taken: Vec<_> = std::iter::from_fn(|| seats.take(1000)).collect();
        assert_eq!(taken.len(), MAX_CONNECTIONS_PER_USER);
        assert!(seats.take(0).is_some());
        taken.pop();
        assert!(seats.take(1000).is_some());
    }
}
