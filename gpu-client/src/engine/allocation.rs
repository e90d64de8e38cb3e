//! Memory that kernels can reach, owned by the client.

use std::sync::Arc;

use super::interface::{Engine, Schedule};
use crate::Error;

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
        unsafe { self.engine.upload(self.address + offset as u64, bytes, Schedule::Immediately) }
    }

    pub fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.len_bytes);
        // SAFETY: within the allocation.
        unsafe { self.engine.download(self.address + offset as u64, bytes, Schedule::Immediately) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: ours, and launches borrow what they use until they have finished.
        unsafe { self.engine.free(self.address, self.len_bytes) };
    }
}
