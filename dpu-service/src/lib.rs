//! `forebayd`: the control plane, which runs on Tokio and sets up the data path on the reactors.
//!
//! One [`Service`] holds what is running. Changes take turns: an apply, a format or a retry prepares
//! all that can fail, saves the state, and only then touches what serves I/O. Readers see a snapshot
//! and never wait for a change.

mod apply;
mod attach;
mod audit;
mod crash;
mod daemon;
mod error;
mod format;
mod health;
mod identity;
mod keys;
mod listeners;
mod live;
mod options;
mod retry;
mod rpc;
mod scheduling;
mod service;
mod socket;
mod state;
mod status;
mod upkeep;
mod volumes;

pub use daemon::{main, read_document, run};
pub use error::Error;
pub use options::{Options, TlsOptions};
pub use service::{Access, Service, VisibleVolume};
#[doc(hidden)]
pub use volumes::stand_in::wrap_ram;
