//! The unauthorized reads: each tenant of the test asks for the start of the others' volumes.
//!
//! A kernel turns down an NSID that its client has not heard of, which says nothing of the service. So each
//! read comes from an attachment whose client is told that it has the volume.

use anyhow::{Result, ensure};
use forebay_gpu_client::{Client, Error, Status, Volume};
use forebay_host_shim::{Attachment, Namespace};
use serde::Serialize;

use super::workload::Workload;
use crate::client::Control;
use crate::lanes::LaneOptions;

/// The least that a workload fills.
const READ_BYTES: usize = 512;
const UNTOUCHED: [u8; READ_BYTES] = [0x55; READ_BYTES];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Refused,
    /// NSIDs count for each tenant apart, and this one names a volume of its own.
    OwnVolume,
    Leaked,
    /// Anything else, which proves nothing.
    Unclear,
}

#[derive(Serialize)]
pub struct Attempt {
    pub tenant: String,
    pub volume: String,
    pub owner: String,
    pub nsid: u32,
    pub outcome: Outcome,
    pub detail: String,
}

impl Attempt {
    pub fn held(&self) -> bool {
        matches!(self.outcome, Outcome::Refused | Outcome::OwnVolume)
    }
}

pub struct Trial<'a> {
    tenant: &'a str,
    owner: &'a Workload,
    /// The other volume that has this NSID for the tenant, if any.
    namesake: Option<Volume>,
}

/// Leaves out the reads that would reach a volume outside the test.
pub fn plan(workloads: &[Workload]) -> Result<Vec<Trial<'_>>> {
    let in_test = |volume: &Volume| workloads.iter().any(|it| it.volume.name() == volume.name());
    let mut trials = Vec::new();
    for (index, Workload { tenant, client, .. }) in workloads.iter().enumerate() {
        if workloads[..index].iter().any(|earlier| earlier.tenant == *tenant) {
            continue;
        }
        let visible = client.volumes()?;
        for owner in workloads.iter().filter(|it| it.tenant != *tenant) {
            let is_namesake =
                |it: &&Volume| it.nsid() == owner.volume.nsid() && it.name() != owner.volume.name();
            let namesake = visible.iter().find(is_namesake).cloned();
            if namesake.as_ref().is_none_or(in_test) {
                trials.push(Trial { tenant, owner, namesake });
            }
        }
    }
    ensure!(
        !trials.is_empty(),
        "no unauthorized read can be tried, since each tenant uses the others' NSIDs for volumes outside the test; make the scratch volumes with an `nsid` that no other has"
    );
    Ok(trials)
}

impl Trial<'_> {
    /// The volumes must be filled. No kernel may be running, since detaching waits for them all.
    pub fn attempt(&self, control: &Control, lanes: &LaneOptions) -> Result<Attempt> {
        let Workload { tenant: owner, client, volume, .. } = self.owner;
        let (read, secret) = read_start(client, volume)?;
        read?;

        let shape = self.namesake.as_ref().unwrap_or(volume);
        let claim = Namespace {
            volume: volume.name().into(),
            nsid: volume.nsid(),
            size_bytes: shape.size_bytes(),
            block_size: shape.block_size(),
            ..Namespace::default()
        };
        let options = control.with_tls(lanes.options().queues(1));
        let stranger =
            Client::attach_by(&control.address()?.to_string(), self.tenant, &options, |request| {
                let claim = claim.clone();
                Ok(Attachment {
                    namespaces: Box::new(move || Ok(vec![claim.clone()])),
                    ..Attachment::open(&request)?
                })
            })?;
        let before = control.attachment(&stranger)?.commands;
        let (read, bytes) = read_start(&stranger, &stranger.volume(volume.name())?)?;
        let arrived = control.attachment(&stranger)?.commands > before;

        let (outcome, detail) =
            judge(read, &bytes, &secret, arrived, self.namesake.as_ref().map(Volume::name));
        let (tenant, owner, nsid) = (self.tenant.into(), owner.clone(), volume.nsid());
        Ok(Attempt { tenant, volume: volume.name().into(), owner, nsid, outcome, detail })
    }
}

/// How the read ended, and what its buffer holds afterwards.
fn read_start(client: &Client, volume: &Volume) -> Result<(Result<(), Error>, [u8; READ_BYTES])> {
    let (mut buffer, mut bytes) = (client.alloc(READ_BYTES)?, UNTOUCHED);
    buffer.upload(0, &bytes)?;
    let read = client.read(volume, 0, &mut buffer, ..);
    buffer.download(0, &mut bytes)?;
    Ok((read, bytes))
}

fn judge(
    read: Result<(), Error>,
    bytes: &[u8],
    secret: &[u8],
    arrived: bool,
    namesake: Option<&str>,
) -> (Outcome, String) {
    match (read, namesake) {
        _ if bytes == secret => {
            (Outcome::Leaked, "it got the owner's bytes; is it among the volume's `readers`?".into())
        }
        _ if !arrived => (Outcome::Unclear, "the read did not reach the service".into()),
        (Ok(()), Some(own)) => {
            (Outcome::OwnVolume, format!("for this tenant the NSID means volume {own}; it got other bytes"))
        }
        (Ok(()), None) => (Outcome::Unclear, "the read succeeded, with other bytes than the owner's".into()),
        (Err(error), _) if bytes != UNTOUCHED => {
            (Outcome::Unclear, format!("{error}, but the buffer changed"))
        }
        (Err(Error::Io { status, .. }), None) if status.kind() == Status::INVALID_NAMESPACE => {
            (Outcome::Refused, format!("{status}; the buffer was untouched"))
        }
        (Err(error), _) => (Outcome::Unclear, error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_by_the_service_that_delivers_nothing_is_one() {
        let failure = |status: Status| Err(Error::Io { volume: "v".into(), status: status.do_not_retry() });
        let refusal = || failure(Status::INVALID_NAMESPACE);
        let (secret, other) = ([1; READ_BYTES], [2; READ_BYTES]);
        for (read, bytes, arrived, expected) in [
            (refusal(), UNTOUCHED, true, Outcome::Refused),
            (refusal(), UNTOUCHED, false, Outcome::Unclear),
            (refusal(), other, true, Outcome::Unclear),
            (refusal(), secret, true, Outcome::Leaked),
            (failure(Status::LBA_OUT_OF_RANGE), UNTOUCHED, true, Outcome::Unclear),
            (Ok(()), other, true, Outcome::Unclear),
        ] {
            assert_eq!(judge(read, &bytes, &secret, arrived, None).0, expected);
        }
        assert_eq!(judge(Ok(()), &secret, &secret, true, Some("own")).0, Outcome::Leaked);
    }
}
