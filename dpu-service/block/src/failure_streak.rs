//! Counts the I/Os that have failed in a row, from which back ends and volumes derive their health.
//!
//! All reactors share a streak. A success only reads it, unless it ends the streak.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::IoError;

/// After this many failures in a row, what they happened to has failed.
const FATAL_COUNT: u64 = 3;

/// The failures since the last success.
#[derive(Clone, Copy)]
pub struct Failures {
    pub count: u64,
    pub last_error: IoError,
}

impl Failures {
    /// Whether they mean failed and not just degraded. A full disk still serves reads and overwrites.
    pub fn are_fatal(self) -> bool {
        self.count >= FATAL_COUNT && self.last_error != IoError::NoSpace
    }
}

/// By default, only a success ends a streak. The counts guard no memory, so every access is relaxed.
#[derive(Default)]
pub struct FailureStreak {
    lifetime: Option<Duration>,
    count: AtomicU64,
    total: AtomicU64,
    last: Mutex<Option<(IoError, Instant)>>,
}

impl FailureStreak {
    /// A streak that also ends `lifetime` after its last failure, since no I/O may follow to show a repair.
    pub fn expiring_after(lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), ..Self::default() }
    }

    /// Counts the result of an I/O, and passes it on.
    #[inline]
    pub fn note(&self, result: Result<(), IoError>) -> Result<(), IoError> {
        match result {
            Ok(()) => self.end(),
            Err(error) => self.extend(error),
        }
        result
    }

    #[inline]
    pub fn end(&self) {
        if self.count.load(Ordering::Relaxed) != 0 {
            self.count.store(0, Ordering::Relaxed);
        }
    }

    #[cold]
    fn extend(&self, error: IoError) {
        let mut last = self.last.lock();
        if last.is_some_and(|(_, at)| self.has_expired(at)) {
            self.end();
        }
        *last = Some((error, Instant::now()));
        self.count.fetch_add(1, Ordering::Relaxed);
        self.total.fetch_add(1, Ordering::Relaxed);
    }

    fn has_expired(&self, failed_at: Instant) -> bool {
        self.lifetime.is_some_and(|lifetime| failed_at.elapsed() >= lifetime)
    }

    pub fn current(&self) -> Option<Failures> {
        let (last_error, at) = (*self.last.lock())?;
        let count = self.count.load(Ordering::Relaxed);
        (count > 0 && !self.has_expired(at)).then_some(Failures { count, last_error })
    }

    /// The failures of all streaks so far.
    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(streak: &FailureStreak, error: IoError) -> Option<bool> {
        assert_eq!(streak.note(Err(error)), Err(error));
        streak.current().map(Failures::are_fatal)
    }

    #[test]
    fn the_third_failure_in_a_row_is_fatal_unless_it_is_for_lack_of_space() {
        let streak = FailureStreak::default();
        assert_eq!([IoError::Corrupt; 3].map(|error| fail(&streak, error)), [false, false, true].map(Some));
        assert_eq!(fail(&streak, IoError::NoSpace), Some(false));
        streak.note(Ok(())).unwrap();
        assert!(streak.current().is_none());
        assert_eq!(fail(&streak, IoError::Corrupt), Some(false));
        assert_eq!(streak.total(), 5);
    }

    #[test]
    fn a_streak_ends_with_its_lifetime() {
        assert_eq!(fail(&FailureStreak::expiring_after(Duration::ZERO), IoError::Corrupt), None);
        assert_eq!(fail(&FailureStreak::expiring_after(Duration::MAX), IoError::Corrupt), Some(false));
    }
}
