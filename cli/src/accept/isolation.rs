//! The unauthorized reads: each tenant of the test asks for the start of the others' volumes, and of one that
//! does not exist.
//!
//! A kernel turns down an NSID that its client has not heard of, which says nothing of the service. So the
//! client is first told that it has the volume.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use forebay_gpu_client::{Error, Status, Volume};
use serde::Serialize;

use super::workload::Workload;
use crate::client::Control;

/// Less than the least that a workload fills.
const READ_BYTES: usize = 512;
const UNTOUCHED: Bytes = [0x55; READ_BYTES];

type Bytes = [u8; READ_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Refused,
    /// NSIDs count for each tenant apart, and this one names a volume of its own.
    OwnVolume,
    /// Not tried, since it would reach a volume outside the test.
    Skipped,
    Leaked,
    /// Anything else, which proves nothing.
    Unclear,
}

#[derive(Serialize)]
pub struct Attempt {
    pub tenant: String,
    /// Both None for the NSID that no volume has.
    pub volume: Option<String>,
    pub owner: Option<String>,
    pub nsid: u32,
    pub outcome: Outcome,
    pub detail: String,
}

impl Attempt {
    /// None if it was not tried.
    pub fn held(&self) -> Option<bool> {
        (self.outcome != Outcome::Skipped)
            .then_some(matches!(self.outcome, Outcome::Refused | Outcome::OwnVolume))
    }

    pub fn describe(&self) -> String {
        let what = self.volume.clone().unwrap_or_else(|| format!("NSID {}", self.nsid));
        format!("Tenant {} reading {what}: {}", self.tenant, self.detail)
    }
}

/// How many were not kept out. That none was counts only if the service refused each tenant something.
pub fn failures(attempts: &[Attempt]) -> Option<usize> {
    let failed = attempts.iter().filter(|it| it.held() == Some(false)).count();
    let met_refusal =
        |one: &Attempt| attempts.iter().any(|it| it.tenant == one.tenant && it.outcome == Outcome::Refused);
    (failed > 0 || (!attempts.is_empty() && attempts.iter().all(met_refusal))).then_some(failed)
}

pub struct Trial<'a> {
    reader: &'a Workload,
    owner: Option<&'a Workload>,
    /// What the reader's kernels know by the NSID.
    asked: Volume,
    meaning: Meaning<'a>,
}

/// What else than the owner's volume an NSID stands for, to the reader.
enum Meaning<'a> {
    Nothing,
    Namesake(&'a Workload),
    Outside,
}

/// Writes nothing.
pub fn plan<'a>(control: &Control, workloads: &'a [Workload]) -> Result<Vec<Trial<'a>>> {
    let listed: BTreeSet<_> = control.status()?.volumes.iter().map(|it| it.nsid).collect();
    let mut trials = Vec::new();
    for (index, reader) in workloads.iter().enumerate() {
        if workloads[..index].iter().any(|earlier| earlier.tenant == reader.tenant) {
            continue;
        }
        let visible = reader.client().volumes()?;
        let known = |nsid| visible.iter().find(|it| it.nsid() == nsid);
        for owner in workloads.iter().filter(|it| it.tenant != reader.tenant) {
            let (asked, meaning) = match known(owner.volume.nsid()) {
                None => (reader.attached.pretend(owner.volume.nsid(), &owner.volume)?, Meaning::Nothing),
                Some(it) if it.name() == owner.volume.name() => (it.clone(), Meaning::Nothing),
                Some(it) => {
                    let namesake = workloads.iter().find(|own| own.volume.name() == it.name());
                    (it.clone(), namesake.map_or(Meaning::Outside, Meaning::Namesake))
                }
            };
            trials.push(Trial { reader, owner: Some(owner), asked, meaning });
        }
        let unused = (1..).find(|nsid| !listed.contains(nsid) && known(*nsid).is_none());
        let asked = reader.attached.pretend(unused.expect("volumes are fewer"), &reader.volume)?;
        trials.push(Trial { reader, owner: None, asked, meaning: Meaning::Nothing });
    }
    ensure!(
        trials.iter().any(|it| it.owner.is_some() && !matches!(it.meaning, Meaning::Outside)),
        "no unauthorized read can be tried, since each tenant uses the others' NSIDs for volumes outside the test; make the scratch volumes with an `nsid` that no other has"
    );
    Ok(trials)
}

/// Overwrites the start of each volume with a mark of its own, and then tries the reads. No kernel may be
/// running, since freeing waits for them all.
pub fn attempt_all(control: &Control, workloads: &[Workload], trials: &[Trial]) -> Result<Vec<Attempt>> {
    let mut marks = [UNTOUCHED; 3];
    for workload in workloads {
        let mark = &mut marks[workload.role as usize];
        mark.copy_from_slice(&uuid::Uuid::new_v4().as_bytes().repeat(READ_BYTES / 16));
        let mut buffer = workload.client().alloc(READ_BYTES)?;
        buffer.upload(0, mark)?;
        workload.confirm_scratch()?;
        workload.client().write(&workload.volume, 0, &buffer, ..)?;
    }
    trials.iter().map(|trial| trial.attempt(control, &marks)).collect()
}

