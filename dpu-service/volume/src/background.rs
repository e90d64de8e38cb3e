//! The service's own work on a volume, such as a scrub. Runs on one reactor.

use std::sync::Arc;

use forebay_qos::{Flow, Gate, Piece, SLICE_BYTES};
use forebay_reactor::Reactor;

use crate::Volume;

/// Schedules it as one more bulk tenant of the volume's pool, with a weight of 1. No tenant pays for it.
pub struct Background {
    reactor: Reactor,
    flow: Flow,
}

impl Background {
    pub fn new(reactor: &Reactor, volume: &Volume) -> Self {
        let pool = volume.setting().pool;
        let member = pool.background();
        let flow = Flow::new(&Gate::new(reactor, Arc::default()), pool, member);
        Self { reactor: reactor.clone(), flow }
    }

    /// Waits until the pool's capacity has covered `len_bytes`. Work that holds a lock pays after it has
    /// let go, since this may take long.
    pub async fn pay(&self, len_bytes: u64) {
        for start in (0..len_bytes).step_by(SLICE_BYTES) {
            self.flow.admit((len_bytes - start).min(SLICE_BYTES as u64)).await;
        }
    }

    /// Waits for leave to move up to `len_bytes`, and says how many it is for. Keep it until they have moved.
    pub async fn piece(&self, len_bytes: usize) -> (Piece<'_>, usize) {
        self.flow.note(self.reactor.now());
        let len_bytes = if self.flow.must_slice() { len_bytes.min(SLICE_BYTES) } else { len_bytes };
        (self.flow.piece(len_bytes, true).await, len_bytes)
    }
}
