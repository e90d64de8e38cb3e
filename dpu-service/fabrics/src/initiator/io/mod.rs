//! The data path. A `channel` splits block operations into commands, and an `operation` sends each on the
//! best queue until it has an outcome. `cache_node` sends those of a shared cache. All of it runs on the
//! caller's reactor.

mod cache_node;
mod channel;
pub(super) mod flush;
mod operation;
mod remote;

pub(crate) use channel::RemoteChannel;
pub(crate) use remote::RemoteDevice;
