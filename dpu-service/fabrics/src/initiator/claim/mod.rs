//! A writer's claim on its slice of a namespace, which is an NVMe registration. This file owns the calls
//! that make and end one; they run on the caller's reactor.
//!
//! Each process has a host identifier of its own for each slice. That and its key say where the slice lies
//! and whether it is being written. The registration stays while the service is stopped. A reservation is
//! taken only to fence a writer on a target that cannot end its controllers.

mod admission;
mod patching;
mod record;
mod registrar;
mod renewal;
mod rules;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use forebay_block::IoError;
use forebay_nvme::Status;
use forebay_nvme::writer::{Activity, Contents, MAX_END_BYTES, WriterId};
use forebay_reactor::{Instant, Reactor};
use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

pub use record::Process;

use super::RemoteNamespace;
use super::device::{Core, Remote};
use super::lanes::Lanes;
use patching::Gate;
use record::{Standing, Writer};
use rules::{Applicant, Step};

/// What may be done about another service that writes where we are to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Takeover {
    #[default]
    Refused,
    /// The volume's one writer is replaced, where it can be fenced.
    Fenced,
    /// Whoever is in the way is replaced: the operator says that it is powered off.
    Forced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistrationRequest {
    /// It starts at the offset that the namespace was opened with.
    pub extent: Range<u64>,
    pub contents: Contents,
    pub takeover: Takeover,
    /// The service that the volume's header names as its writer, if that is another.
    pub replaces: Option<Uuid>,
}

impl RegistrationRequest {
    pub fn new(extent: Range<u64>, contents: Contents) -> Self {
        Self { extent, contents, takeover: Takeover::Refused, replaces: None }
    }
}

/// A `service` is the start of a service's ID.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegistrationError {
    #[error(
        "it overlaps a volume of the service {service:07x}…, which has bytes {} to {} of the namespace",
        extent.start,
        extent.end
    )]
    Overlap { extent: Range<u64>, service: u32 },
    #[error("the volume is held for writing by the service {service:07x}…")]
    Held { service: u32 },
    #[error("the volume is held for writing by another service that runs from a copy of this state folder")]
    Clone,
    #[error("the service {service:07x}… writes the volume too, and one of the two writes parts of blocks")]
    ReadModifyWrite { service: u32 },
    #[error("the service {service:07x}… writes the volume too, and without a header nothing can keep it out")]
    Shared { service: u32 },
    #[error("another service has taken the volume over")]
    Replaced,
    #[error("the registration lapsed during a write to part of a block")]
    Interrupted,
    #[error("another host has reserved its namespace")]
    Reserved,
    #[error("its target has no room for another registrant")]
    NoRoom,
    #[error("its namespace has too many registrants to list")]
    TooManyRegistrants,
    #[error("a slice must start where it was opened, and end within the first 8 PiB of its namespace")]
    BadExtent,
    #[error("the target refused a reservation command: {0}")]
    Status(Status),
    #[error("{0}")]
    Unreachable(String),
}

impl From<RegistrationError> for IoError {
    fn from(error: RegistrationError) -> Self {
        match error {
            RegistrationError::Unreachable(_) | RegistrationError::Interrupted => Self::Unreachable,
            RegistrationError::ReadModifyWrite { .. } => Self::SharedBlock,
            RegistrationError::Status(status) => status.into(),
            _ => Self::Fenced,
        }
    }
}

#[derive(Default)]
struct State {
    /// What we have claimed, as `Writing`.
    writer: Option<Writer>,
    /// Whether we write without a registration, since the target has no room for one.
    is_unregistered: bool,
    /// The devices that have claimed it.
    devices: Vec<Weak<Core>>,
    /// Until when a reservation may be all that stops a write of the writer that we replaced.
    reserved_until: Option<Instant>,
}

