//! Getting a writer's place at one target: register, read the report, and fence whoever must go. Of two
//! that do so at once, at least one sees the other. Runs on the caller's reactor, in the registration's turn.

use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_nvme::Status;
use forebay_nvme::writer::{Activity, WriterKey};
use forebay_reactor::Reactor;

use super::record::{Entry, Standing};
use super::registrar::Registrar;
use super::rules::{self, Applicant, Step};
use super::{Registration, RegistrationError};

/// How often the report is read, besides twice for each registrant that is removed.
const ROUNDS: usize = 80;
/// How often a writer looks whether the one that it collided with has given way, and how far apart.
const COLLISION_LOOKS: u32 = 5;
/// The same, for one that writes parts of blocks, and stops that when it sees another.
const PATCHING_LOOKS: u32 = 60;
/// The same, for room among the registrants.
const FULL_LOOKS: u32 = 20;
const LOOK_PAUSE: Duration = Duration::from_millis(50);
/// A target that refuses to register one more than this, as SPDK's does, is taken to be full.
const FEWEST_PLACES: usize = 16;
/// A slice that leaves less than this of its namespace has no neighbours.
const NO_ROOM_BYTES: u64 = 1 << 20;

pub(super) struct Admission<'a> {
    pub reactor: &'a Reactor,
    pub registrar: Registrar<'a>,
    pub registration: &'a Registration,
    pub applicant: Applicant,
}

