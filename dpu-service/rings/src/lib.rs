//! The front end for queues that kernels fill.
//!
//! An [`Attachment`] is one client's queues, spread over the reactors. It reaches the client's memory
//! only through a [`Link`], and trusts nothing that it finds there.

mod attachment;
mod bindings;
mod command;
mod completions;
mod flush;
mod link;
mod marks;
mod parking;
mod queues;
pub mod rdma;
mod recovery;
mod shared_memory;

pub use attachment::{Attachment, End, Resumption, Traffic};
pub use link::{Link, LinkDown, LinkOp, Place};
pub use shared_memory::SharedMemory;
