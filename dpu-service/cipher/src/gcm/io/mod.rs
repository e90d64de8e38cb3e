//! The data path. Each operation runs on the reactor that submitted it, through that reactor's [`IoContext`].

mod block_lock;
mod checkpoint;
mod context;
mod fencing;
mod probe;
mod read;
mod read_only;
mod trim;
mod write;

pub use block_lock::BlockLock;
pub use checkpoint::Backlog;
pub use context::{IoContext, paced};
pub use fencing::FencedChannel;
