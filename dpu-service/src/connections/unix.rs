//! A control socket or a tenant's: its life in the file system, and the connections that it admits.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use forebay_control::link_path;
use futures_util::Stream;
use rustix::fs::{Access, Mode, OFlags, access, open};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::access::caller::{Caller, TenantSocket};
use crate::api::server::Api;
use crate::connections::connection::{Connection, next_client};
use crate::{Service, attach};

/// Makes sure that a socket can be bound at `path` later. One that a dead service left is removed.
pub(crate) async fn clear(path: &Path) -> Result<()> {
    let context = || format!("cannot make the socket {path:?}");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    access(folder, Access::WRITE_OK | Access::EXEC_OK).with_context(context)?;
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error).with_context(context),
        Ok(found) if found.file_type().is_socket() => {}
        Ok(_) => bail!("{path:?} exists and is not a socket; choose another path"),
    }
    match UnixStream::connect(path).await {
        Ok(_) => bail!("another service is listening at {path:?}; stop it, or choose another path"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).with_context(context)
        }
        Err(error) => Err(error).with_context(context),
    }
}

/// Removes the socket when dropped, unless somebody has replaced it.
struct SocketFile {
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

/// A socket for calls, and beside it the one that hands out rings. Dropping it takes no more connections.
pub(crate) struct SocketPair {
    _files: [SocketFile; 2],
    _tasks: JoinSet<()>,
}

impl SocketPair {
    /// With a `tenant`, every caller is that tenant's client. The socket for calls comes last, so that whoever
    /// waits for it finds both.
    pub fn serve(service: &Arc<Service>, api: &Api, path: &Path, tenant: Option<&str>) -> Result<Self> {
        let own = tenant.map(|tenant| Arc::new(TenantSocket { tenant: tenant.into(), path: path.into() }));
        let mut tasks = JoinSet::new();
        let (link_file, connections) = bind(service, &link_path(path), own.clone())?;
        tasks.spawn(attach::shared_memory::accept(service.clone(), connections));
        let (file, connections) = bind(service, path, own)?;
        tasks.spawn(api.clone().serve(connections, false));
        Ok(Self { _files: [link_file, file], _tasks: tasks })
    }
}

/// Anybody may connect: each call checks its caller.
fn bind(
    service: &Arc<Service>,
    path: &Path,
    own: Option<Arc<TenantSocket>>,
) -> Result<(SocketFile, impl Stream<Item = io::Result<Connection>> + use<>)> {
    let bind = || {
        let listener = UnixListener::bind(path)?;
        // By a descriptor: a tenant that can write to the folder could put a link to any file in its place.
        let bound = File::from(open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
        let found = bound.metadata()?;
        if !found.file_type().is_socket() {
            return Err(io::Error::other("somebody has replaced it"));
        }
        let file = SocketFile { path: path.into(), inode: found.ino() };
        fs::set_permissions(format!("/proc/self/fd/{}", bound.as_raw_fd()), Permissions::from_mode(0o666))?;
        Ok((file, listener))
    };
    let (file, listener) = bind().with_context(|| format!("cannot make the socket {path:?}"))?;
    let connections =
        futures_util::stream::unfold((service.clone(), listener, own), |(service, listener, own)| async {
            loop {
                let (stream, _) = next_client(|| listener.accept()).await;
                let Ok(peer) = stream.peer_cred() else { continue };
                let caller = match own.clone() {
                    Some(socket) => Caller::Tenant { socket, uid: peer.uid(), pid: peer.pid() },
                    None => Caller::User { uid: peer.uid(), pid: peer.pid() },
                };
                if let Some(connection) = Connection::admit(&service, stream, caller) {
                    return Some((Ok(connection), (service, listener, own)));
                }
            }
        });
    Ok((file, connections))
}
