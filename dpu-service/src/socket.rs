//! A control socket: its life in the file system, and the connections that it admits.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::Stream;
use rustix::fs::{Access, access};
use tokio::net::{UnixListener, UnixStream};

use crate::Service;
use crate::caller::Caller;
use crate::connection::{Connection, next_client};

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
pub(crate) fn bind(
    service: &Arc<Service>,
    path: &Path,
) -> Result<(SocketFile, impl Stream<Item = io::Result<Connection>> + use<>)> {
    let bind = || {
        let listener = UnixListener::bind(path)?;
        let file = SocketFile { path: path.into(), inode: fs::symlink_metadata(path)?.ino() };
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        io::Result::Ok((file, listener))
    };
    let (file, listener) = bind().with_context(|| format!("cannot make the control socket {path:?}"))?;
    let connections =
        futures_util::stream::unfold((service.clone(), listener), |(service, listener)| async {
            loop {
                let (stream, _) = next_client(|| listener.accept()).await;
                let Ok(peer) = stream.peer_cred() else { continue };
                let caller = Caller::User { uid: peer.uid(), pid: peer.pid() };
                if let Some(connection) = Connection::admit(&service, stream, caller) {
                    return Some((Ok(connection), (service, listener)));
                }
            }
        });
    Ok((file, connections))
}
