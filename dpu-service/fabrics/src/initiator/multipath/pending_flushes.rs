//! Remembers that the next flush must reach every controller. Shared by all reactors.

use std::sync::atomic::{AtomicU64, Ordering};

/// Counts events after which every controller must be flushed, whether or not it has been written through.
pub(crate) struct PendingFlushes {
    pub count: AtomicU64,
    /// The least count for which such a flush is owed.
    owed_from: AtomicU64,
}

impl PendingFlushes {
    pub fn new(is_owed: bool) -> Self {
        Self { count: 0.into(), owed_from: u64::from(!is_owed).into() }
    }

    pub fn add(&self) {
        self.count.fetch_add(1, Ordering::SeqCst);
    }

    /// The count, if such a flush is owed.
    pub fn owed(&self) -> Option<u64> {
        let count = self.count.load(Ordering::SeqCst);
        (count >= self.owed_from.load(Ordering::SeqCst)).then_some(count)
    }

    /// Records such a flush that began when [`Self::owed`] gave `owed`.
    pub fn note_done(&self, owed: Option<u64>) {
        self.owed_from.fetch_max(owed.map_or(0, |count| count + 1), Ordering::SeqCst);
    }
}
