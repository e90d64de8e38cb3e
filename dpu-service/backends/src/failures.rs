//! A back end's failed I/Os, and the health that follows from them. All reactors share it.

use std::fmt::Display;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use forebay_block::{Health, IoError};
use parking_lot::Mutex;

/// After this many failures in a row the back end reports that it has failed.
const TOLERATED: u32 = 3;

/// Every access is relaxed: the counts guard no memory.
#[derive(Default)]
pub(crate) struct Failures {
    total: AtomicU64,
    in_a_row: AtomicU32,
    last: Mutex<Option<IoError>>,
}

impl Failures {
    pub fn note(&self, result: Result<(), IoError>) -> Result<(), IoError> {
        match result {
            Ok(()) if self.in_a_row.load(Ordering::Relaxed) == 0 => {}
            Ok(()) => self.in_a_row.store(0, Ordering::Relaxed),
            Err(error) => {
                *self.last.lock() = Some(error);
                self.total.fetch_add(1, Ordering::Relaxed);
                self.in_a_row.fetch_add(1, Ordering::Relaxed);
            }
        }
        result
    }

    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    pub fn health(&self, name: impl Display) -> Health {
        match (*self.last.lock(), self.in_a_row.load(Ordering::Relaxed)) {
            (None, _) | (_, 0) => Health::Healthy,
            (Some(IoError::NoSpace), _) => Health::Degraded(format!("there is no space left for {name}")),
            (Some(error), ..TOLERATED) => Health::Degraded(format!("I/O to {name} failed: {error}")),
            (Some(error), count) => {
                Health::Failed(format!("the last {count} I/Os to {name} failed: {error}"))
            }
        }
    }
}
