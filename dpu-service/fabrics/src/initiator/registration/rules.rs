//! What a writer must do about each other registrant before it may write. No I/O.

use forebay_nvme::nvm::ReservationKind;
use forebay_nvme::writer::Activity;
use uuid::Uuid;

use super::report::{Entry, ReservationReport, Writer};
use super::request::{RegistrationError, Takeover};

/// A writer that asks to be let in.
#[derive(Clone, Copy)]
pub(crate) struct Applicant {
    pub writer: Writer,
    pub service_id: Uuid,
    /// Whether it opens the volume now. Otherwise it has had it, and so is not the later of two processes.
    pub is_opening: bool,
    pub takeover: Takeover,
    /// The service that the volume's header names as its writer, if that is another.
    pub replaces: Option<Uuid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has no write under way, so taking its registration away is enough.
    Remove,
    /// It is a dead process or has no controller, but its last writes may yet arrive.
    FenceAbsent,
    /// It may be alive, and the operator wants it replaced.
    FenceLive,
    /// It has our service's ID, and the target does not tell whether it lives.
    Challenge,
}

/// The steps that make room for `applicant`, each with the registrant that it concerns.
pub(crate) fn plan(
    applicant: &Applicant,
    report: &ReservationReport,
) -> Result<Vec<(Step, Entry)>, RegistrationError> {
    let mut steps = Vec::new();
    for entry in &report.others {
        let step = match entry.writer() {
            Some(other) => judge(applicant, other, entry.is_connected)?,
            None if entry.is_of_version_0_1() => judge_version_0_1(applicant, entry)?,
            None => None,
        };
        steps.extend(step.map(|step| (step, *entry)));
    }
    // Registering could be a way past a foreign host's reservation, so we join only one that writers share.
    let is_shared = report.reservation == Some(ReservationKind::WRITE_EXCLUSIVE_ALL_REGISTRANTS)
        && (report.own.is_some() || report.others.iter().any(|entry| entry.writer().is_some()));
    let becomes_ours = steps.iter().any(|(_, entry)| entry.is_holder);
    match report.reservation.is_none() || is_shared || becomes_ours {
        true => Ok(steps),
        false => Err(RegistrationError::Reserved),
    }
}

fn judge(
    applicant: &Applicant,
    other: Writer,
    is_connected: Option<bool>,
) -> Result<Option<Step>, RegistrationError> {
    let ours = applicant.writer;
    let activity = other.key.activity();
    let is_forced = applicant.takeover == Takeover::Forced;
    let is_our_service = ours.has_service_of(other);
    if !ours.overlaps(other) {
        return Ok(None);
    }
    if !(activity == Activity::Vacant || is_our_service || ours.has_volume_of(other) || is_forced) {
        return Err(RegistrationError::Overlap { extent: other.extent(), service: other.id.service() });
    }
    let may_live = activity.may_write() && is_connected != Some(false) && !is_our_service;
    if applicant.takeover == Takeover::Fenced && ours.shares_with(other) && may_live {
        return Err(RegistrationError::Shared { service: other.id.service() });
    }
    let nobody_does_rmw = ![activity, ours.key.activity()].contains(&Activity::ReadModifyWrite);
    let can_stay =
        activity == Activity::Idle || (activity == Activity::Writing && nobody_does_rmw && !is_forced);
    if ours.shares_with(other) && can_stay {
        return Ok(None);
    }
    let has_our_lock = is_our_service && ours.id.lock() == other.id.lock();
    // That is a slice which this process has closed, and could not unregister.
    let is_our_process = has_our_lock && ours.id.process() == other.id.process();
    if !activity.may_write() || is_our_process {
        Ok(Some(Step::Remove))
    } else if (has_our_lock && applicant.is_opening) || is_connected == Some(false) {
        Ok(Some(Step::FenceAbsent))
    } else if is_forced || (applicant.takeover == Takeover::Fenced && !ours.shares_with(other)) {
        Ok(Some(Step::FenceLive))
    } else if is_our_service && is_connected.is_none() {
        Ok(Some(Step::Challenge))
    } else if is_our_service {
        Err(RegistrationError::Clone)
    } else if ours.shares_with(other) {
        Err(RegistrationError::ReadModifyWrite { service: other.id.service() })
    } else {
        Err(RegistrationError::Held { service: other.id.service() })
    }
}

fn judge_version_0_1(applicant: &Applicant, entry: &Entry) -> Result<Option<Step>, RegistrationError> {
    let is_our_service = entry.host_id == applicant.service_id;
    let is_replaced = match applicant.takeover {
        Takeover::Refused => false,
        _ if is_our_service || applicant.replaces == Some(entry.host_id) => true,
        takeover => takeover == Takeover::Forced && entry.is_holder,
    };
    match (is_our_service, entry.is_connected) {
        (true, Some(false)) => Ok(Some(Step::FenceAbsent)),
        _ if is_replaced => Ok(Some(Step::FenceLive)),
        (true, Some(true)) => Err(RegistrationError::Clone),
        (true, None) => Ok(Some(Step::Challenge)),
        (false, _) => Ok(None),
    }
}
