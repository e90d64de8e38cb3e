//! The memory that a client has registered. The control plane changes it, and the link's reactor reads it.

use std::sync::Arc;

use forebay_queue::{MAX_REGIONS, RINGS_REGION};
use forebay_rdma_sys::Remote;
use parking_lot::Mutex;

/// Memory of the client's, as its device knows it. The client may lie, and harms only itself by it.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub address: u64,
    pub len_bytes: u64,
    pub rkey: u32,
}

/// One connection's copy of the client's regions. Its lock is contended only while one changes.
#[derive(Clone)]
pub struct Regions(Arc<Mutex<[Option<Region>; MAX_REGIONS as usize + 1]>>);

impl Regions {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new([None; _])))
    }

    fn index(region: u32) -> Option<usize> {
        match region {
            RINGS_REGION => Some(MAX_REGIONS as usize),
            0..MAX_REGIONS => Some(region as usize),
            _ => None,
        }
    }

    /// Registers a region or releases it. Says whether there can be a region of this number.
    pub fn set(&self, region: u32, memory: Option<Region>) -> bool {
        Self::index(region).map(|index| self.0.lock()[index] = memory).is_some()
    }

    pub fn get(&self, region: u32) -> Option<Region> {
        self.0.lock()[Self::index(region)?]
    }

    pub(super) fn locate(&self, region: u32, offset: u64, len_bytes: usize) -> Option<Remote> {
        let memory = self.get(region).filter(|memory| {
            offset.checked_add(len_bytes as u64).is_some_and(|end| end <= memory.len_bytes)
        })?;
        Some(Remote { address: memory.address.wrapping_add(offset), rkey: memory.rkey })
    }
}
