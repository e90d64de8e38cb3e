//! Tenants and their volumes, as front ends see them.
//!
//! The control plane owns [`Tenant`]s and [`Volume`]s, which all threads share. A front end asks a
//! tenant for its [`TenantIo`] on the current reactor, finds a [`Namespace`] there, and gets a [`Grant`]
//! for each transfer. This crate checks ranges and rights, applies the quota, counts, and is the one
//! place where device errors become NVMe statuses.

mod background;
mod dispatch;
mod failures;
mod latency;
mod lease;
mod metadata;
mod meter;
mod namespace;
mod range_lock;
mod stats;
mod tenant;
mod transfer;
mod volume;

pub use background::{Background, Hold};
pub use forebay_qos::{Backlog, Claim, Direction, Holdings, OverCap};
pub use latency::{Histogram, Latencies};
pub use metadata::{AdminGrant, Clearing, MetadataGrant};
pub use meter::{Meter, Tally};
pub use namespace::Namespace;
pub use stats::{Counter, Stats};
pub use tenant::{Export, Tenant, TenantIo, Terms};
pub use transfer::Grant;
pub use volume::{Setting, Volume};

/// The most that one read or write command may move.
pub const MAX_TRANSFER_BYTES: usize = 1 << 20;
