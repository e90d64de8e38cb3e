//! Writes to part of a block of a headerless volume. They read the rest of it first, so they run only
//! while no other service writes the volume, and our key tells a newcomer to wait. Shared by all reactors.

use std::sync::Arc;

use forebay_block::{Exclusion, WriterLock};
use forebay_nvme::writer::Activity;
use parking_lot::Mutex;

use super::RegistrationError;
use crate::initiator::lanes::Lanes;

/// After this many of the monitor's rounds without such a write, the key goes back to `Writing`.
const IDLE_ROUNDS: u32 = 20;

#[derive(Default)]
struct State {
    is_open: bool,
    in_flight: usize,
    idle_rounds: u32,
}

/// Open while the targets have our key as `ReadModifyWrite`, and no other writer has been seen.
#[derive(Default)]
pub(super) struct Gate(Mutex<State>);

impl Gate {
    fn enter(self: &Arc<Self>) -> Option<Exclusion> {
        let mut state = self.0.lock();
        if !state.is_open {
            return None;
        }
        state.in_flight += 1;
        state.idle_rounds = 0;
        Some(Exclusion::new(self.clone(), 0))
    }

    pub fn close(&self) {
        self.0.lock().is_open = false;
    }

    pub fn close_if_idle(&self) {
        let mut state = self.0.lock();
        state.idle_rounds = state.idle_rounds.saturating_add(1);
        state.is_open &= state.idle_rounds < IDLE_ROUNDS;
    }

    /// Whether such a write is under way, or may start.
    pub fn is_in_use(&self) -> bool {
        let state = self.0.lock();
        state.is_open || state.in_flight > 0
    }
}

impl WriterLock for Gate {
    fn release(&self, _: u64) {
        self.0.lock().in_flight -= 1;
    }
}

impl Lanes {
    /// The caller has just had a lane for writing.
    pub async fn exclude_other_writers(&self) -> Result<Exclusion, RegistrationError> {
        let Some(registration) = self.core.registration.get() else { return Ok(Exclusion::default()) };
        let _turn = registration.turn.lock().await;
        let Some(ours) = registration.writer() else { return Ok(Exclusion::default()) };
        if let Some(exclusion) = registration.gate.enter() {
            return Ok(exclusion);
        }
        // Whatever comes of it, the monitor changes the key back.
        registration.has_patched.notify_waiters();
        self.admit(registration, self.applicant(ours.doing(Activity::ReadModifyWrite))).await?;
        registration.gate.0.lock().is_open = true;
        Ok(registration.gate.enter().expect("it closes only in a turn"))
    }

    /// The same without a command, if the gate is open.
    pub fn enter_gate(&self) -> Option<Exclusion> {
        self.core.registration.get().map_or(Some(Exclusion::default()), |it| it.gate.enter())
    }
}
