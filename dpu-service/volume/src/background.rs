//! The service's own work on a volume, such as a scrub. Runs on one reactor.

use std::sync::Arc;

use forebay_qos::{Flow, Gate, Piece, SLICE_BYTES};
use forebay_reactor::Reactor;

use crate::Volume;
use crate::volume::Entered;

/// Schedules it as one more bulk tenant of the volume's pool, with a weight of 1. No tenant pays for it.
pub struct Background {
    reactor: Reactor,
    volume: Arc<Volume>,
    flow: Flow,
}

impl Background {
    pub fn new(reactor: &Reactor, volume: &Arc<Volume>) -> Self {
        let pool = volume.setting().pool;
        let member = pool.background();
        let flow = Flow::new(&Gate::new(reactor, Arc::default()), pool, member);
        Self { reactor: reactor.clone(), volume: volume.clone(), flow }
    }

    /// Waits until the pool's capacity has covered `len_bytes`. Pay without a [`Hold`], since
    /// this may take long.
    pub async fn pay(&self, len_bytes: u64) {
        for start in (0..len_bytes).step_by(SLICE_BYTES) {
            self.flow.admit((len_bytes - start).min(SLICE_BYTES as u64)).await;
        }
    }

    /// Keeps the volume's device open, if it is online and not paused.
    pub fn hold(&self) -> Option<Hold<'_>> {
        Some(Hold { background: self, entered: self.volume.port(&self.reactor)?.enter()? })
    }
}

/// Pausing or closing the volume waits until this is dropped, so keep it for a short step of the work.
pub struct Hold<'a> {
    background: &'a Background,
    entered: Entered,
}

impl Hold<'_> {
    /// Waits for leave to move up to `len_bytes`, and says how many it is for. Keep it until they have moved.
    /// Once somebody waits for the volume, the rest of the step yields to nobody.
    pub async fn piece(&self, len_bytes: usize) -> (Option<Piece<'_>>, usize) {
        let Background { reactor, flow, .. } = self.background;
        flow.note(reactor.now());
        let piece_bytes = if flow.must_slice() { len_bytes.min(SLICE_BYTES) } else { len_bytes };
        tokio::select! {
            biased;
            () = self.entered.is_awaited() => (None, len_bytes),
            piece = flow.piece(piece_bytes, true) => (Some(piece), piece_bytes),
        }
    }
}
