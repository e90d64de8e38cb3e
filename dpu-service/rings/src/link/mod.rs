//! How the front end reaches a client's memory. All of the crate's unsafe code is here.

pub(crate) mod interface;
pub mod rdma;
pub(crate) mod shared_memory;
pub(crate) mod staging;
