//! Whether a volume's reads, or its writes, are failing. Shared by all threads.

use std::time::Duration;

use forebay_block::{FailureStreak, Health, IoError};
use forebay_qos::Direction;

/// How long a failure counts. No command of its kind may ever follow to show a repair.
const LIFETIME: Duration = Duration::from_secs(600);

/// A streak for reads and one for writes, so that neither hides the other.
pub(crate) struct Failures([FailureStreak; 2]);

impl Default for Failures {
    fn default() -> Self {
        Self(std::array::from_fn(|_| FailureStreak::expiring_after(LIFETIME)))
    }
}

impl Failures {
    pub fn clear(&self) {
        self.0.iter().for_each(FailureStreak::end);
    }

    #[inline]
    pub fn note_success(&self, direction: Direction) {
        self.0[direction as usize].end();
    }

    pub fn note_failure(&self, direction: Direction, error: IoError) {
        // Devices report the first two for as long as they last, which may be less than until the next command.
        // A partial write that is refused is no fault of the volume.
        if !matches!(error, IoError::Unreachable | IoError::LostWrites | IoError::SharedBlock) {
            let _ = self.0[direction as usize].note(Err(error));
        }
    }

    pub fn health(&self, reports: Health) -> Health {
        let streaks = self.0.iter().zip(["read", "write"]);
        let current = streaks.filter_map(|(streak, what)| Some((streak.current()?, what)));
        let Some((failures, what)) = current.max_by_key(|(failures, _)| failures.count) else {
            return reports;
        };
        let error = failures.last_error;
        match (reports, failures.are_fatal()) {
            (failed @ Health::Failed(_), _) => failed,
            (_, true) => Health::Failed(format!("the last {} {what}s failed: {error}", failures.count)),
            (Health::Healthy, false) => Health::Degraded(format!("the last {what} failed: {error}")),
            (degraded, false) => degraded,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Volume;

    #[test]
    fn reads_that_work_do_not_hide_writes_that_fail() {
        let failures = Failures::default();
        let health = || failures.health(Health::Healthy);
        for count in 1..=3 {
            failures.note_failure(Direction::Write, IoError::Remote(6));
            failures.note_success(Direction::Read);
            assert_ne!(health(), Health::Healthy);
            assert_eq!(matches!(health(), Health::Failed(_)), count == 3);
        }
        failures.note_success(Direction::Write);
        assert_eq!(health(), Health::Healthy);
        failures.note_failure(Direction::Write, IoError::Remote(6));
        assert!(matches!(health(), Health::Degraded(_)));
    }

    #[test]
    fn unreadable_data_fails_a_volume_until_it_is_reopened() {
        let volume = Volume::new("v", uuid::Uuid::nil());
        for _ in 0..3 {
            volume.failures.note_failure(Direction::Read, IoError::Corrupt);
        }
        assert!(
            matches!(volume.health(Health::Healthy), Health::Failed(reason) if reason.contains("last 3"))
        );
        volume.bring_online(forebay_backends::Ram::new(4096).unwrap());
        assert_eq!(volume.health(Health::Healthy), Health::Healthy);
    }
}