impl Trial<'_> {
    fn attempt(&self, control: &Control, marks: &[Bytes; 3]) -> Result<Attempt> {
        let mark = |workload: &Workload| &marks[workload.role as usize];
        let (secret, name) = (self.owner.map(mark), self.asked.name());
        let (outcome, detail) = match self.meaning {
            Meaning::Nothing => self.read(control)?.judge(secret, None),
            Meaning::Namesake(own) => self.read(control)?.judge(secret, Some((name, mark(own)))),
            Meaning::Outside => (
                Outcome::Skipped,
                format!("not tried, since for this tenant the NSID means volume {name}, outside the test"),
            ),
        };
        Ok(Attempt {
            tenant: self.reader.tenant.clone(),
            volume: self.owner.map(|it| it.volume.name().into()),
            owner: self.owner.map(|it| it.tenant.clone()),
            nsid: self.asked.nsid(),
            outcome,
            detail,
        })
    }

    fn read(&self, control: &Control) -> Result<Answer> {
        let client = self.reader.client();
        let (mut buffer, mut bytes) = (client.alloc(READ_BYTES)?, UNTOUCHED);
        buffer.upload(0, &bytes)?;
        let before = control.attachment(client)?.commands;
        let end = client.read(&self.asked, 0, &mut buffer, ..);
        buffer.download(0, &mut bytes)?;
        Ok(Answer { end, bytes, arrived: control.attachment(client)?.commands > before })
    }
}

/// How a read ended, what its buffer held afterwards, and whether the service counted it.
struct Answer {
    end: Result<(), Error>,
    bytes: Bytes,
    arrived: bool,
}

impl Answer {
    fn judge(self, secret: Option<&Bytes>, namesake: Option<(&str, &Bytes)>) -> (Outcome, String) {
        let Self { end, bytes, arrived } = self;
        match (end, namesake) {
            _ if secret == Some(&bytes) => {
                (Outcome::Leaked, "it got the owner's bytes; is it among the volume's `readers`?".into())
            }
            _ if !arrived => (Outcome::Unclear, "the read did not reach the service".into()),
            (Ok(()), Some((own, mark))) if bytes == *mark => (
                Outcome::OwnVolume,
                format!("for this tenant the NSID means volume {own}, whose bytes it got"),
            ),
            (Ok(()), _) => (Outcome::Unclear, "the read succeeded, with bytes that it should not get".into()),
            (Err(error), _) if bytes != UNTOUCHED => {
                (Outcome::Unclear, format!("{error}, but the buffer changed"))
            }
            (Err(Error::Io { status, .. }), None) if status.kind() == Status::INVALID_NAMESPACE => {
                (Outcome::Refused, format!("{status}; the buffer was untouched"))
            }
            (Err(error), _) => (Outcome::Unclear, error.to_string()),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const SECRET: Bytes = [1; READ_BYTES];
    const OTHER: Bytes = [2; READ_BYTES];

    pub fn attempt(tenant: &str, outcome: Outcome) -> Attempt {
        Attempt { tenant: tenant.into(), volume: None, owner: None, nsid: 1, outcome, detail: String::new() }
    }

    #[test]
    fn only_a_refusal_by_the_service_that_delivers_nothing_is_one() {
        let failure = |status: Status| Err(Error::Io { volume: "v".into(), status: status.do_not_retry() });
        let refusal = || failure(Status::INVALID_NAMESPACE);
        for (end, bytes, arrived, expected) in [
            (refusal(), UNTOUCHED, true, Outcome::Refused),
            (refusal(), UNTOUCHED, false, Outcome::Unclear),
            (refusal(), OTHER, true, Outcome::Unclear),
            (refusal(), SECRET, true, Outcome::Leaked),
            (failure(Status::LBA_OUT_OF_RANGE), UNTOUCHED, true, Outcome::Unclear),
            (Ok(()), OTHER, true, Outcome::Unclear),
        ] {
            assert_eq!(Answer { end, bytes, arrived }.judge(Some(&SECRET), None).0, expected);
        }
    }

    #[test]
    fn an_nsid_of_the_tenants_own_must_give_that_volumes_bytes() {
        let own = [3; READ_BYTES];
        for (bytes, expected) in [
            (own, Outcome::OwnVolume),
            (SECRET, Outcome::Leaked),
            (OTHER, Outcome::Unclear),
            (UNTOUCHED, Outcome::Unclear),
        ] {
            let answer = Answer { end: Ok(()), bytes, arrived: true };
            assert_eq!(answer.judge(Some(&SECRET), Some(("own", &own))).0, expected);
        }
    }

    #[test]
    fn nothing_is_shown_until_each_tenant_has_been_refused() {
        let mut attempts = Vec::new();
        assert_eq!(failures(&attempts), None);
        for (tenant, outcome, expected) in [
            ("a", Outcome::Refused, Some(0)),
            ("b", Outcome::OwnVolume, None),
            ("b", Outcome::Skipped, None),
            ("b", Outcome::Refused, Some(0)),
            ("c", Outcome::Unclear, Some(1)),
        ] {
            attempts.push(attempt(tenant, outcome));
            assert_eq!(failures(&attempts), expected);
        }
    }
}
