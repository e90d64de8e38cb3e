//! Where fetched bytes go: a stream, a device, or a file that is replaced by renaming.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, PROC_SUPER_MAGIC, XattrFlags};
use rustix::io::Errno;

use crate::error::{Result, unwritable};
use crate::holes::SparseFile;

/// What the name of a temporary file or folder starts with.
pub const TEMPORARY_PREFIX: &str = ".forebay-";
const ACL: &str = "system.posix_acl_access";
/// Linux's limits: on the size of an extended attribute, and on the links in a path.
const MAX_ACL_BYTES: usize = 1 << 16;
const MAX_LINKS: usize = 40;

/// Has `copy` write the file at `path`, or standard output for `-`.
pub fn write_file(path: &Path, copy: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let unwritable = unwritable(path);
    let existing = fs::metadata(path).ok();
    if path == "-" || existing.as_ref().is_some_and(is_standard_output) {
        copy(&mut io::stdout().lock())?;
        return io::stdout().flush().map_err(unwritable);
    }
    let is_replaceable = existing.as_ref().is_none_or(Metadata::is_file);
    let target = match follow_links(path).map_err(unwritable)? {
        Some(target) if is_replaceable => target,
        _ => {
            let mut sink = File::options().write(true).truncate(true).open(path).map_err(unwritable)?;
            copy(&mut sink)?;
            return sync_if_stored(&sink).map_err(unwritable);
        }
    };
    if existing.is_some() {
        // Renaming asks only the folder, and would replace a file that is write-protected.
        let access = rustix::fs::accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS);
        access.map_err(|errno| unwritable(errno.into()))?;
    }
    // The temporary file has no name. So a failure or a signal leaves no plaintext behind.
    let folder = target.parent().expect("the root is not a file");
    let temporary = tempfile::tempfile_in(folder).map_err(unwritable)?;
    copy(&mut SparseFile(&temporary))?;
    publish(temporary, folder, &target).map_err(unwritable)
}

/// Makes a folder's names durable. Some file systems cannot, and a folder may be writable but not readable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied) => Ok(()),
        result => result,
    }
}

fn is_standard_output(file: &Metadata) -> bool {
    rustix::fs::fstat(io::stdout()).is_ok_and(|it| it.st_dev == file.dev() && it.st_ino == file.ino())
}

/// The name that `path` leads to, which need not exist. There is none for a descriptor, as in `/dev/fd/3`.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MAX_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(Some(path)) };
        let folder = path.parent().expect("the root is not a link");
        if rustix::fs::statfs(folder)?.f_type == PROC_SUPER_MAGIC {
            return Ok(None);
        }
        path = folder.join(next);
    }
    Err(Errno::LOOP.into())
}

/// A disk reports a failed write only when it is synced.
fn sync_if_stored(sink: &File) -> io::Result<()> {
    let kind = sink.metadata()?.file_type();
    if kind.is_file() || kind.is_block_device() { sink.sync_all() } else { Ok(()) }
}

fn publish(mut temporary: File, folder: &Path, target: &Path) -> io::Result<()> {
    let mut names = tempfile::Builder::new();
    names.prefix(TEMPORARY_PREFIX);
    let finish = |file: &File| inherit_access(file, target).and_then(|()| file.sync_all());
    finish(&temporary)?;
    let nameless = format!("/proc/self/fd/{}", temporary.as_raw_fd());
    let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &nameless, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    let named = match names.make_in(folder, link) {
        Ok(linked) => linked.into_temp_path(),
        // Not every file system can name a file that has no name.
        Err(_) => {
            let mut copy = names.tempfile_in(folder)?;
            temporary.rewind()?;
            io::copy(&mut temporary, &mut copy)?;
            finish(copy.as_file())?;
            copy.into_temp_path()
        }
    };
    named.persist(target).map_err(|failed| match failed.error.kind() {
        io::ErrorKind::ResourceBusy => io::Error::other(
            "it is a mount point, which cannot be replaced; mount its folder, or redirect the output of `-`",
        ),
        _ => failed.error,
    })?;
    sync_folder(folder)
}

/// A replacement gets the old file's owner, group, mode and ACL. A new file is private, since it holds what the
/// volume keeps encrypted. So is one that cannot have the old group, to which the old mode applied.
fn inherit_access(file: &File, target: &Path) -> io::Result<()> {
    let kept = fs::metadata(target).ok().filter(|old| fchown(file, None, Some(old.gid())).is_ok());
    let Some(old) = kept else { return file.set_permissions(Permissions::from_mode(0o600)) };
    let mut acl = vec![0; MAX_ACL_BYTES];
    match rustix::fs::getxattr(target, ACL, &mut acl[..]) {
        Ok(len) => rustix::fs::fsetxattr(file, ACL, &acl[..len], XattrFlags::empty())?,
        // The folder may have given the temporary file one.
        Err(Errno::NODATA) => match rustix::fs::fremovexattr(file, ACL) {
            Ok(()) | Err(Errno::NODATA) => {}
            Err(errno) => return Err(errno.into()),
        },
        Err(Errno::NOTSUP) => {}
        Err(errno) => return Err(errno.into()),
    }
    file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
    // Only root may give a file away.
    let _ = fchown(file, Some(old.uid()), None);
    Ok(())
}
