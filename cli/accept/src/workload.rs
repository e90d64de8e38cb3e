//! The three workloads: each one's load, and the checks that its volume must pass.

use std::collections::BTreeSet;
use std::path::Path;

use forebay_admin::Control;
use forebay_control::v1::AttachmentStatus;
use forebay_gpu_client::{Client, Options, Volume};
use forebay_load::{DEFAULT_SPAN_BYTES, Load};
use serde::Serialize;

use crate::attach::Attached;
use crate::error::{Error, Result};

/// Less than the least that a workload fills.
pub const MARK_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dataset,
    Checkpoint,
    Kv,
}

impl Kind {
    /// Every array with an entry for each workload is in this order.
    pub const ALL: [Self; 3] = [Self::Dataset, Self::Checkpoint, Self::Kv];

    /// As in flags.
    pub fn name(self) -> &'static str {
        ["dataset", "checkpoint", "kv"][self as usize]
    }

    pub fn title(self) -> &'static str {
        ["Dataset reads", "Checkpoints", "KV fetches"][self as usize]
    }
}

/// What is asked of a workload. What is left out follows from its volume and its rings.
#[derive(Clone, Copy)]
pub struct IoPattern {
    pub span_bytes: Option<u64>,
    pub io_bytes: u64,
    pub threads: Option<u32>,
}

/// What the test runs on. Its arrays are in the order of [`Kind::ALL`].
pub struct Plan<'a> {
    pub volumes: [&'a str; 3],
    pub patterns: [IoPattern; 3],
    pub options: Options,
    /// The GPU to describe in the report, unless CPU lanes were asked for.
    pub gpu: Option<u32>,
    /// For a private service, where it keeps its data.
    pub loopback: Option<&'static str>,
    /// The report's folder, or else one that is named after the time.
    pub out: Option<&'a Path>,
}

/// A volume that may be overwritten, attached as its owner, with all the memory that its load will need.
pub struct Workload {
    pub kind: Kind,
    pub attached: Attached,
    pub load: Load,
    /// Random bytes by which a read of the volume's start is recognised.
    pub mark: [u8; MARK_BYTES],
}

/// The bytes that a workload has moved so far, as each side counts them.
pub struct ByteCounts {
    pub kernels: u64,
    pub service: AttachmentStatus,
}

impl Workload {
    /// Writes nothing.
    pub fn attach_all(control: &Control, plan: &Plan) -> Result<[Self; 3]> {
        let Plan { volumes, patterns, .. } = *plan;
        if BTreeSet::from(volumes).len() < 3 {
            return Err(Error::SharedVolume);
        }
        let [dataset, checkpoint, kv] = volumes.map(|name| control.volume(name));
        let tenants = [&*dataset?.tenant, &checkpoint?.tenant, &kv?.tenant];
        if BTreeSet::from(tenants).len() == 1 {
            return Err(Error::OneTenant(tenants[0].into()));
        }
        let new = |kind, attached| Self::new(kind, attached, volumes[kind as usize], patterns[kind as usize]);
        let [dataset, checkpoint, kv] = Attached::all(control, tenants, &plan.options)?;
        Ok([new(Kind::Dataset, dataset)?, new(Kind::Checkpoint, checkpoint)?, new(Kind::Kv, kv)?])
    }

    fn new(kind: Kind, attached: Attached, name: &str, pattern: IoPattern) -> Result<Self> {
        let IoPattern { span_bytes, io_bytes, threads } = pattern;
        let volume = scratch_volume(&attached.client, name)?;
        let size = volume.size_bytes();
        let span = span_bytes.unwrap_or(DEFAULT_SPAN_BYTES.min(size));
        // With one unit to a thread, its buffer would hold the right bytes before a read had delivered any.
        let most_threads = u32::try_from(span / io_bytes / 2).unwrap_or(u32::MAX);
        if span > size {
            return Err(Error::SpanTooLarge { name: name.into(), size, span });
        } else if most_threads < threads.unwrap_or(1) {
            return Err(Error::SpanTooSmall { name: name.into(), span, io_bytes, flag: kind.name() });
        }
        let mut load = Load::new(&attached.client, &volume, span, io_bytes)?;
        let usual_threads = load.threads().min(if attached.client.gpu().is_some() { 64 } else { 4 });
        let threads = threads.unwrap_or(usual_threads.min(most_threads));
        load.run_beside_others(threads).map_err(|cause| Error::Threads(kind.name(), cause))?;
        let random = uuid::Uuid::new_v4().into_bytes();
        Ok(Self { kind, attached, load, mark: std::array::from_fn(|at| random[at % random.len()]) })
    }

    /// Asks the service again. Kernels write by NSID, and the document may have changed since.
    pub fn confirm_scratch(&self) -> Result<()> {
        let name = self.load.volume.name();
        let old = self.load.volume.nsid();
        let new = scratch_volume(&self.load.client, name)?.nsid();
        if new == old { Ok(()) } else { Err(Error::Replaced { name: name.into(), old, new }) }
    }

    /// No kernel may be running, since freeing the buffer waits for them all.
    pub fn write_mark(&self) -> Result<()> {
        let mut buffer = self.load.client.alloc(MARK_BYTES)?;
        buffer.upload(0, &self.mark)?;
        self.confirm_scratch()?;
        Ok(self.load.client.write(&self.load.volume, 0, &buffer, ..)?)
    }

    pub fn byte_counts(&self, control: &Control) -> Result<ByteCounts> {
        Ok(ByteCounts { kernels: self.load.moved_bytes(), service: control.attachment(&self.load.client)? })
    }
}

fn scratch_volume(client: &Client, name: &str) -> Result<Volume> {
    let volume = client.volume(name)?;
    let is_writable_scratch = volume.is_scratch() && !volume.is_read_only();
    if is_writable_scratch { Ok(volume) } else { Err(Error::NotScratch(name.into())) }
}
