//! `forebayd`: the control plane, which runs on Tokio and sets up the data path on the reactors.
//!
//! One [`Service`] holds what is running. A change prepares all that can fail or wait, takes the turn to save
//! the state, and only then touches what serves I/O. Readers see a snapshot and never wait for a change.

mod access;
mod api;
mod attach;
mod audit;
mod connections;
mod daemon;
mod error;
mod live;
mod maintenance;
mod reconcile;
mod secrets;
mod service;
mod state;
mod support;
mod target;
mod telemetry;
mod volumes;

pub use daemon::options::{Options, TlsOptions};
pub use daemon::process::{main, read_document, run};
#[doc(hidden)]
pub use volumes::stand_in::wrap_ram;

use error::Error;
use service::Service;
