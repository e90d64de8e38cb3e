//! One controller's life, as all reactors see it: whether it runs, whether it holds writes that are not
//! flushed, and whether writes that it never answered can still land.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use forebay_net::address::PathAddress;
use forebay_nvme::admin::Fence;
use forebay_nvme::log::AnaState;
use forebay_nvme::nvm::EARLIER_LOSS;
use forebay_nvme::{Command, Completion, Opcode, Status};
use forebay_volume::{Cache, Meter};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::admin::Admin;
use super::namespace::{CommandLimits, NamespaceInfo};
use crate::initiator::error::PathError;
use crate::security::psk::Psk;
use crate::transport::QueueSetup;
use crate::write_barrier::{BarrierGuard, WriteBarrier};

/// What is settled when the controller comes up.
pub(crate) struct ControllerInfo {
    pub nqn: String,
    pub nsid: u32,
    /// The reactors that it has queues for, from queue 1 on.
    pub reactors: Range<usize>,
    /// For all of its I/O queues, but for their IDs.
    pub queue: QueueSetup,
    /// The TLS key that its admin queue was accepted with.
    pub psk: Option<Arc<Psk>>,
    pub limits: CommandLimits,
    /// How another controller of the same target can end this one.
    pub fence: Option<Fence>,
    /// How long a controller of this target can outlive its host.
    pub longest_life: Duration,
}

impl ControllerInfo {
    /// `admin` has been granted a queue for each of `reactors`.
    pub async fn fetch(
        admin: &Admin,
        path: &PathAddress,
        namespace: &NamespaceInfo,
        reactors: Range<usize>,
        io_timeout: Duration,
    ) -> Self {
        let controller = &admin.identity;
        let depths = [admin.capabilities.mqes(), controller.maxcmd.get(), u8::MAX.into()];
        let capsule_bytes =
            if controller.icdoff.get() == 0 { controller.ioccsz.get() as usize * 16 } else { 0 };
        Self {
            nqn: path.nqn.clone(),
            nsid: path.nsid,
            reactors,
            queue: QueueSetup {
                cntlid: admin.cntlid,
                depth: depths.into_iter().filter(|depth| *depth > 0).min().unwrap_or(1) as u8,
                in_capsule_bytes: capsule_bytes.saturating_sub(size_of::<Command>()),
                timeout: io_timeout,
                ..admin.queue.setup
            },
            psk: admin.psk.clone(),
            limits: CommandLimits::fetch(admin, namespace).await,
            fence: admin.vendor_data().map(|vendor| Fence {
                target_token: vendor.target_token.get(),
                controller_token: vendor.controller_token.get(),
            }),
            longest_life: admin.longest_life(),
        }
    }
}

enum Fencing {
    /// Holds the device's writes back, if a write was in flight.
    NotYet(Option<BarrierGuard>),
    Done,
}

pub(crate) struct Association {
    pub info: ControllerInfo,
    /// Its path's.
    pub meter: Arc<Meter>,
    /// Asks the path's task to look at the namespace and its ANA state again.
    pub refresh_wanted: Notify,
    pub cache: Mutex<Cache>,
    ana_state: AtomicU8,
    has_ended: AtomicBool,
    cause: watch::Sender<Option<PathError>>,
    /// Each flush starts a new epoch. A write marks the epoch in which it completed.
    epoch: AtomicU64,
    written_epoch: AtomicU64,
    flushed_epoch: AtomicU64,
    fencing: Mutex<Fencing>,
}

// The epochs and `has_ended` are sequentially consistent: `end` sees a write's mark, or that write sees
// the end.
impl Association {
    pub fn new(info: ControllerInfo, meter: Arc<Meter>, ana_state: AnaState) -> Arc<Self> {
        Arc::new(Self {
            info,
            meter,
            refresh_wanted: Notify::new(),
            cache: Mutex::default(),
            ana_state: ana_state.0.into(),
            has_ended: false.into(),
            cause: watch::Sender::new(None),
            epoch: 1.into(),
            written_epoch: 0.into(),
            flushed_epoch: 0.into(),
            fencing: Mutex::new(Fencing::NotYet(None)),
        })
    }

    pub fn ana_state(&self) -> AnaState {
        AnaState(self.ana_state.load(Ordering::Relaxed))
    }

    /// Says whether that is a change.
    pub fn set_ana_state(&self, state: AnaState) -> bool {
        self.ana_state.swap(state.0, Ordering::Relaxed) != state.0
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst)
    }

    pub fn is_usable(&self) -> bool {
        !self.has_ended() && self.ana_state().is_accessible()
    }

    /// Gives the controller up. If it has unflushed writes, `note_loss` has run before anyone learns the
    /// cause.
    pub fn end(&self, cause: PathError, note_loss: impl FnOnce()) {
        self.cause.send_if_modified(|known| {
            let is_first = known.is_none();
            if is_first {
                *known = Some(cause);
                self.has_ended.store(true, Ordering::SeqCst);
                if self.is_dirty() {
                    note_loss();
                }
            }
            is_first
        });
    }

    /// Waits for the end, and gives its cause.
    pub async fn ended(&self) -> PathError {
        let mut changes = self.cause.subscribe();
        let cause = changes.wait_for(Option::is_some).await.expect("we hold the sender");
        cause.clone().expect("it was waited for")
    }

    /// Records a write that now lies in the controller's cache. If the controller has ended meanwhile,
    /// nobody will flush it, and it must be sent again.
    #[must_use]
    pub fn note_write(&self) -> bool {
        if !self.info.limits.has_cache {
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
    pub fn reports_loss(&self, command: &Command, completion: &Completion) -> bool {
        command.opcode == Opcode::FLUSH
            && self.info.fence.is_some()
            && completion.status().kind() == Status::WRITE_FAULT
            && completion.result.get() == EARLIER_LOSS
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

    /// Records a write that was never answered: no other may start until the controller is fenced.
    pub fn note_lost_write(&self, barrier: &Arc<WriteBarrier>) {
        if let Fencing::NotYet(guard @ None) = &mut *self.fencing.lock() {
            *guard = Some(barrier.raise());
        }
    }

    /// Records that none of the controller's commands can change data any more. Says whether writes
    /// were waiting for that.
    pub fn note_fenced(&self) -> bool {
        matches!(std::mem::replace(&mut *self.fencing.lock(), Fencing::Done), Fencing::NotYet(Some(_)))
    }
}