impl Admission<'_> {
    /// A refusal leaves the registration as it was.
    pub async fn run(&self) -> Result<(), RegistrationError> {
        let standing = self.registrar.standing().await?;
        if !standing.lets_us_write() {
            self.registration.note_lapse();
        }
        let before = match self.registration.is_admitted() {
            true => standing.own,
            false => standing.own.map(|key| key.with_activity(Activity::Idle)),
        };
        let result = self.contend(standing).await;
        if result.as_ref().is_err_and(|error| !matches!(error, RegistrationError::Unreachable(_))) {
            let own = self.registrar.standing().await?.own;
            // One that was preempted meanwhile stays out.
            self.registrar.change_key(own, own.and(before)).await?;
        }
        result
    }

    async fn contend(&self, mut standing: Standing) -> Result<(), RegistrationError> {
        let wanted = self.applicant.writer.key;
        let mut looks = 0;
        let mut last_error = RegistrationError::Status(Status::RESERVATION_CONFLICT);
        for _ in 0..ROUNDS + 2 * standing.others.len() {
            let is_registered = standing.own == Some(wanted);
            let progress = match rules::plan(&self.applicant, &standing) {
                Ok(steps) => match (steps.iter().find(|(step, _)| *step == Step::Challenge), steps.first()) {
                    (Some((_, entry)), _) => self.challenge(&standing, entry).await,
                    _ if !is_registered => self.register(&standing).await,
                    (None, Some((step, entry))) => self.clear(&standing, *step, entry).await,
                    (None, None) => return Ok(()),
                },
                Err(refusal) if looks >= self.patience(&standing, &refusal) => return Err(refusal),
                Err(_) if !is_registered => self.register(&standing).await,
                Err(_) => {
                    looks += 1;
                    self.reactor.sleep(LOOK_PAUSE).await;
                    Ok(())
                }
            };
            match progress {
                // Another writer has changed something since the report.
                Err(RegistrationError::Status(status)) if status.kind() == Status::RESERVATION_CONFLICT => {
                    last_error = RegistrationError::Status(status);
                }
                // Another slice's new process may be about to remove its predecessor.
                Err(RegistrationError::Status(_))
                    if standing.own.is_none() && standing.others.len() >= FEWEST_PLACES =>
                {
                    if looks >= FULL_LOOKS {
                        return Err(RegistrationError::NoRoom);
                    }
                    looks += 1;
                    self.reactor.sleep(LOOK_PAUSE).await;
                }
                other => other?,
            }
            standing = self.registrar.standing().await?;
        }
        Err(last_error)
    }

    /// How often to look again before a refusal stands. Of two that collide, the higher ID gives way.
    fn patience(&self, standing: &Standing, refusal: &RegistrationError) -> u32 {
        let ours = self.applicant.writer;
        let has_collided = standing.own == Some(ours.key);
        match refusal {
            _ if ours.key.activity() == Activity::ReadModifyWrite => 0,
            RegistrationError::ReadModifyWrite { .. } => PATCHING_LOOKS,
            _ if has_collided && standing.overlapping(ours).all(|other| ours.id < other.id) => {
                COLLISION_LOOKS
            }
            _ => 0,
        }
    }

    async fn register(&self, standing: &Standing) -> Result<(), RegistrationError> {
        // A write that we lost must not land under the new registration.
        self.registrar.core.holds.cleared().await;
        self.registrar.change_key(standing.own, Some(self.applicant.writer.key)).await
    }

    async fn clear(&self, standing: &Standing, step: Step, entry: &Entry) -> Result<(), RegistrationError> {
        let own = self.applicant.writer.key;
        if step == Step::Remove {
            return self.registrar.preempt(own, entry.key).await;
        }
        // A process of version 0.1 would register again and go on, unless it finds a reservation.
        let may_return = step == Step::FenceLive && entry.is_of_version_0_1();
        if may_return || !self.registrar.evict(own, entry.key).await? {
            if step == Step::FenceAbsent && !self.may_reserve(standing) {
                self.reactor.sleep(self.registrar.lane.association.facts.longest_life).await;
                return self.remove_expired(own, entry).await;
            }
            self.shut_out(standing, own, entry).await?;
        }
        self.registrar.core.counters.fenced_by_command.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Whether a reservation would stop no host that has a right to write without registering.
    fn may_reserve(&self, standing: &Standing) -> bool {
        let ours = self.applicant.writer;
        let extent = ours.extent();
        let room_bytes = self.registrar.core.geometry().size_bytes.saturating_sub(extent.end - extent.start);
        standing.reservation.is_some() || (room_bytes < NO_ROOM_BYTES && !ours.key.contents().can_be_shared())
    }

    async fn shut_out(
        &self,
        standing: &Standing,
        own: WriterKey,
        entry: &Entry,
    ) -> Result<(), RegistrationError> {
        if standing.reservation.is_none() {
            self.registrar.reserve(own).await?;
        }
        // By then the victim has given its command up, and the target its controller.
        let life = self.registrar.lane.association.facts.longest_life;
        self.registration.state.lock().reserved_until =
            Some(self.reactor.now() + self.registrar.core.options.io_timeout + life);
        self.registrar.preempt(own, entry.key).await
    }

    async fn remove_expired(&self, own: WriterKey, entry: &Entry) -> Result<(), RegistrationError> {
        self.registrar.core.counters.fenced_by_time.fetch_add(1, Ordering::Relaxed);
        self.registrar.preempt(own, entry.key).await
    }

    /// Registers as idle and waits. A writer that lives removes such a registration of its own service.
    async fn challenge(&self, standing: &Standing, entry: &Entry) -> Result<(), RegistrationError> {
        let idle = self.applicant.writer.doing(Activity::Idle).key;
        self.registration.note_lapse();
        self.registrar.change_key(standing.own, Some(idle)).await?;
        let keep_alive = self.registrar.core.options.keep_alive;
        let deadline = self.reactor.now() + keep_alive + self.registrar.lane.association.facts.longest_life;
        loop {
            self.reactor.sleep(keep_alive / 4).await;
            let standing = self.registrar.standing().await?;
            if standing.own.is_none() {
                return Err(RegistrationError::Clone);
            } else if !standing.others.iter().any(|other| other.key == entry.key) {
                return Ok(());
            } else if self.reactor.now() >= deadline {
                return match self.may_reserve(&standing) {
                    true => self.shut_out(&standing, idle, entry).await,
                    false => self.remove_expired(idle, entry).await,
                };
            }
        }
    }
}
