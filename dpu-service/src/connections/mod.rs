//! Accepts control connections on Unix sockets and over TLS, and finds out who is at their other end. Runs on Tokio.
//!
//! Each connection that is admitted goes into a channel, so nothing here knows what serves it.

mod authority;
mod connection;
pub(crate) mod tcp;
mod tenant_sockets;
pub(crate) mod unix;

pub(crate) use connection::{Acceptor, Connection, next_client};
pub(crate) use tenant_sockets::TenantSockets;
