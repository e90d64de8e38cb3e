//! The gRPC services.

pub(crate) mod authority;
pub(crate) mod call;
pub(crate) mod config;
pub(crate) mod control;
pub(crate) mod server;