/// Shared by this process's devices for one slice, since a target knows them as one host.
#[derive(Default)]
pub(super) struct Registration {
    state: Mutex<State>,
    /// Held while the key is changed.
    turn: tokio::sync::Mutex<()>,
    /// Whether a key of ours that says `Writing` has been through an admission.
    is_admitted: AtomicBool,
    /// Rises when every lane must look at the registration before its next write.
    epoch: AtomicU64,
    /// Rises when a sole writer must read its header before it goes on.
    lapses: AtomicU64,
    gate: Arc<Gate>,
    has_patched: Notify,
}

impl Registration {
    fn writer(&self) -> Option<Writer> {
        self.state.lock().writer
    }
}

impl Core {
    pub(super) fn may_have_other_writers(&self) -> bool {
        let writer = self.registration.get().and_then(|registration| registration.writer());
        writer.is_some_and(|writer| writer.key.contents().can_be_shared())
    }

    pub(super) fn is_unregistered(&self) -> bool {
        self.registration.get().is_some_and(|registration| registration.state.lock().is_unregistered)
    }
}

impl Lanes {
    /// Fences a process that crashed by time, which a host that is not registered has no other way to.
    async fn outwait_predecessor(&self) {
        let longest_life = self.core.associations().iter().map(|it| it.facts.longest_life).max();
        if let Some((crashed, life)) = self.core.host.crashed.get().zip(longest_life) {
            self.reactor.sleep_until(*crashed + life).await;
        }
    }

    fn applicant_for(&self, claim: &RegistrationRequest) -> Result<Applicant, RegistrationError> {
        let RegistrationRequest { ref extent, contents, takeover, replaces } = *claim;
        let id = WriterId::from_bits(self.core.host_id.as_u128());
        if extent.end > MAX_END_BYTES
            || extent.is_empty()
            || id != self.core.host.process.writer_id(extent.start)
        {
            return Err(RegistrationError::BadExtent);
        }
        Ok(Applicant {
            is_opening: true,
            takeover,
            replaces,
            ..self.applicant(Writer::new(id, extent.end, contents))
        })
    }

    /// Ends our writing, and gives our key on each target the activity that `next` chooses, or removes it.
    /// The caller has the turn.
    async fn step_down(
        &self,
        registration: &Registration,
        next: impl Fn(Activity, &Standing) -> Option<Activity>,
    ) {
        registration.state.lock().writer = None;
        registration.note_lapse();
        self.core.holds.cleared().await;
        for lane in self.reserving_lanes().await {
            let registrar = self.registrar(&lane);
            let change = async {
                let standing = registrar.standing().await?;
                let key =
                    standing.own.and_then(|key| Some(key.with_activity(next(key.activity(), &standing)?)));
                registrar.change_key(standing.own, key).await
            };
            if let Err(cause) = change.await {
                tracing::warn!(target = %lane.association.facts.address, "a registration stays as it was: {cause}");
            }
        }
    }
}

impl Remote {
    fn registration(&self, reactor: &Reactor) -> &Arc<Registration> {
        let core = &self.core;
        core.registration.get_or_init(|| {
            let name = (core.namespace.get().expect("a path has been up").identity.clone(), core.host_id);
            let mut all = core.host.registrations.lock();
            all.retain(|_, registration| registration.strong_count() > 0);
            let registration = all.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(name, Arc::downgrade(&registration));
            registration.state.lock().devices.push(Arc::downgrade(core));
            reactor.spawn(self.lanes_on(reactor).monitor());
            registration
        })
    }

    /// The process's last device for a slice leaves its registration behind, as one that does not write.
    pub(super) async fn stop_writing(&self, reactor: &Reactor) {
        let Some(registration) = self.core.registration.get() else { return };
        let _turn = registration.turn.lock().await;
        let is_other = |other: Arc<Core>| !Arc::ptr_eq(&other, &self.core) && other.is_open();
        let is_last = {
            let devices = &mut registration.state.lock().devices;
            devices.retain(|device| device.upgrade().is_some_and(is_other));
            devices.is_empty()
        };
        if is_last {
            let next = |now: Activity, _: &Standing| Some(if now.may_write() { Activity::Idle } else { now });
            self.lanes_on(reactor).step_down(registration, next).await;
        }
    }
}

