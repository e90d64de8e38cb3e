//! Host memory for rings and staging.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const FLAGS: MapFlags = MapFlags::SHARED.union(MapFlags::POPULATE);

pub struct Mapping(NonNull<[u8]>);

// SAFETY: this type only owns the memory, and never touches it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory that keeps its pages across a fork, as memory that a device uses must.
    pub fn new(len_bytes: u64) -> io::Result<Self> {
        // SAFETY: a new mapping at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len_bytes as usize, PROTECTION, FLAGS)? };
        Ok(Self::at(start, len_bytes))
    }

    pub(crate) fn of_file(fd: &OwnedFd, len_bytes: u64) -> io::Result<Self> {
        if rustix::fs::fstat(fd)?.st_size as u64 != len_bytes {
            return Err(io::Error::other("the memory is not of the agreed size"));
        }
        // SAFETY: a new mapping at an address that the kernel picks.
        let start = unsafe { mm::mmap(ptr::null_mut(), len_bytes as usize, PROTECTION, FLAGS, fd, 0)? };
        Ok(Self::at(start, len_bytes))
    }

    fn at(start: *mut std::ffi::c_void, len_bytes: u64) -> Self {
        let start = NonNull::new(start.cast()).expect("mmap gives no null address");
        Self(NonNull::slice_from_raw_parts(start, len_bytes as usize))
    }

    /// All of the memory, which lives as long as `self`.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `memory` promised the mapping only until now.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
