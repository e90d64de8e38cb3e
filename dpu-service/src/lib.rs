//! `forebayd`: the control plane, which runs on Tokio and sets up the data path on the reactors.
//!
//! One [`Service`] holds what is running. A change prepares all that can fail or wait, takes the turn to save
//! the state, and only then touches what serves I/O. Readers see a snapshot and never wait for a change.

mod apply;
mod attach;
mod audit;
mod authority;
mod call;
mod caller;
mod certificate;
mod config;
mod connection;
mod control;
mod crash;
mod daemon;
mod doors;
mod error;
mod format;
mod guard;
mod health;
mod keys;
mod listeners;
mod live;
mod locks;
mod metrics;
mod options;
mod rekeying;
mod rpc;
mod scheduling;
mod seats;
mod secrets;
mod service;
mod socket;
mod state;
mod status;
mod systemd;
mod tcp;
mod tenant_sockets;
mod tls;
mod upkeep;
mod usage;
mod view;
mod volumes;
mod watch;

pub use daemon::{main, read_document, run};
pub use options::{Options, TlsOptions};
#[doc(hidden)]
pub use volumes::stand_in::wrap_ram;

use error::Error;
use service::Service;
