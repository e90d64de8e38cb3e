//! A back end in the service's own memory. Every operation runs at once, on the caller's reactor.
//!
//! Reactors may touch the same bytes at the same time, as commands may on a disk, so the memory is only
//! ever reached through raw pointers.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_block::{
    Channel, Device, Geometry, HugeOnceUsed, IoBuf, IoOp, Lead, Mapped, Report, huge_page_bytes,
    prefetch_block,
};
use forebay_reactor::{Op, Reactor};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::memory::memory_limit;
use crate::written_blocks::WrittenBlocks;
use crate::{BLOCK_BYTES, BackendError, check_size};

/// Address space is set aside for this many times the first size, since growing must not move a byte.
// limit: ram.growth
const RAM_GROWTH: u64 = 64;

/// Reads as zeros at first, and takes memory only as it is written.
pub struct Ram {
    mapping: NonNull<u8>,
    mapping_len: usize,
    start: NonNull<u8>,
    size_bytes: AtomicU64,
    limit_bytes: u64,
    huge_pages: HugeOnceUsed,
    written: WrittenBlocks,
    engine: &'static str,
}

// SAFETY: the mapping belongs to no thread, and no reference into it is ever made.
unsafe impl Send for Ram {}
// SAFETY: as above.
unsafe impl Sync for Ram {}

impl Ram {
    pub fn new(size_bytes: u64) -> Result<Arc<Self>, BackendError> {
        check_size(size_bytes, BLOCK_BYTES)?;
        let memory = memory_limit();
        if size_bytes > memory {
            return Err(BackendError::TooMuchRam { size_bytes, limit_bytes: memory });
        }
        let limit_bytes = size_bytes.saturating_mul(RAM_GROWTH).min(memory);
        let usable = (limit_bytes as usize).next_multiple_of(huge_page_bytes());
        let mapping_len = usable + huge_page_bytes();
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let mapping = unsafe { mm::mmap_anonymous(ptr::null_mut(), mapping_len, ProtFlags::empty(), flags) }
            .map_err(|cause| BackendError::Map { size_bytes, cause: cause.into() })?;
        let mapping = NonNull::new(mapping.cast::<u8>()).expect("mmap does not return null");
        // SAFETY: the mapping has a huge page to spare.
        let start = unsafe { mapping.add(mapping.align_offset(huge_page_bytes())) };
        // SAFETY: the advice covers only our mapping, and changes no byte.
        let _ = unsafe { mm::madvise(mapping.as_ptr().cast(), mapping_len, Advice::LinuxDontDump) };
        let huge_pages = HugeOnceUsed::new(NonNull::slice_from_raw_parts(start, usable), size_bytes);
        let engine = match has_huge_pages() {
            true => "RAM, transparent huge pages",
            false => "RAM, small pages (transparent huge pages are off)",
        };
        let written = WrittenBlocks::new(limit_bytes);
        let ram = Self {
            mapping,
            mapping_len,
            start,
            size_bytes: 0.into(),
            limit_bytes,
            huge_pages,
            written,
            engine,
        };
        ram.grow(size_bytes)?;
        Ok(Arc::new(ram))
    }

    /// The limit is 64 times its first size.
    pub fn check_growth(&self, size_bytes: u64) -> Result<(), BackendError> {
        check_size(size_bytes, BLOCK_BYTES)?;
        if size_bytes > self.limit_bytes {
            let limit_bytes = self.limit_bytes;
            return Err(BackendError::CannotGrow { size_bytes, limit_bytes, growth: RAM_GROWTH });
        }
        Ok(())
    }

    /// Makes it at least this large, which is safe under I/O.
    pub fn grow(&self, size_bytes: u64) -> Result<(), BackendError> {
        self.check_growth(size_bytes)?;
        // What is left after the last whole huge page stays on small ones, so it takes no more than its size.
        let len = (size_bytes as usize).next_multiple_of(rustix::param::page_size());
        // SAFETY: the range lies within our mapping, and only gains rights.
        unsafe { mm::mprotect(self.start.as_ptr().cast(), len, MprotectFlags::READ | MprotectFlags::WRITE) }
            .map_err(|cause| BackendError::Map { size_bytes, cause: cause.into() })?;
        // Pairs with the load in `size`.
        self.size_bytes.fetch_max(size_bytes, Ordering::Release);
        Ok(())
    }

