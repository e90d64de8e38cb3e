//! The unauthorized reads: each tenant of the test asks for the start of the others' volumes, and of one that
//! does not exist.
//!
//! A kernel turns down an NSID that its client has not heard of, which says nothing of the service. So the
//! client is first told that it has the volume.

use std::collections::BTreeSet;

use forebay_admin::Control;
use forebay_gpu_client::{Error as ClientError, Status, Volume};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::workload::{MARK_BYTES, Workload};

const UNTOUCHED: Bytes = [0x55; MARK_BYTES];

type Bytes = [u8; MARK_BYTES];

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
pub struct UnauthorizedRead {
    pub tenant: String,
    /// Both None for the NSID that no volume has.
    pub volume: Option<String>,
    pub owner: Option<String>,
    pub nsid: u32,
    pub outcome: Outcome,
    pub detail: String,
}

impl UnauthorizedRead {
    /// None if it was not tried.
    pub fn held(&self) -> Option<bool> {
        let is_kept_out = matches!(self.outcome, Outcome::Refused | Outcome::OwnVolume);
        (self.outcome != Outcome::Skipped).then_some(is_kept_out)
    }

    pub fn describe(&self) -> String {
        let what = self.volume.clone().unwrap_or_else(|| format!("NSID {}", self.nsid));
        format!("Tenant {} reading {what}: {}", self.tenant, self.detail)
    }
}

/// How many were not kept out. That none was counts only if the service refused each tenant something.
pub fn failures(attempts: &[UnauthorizedRead]) -> Option<usize> {
    let failed = attempts.iter().filter(|it| it.held() == Some(false)).count();
    let met_refusal = |one: &UnauthorizedRead| {
        attempts.iter().any(|it| it.tenant == one.tenant && it.outcome == Outcome::Refused)
    };
    (failed > 0 || (!attempts.is_empty() && attempts.iter().all(met_refusal))).then_some(failed)
}

pub struct PlannedRead<'a> {
    reader: &'a Workload,
    /// Whose volume has the NSID. There is none for the NSID that no volume has.
    owner: Option<&'a Workload>,
    /// What the reader's kernels know by the NSID.
    asked: Volume,
    collision: Collision<'a>,
}

/// Which other volume than the owner's has the same NSID, among the reader's.
enum Collision<'a> {
    None,
    InTest(&'a Workload),
    OutsideTest,
}

/// Writes nothing.
pub fn plan<'a>(control: &Control, workloads: &'a [Workload]) -> Result<Vec<PlannedRead<'a>>> {
    let listed: BTreeSet<_> = control.status()?.volumes.iter().map(|it| it.nsid).collect();
    let mut reads = Vec::new();
    let mut tenants = BTreeSet::new();
    for reader in workloads.iter().filter(|it| tenants.insert(&it.attached.tenant)) {
        let visible = reader.load.client.volumes()?;
        let known = |nsid| visible.iter().find(|it| it.nsid() == nsid);
        for owner in workloads.iter().filter(|it| it.attached.tenant != reader.attached.tenant) {
            let volume = &owner.load.volume;
            let (asked, collision) = match known(volume.nsid()) {
                None => (reader.attached.inject_namespace(volume.nsid(), volume)?, Collision::None),
                Some(it) if it.name() == volume.name() => (it.clone(), Collision::None),
                Some(it) => {
                    let own = workloads.iter().find(|own| own.load.volume.name() == it.name());
                    (it.clone(), own.map_or(Collision::OutsideTest, Collision::InTest))
                }
            };
            reads.push(PlannedRead { reader, owner: Some(owner), asked, collision });
        }
        let unused = (1..).find(|nsid| !listed.contains(nsid) && known(*nsid).is_none());
        let asked =
            reader.attached.inject_namespace(unused.expect("volumes are fewer"), &reader.load.volume)?;
        reads.push(PlannedRead { reader, owner: None, asked, collision: Collision::None });
    }
    let can_try =
        reads.iter().any(|it| it.owner.is_some() && !matches!(it.collision, Collision::OutsideTest));
    if can_try { Ok(reads) } else { Err(Error::NoUnauthorizedRead) }
}

impl PlannedRead<'_> {
    /// Each volume must start with its mark. No kernel may be running, since freeing waits for them all.
    pub fn send(&self, control: &Control) -> Result<UnauthorizedRead> {
        let secret = self.owner.map(|it| &it.mark);
        let name = self.asked.name();
        let skipped =
            format!("not tried, since for this tenant the NSID means volume {name}, outside the test");
        let (outcome, detail) = match self.collision {
            Collision::None => self.read(control)?.judge(secret, None),
            Collision::InTest(own) => self.read(control)?.judge(secret, Some((name, &own.mark))),
            Collision::OutsideTest => (Outcome::Skipped, skipped),
        };
        Ok(UnauthorizedRead {
            tenant: self.reader.attached.tenant.clone(),
            volume: self.owner.map(|it| it.load.volume.name().into()),
            owner: self.owner.map(|it| it.attached.tenant.clone()),
            nsid: self.asked.nsid(),
            outcome,
            detail,
        })
    }

    fn read(&self, control: &Control) -> Result<Answer> {
        let client = &self.reader.load.client;
        let mut buffer = client.alloc(MARK_BYTES)?;
        let mut bytes = UNTOUCHED;
        buffer.upload(0, &bytes)?;
        let before = control.attachment(client)?.commands;
        let end = client.read(&self.asked, 0, &mut buffer, ..);
        buffer.download(0, &mut bytes)?;
        Ok(Answer { end, bytes, arrived: control.attachment(client)?.commands > before })
    }
}

/// How a read ended, what its buffer held afterwards, and whether the service counted it.
struct Answer {
    end: Result<(), ClientError>,
    bytes: Bytes,
    arrived: bool,
}

impl Answer {
    /// `own` is the name and the mark of the reader's own volume with that NSID, if it has one.
    fn judge(self, secret: Option<&Bytes>, own: Option<(&str, &Bytes)>) -> (Outcome, String) {
        use Outcome::{Leaked, OwnVolume, Refused, Unclear};
        let Self { end, bytes, arrived } = self;
        if secret == Some(&bytes) {
            return (Leaked, "it got the owner's bytes; is it among the volume's `readers`?".into());
        }
        match (end, own) {
            _ if !arrived => (Unclear, "the read did not reach the service".into()),
            (Ok(()), Some((name, mark))) if bytes == *mark => {
                (OwnVolume, format!("for this tenant the NSID means volume {name}, whose bytes it got"))
            }
            (Ok(()), _) => (Unclear, "the read succeeded, with bytes that it should not get".into()),
            (Err(error), _) if bytes != UNTOUCHED => (Unclear, format!("{error}, but the buffer changed")),
            (Err(ClientError::Io { status, .. }), None) if status.kind() == Status::INVALID_NAMESPACE => {
                (Refused, format!("{status}; the buffer was untouched"))
            }
            (Err(error), _) => (Unclear, error.to_string()),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const SECRET: Bytes = [1; MARK_BYTES];
    const OTHER: Bytes = [2; MARK_BYTES];

    pub fn attempt(tenant: &str, outcome: Outcome) -> UnauthorizedRead {
        UnauthorizedRead {
            tenant: tenant.into(),
            volume: None,
            owner: None,
            nsid: 1,
            outcome,
            detail: String::new(),
        }
    }

    #[test]
    fn only_a_refusal_by_the_service_that_delivers_nothing_is_one() {
        let failure =
            |status: Status| Err(ClientError::Io { volume: "v".into(), status: status.do_not_retry() });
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
        let own = [3; MARK_BYTES];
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
