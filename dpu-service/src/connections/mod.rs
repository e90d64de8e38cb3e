//! Accepts control connections.

pub(crate) mod connection;
pub(crate) mod listeners;
pub(crate) mod tcp;
pub(crate) mod tenant_sockets;
pub(crate) mod tls;
pub(crate) mod unix;
