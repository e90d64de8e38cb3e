//! What this process knows of its own registration for one slice. Shared by all reactors.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use forebay_nvme::writer::Activity;
use forebay_reactor::Instant;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::report::{ReservationReport, Writer};
use super::request::RegistrationError;
use super::rmw_gate::RmwGate;
use crate::initiator::life::Life;

#[derive(Default)]
pub(crate) struct State {
    /// What we have registered, as `Writing`.
    pub writer: Option<Writer>,
    /// Whether we write without a registration, since the target has no room for one.
    pub is_unregistered: bool,
    /// The lives of the devices that write under it.
    pub devices: Vec<Weak<watch::Sender<Life>>>,
    /// Until when a reservation may be all that stops a write of the writer that we replaced.
    pub reserved_until: Option<Instant>,
}

/// Shared by this process's devices for one slice, since a target knows them as one host.
#[derive(Default)]
pub(crate) struct Registration {
    pub state: Mutex<State>,
    /// Held while the key is changed.
    pub turn: tokio::sync::Mutex<()>,
    /// Whether a key of ours that says `Writing` has been checked against all other registrants.
    is_confirmed: AtomicBool,
    /// Rises when every queue must look at the registration before its next write.
    epoch: AtomicU64,
    /// Rises when a sole writer must read its header before it goes on.
    losses: AtomicU64,
    pub rmw_gate: Arc<RmwGate>,
    pub rmw_started: Notify,
}

// The counts and the flag are sequentially consistent: a loss is counted before the epoch moves, and
// before the flag is set again, so a queue that is let write has seen it.
impl Registration {
    pub fn writer(&self) -> Option<Writer> {
        self.state.lock().writer
    }

    /// Records what the targets have accepted, which is nothing if one had no room. Every queue must look
    /// again.
    pub fn set_writer(&self, writer: Option<Writer>) {
        let mut state = self.state.lock();
        state.writer = writer;
        state.is_unregistered = writer.is_none();
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }

    /// Takes a device that is closing off the list, and says whether it was the last.
    pub fn leave(&self, life: &Arc<watch::Sender<Life>>) -> bool {
        let stays =
            |other: Arc<watch::Sender<Life>>| !Arc::ptr_eq(&other, life) && *other.borrow() == Life::Open;
        let devices = &mut self.state.lock().devices;
        devices.retain(|device| device.upgrade().is_some_and(stays));
        devices.is_empty()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::SeqCst)
    }

    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::SeqCst)
    }

    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed.load(Ordering::SeqCst)
    }

    pub fn is_shown_in(&self, ours: Writer, report: &ReservationReport) -> bool {
        let is_ours = report.own.is_some_and(|key| key.with_activity(Activity::Writing) == ours.key);
        is_ours && report.lets_us_write() && self.is_confirmed()
    }

    /// Records that a target no longer has us as a writer, so that another may have come and gone.
    pub fn note_loss(&self) {
        if self.is_confirmed.swap(false, Ordering::SeqCst) {
            self.rmw_gate.close();
            self.count_loss();
        }
    }

    /// After a loss, another writer may have come and gone up to this moment. So it counts once more.
    pub fn note_confirmed(&self) -> Result<(), RegistrationError> {
        if self.is_confirmed() {
            return Ok(());
        } else if self.rmw_gate.is_in_use() {
            // What a write to part of a block has read may be stale by now.
            return Err(RegistrationError::Interrupted);
        }
        self.count_loss();
        self.is_confirmed.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// What our key must say for the writes that are under way.
    pub fn activity(&self) -> Activity {
        if self.rmw_gate.is_in_use() { Activity::ReadModifyWrite } else { Activity::Writing }
    }

    fn count_loss(&self) {
        if self.writer().is_some_and(|ours| !ours.key.contents().can_be_shared()) {
            self.losses.fetch_add(1, Ordering::SeqCst);
        }
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }
}
