//! The gRPC contract, package `forebay.v1`, and the way to reach a service.

mod connect;

pub use connect::{Address, ConnectError};

/// Generated from `proto/forebay/v1` by `build.rs`.
pub mod v1 {
    tonic::include_proto!("forebay.v1");
}

/// The largest message that a client or the service takes.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
