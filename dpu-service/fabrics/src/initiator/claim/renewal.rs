//! Keeping a writer's place. A new queue looks at the registration before it carries a write, and a
//! monitor does so from time to time. Runs on the reactor of the [`Lanes`].

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_nvme::writer::Activity;

use super::admission::Admission;
use super::record::{Standing, Writer};
use super::registrar::Registrar;
use super::rules::{self, Applicant};
use super::{Registration, RegistrationError, Takeover};
use crate::initiator::association::Association;
use crate::initiator::device::Life;
use crate::initiator::lanes::{Lane, Lanes};

/// The monitor's pause while a newcomer would have to wait for writes to parts of blocks.
const PATCHING_PAUSE: Duration = Duration::from_millis(250);

impl Lanes {
    pub(super) fn registrar<'a>(&'a self, lane: &'a Lane) -> Registrar<'a> {
        Registrar { core: &self.core, lane }
    }

    pub(super) fn applicant(&self, writer: Writer) -> Applicant {
        let service_id = self.core.host.process.service_id;
        Applicant { writer, service_id, is_opening: false, takeover: Takeover::Refused, replaces: None }
    }

    /// This reactor's queue to each usable controller that has reservations. Separate targets for one
    /// namespace may each keep their own, so every one is told.
    pub(super) async fn reserving_lanes(&self) -> Vec<Rc<Lane>> {
        let mut found = Vec::new();
        for association in self.core.associations() {
            let facts = &association.facts;
            let is_ours = facts.reactors.contains(&self.reactor.index());
            if association.is_usable() && is_ours && facts.limits.has_reservations {
                found.extend(self.lane_to(&association).await);
            }
        }
        found
    }

    /// Gets the applicant its place through every lane. One that fails looks again before its first write.
    pub(super) async fn admit(
        &self,
        registration: &Registration,
        applicant: Applicant,
    ) -> Result<(), RegistrationError> {
        let mut outcome =
            match self.core.associations().iter().any(|association| lacks_reservations(association)) {
                true => Ok(()),
                false => Err(RegistrationError::Unreachable(format!(
                    "no path is usable: {}",
                    self.core.troubles()
                ))),
            };
        for lane in self.reserving_lanes().await {
            let admission = Admission {
                reactor: &self.reactor,
                registrar: self.registrar(&lane),
                registration,
                applicant,
            };
            match admission.run().await {
                Ok(()) => outcome = Ok(()),
                Err(error @ RegistrationError::Unreachable(_)) if applicant.takeover != Takeover::Fenced => {
                    outcome = outcome.or(Err(error));
                }
                Err(error) => return Err(error),
            }
        }
        outcome?;
        registration.note_admission()
    }

    /// Whether the lane must [`Self::renew`] before it carries a write.
    pub fn owes_renewal(&self, lane: &Lane) -> bool {
        self.core
            .registration
            .get()
            .is_some_and(|registration| registration.epoch() != lane.checked_epoch.get())
    }

    /// Looks whether the lane's target still has us as a writer. If not, and if a write waits, it gets us
    /// our place back, but only after a sole writer has been told of the lapse and has gone on all the same.
    pub async fn renew(&self, lane: &Lane, for_write: bool) -> Result<(), RegistrationError> {
        let Some(registration) = self.core.registration.get() else { return Ok(()) };
        let lapses = self.lapses.get();
        let _one_look = lane.renewal_turn.lock().await;
        let epoch = registration.epoch();
        if lane.checked_epoch.get() == epoch || self.lapses.get() != lapses {
            return Ok(());
        }
        if let Some(ours) = registration.writer().filter(|_| lane.association.facts.limits.has_reservations) {
            let standing = self.registrar(lane).standing().await?;
            if !registration.is_shown_in(ours, &standing) {
                return self.recover(registration, lane, for_write).await;
            }
        }
        self.lapses.set(registration.lapses());
        lane.checked_epoch.set(epoch);
        Ok(())
    }

    async fn recover(
        &self,
        registration: &Registration,
        lane: &Lane,
        for_write: bool,
    ) -> Result<(), RegistrationError> {
        let turn =
            if for_write { Some(registration.turn.lock().await) } else { registration.turn.try_lock().ok() };
        let (Some(_turn), Some(ours)) = (turn, registration.writer()) else { return Ok(()) };
        let standing = self.registrar(lane).standing().await?;
        if registration.is_shown_in(ours, &standing) {
            return Ok(());
        }
        if !standing.lets_us_write() {
            registration.note_lapse();
        }
        let has_told = self.lapses.replace(registration.lapses()) == registration.lapses();
        let is_displaced =
            standing.own.is_none() && standing.overlapping(ours).any(|it| !ours.shares_with(it));
        if !(for_write && has_told) {
            let has_room = !is_displaced && rules::plan(&self.applicant(ours), &standing).is_ok();
            let key = standing.own.or(has_room.then_some(ours.doing(Activity::Idle).key));
            return self.registrar(lane).change_key(standing.own, key).await;
        }
        if is_displaced && standing.reservation.is_some() {
            // Registering would let in the writes that the reservation is there to stop.
            return Err(RegistrationError::Replaced);
        }
        self.admit(registration, self.applicant(ours.doing(registration.activity()))).await
    }

