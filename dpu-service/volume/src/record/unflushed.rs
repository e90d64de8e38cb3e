//! One writer's memory of what it has written to one volume and not flushed. Shared by all reactors.
//!
//! A write is known by the volume's count of losses when it began. It may have been lost if the count has
//! moved since.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

const NONE: u64 = u64::MAX;

pub struct Unflushed {
    /// The least count of the writes since the last flush began. Sequentially consistent: a save of the
    /// volume's record sees a write here, or that write sees that the record no longer covers it.
    fresh: AtomicU64,
    covered: Mutex<Covered>,
}

#[derive(Default)]
struct Covered {
    last_flush: u64,
    /// The writes that flushes have begun to cover: for each count, the first flush that covers all which have it.
    batches: BTreeMap<u64, u64>,
}

/// What one flush answers for.
pub struct Coverage {
    /// Itself, which is the last, and the earlier flushes whose writes it takes over.
    pub flushes: RangeInclusive<u64>,
    /// The least count of those writes, if there are any.
    pub oldest: Option<u64>,
}

impl Default for Unflushed {
    fn default() -> Self {
        Self { fresh: AtomicU64::new(NONE), covered: Mutex::default() }
    }
}

impl Unflushed {
    /// Notes a write that the device has completed. Only the first after a flush changes shared memory.
    #[inline]
    pub fn note(&self, losses: u64) {
        if self.fresh.load(Ordering::SeqCst) > losses {
            self.fresh.fetch_min(losses, Ordering::SeqCst);
        }
    }

    /// The least count of all that has not been cleared.
    pub fn oldest(&self) -> Option<u64> {
        let covered = self.covered.lock();
        let counts = covered.batches.keys().copied();
        counts.chain([self.fresh.load(Ordering::SeqCst)]).min().filter(|losses| *losses != NONE)
    }

    /// Flushes are numbered from 1. `reported` is one whose failure this flush need not repeat, or 0.
    pub fn start_flush(&self, reported: u64) -> Coverage {
        let mut covered = self.covered.lock();
        covered.last_flush += 1;
        let flush = covered.last_flush;
        let losses = self.fresh.swap(NONE, Ordering::SeqCst);
        if losses != NONE {
            covered.batches.insert(losses, flush);
        }
        let unreported = covered.batches.iter().filter(|(_, first)| **first > reported);
        Coverage { flushes: reported + 1..=flush, oldest: unreported.map(|(losses, _)| *losses).min() }
    }

    /// Forgets the writes of these flushes: they are durable, or the writer has heard that they may not be.
    pub fn clear(&self, flushes: RangeInclusive<u64>) {
        self.covered.lock().batches.retain(|_, first| !flushes.contains(first));
    }

    pub(crate) fn last_flush(&self) -> u64 {
        self.covered.lock().last_flush
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_answers_for_the_writes_of_one_that_has_not_ended() {
        let unflushed = Unflushed::default();
        unflushed.note(4);
        let first = unflushed.start_flush(0);
        assert_eq!(unflushed.start_flush(0).oldest, Some(4));
        unflushed.note(4);
        let third = unflushed.start_flush(0);
        unflushed.clear(first.flushes);
        assert_eq!(unflushed.oldest(), Some(4), "the second write is not covered by the first flush");
        unflushed.clear(third.flushes);
        assert_eq!(unflushed.oldest(), None);
    }

    #[test]
    fn a_reported_loss_is_kept_through_later_flushes_until_it_is_cleared() {
        let unflushed = Unflushed::default();
        unflushed.note(0);
        let reported = *unflushed.start_flush(0).flushes.end();
        unflushed.note(1);
        let next = unflushed.start_flush(reported);
        assert_eq!(next.oldest, Some(1));
        unflushed.clear(next.flushes);
        assert_eq!(unflushed.start_flush(0).oldest, Some(0));
        unflushed.clear(1..=reported);
        assert_eq!(unflushed.oldest(), None);
    }
}
