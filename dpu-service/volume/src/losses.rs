//! Counts the times that a volume may have lost acknowledged writes: at a flush, at its close, and at its
//! opening after a crash. Shared by all threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Device, IoError};
use forebay_reactor::Reactor;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::record::{IfUnsaved, Saved, Turn};
use crate::volume::Entered;
use crate::{Archive, HostWrites, RecordError, Volume};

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
pub(crate) struct Losses {
    /// Flushes take turns, so that none succeeds between another's failure and the count's rise.
    last_flush: tokio::sync::Mutex<Option<Flush>>,
    /// Sequentially consistent: a flush covers the writes of each caller that saw a lower number.
    flushes_started: AtomicU64,
    back_end: Mutex<BackEnd>,
    /// Sequentially consistent: it is cleared before a new device gets a write.
    is_closed: AtomicBool,
}

struct Flush {
    number: u64,
    result: Result<(), IoError>,
}

#[derive(Default)]
struct BackEnd {
    probe: Option<CacheProbe>,
    /// The cache, and the device's own count, as of the last time that all losses had been counted.
    cache: Cache,
    loss_count: u64,
    /// Whether `cache` holds writes of an earlier opening, of which the device knows nothing.
    has_inherited: bool,
}

impl Losses {
    /// Call it before `device` gets any write.
    pub fn follow(&self, device: &dyn Device) {
        self.is_closed.store(false, Ordering::SeqCst);
        let mut back_end = self.back_end.lock();
        // Otherwise it has been followed since the record was opened.
        if back_end.probe.is_none() {
            back_end.loss_count = device.loss_count();
        }
    }

    /// Call it after a flush. Says whether the cache has changed under the writes that were inherited.
    fn has_lost_inherited(&self) -> bool {
        let mut back_end = self.back_end.lock();
        std::mem::take(&mut back_end.has_inherited)
            && back_end.probe.as_ref().is_none_or(|probe| probe() != back_end.cache)
    }

    /// Whether the device's own count has moved since the last call.
    fn has_device_lost(&self, loss_count: u64) -> bool {
        std::mem::replace(&mut self.back_end.lock().loss_count, loss_count) != loss_count
    }
}

impl Volume {
    /// How often the volume may have lost writes that it had acknowledged.
    #[inline]
    pub fn losses(&self) -> u64 {
        self.record.losses()
    }

    /// Changes with [`Self::losses`], and after each crash that left unflushed writes.
    pub fn cache_epoch(&self) -> u64 {
        self.record.read(|saved| saved.cache_epoch)
    }

    /// Whether its record outlives the service, as its data then does.
    #[inline]
    pub fn has_record(&self) -> bool {
        self.record.is_archived()
    }

    /// `host` names a host as the same writer after a restart.
    pub fn host_writes(&self, host: &str) -> Arc<HostWrites> {
        self.record.hosts.get(host)
    }

    /// Loads the volume's record, and counts a loss if its last opening left unflushed writes that may be gone.
    /// Says whether it left any. Call it before each [`Self::bring_online`] or [`Self::resume`] with a device
    /// whose data outlives the service, and close that device with [`Self::close_device`].
    pub async fn open_record(
        &self,
        archive: &Arc<dyn Archive>,
        device: &dyn Device,
        probe: CacheProbe,
    ) -> Result<bool, RecordError> {
        let turn = self.record.turn().await;
        turn.load(archive).await?;
        let mut next = turn.draft();
        let is_same_boot = std::mem::replace(&mut next.boot, archive.boot()) == archive.boot();
        if !is_same_boot {
            next.reservations.retain(|_, reservation| reservation.persists);
        }
        let loss_count = device.loss_count();
        let cache = probe();
        *self.losses.back_end.lock() =
            BackEnd { probe: Some(probe), cache, loss_count, has_inherited: false };
        let Some(before) = next.cache else {
            self.commit(&turn, next).await;
            return Ok(false);
        };
        let is_intact = match before {
            Cache::Absent => true,
            // A read-only device cannot flush them.
            _ if device.geometry().read_only || before != cache => false,
            Cache::Local => is_same_boot,
            Cache::Epoch(_) => true,
            Cache::Unknown => false,
        };
        if is_intact {
            self.losses.back_end.lock().has_inherited = before != Cache::Absent;
            next.advance_epoch();
            next.cache = Some(cache);
        } else {
            tracing::warn!(
                volume = self.name(),
                "unflushed writes may have been lost while the service was down; their writers' next flush fails"
            );
            next.count_loss();
            next.cache = None;
        }
        self.commit(&turn, next).await;
        Ok(true)
    }