    /// Runs for as long as the device is open.
    pub(super) async fn monitor(self: Rc<Self>) {
        let registration = self.core.registration.get().expect("set before this starts").clone();
        let mut life = self.core.life.subscribe();
        let rounds = async {
            let mut is_patching = false;
            loop {
                let has_patched = registration.has_patched.notified();
                if is_patching
                    || registration.gate.is_in_use()
                    || self.reactor.timeout(self.core.options.keep_alive, has_patched).await.is_ok()
                {
                    self.reactor.sleep(PATCHING_PAUSE).await;
                }
                is_patching = false;
                for lane in self.reserving_lanes().await {
                    // After a failure, the next round or the next write looks again.
                    is_patching |= self.inspect(&registration, &lane).await.unwrap_or(false);
                }
            }
        };
        tokio::select! {
            biased;
            _ = life.wait_for(|life| *life != Life::Open) => {}
            _ = rounds => {}
        }
    }

    /// Says whether our key is still `ReadModifyWrite`.
    async fn inspect(&self, registration: &Registration, lane: &Lane) -> Result<bool, RegistrationError> {
        let Some(ours) = registration.writer() else { return Ok(false) };
        let registrar = self.registrar(lane);
        let standing = registrar.standing().await?;
        let Some(own) = standing.own.filter(|key| key.activity().may_write()) else {
            return self.recover(registration, lane, false).await.map(|()| false);
        };
        let is_challenger = |other: &Writer| ours.has_service_of(*other) && !other.key.activity().may_write();
        for challenger in standing.overlapping(ours).filter(is_challenger) {
            registrar.preempt(own, challenger.key.into_bits()).await?;
        }
        if own.activity() != Activity::ReadModifyWrite {
            return Ok(false);
        }
        let _turn = registration.turn.lock().await;
        registration.gate.close_if_idle();
        if has_newcomer(ours, &standing) {
            registration.gate.close();
        }
        if registration.gate.is_in_use() || !self.core.holds.is_clear() {
            return Ok(true);
        }
        registrar.change_key(Some(own), Some(own.with_activity(Activity::Writing))).await.map(|()| false)
    }
}

fn lacks_reservations(association: &Association) -> bool {
    association.is_usable() && !association.facts.limits.has_reservations
}

fn has_newcomer(ours: Writer, standing: &Standing) -> bool {
    standing.overlapping(ours).any(|other| other.key.activity().may_write())
}

// The counts and the flag are sequentially consistent: a lapse is counted before the epoch moves, and
// before the flag is set again, so a lane that is let write has seen it.
impl Registration {
    fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::SeqCst)
    }

    pub fn lapses(&self) -> u64 {
        self.lapses.load(Ordering::SeqCst)
    }

    pub(super) fn is_admitted(&self) -> bool {
        self.is_admitted.load(Ordering::SeqCst)
    }

    fn is_shown_in(&self, ours: Writer, standing: &Standing) -> bool {
        let is_ours = standing.own.is_some_and(|key| key.with_activity(Activity::Writing) == ours.key);
        is_ours && standing.lets_us_write() && self.is_admitted()
    }

    /// Records that a target no longer has us as a writer, so that another may have come and gone.
    pub(super) fn note_lapse(&self) {
        if self.is_admitted.swap(false, Ordering::SeqCst) {
            self.gate.close();
            self.count_lapse();
        }
    }

    /// After a lapse, another writer may have come and gone up to this moment. So it counts once more.
    fn note_admission(&self) -> Result<(), RegistrationError> {
        if self.is_admitted() {
            return Ok(());
        } else if self.gate.is_in_use() {
            // What a write to part of a block has read may be stale by now.
            return Err(RegistrationError::Interrupted);
        }
        self.count_lapse();
        self.is_admitted.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// What our key must say for the writes that are under way.
    pub(super) fn activity(&self) -> Activity {
        if self.gate.is_in_use() { Activity::ReadModifyWrite } else { Activity::Writing }
    }

    fn count_lapse(&self) {
        if self.writer().is_some_and(|ours| !ours.key.contents().can_be_shared()) {
            self.lapses.fetch_add(1, Ordering::SeqCst);
        }
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }
}
