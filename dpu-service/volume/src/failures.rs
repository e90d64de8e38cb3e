//! Whether a volume's reads, or its writes, are failing. Only a failure costs anything: success shows in
//! the counters that are kept anyway. Shared by all threads.

use std::time::{Duration, Instant};

use forebay_block::{Health, IoError};
use forebay_qos::Direction;
use parking_lot::Mutex;

use crate::Volume;

/// After this many in a row a volume has failed.
const TOLERATED: u64 = 3;
/// How long a failure counts. No command of its kind may ever follow to show a repair.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Streak {
    /// How many commands of its direction had succeeded before it.
    successes: u64,
    count: u64,
    error: IoError,
    expires: Instant,
}

impl Streak {
    fn lasts(&self, successes: u64) -> bool {
        self.successes == successes && Instant::now() < self.expires
    }
}

/// Of reads and of writes, so that neither hides the other.
#[derive(Default)]
pub(crate) struct Failures(Mutex<[Option<Streak>; 2]>);

impl Failures {
    pub fn clear(&self) {
        *self.0.lock() = [None; 2];
    }
}

impl Volume {
    fn successes(&self) -> [u64; 2] {
        let stats = self.stats();
        [stats.reads, stats.writes]
    }

    #[cold]
    pub(crate) fn note_failure(&self, direction: Direction, error: IoError) {
        // Devices report these for as long as they last, which may be less than until the next command.
        // A partial write that is refused is no fault of the volume.
        if matches!(error, IoError::Unreachable | IoError::LostWrites | IoError::SharedBlock) {
            return;
        }
        let index = usize::from(direction == Direction::Write);
        let successes = self.successes()[index];
        let streak = &mut self.failures.0.lock()[index];
        let before = streak.filter(|streak| streak.lasts(successes)).map_or(0, |streak| streak.count);
        *streak = Some(Streak { successes, count: before + 1, error, expires: Instant::now() + MEMORY });
    }

    /// The worse of what its device `reports` and what its last commands show.
    pub fn health(&self, reports: Health) -> Health {
        let streaks = *self.failures.0.lock();
        let lasting =
            streaks.into_iter().zip(self.successes()).zip(["read", "write"]).filter_map(
                |((streak, successes), what)| Some((streak.filter(|it| it.lasts(successes))?, what)),
            );
        let Some((Streak { count, error, .. }, what)) = lasting.max_by_key(|(streak, _)| streak.count) else {
            return reports;
        };
        match (reports, count >= TOLERATED && error != IoError::NoSpace) {
            (failed @ Health::Failed(_), _) => failed,
            (_, true) => Health::Failed(format!("the last {count} {what}s failed: {error}")),
            (Health::Healthy, false) => Health::Degraded(format!("the last {what} failed: {error}")),
            (degraded, false) => degraded,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_that_work_do_not_hide_writes_that_fail() {
        let volume = Volume::new("v", uuid::Uuid::nil());
        let (shard, health) = (volume.stats.of_reactor(0), || volume.health(Health::Healthy));
        for failures in 1..=TOLERATED {
            volume.note_failure(Direction::Write, IoError::Remote(6));
            shard.reads.add(1);
            assert_ne!(health(), Health::Healthy);
            assert_eq!(matches!(health(), Health::Failed(_)), failures == TOLERATED);
        }
        shard.writes.add(1);
        assert_eq!(health(), Health::Healthy);
        volume.note_failure(Direction::Write, IoError::Remote(6));
        assert!(matches!(health(), Health::Degraded(_)));
    }

    #[test]
    fn unreadable_data_fails_a_volume_until_it_is_reopened_or_time_has_passed() {
        let volume = Volume::new("v", uuid::Uuid::nil());
        let age = |volume: &Volume| volume.failures.0.lock()[0].as_mut().unwrap().expires = Instant::now();
        let reopen = |volume: &Volume| volume.bring_online(forebay_backends::Ram::new(4096).unwrap());
        for forget in [age, reopen] {
            (0..TOLERATED).for_each(|_| volume.note_failure(Direction::Read, IoError::Corrupt));
            assert!(
                matches!(volume.health(Health::Healthy), Health::Failed(reason) if reason.contains("last 3"))
            );
            forget(&volume);
            assert_eq!(volume.health(Health::Healthy), Health::Healthy);
        }
    }
}
