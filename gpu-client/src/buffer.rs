//! Registered memory, which commands may read into and write from.

use std::ops::{Bound, RangeBounds};

use forebay_queue::DataPointer;

use crate::engine::{Allocation, Schedule};
use crate::{Client, DataPath, Error};

/// Memory of the GPU (on CPU lanes, of this process) that is registered with one client. An attachment
/// can have 255 at a time.
pub struct Buffer {
    _owned: Option<Allocation>,
    client: Client,
    region: u32,
    address: u64,
    len_bytes: usize,
    /// For memory of the application that a NIC has pinned.
    allocation_id: Option<u64>,
}

impl Client {
    /// A new buffer of zeros.
    pub fn alloc(&self, len_bytes: usize) -> Result<Buffer, Error> {
        let owned = Allocation::new(self.engine(), len_bytes)?;
        let address = owned.address();
        // SAFETY: the buffer removes the region before it frees the memory.
        let region = unsafe { self.add_region(address, len_bytes)? };
        Ok(Buffer {
            _owned: Some(owned),
            client: self.clone(),
            region,
            address,
            len_bytes,
            allocation_id: None,
        })
    }

    /// Registers memory that the application owns.
    ///
    /// # Safety
    /// Kernels, and on a direct path the service, must be able to read and write the range until the buffer is dropped.
    pub unsafe fn register(&self, address: u64, len_bytes: usize) -> Result<Buffer, Error> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.add_region(address, len_bytes)? };
        let is_pinned = self.data_path() == DataPath::Direct;
        let allocation_id = is_pinned.then(|| self.engine().allocation_id(address)).flatten();
        Ok(Buffer { _owned: None, client: self.clone(), region, address, len_bytes, allocation_id })
    }
}

impl Buffer {
    /// The pointer to pass to kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The data pointer for a prepared [`crate::Command`].
    pub fn data_pointer(&self, offset: u64) -> DataPointer {
        DataPointer { region: self.region, offset }
    }

    /// Copies host memory into the buffer.
    pub fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let (address, _) = self.locate(&self.client, offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: within the buffer.
        unsafe { self.client.engine().upload(address, bytes, Schedule::AfterDefaultStream) }
    }

    /// Copies part of the buffer into host memory.
    pub fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let (address, _) = self.locate(&self.client, offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: within the buffer.
        unsafe { self.client.engine().download(address, bytes, Schedule::AfterDefaultStream) }
    }

    /// Whether other memory has taken the address, as when a tensor's storage is resized. The NIC would still
    /// reach the old pages.
    pub(crate) fn is_stale(&self) -> bool {
        self.allocation_id.is_some() && self.allocation_id != self.client.engine().allocation_id(self.address)
    }

    /// The address and length of a part, for the kernels of `client`.
    pub(crate) fn locate(&self, client: &Client, part: impl RangeBounds<usize>) -> Result<(u64, u64), Error> {
        let start = match part.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match part.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len_bytes,
        };
        if !std::sync::Arc::ptr_eq(client.engine(), self.client.engine()) {
            return Err(Error::InvalidArgument("the buffer is registered with another client".into()));
        }
        if start > end || end > self.len_bytes {
            return Err(Error::InvalidArgument(format!(
                "bytes {start}..{end} are not within a buffer of {}",
                self.len_bytes
            )));
        }
        Ok((self.address + start as u64, (end - start) as u64))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // It fails only once the GPU's context is lost, and then no kernel can use the region.
        let _ = self.client.remove_region(self.region);
    }
}
