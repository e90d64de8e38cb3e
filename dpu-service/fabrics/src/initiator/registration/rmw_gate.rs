//! Read-modify-write of a block of a headerless volume. It runs only while no other service writes the
//! volume, and our key tells a newcomer to wait. Shared by all reactors.

use std::sync::Arc;

use forebay_block::{Exclusion, WriterLock};
use parking_lot::Mutex;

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
pub(crate) struct RmwGate(Mutex<State>);

impl RmwGate {
    pub fn enter(self: &Arc<Self>) -> Option<Exclusion> {
        let mut state = self.0.lock();
        if !state.is_open {
            return None;
        }
        state.in_flight += 1;
        state.idle_rounds = 0;
        Some(Exclusion::new(self.clone(), 0))
    }

    pub fn open(&self) {
        self.0.lock().is_open = true;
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

impl WriterLock for RmwGate {
    fn release(&self, _: u64) {
        self.0.lock().in_flight -= 1;
    }
}
