//! Where `get` and `files get` put their bytes: a stream, a device, or a file that is replaced by renaming.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD, PROC_SUPER_MAGIC, XattrFlags};
use rustix::io::Errno;

/// What a draft's name starts with, for the moment that it has one.
pub const DRAFT_PREFIX: &str = ".forebay-";
const ACL: &str = "system.posix_acl_access";
/// Linux's limits: on the size of an extended attribute, and on the links in a path.
const MAX_ACL_BYTES: usize = 1 << 16;
const MAX_LINKS: usize = 40;

/// Has `copy` write the file at `path`, or standard output for `-`.
pub fn deliver(path: &Path, copy: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let unwritable = || format!("cannot write {path:?}");
    let existing = fs::metadata(path).ok();
    if path == Path::new("-") || existing.as_ref().is_some_and(is_standard_output) {
        return copy(&mut io::stdout().lock());
    }
    let is_special = existing.as_ref().is_some_and(|found| !found.is_file());
    let Some(target) = follow_links(path).with_context(unwritable)?.filter(|_| !is_special) else {
        let mut sink = File::options().write(true).truncate(true).open(path).with_context(unwritable)?;
        copy(&mut sink)?;
        return sync_if_stored(&sink).with_context(unwritable);
    };
    if existing.is_some() {
        // Renaming asks only the folder, and would replace a file that is write-protected.
        rustix::fs::accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS).with_context(unwritable)?;
    }
    // The draft has no name. So a failure or a signal leaves no plaintext behind.
    let folder = target.parent().with_context(unwritable)?;
    let mut draft = tempfile::tempfile_in(folder).with_context(unwritable)?;
    copy(&mut draft)?;
    publish(draft, folder, &target).with_context(unwritable)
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
    rustix::fs::fstat(io::stdout())
        .is_ok_and(|output| (output.st_dev, output.st_ino) == (file.dev(), file.ino()))
}

/// The name that `path` leads to, which need not exist. There is none for a descriptor, as in `/dev/fd/3`.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MAX_LINKS {
        let (Some(folder), Ok(next)) = (path.parent(), fs::read_link(&path)) else { return Ok(Some(path)) };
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

fn publish(mut draft: File, folder: &Path, target: &Path) -> io::Result<()> {
    let mut names = tempfile::Builder::new();
    names.prefix(DRAFT_PREFIX);
    let finish = |file: &File| inherit_access(file, target).and_then(|()| file.sync_all());
    finish(&draft)?;
    let nameless = format!("/proc/self/fd/{}", draft.as_raw_fd());
    let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &nameless, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    let named = match names.make_in(folder, link) {
        Ok(linked) => linked.into_temp_path(),
        // Not every file system can name a file that has no name.
        Err(_) => {
            let mut copy = names.tempfile_in(folder)?;
            draft.rewind()?;
            io::copy(&mut draft, &mut copy)?;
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
        // The folder may have given the draft one.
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
