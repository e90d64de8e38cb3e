//! The writer epoch: a random fencing token that each open for writing stores in the header. All reactors share it.
//!
//! A writer that finds another epoch there has been replaced. To spare a read for each write, it trusts a check
//! for [`TRUSTED_FOR`], like a lease.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_reactor::Instant;

/// A writer reads the header again when it last did so this long ago, or the back end has reconnected.
pub const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The atomics only spare a read of the header, so their accesses are relaxed.
#[derive(Default)]
pub struct WriterEpoch {
    /// A copy of the header's, for checks that run while the header is locked.
    pub ours: [u8; 8],
    /// The one that our erasure puts in the header.
    pub erased: OnceLock<[u8; 8]>,
    /// Those who wait share one check.
    pub checking: tokio::sync::Mutex<()>,
    trusted_until_nanos: AtomicU64,
    /// The back end's loss count at the last check.
    losses: AtomicU64,
}

impl WriterEpoch {
    pub fn new(ours: [u8; 8]) -> Self {
        Self { ours, ..Self::default() }
    }

    pub fn is_ours(&self, epoch: [u8; 8]) -> bool {
        epoch == self.ours || self.erased.get() == Some(&epoch)
    }

    pub fn is_trusted(&self, now: Instant, losses: u64) -> bool {
        now.as_nanos() < self.trusted_until_nanos.load(Ordering::Relaxed)
            && losses == self.losses.load(Ordering::Relaxed)
    }

    /// Records a check that has succeeded, with the time and the loss count from before it started.
    pub fn renew(&self, started: Instant, losses: u64) {
        self.trusted_until_nanos.store((started + TRUSTED_FOR).as_nanos(), Ordering::Relaxed);
        self.losses.store(losses, Ordering::Relaxed);
    }
}