impl RemoteNamespace {
    /// Whether a claim keeps other writers out: every path that is up has reservations, and room for ours.
    pub fn has_reservations(&self) -> bool {
        let core = &self.remote.core;
        core.namespace.get().is_some_and(|namespace| namespace.can_be_reserved())
            && core.associations().iter().all(|association| association.facts.limits.has_reservations)
            && !core.is_unregistered()
    }

    /// Why a writer that is alive could not be fenced now, if it could not.
    pub fn fencing_obstacle(&self) -> Option<String> {
        let troubles = self.remote.core.troubles();
        if !self.has_reservations() {
            Some("its target has no reservations".into())
        } else if !troubles.is_empty() {
            Some(format!("the old writer may be using a path that is down here ({troubles})"))
        } else {
            None
        }
    }

    /// Finds out, and changes nothing, whether [`Self::register_writer`] is sure to be refused. Says whether it would
    /// fence a writer that may be alive.
    pub async fn check_registration(
        &self,
        reactor: &Reactor,
        claim: &RegistrationRequest,
    ) -> Result<bool, RegistrationError> {
        let lanes = self.remote.lanes_on(reactor);
        let applicant = lanes.applicant_for(claim)?;
        let mut fences = false;
        for lane in lanes.reserving_lanes().await {
            let standing = lanes.registrar(&lane).standing().await;
            match standing.and_then(|standing| rules::plan(&applicant, &standing)) {
                Ok(steps) => fences |= steps.iter().any(|(step, _)| *step == Step::FenceLive),
                Err(RegistrationError::ReadModifyWrite { .. } | RegistrationError::Unreachable(_)) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(fences)
    }

    /// Makes this process a writer of the slice. Call it before the first write, and again to grow. When it
    /// returns, no write of a process that it has replaced can land.
    ///
    /// If a target loses the registration of a volume that has one writer, the loss count rises and pending
    /// writes fail with `LostWrites`. The caller must find out from the data whether it has been replaced.
    pub async fn register_writer(
        &self,
        reactor: &Reactor,
        claim: &RegistrationRequest,
    ) -> Result<(), RegistrationError> {
        let lanes = self.remote.lanes_on(reactor);
        let applicant = lanes.applicant_for(claim)?;
        let registration = self.remote.registration(reactor);
        let _turn = registration.turn.lock().await;
        let writer = applicant.writer.doing(registration.activity());
        let writer = match lanes.admit(registration, Applicant { writer, ..applicant }).await {
            Ok(()) => Some(applicant.writer),
            Err(RegistrationError::NoRoom) if claim.takeover != Takeover::Fenced => {
                lanes.outwait_predecessor().await;
                None
            }
            Err(refusal) => return Err(refusal),
        };
        {
            let mut state = registration.state.lock();
            state.writer = writer;
            state.is_unregistered = writer.is_none();
        }
        registration.epoch.fetch_add(1, Ordering::SeqCst);
        lanes.lapses.set(registration.lapses());
        if !claim.contents.can_be_shared() {
            // The next flush also covers what the last writer left in a cache.
            self.remote.core.strays.add();
        }
        Ok(())
    }

    /// Gives the slice up, for any service to use. The caller has no write under way.
    pub async fn unregister_writer(&self, reactor: &Reactor) {
        let Some(registration) = self.remote.core.registration.get() else { return };
        let is_needed = registration.state.lock().reserved_until.is_some_and(|until| reactor.now() < until);
        let next = |_, standing: &Standing| {
            (is_needed && standing.reservation.is_some()).then_some(Activity::Vacant)
        };
        let _turn = registration.turn.lock().await;
        self.remote.lanes_on(reactor).step_down(registration, next).await;
    }
}
