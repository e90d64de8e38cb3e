//! The system calls on an open file. Those that block run on the pool's threads, or at set-up.

use std::fs;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_block::IoBuf;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;

/// `_IO(0x12, 119)` in `linux/fs.h`.
const BLKDISCARD: libc::Ioctl = 0x1277;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Read,
    Write,
}

/// One attempt to move the part of a buffer from `skip` on, to or from `offset` in the file.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub direction: Direction,
    pub offset: u64,
    pub skip: usize,
}

/// What somebody has done to a file while it was open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Damage {
    /// Its bytes can still be read, but are gone once it is closed.
    Deleted,
    CutShort,
}

pub(super) struct Descriptor {
    pub file: fs::File,
    pub is_block_device: bool,
    /// The length that the file is known to have had. It need not be whole blocks: the rest of the last
    /// reads as zeros. Relaxed, since it guards no memory.
    pub len_bytes: AtomicU64,
    damage: OnceLock<Damage>,
    no_direct: OnceLock<String>,
    sync_turn: Mutex<()>,
    syncs_started: AtomicU64,
    syncs_done: AtomicU64,
    sync_failure: OnceLock<Errno>,
}

impl Descriptor {
    pub fn new(file: fs::File, is_block_device: bool) -> Self {
        Self {
            file,
            is_block_device,
            len_bytes: 0.into(),
            damage: OnceLock::new(),
            no_direct: OnceLock::new(),
            sync_turn: Mutex::new(()),
            syncs_started: 0.into(),
            syncs_done: 0.into(),
            sync_failure: OnceLock::new(),
        }
    }

    pub fn len(&self) -> io::Result<u64> {
        (&self.file).seek(SeekFrom::End(0))
    }

    /// The first offset from `offset` on that may not lie in a hole.
    pub fn next_data(&self, offset: u64) -> u64 {
        match rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => u64::MAX,
            found => found.unwrap_or(offset),
        }
    }

    /// Looks for damage. Once found, it stands for good.
    pub fn examine(&self) -> io::Result<Option<Damage>> {
        let known_bytes = self.len_bytes.load(Ordering::Relaxed);
        if self.len()? < known_bytes {
            self.damage.get_or_init(|| Damage::CutShort);
        } else if !self.is_block_device && self.file.metadata()?.nlink() == 0 {
            self.damage.get_or_init(|| Damage::Deleted);
        }
        Ok(self.damage())
    }

    pub fn damage(&self) -> Option<Damage> {
        self.damage.get().copied()
    }

    pub fn use_direct(&self) -> io::Result<()> {
        Ok(fcntl_setfl(&self.file, fcntl_getfl(&self.file)? | OFlags::DIRECT)?)
    }

    pub fn use_page_cache(&self, why: String) {
        // Clearing the flag cannot be refused.
        let _ = fcntl_getfl(&self.file).and_then(|flags| fcntl_setfl(&self.file, flags - OFlags::DIRECT));
        let _ = self.no_direct.set(why);
    }

    /// Why I/O goes through the page cache, if it does.
    pub fn no_direct(&self) -> Option<&str> {
        self.no_direct.get().map(String::as_str)
    }

    pub fn transfer(&self, transfer: Transfer, buf: &mut IoBuf) -> io::Result<usize> {
        let Transfer { direction, offset, skip } = transfer;
        match direction {
            Direction::Read => self.file.read_at(&mut buf[skip..], offset),
            Direction::Write => self.file.write_at(&buf[skip..], offset),
        }
    }

    /// Linux reports a failed write-back to one sync only, and drops the pages. So syncs take turns,
    /// and the first failure stands for good.
    pub fn sync(&self) -> io::Result<()> {
        let _turn = self.sync_turn.lock();
        if let Some(cause) = self.sync_failure() {
            return Err(cause.into());
        }
        // SeqCst here and in `sync_generation`: a write that completed before the generation was read
        // precedes every sync with a higher number.
        let number = self.syncs_started.fetch_add(1, Ordering::SeqCst) + 1;
        rustix::io::retry_on_intr(|| rustix::fs::fdatasync(&self.file))
            .map_err(|cause| *self.sync_failure.get_or_init(|| cause))?;
        if self.examine()?.is_some() {
            return Err(Errno::STALE.into());
        }
        self.syncs_done.store(number, Ordering::SeqCst);
        Ok(())
    }

    pub fn sync_generation(&self) -> u64 {
        self.syncs_started.load(Ordering::SeqCst)
    }

    /// Whether a sync that started after `generation` was read has succeeded.
    pub fn synced_since(&self, generation: u64) -> bool {
        self.syncs_done.load(Ordering::SeqCst) > generation
    }

    pub fn sync_failure(&self) -> Option<Errno> {
        self.sync_failure.get().copied()
    }

    /// Fails as `Unsupported` where the zeros have to be written out.
    pub fn zero(&self, offset: u64, len_bytes: u64, deallocate: bool) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE;
        let zero = FallocateFlags::ZERO_RANGE;
        for mode in if deallocate { [punch, zero] } else { [zero, punch] } {
            let call = || fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, offset, len_bytes);
            match rustix::io::retry_on_intr(call) {
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
                result => return Ok(result?),
            }
        }
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Discards part of a block device, if it can do that.
    pub fn discard(&self, offset: u64, len_bytes: u64) -> io::Result<()> {
        // SAFETY: the request reads two `u64`s.
        if unsafe { libc::ioctl(self.file.as_raw_fd(), BLKDISCARD, &[offset, len_bytes]) } == 0 {
            return Ok(());
        }
        match io::Error::last_os_error() {
            // Busy: another writer has claimed the device.
            error if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EBUSY)) => Ok(()),
            error => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, OwnedFd};

    use super::*;

    #[test]
    fn a_failed_sync_is_never_followed_by_a_successful_one() {
        // A pipe cannot be synced. Then a sound file takes its place under the same descriptor.
        let (pipe, _writer) = io::pipe().unwrap();
        let descriptor = Descriptor::new(OwnedFd::from(pipe).into(), false);
        let generation = descriptor.sync_generation();
        assert!(descriptor.sync().is_err());
        let sound = tempfile::tempfile().unwrap();
        // SAFETY: both descriptors are ours and stay open.
        assert!(unsafe { libc::dup2(sound.as_fd().as_raw_fd(), descriptor.file.as_raw_fd()) } >= 0);
        assert!(descriptor.file.sync_data().is_ok());
        assert!(descriptor.sync().is_err());
        assert!(!descriptor.synced_since(generation));
    }
}
