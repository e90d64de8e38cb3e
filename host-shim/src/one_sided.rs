//! The interface of a link such as RDMA, on which the client registers memory and the service does all the rest.

use std::os::fd::OwnedFd;

use crate::Error;

/// Memory for the service to reach.
pub struct Memory {
    pub address: u64,
    pub len_bytes: usize,
    /// For GPU memory that can be exported: the dma-buf, and the offset of `address` in it.
    pub dma_buf: Option<(OwnedFd, u64)>,
}

/// A link over which the service reads and writes the client's memory by itself.
pub trait OneSided: Send + Sync {
    /// Such as "RDMA on mlx5_0".
    fn name(&self) -> String;

    /// # Safety
    /// The memory must stay allocated, and open to change, until it is released or the link dropped.
    unsafe fn register(&self, region: u32, memory: Memory) -> Result<(), Error>;

    /// Once this returns the service cannot touch the region, whatever state it is in.
    fn release(&self, region: u32);

    /// Call it once the zeroed rings, and any staging memory, are registered.
    fn start(&self, orders_writes: bool) -> Result<(), Error>;

    /// Ends the service's access to everything, and with it the attachment.
    fn sever(&self);
}
