//! One device's use of one controller, as all reactors see it: whether it goes on, and whether the controller holds
//! writes of the device that are not flushed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use forebay_nvme::log::AnaState;
use forebay_nvme::nvm::EARLIER_LOSS;
use forebay_nvme::{Command, Opcode, Status};
use forebay_volume::{Cache, Meter};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::namespace::CommandLimits;
use super::shared::{Controller, once_set};
use crate::initiator::error::PathError;
use crate::transport::{Lost, Response};

pub(crate) struct Association {
    pub controller: Arc<Controller>,
    pub nsid: u32,
    pub limits: CommandLimits,
    /// Its path's.
    pub meter: Arc<Meter>,
    /// Asks the path's task to look at the namespace and its ANA state again.
    pub refresh_wanted: Notify,
    pub cache: Mutex<Cache>,
    /// Whether the fencing of its controller has been counted. Relaxed: it is a statistic.
    pub has_counted_fencing: AtomicBool,
    ana_state: AtomicU8,
    has_ended: AtomicBool,
    cause: watch::Sender<Option<PathError>>,
    /// Each flush starts a new epoch. A write marks the epoch in which it completed.
    epoch: AtomicU64,
    written_epoch: AtomicU64,
    flushed_epoch: AtomicU64,
}

// The epochs and `has_ended` are sequentially consistent: `end` sees a write's mark, or that write sees
// the end.
impl Association {
    pub fn new(
        controller: Arc<Controller>,
        nsid: u32,
        limits: CommandLimits,
        meter: Arc<Meter>,
        ana_state: AnaState,
    ) -> Arc<Self> {
        Arc::new(Self {
            controller,
            nsid,
            limits,
            has_counted_fencing: false.into(),
            meter,
            refresh_wanted: Notify::new(),
            cache: Mutex::default(),
            ana_state: ana_state.0.into(),
            has_ended: false.into(),
            cause: watch::Sender::new(None),
            epoch: 1.into(),
            written_epoch: 0.into(),
            flushed_epoch: 0.into(),
        })
    }

    pub fn ana_state(&self) -> AnaState {
        AnaState(self.ana_state.load(Ordering::Relaxed))
    }

    /// Says whether that is a change.
    pub fn set_ana_state(&self, state: AnaState) -> bool {
        self.ana_state.swap(state.0, Ordering::Relaxed) != state.0
    }

    /// After its controller's end this is true at once, though [`Self::ended`] may have yet to return.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst) || self.controller.has_ended()
    }

    /// Whether it has ended while its controller goes on, which may mean that the NSID names another namespace.
    pub fn is_detached(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst) && !self.controller.has_ended()
    }

    pub fn is_usable(&self) -> bool {
        !self.has_ended() && self.ana_state().is_accessible()
    }

    /// Stops using the controller. If that has unflushed writes, `note_loss` has run before anyone learns the
    /// cause.
    pub fn end(&self, cause: PathError, note_loss: impl FnOnce()) {
        self.stop(note_loss);
        let cause = self.controller.cause().unwrap_or(cause);
        self.cause.send_if_modified(|known| known.is_none() && known.replace(cause).is_none());
    }

    /// The first half of [`Self::end`], which wakes nobody.
    pub fn stop(&self, note_loss: impl FnOnce()) {
        // Under the lock of `cause`, so that a second caller waits until the first has counted.
        self.cause.send_if_modified(|_| {
            if !self.has_ended.swap(true, Ordering::SeqCst) && self.is_dirty() {
                note_loss();
            }
            false
        });
    }

    /// Ends the controller whose queue has closed under a command, unless we had given the command up.
    #[cold]
    pub fn note_lost_command(&self, lost: &Lost) {
        if !self.has_ended() {
            self.controller.end(lost.cause.clone().into());
        }
    }

    /// Waits for the end, and gives its cause.
    pub async fn ended(&self) -> PathError {
        once_set(&self.cause).await
    }

    /// Records a write that now lies in the controller's cache. If the controller has ended meanwhile,
    /// nobody will flush it, and it must be sent again.
    #[must_use]
    pub fn note_write(&self) -> bool {
        if !self.limits.has_cache {
            return true;
        }
        let epoch = self.epoch.load(Ordering::SeqCst);
        if self.written_epoch.load(Ordering::SeqCst) < epoch {
            self.written_epoch.fetch_max(epoch, Ordering::SeqCst);
        }
        !self.has_ended()
    }

    /// Whether a Forebay target has flushed, and fails the flush only for writes that it may have lost
    /// earlier.
    pub fn reports_loss(&self, command: &Command, completion: &Response) -> bool {
        command.opcode == Opcode::FLUSH
            && self.controller.info.fence.is_some()
            && completion.status.kind() == Status::WRITE_FAULT
            && completion.result == EARLIER_LOSS
    }

    pub fn is_dirty(&self) -> bool {
        self.written_epoch.load(Ordering::SeqCst) > self.flushed_epoch.load(Ordering::SeqCst)
    }

    /// Returns the epoch that a flush sent after this call covers.
    pub fn start_flush(&self) -> u64 {
        self.epoch.fetch_add(1, Ordering::SeqCst)
    }

    pub fn finish_flush(&self, epoch: u64) {
        self.flushed_epoch.fetch_max(epoch, Ordering::SeqCst);
    }
}
