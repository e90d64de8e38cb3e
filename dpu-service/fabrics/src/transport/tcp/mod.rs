//! The NVMe/TCP transport.
//!
//! `host` and `target` are its two ends. Both frame PDUs with a `sender` and a `receiver`, on a stream that
//! may be under `tls`.

pub(super) mod host;
mod pdu;
mod receiver;
mod sender;
pub(super) mod target;
mod tls;
