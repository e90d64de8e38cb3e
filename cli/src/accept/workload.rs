//! The three workloads: each one's attachment, and the checks that its volume must pass.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use forebay_gpu_client::{Client, Volume};
use serde::Serialize;

use super::attach::Attached;
use crate::client::{Control, find_volume};
use crate::lanes::LaneOptions;
use crate::load::{DEFAULT_SPAN_BYTES, Load};

/// Arrays of three are in this order.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Dataset,
    Checkpoint,
    Kv,
}

impl Role {
    /// As in flags.
    pub fn name(self) -> &'static str {
        ["dataset", "checkpoint", "kv"][self as usize]
    }

    pub fn title(self) -> &'static str {
        ["Dataset reads", "Checkpoints", "KV fetches"][self as usize]
    }
}

/// What the flags ask of a workload.
pub struct Shape {
    pub span_bytes: Option<u64>,
    pub io_bytes: u64,
    pub threads: Option<u32>,
}

/// A volume that may be overwritten, attached as its owner.
pub struct Workload {
    pub role: Role,
    pub tenant: String,
    pub attached: Attached,
    pub volume: Volume,
}

impl Workload {
    pub fn attach_all(control: &Control, volumes: [&str; 3], lanes: &LaneOptions) -> Result<[Self; 3]> {
        ensure!(
            BTreeSet::from(volumes).len() == 3,
            "--dataset, --checkpoint and --kv each need a volume of their own"
        );
        let status = control.status()?;
        let [dataset, checkpoint, kv] = volumes.map(|name| find_volume(&status, name));
        let tenants = [dataset?, checkpoint?, kv?].map(|volume| volume.tenant.as_str());
        ensure!(
            BTreeSet::from(tenants).len() > 1,
            "all three volumes belong to {:?}; the test needs two tenants or more",
            tenants[0]
        );
        let new = |role: Role, attached: Attached| {
            let volume = scratch_volume(&attached.client, volumes[role as usize])?;
            anyhow::Ok(Self { role, tenant: tenants[role as usize].into(), attached, volume })
        };
        let [dataset, checkpoint, kv] = Attached::all(control, tenants, &lanes.options())?;
        Ok([new(Role::Dataset, dataset)?, new(Role::Checkpoint, checkpoint)?, new(Role::Kv, kv)?])
    }

    pub fn client(&self) -> &Client {
        &self.attached.client
    }

    /// Asks the service again. Kernels write by NSID, and the document may have changed since.
    pub fn confirm_scratch(&self) -> Result<()> {
        let (name, old) = (self.volume.name(), self.volume.nsid());
        let new = scratch_volume(self.client(), name)?.nsid();
        ensure!(new == old, "volume {name:?} was replaced during the test: its NSID was {old}, and is {new}");
        Ok(())
    }

    /// Has all the memory that the workload will need, and has written nothing.
    pub fn load(&self, Shape { span_bytes, io_bytes, threads }: Shape) -> Result<Load<'_>> {
        let (name, size) = (self.volume.name(), self.volume.size_bytes());
        let span = span_bytes.unwrap_or(DEFAULT_SPAN_BYTES.min(size));
        ensure!(
            span <= size,
            "volume {name:?} has {size} bytes, and the test is to use {span}; lower --size or --checkpoint-size"
        );
        // With one unit to a thread, its buffer would hold the right bytes before a read had delivered any.
        let most = u32::try_from(span / io_bytes / 2).unwrap_or(u32::MAX);
        ensure!(
            most >= threads.unwrap_or(1),
            "{span} bytes of {name:?} are too few: each thread needs two I/Os of {io_bytes}; use more of it, or lower --{0}-io or --{0}-threads",
            self.role.name()
        );
        let mut load = Load::new(self.client(), &self.volume, span, io_bytes)?;
        let usual = load.default_threads().min(if self.client().gpu().is_some() { 64 } else { 4 });
        load.share_lanes(threads.unwrap_or(usual.min(most)))
            .with_context(|| format!("--{}-threads", self.role.name()))?;
        Ok(load)
    }
}

fn scratch_volume(client: &Client, name: &str) -> Result<Volume> {
    let volume = client.volume(name)?;
    ensure!(
        volume.is_scratch() && !volume.is_read_only(),
        "the test would destroy the data of {name:?}; it needs writable volumes marked `scratch = true`"
    );
    Ok(volume)
}
