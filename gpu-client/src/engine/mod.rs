//! What runs kernels and holds their memory: a GPU, or threads of this process.

mod cpu;
mod cuda;
mod mark;
mod nvrtc;

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

pub use cuda::GpuInfo;
pub use nvrtc::compile_cubin;

use crate::{Error, Lanes, Shape, Stream};

/// When a copy or a kernel happens.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// After the work of the default stream.
    InTurn,
    /// Whatever kernels are running.
    AtOnce,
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
    unsafe fn upload(&self, address: u64, bytes: &[u8], order: Order) -> Result<(), Error>;

    /// # Safety
    /// As for `upload`.
    unsafe fn download(&self, address: u64, bytes: &mut [u8], order: Order) -> Result<(), Error>;

    /// Readies a range for another device to use. Gives its dma-buf and its offset there, if it has one.
    fn export(&self, _address: u64, _len_bytes: usize) -> Option<(OwnedFd, u64)> {
        None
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
    fn run_at_once(&self, launch: &dyn Fn(Stream) -> Result<(), Error>) -> Result<(), Error> {
        launch(Stream::default())
    }

    fn is_capturing(&self, _stream: Stream) -> Result<bool, Error> {
        Ok(false)
    }

    /// Marks the end of what a stream holds now, without waiting for it. CPU lanes leave nothing to wait for.
    fn mark(&self, _stream: Stream) -> Result<Option<Box<dyn Mark>>, Error> {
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

pub(crate) trait Mark: Send + Sync {
    /// Whether the work before it has run, and cannot run again.
    fn is_past(&self) -> Result<bool, Error>;
}

/// Also gives the reason, when CPU lanes stand in for a GPU.
pub(crate) fn select(lanes: Lanes) -> Result<(Arc<dyn Engine>, Option<String>), Error> {
    match lanes {
        Lanes::Cpu => Ok((Arc::new(cpu::Cpu), None)),
        Lanes::Gpu(ordinal) => Ok((Arc::new(cuda::Gpu::open(ordinal).map_err(Error::NoGpu)?), None)),
        Lanes::Auto => Ok(match cuda::Gpu::open(0) {
            Ok(gpu) => (Arc::new(gpu), None),
            Err(reason) => (Arc::new(cpu::Cpu), Some(reason)),
        }),
    }
}

/// Memory of an engine, freed on drop.
pub(crate) struct Allocation {
    engine: Arc<dyn Engine>,
    address: u64,
    len_bytes: usize,
}

impl Allocation {
    pub fn new(engine: &Arc<dyn Engine>, len_bytes: usize) -> Result<Self, Error> {
        let len_bytes = len_bytes.max(1);
        Ok(Self { engine: engine.clone(), address: engine.allocate(len_bytes)?, len_bytes })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn upload(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.len_bytes);
        // SAFETY: within the allocation.
        unsafe { self.engine.upload(self.address + offset as u64, bytes, Order::AtOnce) }
    }

    pub fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.len_bytes);
        // SAFETY: within the allocation.
        unsafe { self.engine.download(self.address + offset as u64, bytes, Order::AtOnce) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: ours, and launches borrow what they use until they have finished.
        unsafe { self.engine.free(self.address, self.len_bytes) };
    }
}
