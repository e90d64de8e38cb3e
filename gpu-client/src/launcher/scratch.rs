//! Memory that kernels can reach, for each launch's arguments, results and tables. It is recycled, because
//! unpinning and freeing wait for running kernels.

use std::sync::Arc;

use forebay_host_shim::Mapping;
use parking_lot::Mutex;

use crate::Error;
use crate::engine::{Allocation, Engine, Schedule};

const SLAB_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MemoryKind {
    Host,
    /// The kernels' own memory.
    Device,
}

pub(super) struct ScratchPool {
    engine: Arc<dyn Engine>,
    kind: MemoryKind,
    slabs: Mutex<Slabs>,
}

struct Slabs {
    pinned: Vec<Mapping>,
    allocated: Vec<Allocation>,
    /// The host's and the kernels' address of each free buffer, by the logarithm of its size.
    free: [Vec<(usize, u64)>; usize::BITS as usize],
}

/// Aligned to 64 bytes. It holds zeros, or whatever its last user left in it.
pub(super) struct Scratch {
    pool: Arc<ScratchPool>,
    class: usize,
    host: usize,
    pub address: u64,
}

impl ScratchPool {
    pub fn new(engine: &Arc<dyn Engine>, kind: MemoryKind) -> Arc<Self> {
        let slabs = Slabs { pinned: Vec::new(), allocated: Vec::new(), free: [const { Vec::new() }; _] };
        Arc::new(Self { engine: engine.clone(), kind, slabs: slabs.into() })
    }

    pub fn take(self: &Arc<Self>, len_bytes: usize) -> Result<Scratch, Error> {
        let size = len_bytes.max(64).next_power_of_two();
        let class = size.ilog2() as usize;
        let mut slabs = self.slabs.lock();
        if slabs.free[class].is_empty() {
            let slab_bytes = size.max(SLAB_BYTES);
            let (host, address) = self.add_slab(&mut slabs, slab_bytes)?;
            slabs.free[class]
                .extend((0..slab_bytes).step_by(size).map(|at| (host + at, address + at as u64)));
        }
        let (host, address) = slabs.free[class].pop().expect("just filled");
        Ok(Scratch { pool: self.clone(), class, host, address })
    }

    /// Gives the host's address, if it has one, and the kernels'.
    fn add_slab(&self, slabs: &mut Slabs, len_bytes: usize) -> Result<(usize, u64), Error> {
        if self.kind == MemoryKind::Device {
            let slab = Allocation::new(&self.engine, len_bytes)?;
            let address = slab.address();
            slabs.allocated.push(slab);
            return Ok((0, address));
        }
        let slab = Mapping::new(len_bytes as u64)
            .map_err(|error| Error::Lanes { action: "allocate host memory", cause: error.to_string() })?;
        // SAFETY: it is unpinned before it is dropped.
        let address = unsafe { self.engine.pin(slab.memory())? };
        let host = slab.memory().as_ptr().expose_provenance();
        slabs.pinned.push(slab);
        Ok((host, address))
    }
}

impl Drop for ScratchPool {
    fn drop(&mut self) {
        for slab in &self.slabs.get_mut().pinned {
            // SAFETY: it was pinned, and each launch holds its buffer until it is past.
            unsafe { self.engine.unpin(slab.memory()) };
        }
    }
}

impl Scratch {
    pub fn len_bytes(&self) -> usize {
        1 << self.class
    }

    /// For a buffer of the host's memory.
    pub fn at<T>(&self, offset: usize) -> *mut T {
        debug_assert!(self.pool.kind == MemoryKind::Host);
        std::ptr::with_exposed_provenance_mut(self.host + offset)
    }

    /// For a buffer of the kernels' memory, whatever kernels are running.
    pub fn store(&self, offset: usize, word: u64) {
        assert!(offset + 8 <= self.len_bytes());
        let address = self.address + offset as u64;
        // SAFETY: within the buffer. It fails only once the GPU's context is lost, and then no kernel runs.
        let _ = unsafe { self.pool.engine.upload(address, &word.to_ne_bytes(), Schedule::Immediately) };
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.pool.slabs.lock().free[self.class].push((self.host, self.address));
    }
}
