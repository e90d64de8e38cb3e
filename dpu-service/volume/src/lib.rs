//! Tenants and their volumes, as front ends see them.
//!
//! The control plane owns [`Tenant`]s and [`Volume`]s, which all threads share. A front end asks a
//! tenant for its [`TenantIo`] on the current reactor, finds a [`Namespace`] there, and gets a [`Grant`]
//! for each transfer. This crate checks ranges and rights, applies the quota, counts, and is the one
//! place where device errors become NVMe statuses. It also keeps what front ends share across restarts: each
//! volume's count of losses, and its reservations.

mod archive;
mod background;
mod dispatch;
mod failures;
mod host_writes;
mod latency;
mod lease;
mod losses;
mod metadata;
mod meter;
mod namespace;
mod range_lock;
mod record;
mod reservation;
mod reserved;
mod stats;
mod tenant;
mod transfer;
mod unflushed;
mod volume;

pub use archive::{Archive, ArchiveOp};
pub use background::{Background, Hold};
pub use forebay_qos::{Backlog, Claim, Direction, Holdings, OverCap};
pub use host_writes::{HostWrites, host_name};
pub use latency::{Histogram, Latencies};
pub use losses::{Cache, CacheProbe, local_cache};
pub use metadata::{AdminGrant, Clearing, FlushError, MetadataGrant};
pub use meter::{Meter, Tally};
pub use namespace::Namespace;
pub use record::RecordError;
pub use reservation::{HostId, Notices, Reservation};
pub use stats::{Counter, Stats};
pub use tenant::{Export, Tenant, TenantIo, Terms};
pub use transfer::Grant;
pub use unflushed::{Coverage, Unflushed};
pub use volume::{Setting, Volume};

/// The most that one read or write command may move.
// limit: volume.transfer-bytes
pub const MAX_TRANSFER_BYTES: usize = 1 << 20;
