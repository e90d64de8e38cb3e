//! The current slot of recently used blocks, for any reactor to read without writing to memory.
//!
//! A metadata page has one possible frame, so a slot's address is arithmetic and can be prefetched.
//! Each frame has a sequence lock. Nothing here is ever dirty: a frame can be reused at any time.

use std::ptr::{self, NonNull};

use forebay_block::{HugeOnceUsed, prefetch_line};
use rustix::mm::{self, MapFlags, ProtFlags};
use zerocopy::transmute;
#[cfg(not(loom))]
use {
    crossbeam::utils::Backoff,
    std::sync::atomic::{AtomicU64, Ordering, fence},
};

use crate::CipherError;
use crate::gcm::crypto::TagSlot;
use crate::gcm::layout::{PAGE_BLOCKS, place_of, set_bits};
#[cfg(loom)]
use crate::sync::{AtomicU64, Backoff, Ordering, fence};

const FRAME_BYTES: usize = size_of::<Frame>() + size_of::<Label>();

type Frame = [[AtomicU64; 4]; PAGE_BLOCKS];

#[repr(C)]
struct Label {
    /// Odd while the frame is being changed.
    version: AtomicU64,
    /// One more than the page's number, so that a zeroed frame holds none.
    page: AtomicU64,
}

/// All frames and then all labels, in memory that is committed as it is used.
pub struct SlotCache {
    memory: NonNull<Frame>,
    frames: usize,
    huge_pages: HugeOnceUsed,
}

// SAFETY: the memory belongs to no thread, and holds only atomics.
unsafe impl Send for SlotCache {}
// SAFETY: as above.
unsafe impl Sync for SlotCache {}

/// A slot as it was at one moment.
pub struct CachedSlot<'a> {
    pub slot: TagSlot,
    label: &'a Label,
    version: u64,
}

impl CachedSlot<'_> {
    /// Whether the frame has been left alone since. A write changes it before it touches the data.
    pub fn still_holds(&self) -> bool {
        // Pairs with the fence in `update`: had we read anything later than it, we see the new version.
        fence(Ordering::Acquire);
        self.label.version.load(Ordering::Relaxed) == self.version
    }
}

impl SlotCache {
    pub fn new(limit_bytes: u64, pages: u64) -> Result<Self, CipherError> {
        if !(4096..=64 << 30).contains(&limit_bytes) {
            return Err(CipherError::BadCacheSize(limit_bytes));
        }
        let frames = (limit_bytes / FRAME_BYTES as u64).min(pages) as usize;
        let len = frames * FRAME_BYTES;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let memory =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, flags) };
        let memory = memory.ok().and_then(NonNull::new).ok_or(CipherError::NoMemory(len as u64))?;
        let huge_pages = HugeOnceUsed::new(NonNull::slice_from_raw_parts(memory.cast(), len), len as u64);
        Ok(Self { memory: memory.cast(), frames, huge_pages })
    }

    fn frame(&self, page: u64) -> (&Label, &Frame) {
        let index = if page < self.frames as u64 { page as usize } else { page as usize % self.frames };
        // SAFETY: the index is in range for both arrays, in which all zeros are valid.
        unsafe {
            (
                self.memory.add(self.frames).cast::<Label>().add(index).as_ref(),
                self.memory.add(index).as_ref(),
            )
        }
    }

    pub fn prefetch(&self, block: u64) {
        let (label, frame) = self.frame(block / PAGE_BLOCKS as u64);
        prefetch_line(label);
        prefetch_line(&frame[place_of(block)]);
    }

    pub fn get(&self, block: u64) -> Option<CachedSlot<'_>> {
        let page = block / PAGE_BLOCKS as u64;
        let (label, frame) = self.frame(page);
        // Pairs with the last store in `update`.
        let version = label.version.load(Ordering::Acquire);
        let ours = label.page.load(Ordering::Relaxed) == page + 1;
        let words = frame[place_of(block)].each_ref().map(|word| word.load(Ordering::Relaxed));
        let seen = CachedSlot { slot: transmute!(words), label, version };
        (ours && version.is_multiple_of(2) && words != [0; 4] && seen.still_holds()).then_some(seen)
    }

    /// Sets the slots of the `changed` places, or of all if the frame held another page.
    /// [`TagSlot::NONE`] sends readers down the slow path.
    pub fn update(&self, page: u64, changed: u64, slot_at: impl Fn(usize) -> TagSlot) {
        let (label, frame) = self.frame(page);
        let backoff = Backoff::new();
        let version = loop {
            // Pairs with the last store of the update before.
            match label.version.fetch_or(1, Ordering::Acquire) {
                version if version.is_multiple_of(2) => break version,
                _ => backoff.snooze(),
            }
        };
        fence(Ordering::Release);
        let before = label.page.swap(page + 1, Ordering::Relaxed);
        if before == 0 {
            self.huge_pages.note_write(FRAME_BYTES);
        }
        let ours = before == page + 1;
        for place in set_bits(if ours { changed } else { u64::MAX }) {
            let words: [u64; 4] = transmute!(slot_at(place));
            frame[place].iter().zip(words).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        }
        label.version.store(version + 2, Ordering::Release);
    }
}

impl Drop for SlotCache {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { mm::munmap(self.memory.as_ptr().cast(), self.frames * FRAME_BYTES) };
    }
}
