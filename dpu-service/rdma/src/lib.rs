//! RDMA on a reactor: keys for pooled buffers, and waiting for events. The GPU's link and NVMe/RDMA share it.

mod keys;
mod wait;

pub use keys::PoolKeys;
pub use wait::{Completions, next_event, next_request, poll_event};
