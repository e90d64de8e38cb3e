//! Clients get a miss for whatever goes wrong with the node. This keeps it for the operator. Any thread may use it.

use std::sync::atomic::{AtomicU64, Ordering};

use forebay_reactor::{RateLimit, Reactor};
use parking_lot::Mutex;

/// Relaxed: its counters guard nothing.
#[derive(Default)]
pub(crate) struct Faults {
    failed_commands: AtomicU64,
    damaged_values: AtomicU64,
    /// The last failure's cause, and whether a heartbeat has succeeded since.
    last: Mutex<Option<(String, bool)>>,
    log: RateLimit,
}

impl Faults {
    pub fn note_failure(&self, cause: String) {
        self.failed_commands.fetch_add(1, Ordering::Relaxed);
        *self.last.lock() = Some((cause, false));
    }

    pub fn note_damage(&self, reactor: &Reactor) {
        let count = self.damaged_values.fetch_add(1, Ordering::Relaxed) + 1;
        if self.log.allows(reactor.now()) {
            tracing::warn!(
                count,
                "a shared cache's storage node has given a value that is damaged or forged"
            );
        }
    }

    /// A failure is forgotten once a whole interval between heartbeats has had none.
    pub fn note_heartbeat(&self) {
        self.last.lock().take_if(|(_, has_aged)| std::mem::replace(has_aged, true));
    }

    pub fn cause(&self) -> Option<String> {
        self.last.lock().as_ref().map(|(cause, _)| cause.clone())
    }

    pub fn counters(&self) -> [(&'static str, u64); 2] {
        [("failed_commands", &self.failed_commands), ("damaged_values", &self.damaged_values)]
            .map(|(name, counter)| (name, counter.load(Ordering::Relaxed)))
    }
}