    /// Counts a loss, and fails the next flush of each of `hosts`. Call it after [`Self::open_record`] if the volume
    /// is taken from another service, which alone knew what they had not flushed.
    pub async fn presume_loss(&self, hosts: impl IntoIterator<Item = String>) {
        if self.losses.back_end.lock().cache == Cache::Absent {
            return;
        }
        let turn = self.record.turn().await;
        let mut next = turn.draft();
        for host in hosts {
            self.record.hosts.get(&host).unflushed.note(next.losses);
        }
        next.count_loss();
        self.commit(&turn, next).await;
    }

    /// Closes the device that [`Self::take_offline`] or [`Self::pause`] gave, and counts a failure as a loss.
    pub async fn close_device(&self, reactor: &Reactor, device: Arc<dyn Device>) -> Result<(), IoError> {
        let result = device.clone().close(reactor).await;
        let has_lost = self.losses.has_device_lost(device.loss_count());
        let is_loss = self.losses.has_lost_inherited() || has_lost || result.is_err();
        let turn = self.record.turn().await;
        self.losses.back_end.lock().probe = None;
        let mut next = turn.draft();
        if is_loss {
            next.count_loss();
        } else {
            self.record.hosts.clear_durable(next.losses);
        }
        next.cache = None;
        self.commit(&turn, next).await;
        self.losses.is_closed.store(true, Ordering::SeqCst);
        result
    }

    /// Whether [`Self::close_device`] has flushed every write so far, or has counted a loss.
    pub fn is_closed(&self) -> bool {
        self.losses.is_closed.load(Ordering::SeqCst)
    }

    /// Drops idle hosts from the record, so that a crash fails no flush of theirs. Call it every few seconds.
    pub async fn review_hosts(&self) {
        if self.record.hosts.is_empty() {
            return;
        }
        let turn = self.record.turn().await;
        self.record.hosts.review();
        self.commit(&turn, turn.draft()).await;
    }

    /// Saves that there are unflushed writes, and whose. Says whether that worked.
    pub(crate) async fn record_writes(&self) -> bool {
        let turn = self.record.turn().await;
        let mut next = turn.draft();
        next.cache = Some(self.losses.back_end.lock().cache);
        self.commit(&turn, next).await
    }

    /// Flushes the device, or shares a flush that starts after the call. Any loss has been counted on return.
    pub(crate) async fn flush(&self, entered: &Entered) -> Result<(), IoError> {
        let Losses { last_flush, flushes_started, back_end, .. } = &self.losses;
        let too_early = flushes_started.load(Ordering::SeqCst);
        let mut last = last_flush.lock().await;
        if let Some(shared) = last.as_ref().filter(|flush| flush.number > too_early) {
            return shared.result;
        }
        let number = flushes_started.fetch_add(1, Ordering::SeqCst) + 1;
        let probe = back_end.lock().probe.clone();
        let cache = probe.map(|probe| probe()).unwrap_or_default();
        let result = entered.channel.flush().await;
        // A device that cannot be reached still knows what it owes.
        if result != Err(IoError::Unreachable) {
            let has_lost = entered.loss_count().is_some_and(|count| self.losses.has_device_lost(count));
            let is_loss = self.losses.has_lost_inherited() || has_lost || result.is_err();
            if is_loss || cache != back_end.lock().cache {
                Box::pin(self.record_flush(cache, is_loss)).await;
            }
        }
        *last = Some(Flush { number, result });
        result
    }

    async fn record_flush(&self, cache: Cache, is_loss: bool) {
        let turn = self.record.turn().await;
        self.losses.back_end.lock().cache = cache;
        let mut next = turn.draft();
        next.cache = next.cache.and(Some(cache));
        if is_loss {
            next.count_loss();
        }
        self.commit(&turn, next).await;
    }

    /// Says whether the archive has it.
    async fn commit(&self, turn: &Turn<'_>, next: Saved) -> bool {
        let result = turn.commit(next, IfUnsaved::Keep).await;
        self.note_save(&result);
        result.is_ok()
    }

    /// Logs the first of a run of failures.
    pub(crate) fn note_save(&self, result: &io::Result<()>) {
        // Relaxed: saves take turns.
        let was_failing = self.cannot_save.swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (result, was_failing) {
            tracing::error!(
                volume = self.name(),
                "its record cannot be saved, so each write is flushed and reservations cannot change: {error}"
            );
        }
    }
}
