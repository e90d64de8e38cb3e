//! A read-only file that is mapped and locked in memory, so that a read is a copy and no system call.
//!
//! A thread of its own locks the file piece by piece. Reactors read only what is locked, so they wait for the
//! disk in a page fault only if somebody rewrites the file. The rest goes through the file's engine.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::{fs, io};

use forebay_block::{Lead, prefetch_block};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::bus_error;
use crate::memory::memory_limit;

const STEP_BYTES: usize = 16 << 20;

/// What all files have mapped. Relaxed: it guards no memory.
static MAPPED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Resident {
    start: NonNull<u8>,
    len_bytes: usize,
    /// Where the last page starts. A cut within it raises no signal, so it is left to the engine.
    last_page: usize,
    /// Relaxed: whatever a reader finds in the mapping, it is the kernel that orders it.
    locked_bytes: AtomicUsize,
    stopped: OnceLock<String>,
    is_void: bus_error::Flag,
}

// SAFETY: the mapping belongs to no thread, and no reference into it is ever made.
unsafe impl Send for Resident {}
// SAFETY: as above.
unsafe impl Sync for Resident {}

impl Resident {
    /// Resident files may take half of the memory between them.
    pub fn new(file: &fs::File, len_bytes: u64) -> io::Result<Arc<Self>> {
        let len_bytes = len_bytes as usize;
        let limit = memory_limit() as usize / 2;
        let add = |mapped: usize| mapped.checked_add(len_bytes).filter(|sum| *sum <= limit);
        bus_error::install()?;
        MAPPED_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| {
            io::Error::other(format!("resident files may take {limit} bytes, which is half of the memory"))
        })?;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len_bytes, ProtFlags::READ, MapFlags::SHARED, file, 0) }
                .inspect_err(|_| _ = MAPPED_BYTES.fetch_sub(len_bytes, Ordering::Relaxed))?;
        // SAFETY: the advice covers only our mapping, and changes no byte.
        let _ = unsafe { mm::madvise(start, len_bytes, Advice::LinuxHugepage) };
        let this = Arc::new(Self {
            start: NonNull::new(start.cast()).expect("mmap does not return null"),
            len_bytes,
            last_page: (len_bytes - 1) / rustix::param::page_size() * rustix::param::page_size(),
            locked_bytes: 0.into(),
            stopped: OnceLock::new(),
            is_void: Default::default(),
        });
        let weak = Arc::downgrade(&this);
        std::thread::Builder::new().name("resident".into()).spawn(move || lock_all(&weak))?;
        Ok(this)
    }

    pub fn locked_bytes(&self) -> usize {
        if self.is_void.is_set() { 0 } else { self.locked_bytes.load(Ordering::Relaxed) }
    }

    /// Why some or all of the file will never be read from memory.
    pub fn problem(&self) -> Option<&str> {
        match self.is_void.is_set() {
            true => Some("it was cut short, or a page of it could not be read"),
            false => self.stopped.get().map(String::as_str),
        }
    }

    /// Says whether it filled `buf`. If not, `buf` may hold any of the range's bytes, or zeros.
    #[inline]
    pub fn read(&self, offset: u64, buf: &mut [u8]) -> bool {
        if offset.saturating_add(buf.len() as u64) > self.locked_bytes().min(self.last_page) as u64 {
            return false;
        }
        let mapping = NonNull::slice_from_raw_parts(self.start, self.len_bytes);
        // SAFETY: the mapping is ours and read-only, the range lies within it, and no buffer does.
        unsafe { bus_error::copy(mapping, offset as usize, buf, &self.is_void) }
    }

    pub fn prefetch(&self, offset: u64, lead: Lead) {
        prefetch_block(self.start.as_ptr().wrapping_add(offset as usize), lead);
    }
}

fn lock_all(resident: &Weak<Resident>) {
    while let Some(this) = resident.upgrade().filter(|this| this.problem().is_none()) {
        let done = this.locked_bytes.load(Ordering::Relaxed);
        let step = STEP_BYTES.min(this.len_bytes - done);
        if step == 0 {
            return;
        }
        // SAFETY: both ranges lie within the mapping, and locking changes no byte.
        let lock = |at, len| unsafe { mm::mlock(this.start.as_ptr().add(at).cast(), len) };
        // Every read looks at the last byte.
        match lock(this.len_bytes - 1, 1).and_then(|()| lock(done, step)) {
            Ok(()) => this.locked_bytes.store(done + step, Ordering::Relaxed),
            Err(error) => drop(this.stopped.set(format!(
                "only {done} bytes could be locked ({error}); raise the service's limit on locked memory"
            ))),
        }
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        // SAFETY: channels and the locking thread keep us alive, so nothing refers to the mapping any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len_bytes) };
        MAPPED_BYTES.fetch_sub(self.len_bytes, Ordering::Relaxed);
    }
}