    /// How many of these bytes lie in blocks that have been written, and not trimmed since.
    pub fn allocated_bytes(&self, extent: Range<u64>) -> u64 {
        self.written.bytes_within(extent.start..extent.end.min(self.size()))
    }

    fn size(&self) -> u64 {
        self.size_bytes.load(Ordering::Acquire)
    }

    fn at(&self, offset: u64, len_bytes: usize) -> NonNull<u8> {
        assert!(offset.saturating_add(len_bytes as u64) <= self.size(), "I/O beyond the back end's end");
        // SAFETY: the offset lies within the mapping.
        unsafe { self.start.add(offset as usize) }
    }

    /// Gives whole pages back to the kernel, which supplies zeros for them, and clears the rest.
    fn clear(&self, offset: u64, len: usize) {
        let start = self.at(offset, len).as_ptr();
        let page = rustix::param::page_size();
        let head = start.align_offset(page).min(len);
        let pages = (len - head) / page * page;
        // SAFETY: `at` checked the range, and these are parts of it.
        unsafe {
            let freed =
                pages > 0 && mm::madvise(start.add(head).cast(), pages, Advice::LinuxDontNeed).is_ok();
            let done = if freed { head + pages } else { head };
            start.write_bytes(0, head);
            start.add(done).write_bytes(0, len - done);
        }
    }
}

/// Large writes go past the cache, which saves reading the lines that they replace.
///
/// # Safety
/// `to` must be writable for the length of `bytes`, and apart from them.
unsafe fn store(to: *mut u8, bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= 64 << 10 && (to.addr() | bytes.len()).is_multiple_of(16) {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        // SAFETY: the caller's promise, and the alignment just checked. The fence puts these stores back in
        // order with the completion that follows.
        return unsafe {
            for at in (0..bytes.len()).step_by(16) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(bytes.as_ptr().add(at).cast()));
            }
            _mm_sfence();
        };
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}

fn has_huge_pages() -> bool {
    std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"))
}

impl Drop for Ram {
    fn drop(&mut self) {
        // SAFETY: channels keep us alive, so nothing refers to the mapping any more.
        let _ = unsafe { mm::munmap(self.mapping.as_ptr().cast(), self.mapping_len) };
    }
}

impl Device for Ram {
    fn geometry(&self) -> Geometry {
        Geometry {
            size_bytes: self.size(),
            block_size: BLOCK_BYTES,
            read_only: false,
            discard_zeroes: true,
            atomic_4k: true,
        }
    }

    fn channel(self: Arc<Self>, _: &Reactor) -> Rc<dyn Channel> {
        Rc::new(RamChannel(self))
    }

    fn report(&self) -> Report {
        Report { engine: self.engine.into(), ..Report::default() }
    }

    fn close(self: Arc<Self>, _: &Reactor) -> IoOp<'static> {
        Op::ready(Ok(()))
    }
}

struct RamChannel(Arc<Ram>);

impl Channel for RamChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.read_now(offset, buf);
        Op::ready(Ok(()))
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        // SAFETY: `at` checked the range, and no buffer lies within the mapping.
        unsafe { self.0.at(offset, buf.len()).as_ptr().copy_to_nonoverlapping(buf.as_mut_ptr(), buf.len()) };
        true
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, _fua: bool) -> IoOp<'a> {
        self.0.huge_pages.note_write(buf.len());
        // SAFETY: as in `read_now`.
        unsafe { store(self.0.at(offset, buf.len()).as_ptr(), buf) };
        self.0.written.add(offset..offset + buf.len() as u64);
        Op::ready(Ok(()))
    }

    fn flush(&self) -> IoOp<'_> {
        Op::ready(Ok(()))
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, _deallocate: bool) -> IoOp<'_> {
        self.discard(offset, len_bytes)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.0.clear(offset, len_bytes as usize);
        self.0.written.remove(offset..offset + len_bytes);
        Op::ready(Ok(()))
    }

    fn mapped(&self, offset: u64, len_bytes: usize) -> Option<Mapped<'_>> {
        // SAFETY: `at` checked the range, and the channel keeps the mapping alive.
        Some(unsafe { Mapped::new(self.0.at(offset, len_bytes), len_bytes) })
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        prefetch_block(self.0.start.as_ptr().wrapping_add(offset as usize), lead);
    }
}
