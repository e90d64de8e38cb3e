//! What the client needs from whatever runs its kernels, so that the rest of it is the same for a GPU and for CPU lanes.

use std::ffi::c_void;
use std::ptr::NonNull;

use forebay_host_shim::{DmaBuf, Memory};

use crate::Error;

/// What a GPU and its driver can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    pub name: String,
    /// Such as 90, and 13000 for a driver of CUDA 13.0.
    pub capability: u32,
    pub driver_version: u32,
    /// Such as `0000:3b:00.0`.
    pub pci_address: String,
    pub gpudirect_rdma: bool,
    /// Whether its own kernels see another device's writes to its memory in the order of their arrival.
    pub orders_writes: bool,
}

/// A CUDA stream. The default is the legacy default stream. CPU lanes ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub(crate) usize);

impl Stream {
    /// Whether it is CUDA's legacy default stream, which has two handles.
    pub(crate) fn is_legacy(self) -> bool {
        self.0 <= 1
    }

    /// # Safety
    /// `handle` must be a `CUstream` or `cudaStream_t` of the client's GPU whenever this is passed to a call.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }

    pub(crate) fn raw<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The blocks of a launch, and the threads of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

impl Shape {
    /// A launch in one dimension.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { grid: [blocks, 1, 1], block: [threads, 1, 1] }
    }
}

/// When a copy or a kernel happens.
#[derive(Clone, Copy)]
pub(crate) enum Schedule {
    /// After the work of the default stream.
    AfterDefaultStream,
    /// Whatever kernels are running.
    Immediately,
}

/// Addresses are those that kernels use. Every call has finished when it returns.
pub(crate) trait Engine: Send + Sync {
    /// CPU lanes have none.
    fn gpu(&self) -> Option<&GpuInfo>;

    /// Zeroed memory, aligned to 256 bytes.
    fn allocate(&self, len_bytes: usize) -> Result<u64, Error>;

    /// # Safety
    /// The arguments are those of an allocation that nothing uses any more.
    unsafe fn free(&self, address: u64, len_bytes: usize);

    /// # Safety
    /// The range must lie in memory that kernels can reach.
    unsafe fn upload(&self, address: u64, bytes: &[u8], schedule: Schedule) -> Result<(), Error>;

    /// # Safety
    /// As for `upload`.
    unsafe fn download(&self, address: u64, bytes: &mut [u8], schedule: Schedule) -> Result<(), Error>;

    /// Copies between two ranges, after the work of the default stream.
    ///
    /// # Safety
    /// Both must lie in memory that kernels can reach, and must not overlap.
    unsafe fn copy(&self, to: u64, from: u64, len_bytes: usize) -> Result<(), Error>;

    /// Readies a range for another device to use. A GPU gives its dma-buf, or why it has none.
    fn export(&self, _address: u64, _len_bytes: usize) -> Option<Result<DmaBuf, Error>> {
        None
    }

    /// The same, as a link takes it.
    fn memory(&self, address: u64, len_bytes: usize) -> Memory {
        let dma_buf = self.export(address, len_bytes).map(|result| result.map_err(|error| error.to_string()));
        Memory { address, len_bytes, dma_buf }
    }

    /// Whether an address is in managed memory, whose pages migrate from under a NIC.
    fn is_managed(&self, _address: u64) -> bool {
        false
    }

    /// Whether an address is in the lanes' own memory, rather than the host's or another GPU's.
    fn owns(&self, _address: u64) -> bool {
        true
    }

    /// A number that differs once the memory at an address has been freed, even if new memory is there.
    fn allocation_id(&self, _address: u64) -> Option<u64> {
        None
    }

    /// Waits for kernels that the application has launched by itself.
    fn quiesce(&self) {}

    /// Has `launch` start a kernel on a stream that waits for no other, and waits for it.
    fn run_immediately(&self, launch: &dyn Fn(Stream) -> Result<(), Error>) -> Result<(), Error> {
        launch(Stream::default())
    }

    fn is_capturing(&self, _stream: Stream) -> Result<bool, Error> {
        Ok(false)
    }

    /// Whether the stream has more than the default priority. It must not be capturing.
    fn is_urgent(&self, _stream: Stream) -> bool {
        false
    }

    /// Records the end of what a stream holds now, without waiting for it. CPU lanes leave nothing to wait for.
    fn record_event(&self, _stream: Stream) -> Result<Option<Box<dyn StreamEvent>>, Error> {
        Ok(None)
    }

    /// Lets kernels reach host memory.
    ///
    /// # Safety
    /// It must stay mapped until it has been unpinned.
    unsafe fn pin(&self, memory: NonNull<[u8]>) -> Result<u64, Error>;

    /// # Safety
    /// The memory was pinned, and no kernel uses it any more.
    unsafe fn unpin(&self, memory: NonNull<[u8]>);

    fn builtin(&self) -> Result<Box<dyn Kernels>, Error>;

    fn compile(&self, source: &str, names: &[&str]) -> Result<Box<dyn Kernels>, Error>;
}

/// Loaded kernels, in the order of the names that they were loaded by.
pub(crate) trait Kernels: Send + Sync {
    /// Waits for the kernel, unless it goes on a stream of a GPU.
    ///
    /// # Safety
    /// `args` must point to what the kernel takes, and the kernel must be sound with them.
    unsafe fn launch(
        &self,
        index: usize,
        shape: Shape,
        args: &mut [*mut c_void],
        stream: Option<Stream>,
    ) -> Result<(), Error>;
}

pub(crate) trait StreamEvent: Send + Sync {
    /// Whether the work before it has run, and cannot run again.
    fn is_finished(&self) -> Result<bool, Error>;
}
