//! How a back end's failed I/Os show in its health.

use std::fmt::Display;

use forebay_block::{FailureStreak, Failures, Health, IoError};

pub(crate) fn health_of(name: impl Display, streak: &FailureStreak) -> Health {
    let Some(failures @ Failures { count, last_error }) = streak.current() else { return Health::Healthy };
    if failures.are_fatal() {
        Health::Failed(format!("the last {count} I/Os to {name} failed: {last_error}"))
    } else if last_error == IoError::NoSpace {
        Health::Degraded(format!("there is no space left for {name}"))
    } else {
        Health::Degraded(format!("I/O to {name} failed: {last_error}"))
    }
}
