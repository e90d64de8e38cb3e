//! A client's staging memory where this process has it mapped, so that devices can read and write it in place.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use forebay_block::{IoBuf, prefetch_destination};
use forebay_queue::{DataPointer, STAGING_REGION};

/// The client can see and change its bytes at any time.
#[derive(Clone)]
pub struct MappedStaging {
    start: NonNull<u8>,
    len_bytes: u64,
    owner: Arc<dyn Any + Send + Sync>,
}

impl MappedStaging {
    /// # Safety
    /// The range must stay mapped and writable for as long as `owner` lives.
    pub(super) unsafe fn new(start: NonNull<u8>, len_bytes: u64, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start, len_bytes, owner }
    }

    #[inline]
    pub(super) fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        data.region == STAGING_REGION && data.offset.saturating_add(len_bytes as u64) <= self.len_bytes
    }

    #[inline]
    fn address(&self, data: DataPointer, len_bytes: usize) -> NonNull<u8> {
        assert!(self.contains(data, len_bytes), "the front end checks places before it uses them");
        // SAFETY: within the range, as just checked.
        unsafe { self.start.add(data.offset as usize) }
    }

    /// The bytes as a buffer that a device may keep.
    #[inline]
    pub(crate) fn buffer(&self, data: DataPointer, len_bytes: usize) -> IoBuf {
        // SAFETY: within the range, which the owner keeps mapped.
        unsafe { IoBuf::shared(self.address(data, len_bytes), len_bytes, self.owner.clone()) }
    }

    /// Lends the bytes to `access`, which unlike a buffer changes no reference count.
    #[inline]
    pub(crate) fn lend<T>(
        &self,
        data: DataPointer,
        len_bytes: usize,
        access: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        // SAFETY: within the range. As with any shared buffer, nothing relies on the bytes staying as they are.
        access(unsafe { NonNull::slice_from_raw_parts(self.address(data, len_bytes), len_bytes).as_mut() })
    }

    /// A hint that the bytes at `data`, which may be anything, are filled next.
    #[inline]
    pub(crate) fn prefetch(&self, data: DataPointer) {
        if self.contains(data, 0) {
            prefetch_destination(self.address(data, 0).as_ptr());
        }
    }
}
