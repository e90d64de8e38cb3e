//! Follows a back end's volatile write cache, to tell whether it has lost writes. Shared by all threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Device, IoError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Where a back end keeps writes until they are flushed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cache {
    /// In this machine, until it stops.
    Local,
    /// Nowhere: they are durable when they complete.
    Absent,
    /// Somewhere that has lost none for as long as it shows this number.
    Epoch(u64),
    /// Somewhere that may lose them unseen.
    #[default]
    Unknown,
}

/// Asks an open back end about its cache.
pub type CacheProbe = Arc<dyn Fn() -> Cache + Send + Sync>;

/// The probe of a back end of this machine, whose own count was `loss_count` when this process opened it.
pub fn local_cache(back_end: &Arc<dyn Device>, loss_count: u64) -> CacheProbe {
    let back_end = Arc::downgrade(back_end);
    Arc::new(move || match back_end.upgrade().is_some_and(|it| it.loss_count() == loss_count) {
        true => Cache::Local,
        false => Cache::Unknown,
    })
}

#[derive(Default)]
pub(crate) struct CacheTracker {
    /// The number and result of the last flush. Flushes take turns, so that none succeeds between another's
    /// failure and the count's rise.
    last_flush: tokio::sync::Mutex<Option<(u64, Result<(), IoError>)>>,
    /// Sequentially consistent: a flush covers the writes of each caller that saw a lower number.
    flushes_started: AtomicU64,
    pub back_end: Mutex<BackEnd>,
    /// Sequentially consistent: it is cleared before a new device gets a write.
    pub is_closed: AtomicBool,
}

#[derive(Default)]
pub(crate) struct BackEnd {
    pub probe: Option<CacheProbe>,
    /// The cache, and the device's own count, as of the last time that all losses had been counted.
    pub cache: Cache,
    pub loss_count: u64,
    /// Whether `cache` holds writes of an earlier opening, of which the device knows nothing.
    pub has_inherited: bool,
}

impl CacheTracker {
    /// Call it before `device` gets any write.
    pub fn follow(&self, device: &dyn Device) {
        self.is_closed.store(false, Ordering::SeqCst);
        let mut back_end = self.back_end.lock();
        // Otherwise it has been followed since the record was opened.
        if back_end.probe.is_none() {
            back_end.loss_count = device.loss_count();
        }
    }

    /// Call it after a flush, with the device's own count. Says whether that has moved since the last call, or the
    /// cache has changed under the writes that were inherited.
    pub fn has_lost(&self, loss_count: Option<u64>) -> bool {
        let mut back_end = self.back_end.lock();
        let has_moved =
            loss_count.is_some_and(|count| std::mem::replace(&mut back_end.loss_count, count) != count);
        let has_inherited = std::mem::take(&mut back_end.has_inherited);
        has_moved || (has_inherited && back_end.probe.as_ref().is_none_or(|probe| probe() != back_end.cache))
    }

    /// Runs `flush`, unless another caller's starts after this call. Then they share its result, as in a group commit.
    pub async fn share_flush(&self, flush: impl AsyncFnOnce() -> Result<(), IoError>) -> Result<(), IoError> {
        let too_early = self.flushes_started.load(Ordering::SeqCst);
        let mut last = self.last_flush.lock().await;
        if let Some((_, result)) = last.filter(|(number, _)| *number > too_early) {
            return result;
        }
        let number = self.flushes_started.fetch_add(1, Ordering::SeqCst) + 1;
        let result = flush().await;
        *last = Some((number, result));
        result
    }
}
