//! The service's own work on a volume, such as a scrub. Runs on one reactor.

use std::sync::Arc;

use forebay_qos::{CHUNK_BYTES, Flow, Throttled, WindowPermit};
use forebay_reactor::Reactor;

use crate::volume::local_channel::ChannelGuard;
use crate::volume::shared::Volume;

/// Schedules it as one more bulk tenant of the volume's pool, with a weight of 1. No tenant pays for it.
pub struct Background {
    reactor: Reactor,
    volume: Arc<Volume>,
    flow: Flow,
}

impl Background {
    pub fn new(reactor: &Reactor, volume: &Arc<Volume>) -> Self {
        let pool = volume.setting().pool;
        let member = pool.background;
        let flow = Flow::new(reactor, pool, member, &Throttled::default());
        Self { reactor: reactor.clone(), volume: volume.clone(), flow }
    }

    /// Waits until the pool's capacity has covered `len_bytes`. Pay without a [`BackgroundStep`], since
    /// this may take long.
    pub async fn pay(&self, len_bytes: u64) {
        for start in (0..len_bytes).step_by(CHUNK_BYTES) {
            self.flow.admit((len_bytes - start).min(CHUNK_BYTES as u64)).await;
        }
    }

    /// Keeps the volume's device open, if it is online and not paused.
    pub fn hold(&self) -> Option<BackgroundStep<'_>> {
        Some(BackgroundStep { background: self, guard: self.volume.local_channel(&self.reactor)?.enter()? })
    }
}

/// Pausing or closing the volume waits until this is dropped, so keep it for a short step of the work.
pub struct BackgroundStep<'a> {
    background: &'a Background,
    guard: ChannelGuard,
}

impl BackgroundStep<'_> {
    /// Waits for a permit to move up to `len_bytes`, and says how many it is for. Keep it until they have moved.
    /// Once somebody waits for the volume, the rest of the step yields to nobody.
    pub async fn chunk(&self, len_bytes: usize) -> (Option<WindowPermit<'_>>, usize) {
        let Background { reactor, flow, .. } = self.background;
        flow.announce(reactor.now());
        let chunk_bytes = if flow.must_chunk() { len_bytes.min(CHUNK_BYTES) } else { len_bytes };
        tokio::select! {
            biased;
            () = self.guard.until_awaited() => (None, len_bytes),
            permit = flow.chunk(chunk_bytes, true) => (Some(permit), chunk_bytes),
        }
    }
}
