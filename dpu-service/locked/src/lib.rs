//! Memory for keys, which is neither swapped out nor dumped. Any thread may use it.
//!
//! Small cells share their pages. With a page for each key, as in the crates for secrets, 1,000 volumes
//! would not fit the usual limit of 8 MiB.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Once;

use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::FromZeros;
use zeroize::Zeroize;

/// The alignment of cells, and the step between their sizes.
const STEP_BYTES: usize = 64;
const MAX_CELL_BYTES: usize = 2048;
const CHUNK_BYTES: usize = 64 << 10;
/// Caches of keys stop growing once this much is in use.
// limit: locked.plenty-bytes
const CACHE_LIMIT_BYTES: usize = 2 << 20;

/// Chunks are never unmapped. What is not in use holds zeros.
struct Pool {
    /// By size.
    free: [Vec<NonNull<u8>>; MAX_CELL_BYTES / STEP_BYTES],
    /// The part of the newest chunk that has not been handed out.
    rest: &'static mut [u8],
    used_bytes: usize,
}

// SAFETY: the free cells belong to the pool alone.
unsafe impl Send for Pool {}

static POOL: Mutex<Pool> = Mutex::new(Pool { free: [const { Vec::new() }; _], rest: &mut [], used_bytes: 0 });

impl Pool {
    fn allocate(&mut self, cell_bytes: usize) -> NonNull<u8> {
        self.used_bytes += cell_bytes;
        if let Some(cell) = self.free[cell_bytes / STEP_BYTES - 1].pop() {
            return cell;
        }
        if self.rest.len() < cell_bytes {
            self.rest = map_chunk();
        }
        NonNull::from(self.rest.split_off_mut(..cell_bytes).expect("a chunk holds any cell")).cast()
    }

    fn deallocate(&mut self, cell: NonNull<u8>, cell_bytes: usize) {
        self.used_bytes -= cell_bytes;
        self.free[cell_bytes / STEP_BYTES - 1].push(cell);
    }
}

fn map_chunk() -> &'static mut [u8] {
    static WARNING: Once = Once::new();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an unused address, which stays mapped for good. Neither the advice nor
    // the lock changes a byte.
    unsafe {
        let start = mm::mmap_anonymous(ptr::null_mut(), CHUNK_BYTES, access, MapFlags::PRIVATE)
            .expect("memory for keys");
        let _ = mm::madvise(start, CHUNK_BYTES, Advice::LinuxDontDump);
        if let Err(error) = mm::mlock(start, CHUNK_BYTES) {
            WARNING.call_once(|| {
                tracing::warn!(
                    "some keys may be swapped out, since their memory cannot be locked: {error}; raise the \
                     limit on locked memory (`ulimit -l`, LimitMEMLOCK)"
                )
            });
        }
        std::slice::from_raw_parts_mut(start.cast(), CHUNK_BYTES)
    }
}

/// Whether a cache may take another cell.
pub fn has_room() -> bool {
    POOL.lock().used_bytes < CACHE_LIMIT_BYTES
}

/// A box in locked memory, for up to 2 KiB. It is zeroed when it is dropped.
pub struct Locked<T: FromZeros + Copy>(NonNull<T>);

// SAFETY: it owns its value, as a `Box` does.
unsafe impl<T: FromZeros + Copy + Send> Send for Locked<T> {}
// SAFETY: as above.
unsafe impl<T: FromZeros + Copy + Sync> Sync for Locked<T> {}

impl<T: FromZeros + Copy> Locked<T> {
    const CELL_BYTES: usize = {
        assert!(size_of::<T>() > 0 && size_of::<T>() <= MAX_CELL_BYTES && align_of::<T>() <= STEP_BYTES);
        size_of::<T>().next_multiple_of(STEP_BYTES)
    };

    pub fn zeroed() -> Self {
        Self(POOL.lock().allocate(Self::CELL_BYTES).cast())
    }

    pub fn copy_of(value: &T) -> Self {
        let mut this = Self::zeroed();
        *this = *value;
        this
    }
}

impl<T: FromZeros + Copy> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the cell is ours, fits a `T`, and started as zeros, which are one.
        unsafe { self.0.as_ref() }
    }
}

impl<T: FromZeros + Copy> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<T: FromZeros + Copy> Drop for Locked<T> {
    fn drop(&mut self) {
        let words = self.0.cast::<std::mem::MaybeUninit<u64>>().as_ptr();
        // SAFETY: the whole cell is ours, and is aligned for words.
        unsafe { std::slice::from_raw_parts_mut(words, Self::CELL_BYTES / 8) }.zeroize();
        POOL.lock().deallocate(self.0.cast(), Self::CELL_BYTES);
    }
}

/// Up to `N` bytes in locked memory.
pub struct LockedBytes<const N: usize> {
    cell: Locked<[u8; N]>,
    len: usize,
}

impl<const N: usize> LockedBytes<N> {
    /// The caller has seen to it that they fit.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut cell = Locked::<[u8; N]>::zeroed();
        cell[..bytes.len()].copy_from_slice(bytes);
        Self { cell, len: bytes.len() }
    }
}

impl<const N: usize> Deref for LockedBytes<N> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.cell[..self.len]
    }
}

impl<const N: usize> fmt::Debug for LockedBytes<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_that_is_used_again_holds_nothing_of_its_last_use() {
        // No other test takes cells of this size.
        let first = Locked::copy_of(&[7u8; 1900]);
        let address = first.as_ptr();
        drop(first);
        let second = Locked::<[u8; 1900]>::zeroed();
        assert_eq!((second.as_ptr(), *second), (address, [0; 1900]));
    }
}
