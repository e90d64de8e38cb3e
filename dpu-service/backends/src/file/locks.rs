//! The locks by which services that write one file keep out of each other's way. Shared by all threads.
//!
//! They belong to the open file description, not the process: closing another descriptor of the same file
//! leaves them in place, and they outlast a dead service until its last write has landed.
//!
//! A sole writer locks the whole file. Shared writers each hold read locks, as marks that the others look
//! for: one far past the end, one on each of their slices, and one more for a slice while they write part of
//! a block of it. Each sets its mark before it looks, so of two at least one sees the other.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Exclusion, IoError, WriterLock};
use parking_lot::Mutex;

use super::descriptor::Descriptor;

/// A killed service keeps its lock until the kernel has finished its writes, so a restart waits a little.
pub(super) const LOCK_ATTEMPTS: u32 = 50;
pub(super) const LOCK_PAUSE: Duration = Duration::from_millis(20);

/// Beyond any file's end. A slice's mark for partial writes lies as far beyond this as the slice beyond 0.
const MARKS: u64 = 1 << 62;
const WHOLE_FILE: Range<u64> = 0..0;

/// Who else may write to the file. Readers are never kept out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OpenMode {
    ReadOnly,
    /// Read-only, and read from memory once it has been loaded and locked there.
    Resident,
    /// No other service may write, and a block device may not be mounted.
    #[default]
    SoleWriter,
    /// Other services may write if they ask for this too: for two paths to one headerless volume.
    SharedWriter,
}

impl OpenMode {
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::ReadOnly | Self::Resident)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SliceError {
    #[error("it overlaps a volume of another service, which has bytes {} to {} of the file", .0.start, .0.end)]
    Overlap(Range<u64>),
    #[error("another service writes the volume too, and is writing part of a block")]
    ReadModifyWrite,
    #[error("cannot claim its slice of the file: {0}")]
    Os(#[from] io::Error),
}

impl Descriptor {
    fn lock_call(&self, call: libc::c_int, kind: libc::c_int, range: Range<u64>) -> io::Result<libc::flock> {
        // SAFETY: all zeros are a valid `flock`.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind as libc::c_short;
        lock.l_start = range.start as libc::off_t;
        lock.l_len = (range.end - range.start) as libc::off_t;
        // SAFETY: both calls take a `flock`, and touch nothing else.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), call, &mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn mark(&self, range: Range<u64>) -> io::Result<()> {
        self.lock_call(libc::F_OFD_SETLK, libc::F_RDLCK, range).map(drop)
    }

    fn unmark(&self, range: Range<u64>) {
        // If this fails, closing the descriptor releases the lock.
        let _ = self.lock_call(libc::F_OFD_SETLK, libc::F_UNLCK, range);
    }

    /// One mark of another service in the range, with all its length. One that has no end is empty.
    fn other_mark(&self, range: Range<u64>) -> io::Result<Option<Range<u64>>> {
        let found = self.lock_call(libc::F_OFD_GETLK, libc::F_WRLCK, range)?;
        let start = found.l_start as u64;
        Ok((libc::c_int::from(found.l_type) != libc::F_UNLCK).then_some(start..start + found.l_len as u64))
    }

    pub fn lock(self, mode: OpenMode) -> io::Result<Self> {
        match mode {
            OpenMode::ReadOnly | OpenMode::Resident => {}
            OpenMode::SoleWriter => _ = self.lock_call(libc::F_OFD_SETLK, libc::F_WRLCK, WHOLE_FILE)?,
            OpenMode::SharedWriter => self.mark(MARKS - 2..MARKS - 1)?,
        }
        Ok(self)
    }

    pub fn unlock(&self) {
        self.unmark(WHOLE_FILE);
    }
}

/// It leaves the last byte out, or the kernel would merge the marks of neighbouring slices.
fn slice_mark(extent: &Range<u64>) -> Range<u64> {
    extent.start..extent.end - 1
}

fn rmw_mark(start: u64) -> Range<u64> {
    MARKS + start..MARKS + start + 1
}

struct Held {
    end: u64,
    /// The writes to parts of blocks that are under way.
    rmw_count: usize,
}

/// The slices that a shared writer has claimed, by their starts.
pub(super) struct SharedSlices {
    descriptor: Arc<Descriptor>,
    held: Mutex<BTreeMap<u64, Held>>,
}

impl SharedSlices {
    pub fn new(descriptor: Arc<Descriptor>) -> Arc<Self> {
        Arc::new(Self { descriptor, held: Mutex::default() })
    }

    /// Refuses a slice that overlaps another service's, unless both start at one byte and so are one volume.
    pub fn check(&self, extent: &Range<u64>) -> Result<(), SliceError> {
        let mut rest = slice_mark(extent);
        while !rest.is_empty() {
            match self.descriptor.other_mark(rest.clone())? {
                // A lock without an end tells nothing of slices.
                Some(other) if other.is_empty() => break,
                Some(other) if other.start == extent.start => rest.start = other.end,
                Some(other) => return Err(SliceError::Overlap(other.start..other.end + 1)),
                None => break,
            }
        }
        Ok(())
    }

    /// It blocks, for up to a second if another service is writing part of a block.
    pub fn claim(&self, extent: &Range<u64>) -> Result<(), SliceError> {
        self.descriptor.mark(slice_mark(extent))?;
        let outcome = self.check(extent).and_then(|()| self.wait_out_rmw(extent.start));
        let mut held = self.held.lock();
        match outcome {
            Ok(()) => held.entry(extent.start).or_insert(Held { end: 0, rmw_count: 0 }).end = extent.end,
            Err(_) => {
                let kept_to = held.get(&extent.start).map_or(extent.start, |before| before.end - 1);
                if kept_to < extent.end - 1 {
                    self.descriptor.unmark(kept_to..extent.end - 1);
                }
            }
        }
        outcome
    }

    fn wait_out_rmw(&self, start: u64) -> Result<(), SliceError> {
        for _ in 0..LOCK_ATTEMPTS {
            match self.descriptor.other_mark(rmw_mark(start))? {
                Some(other) if !other.is_empty() => std::thread::sleep(LOCK_PAUSE),
                _ => return Ok(()),
            }
        }
        Err(SliceError::ReadModifyWrite)
    }

    pub fn give_up(&self, start: u64) {
        if let Some(held) = self.held.lock().remove(&start) {
            self.descriptor.unmark(slice_mark(&(start..held.end)));
        }
    }

    /// For the slice that holds `offset`. Its system calls do not wait.
    pub fn exclude_other_writers(self: &Arc<Self>, offset: u64) -> Result<Exclusion, IoError> {
        let mut all = self.held.lock();
        let slice = all.range_mut(..=offset).next_back().filter(|(_, held)| offset < held.end);
        let Some((&start, held)) = slice else { return Err(IoError::SharedBlock) };
        if held.rmw_count == 0 {
            self.descriptor.mark(rmw_mark(start))?;
        }
        held.rmw_count += 1;
        let mark = slice_mark(&(start..held.end));
        drop(all);
        let exclusion = Exclusion::new(self.clone(), start);
        match self.descriptor.other_mark(mark)? {
            Some(_) => Err(IoError::SharedBlock),
            None => Ok(exclusion),
        }
    }
}

impl WriterLock for SharedSlices {
    fn release(&self, start: u64) {
        let mut all = self.held.lock();
        let remaining = all.get_mut(&start).map_or(0, |held| {
            held.rmw_count = held.rmw_count.saturating_sub(1);
            held.rmw_count
        });
        if remaining == 0 {
            self.descriptor.unmark(rmw_mark(start));
        }
    }
}
