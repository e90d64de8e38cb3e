//! The link of loopback mode: rings and staging in a memfd that the client maps too.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use forebay_block::{IoBuf, prefetch_destination};
use forebay_queue::{DataPointer, Layout, STAGING_REGION};
use forebay_reactor::Op;
use rustix::fs::{FsWord, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::{Link, LinkOp, Place};

/// A client that could shrink the file would make our next access a SIGBUS.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);
const TMPFS_MAGIC: FsWord = 0x0102_1994;

pub struct SharedMemory {
    start: NonNull<u8>,
    ring_bytes: u64,
    staging_bytes: u64,
}

// SAFETY: the mapping is plain memory that another process changes at will; nothing here assumes less.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes zeroed memory for `layout`, and the descriptor to give the client.
    pub fn create(layout: Layout) -> io::Result<(Arc<Self>, OwnedFd)> {
        let fd = rustix::fs::memfd_create("forebay-rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&fd, layout.ring_bytes() + layout.staging_bytes())?;
        rustix::fs::fcntl_add_seals(&fd, SEALS)?;
        Ok((Self::adopt(layout, &fd)?, fd))
    }

    /// Maps memory that [`Self::create`] made, in this process or an earlier one. `fd` may be anything.
    pub fn adopt(layout: Layout, fd: &OwnedFd) -> io::Result<Arc<Self>> {
        let (ring_bytes, staging_bytes) = (layout.ring_bytes(), layout.staging_bytes());
        let len = ring_bytes + staging_bytes;
        // The seals first: only memfds have them, so no file system of the client's is asked anything. One of
        // huge pages could run out of them, which is a SIGBUS too.
        if !rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SEALS))
            || rustix::fs::fstatfs(fd)?.f_type != TMPFS_MAGIC
            || rustix::fs::fstat(fd)?.st_size as u64 != len
        {
            return Err(io::Error::other("the memory is not a sealed memfd of the rings' size"));
        }
        // The client faults the pages in, so they count against its memory rather than ours.
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: a new mapping at an address that the kernel picks.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), len as usize, protection, flags, fd, 0)? };
        let start = NonNull::new(start.cast()).expect("mmap gives no null address");
        Ok(Arc::new(Self { start, ring_bytes, staging_bytes }))
    }

    /// A link for the calling reactor.
    pub fn link(self: &Arc<Self>) -> Rc<dyn Link> {
        Rc::new(SharedLink(Arc::new(Hold(self.clone()))))
    }

    fn address(&self, place: Place, len_bytes: usize) -> NonNull<u8> {
        let (base, offset, size) = match place {
            Place::Rings(offset) => (0, offset, self.ring_bytes),
            Place::Data(data) => (self.ring_bytes, data.offset, self.staging_bytes),
        };
        assert!(fits(offset, len_bytes, size), "the front end checks places before it uses them");
        // SAFETY: within the mapping, as just checked.
        unsafe { self.start.add((base + offset) as usize) }
    }
}

fn fits(offset: u64, len_bytes: usize, size: u64) -> bool {
    offset <= size && len_bytes as u64 <= size - offset
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: links and windows keep `self` alive, so nothing refers to the mapping any more.
        let _ = unsafe {
            rustix::mm::munmap(self.start.as_ptr().cast(), (self.ring_bytes + self.staging_bytes) as usize)
        };
    }
}

/// Gives each reactor a reference count of its own for windows to share.
#[repr(align(128))]
struct Hold(Arc<SharedMemory>);

struct SharedLink(Arc<Hold>);

impl SharedLink {
    fn memory(&self) -> &SharedMemory {
        &self.0.0
    }
}

impl Link for SharedLink {
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        data.region == STAGING_REGION && fits(data.offset, len_bytes, self.memory().staging_bytes)
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        let source = self.memory().address(from, buf.len());
        if let Place::Rings(offset) = from {
            if (offset | buf.len() as u64).is_multiple_of(8) {
                for (index, word) in buf.as_chunks_mut().0.iter_mut().enumerate() {
                    // SAFETY: in the mapping, and aligned as just checked.
                    let shared = unsafe { AtomicU64::from_ptr(source.cast().add(index).as_ptr()) };
                    *word = shared.load(Ordering::Relaxed).to_ne_bytes();
                }
            } else {
                for (index, word) in buf.as_chunks_mut().0.iter_mut().enumerate() {
                    // SAFETY: in the mapping, and the layout aligns everything to four bytes or more.
                    let shared = unsafe { AtomicU32::from_ptr(source.cast().add(index).as_ptr()) };
                    *word = shared.load(Ordering::Relaxed).to_ne_bytes();
                }
            }
            // Pairs with the client's fence before it rings: what the doorbell covers is now visible.
            fence(Ordering::Acquire);
        } else {
            // SAFETY: in the mapping. A client that writes meanwhile garbles only its own payload.
            unsafe { source.as_ptr().copy_to_nonoverlapping(buf.as_mut_ptr(), buf.len()) };
        }
        Op::ready(Ok(()))
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        let destination = self.memory().address(Place::Data(to), buf.len());
        // SAFETY: in the mapping, which `buf` is not.
        unsafe { destination.as_ptr().copy_from_nonoverlapping(buf.as_ptr(), buf.len()) };
        Op::ready(Ok(()))
    }

    fn post(&self, offset: u64, word: u64) {
        let address = self.memory().address(Place::Rings(offset), 8);
        // SAFETY: in the mapping, and the layout aligns these words.
        let shared = unsafe { AtomicU64::from_ptr(address.cast().as_ptr()) };
        // Pairs with `acquire_shared` in forebay.cuh: the payload is visible first.
        shared.store(word.to_le(), Ordering::Release);
    }

    fn orders_writes(&self) -> bool {
        true
    }

    fn is_mapped(&self) -> bool {
        true
    }

    fn window(&self, data: DataPointer, len_bytes: usize) -> Option<IoBuf> {
        let start = self.memory().address(Place::Data(data), len_bytes);
        // SAFETY: in the mapping, which the hold keeps.
        Some(unsafe { IoBuf::shared(start, len_bytes, self.0.clone()) })
    }

    fn fill(&self, data: DataPointer, len_bytes: usize, fill: &mut dyn FnMut(&mut [u8]) -> bool) -> bool {
        self.contains(data, len_bytes) && {
            let start = self.memory().address(Place::Data(data), len_bytes);
            // SAFETY: in the mapping. As with any window, the bytes are written and never relied on.
            fill(unsafe { NonNull::slice_from_raw_parts(start, len_bytes).as_mut() })
        }
    }

    fn prefetch(&self, data: DataPointer) {
        if self.contains(data, 0) {
            prefetch_destination(self.memory().address(Place::Data(data), 0).as_ptr());
        }
    }
}
