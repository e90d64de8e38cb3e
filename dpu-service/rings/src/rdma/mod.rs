//! The link of a DPU: one-sided verbs into memory that the client has registered.
//!
//! A client connects one queue pair for each reactor that gets some of its queues. They belong to the
//! device's shared protection domain, in which no region has remote access, and they post no receives:
//! so a client can reach nothing of the service's.

mod wire;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use forebay_queue::{MAX_REGIONS, RINGS_REGION};
use forebay_rdma_sys::{Capacity, CompletionQueue, Endpoint, QueuePair, Remote};
use forebay_reactor::Reactor;
use parking_lot::Mutex;

use crate::Link;

/// The most work requests that one queue pair has outstanding.
const SENDS: u32 = 512;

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

    fn locate(&self, region: u32, offset: u64, len_bytes: usize) -> Option<Remote> {
        let memory = self.get(region).filter(|memory| {
            offset.checked_add(len_bytes as u64).is_some_and(|end| end <= memory.len_bytes)
        })?;
        Some(Remote { address: memory.address.wrapping_add(offset), rkey: memory.rkey })
    }
}

/// An accepted queue pair on its way to a reactor.
pub struct Connection {
    queue_pair: QueuePair,
    completions: Arc<CompletionQueue>,
    endpoint: Endpoint,
    regions: Regions,
}

impl Connection {
    /// Grants a request that the caller has authenticated.
    pub fn accept(endpoint: Endpoint) -> io::Result<Self> {
        let device = endpoint.device()?;
        let completions = CompletionQueue::new(&device, SENDS)?;
        let capacity = Capacity { sends: SENDS, receives: 0, inline_bytes: 8 };
        let queue_pair = QueuePair::new(&endpoint, &device.shared_domain()?, &completions, capacity)?;
        endpoint.accept(&[])?;
        Ok(Self { queue_pair, completions, endpoint, regions: Regions(Arc::new(Mutex::new([None; _]))) })
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// Makes it a link of the calling reactor. Only the client knows whether its memory `orders_writes`.
    pub fn link(self, reactor: &Reactor, orders_writes: bool) -> Rc<dyn Link> {
        wire::start(self, reactor, orders_writes)
    }
}
