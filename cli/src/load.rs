//! Verified load from the built-in kernel, for `bench` and `demo`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use forebay_gpu_client::{Buffer, Client, Error, Shape, Status, Volume};
use forebay_kernels::load::{CHECK, Plan, RECORD, Tally, WRITE};
use zerocopy::{FromZeros, IntoBytes};

use crate::client::Control;
use crate::output;

/// The CPU build runs this many threads at once, and a timed run needs all of them to.
const MAX_CPU_THREADS: u32 = 64;
const MAX_GPU_THREADS: u32 = 1 << 16;
/// How much of a sweep one launch does, between steps of the progress bar.
const SWEEP_BYTES: u64 = 256 << 20;

/// A run whose data was verified.
#[derive(serde::Serialize)]
pub struct Measurement {
    pub threads: u32,
    pub io_bytes: u64,
    pub operations: u64,
    pub seconds: f64,
    pub iops: f64,
    pub gigabytes_per_second: f64,
    pub p50_microseconds: f64,
    pub p99_microseconds: f64,
    /// The share of their time that the threads spent waiting in calls.
    pub waiting: f64,
}

impl Measurement {
    pub const HEADS: [&str; 6] = ["work", "IOPS", "GB/s", "p50 latency", "p99 latency", "waiting"];

    pub fn row(&self, work: String) -> [String; 6] {
        let latency = |micros: f64| {
            if micros < 1000.0 { format!("{micros:.1} µs") } else { format!("{:.1} ms", micros / 1e3) }
        };
        let [iops, bandwidth] = rate_cells(self.operations, self.operations * self.io_bytes, self.seconds);
        [
            work,
            iops,
            bandwidth,
            latency(self.p50_microseconds),
            latency(self.p99_microseconds),
            format!("{:.0} %", 100.0 * self.waiting),
        ]
    }
}

/// The IOPS and GB/s cells of a row.
pub fn rate_cells(operations: u64, bytes: u64, seconds: f64) -> [String; 2] {
    [
        indicatif::HumanCount((operations as f64 / seconds) as u64).to_string(),
        format!("{:.3}", bytes as f64 / seconds / 1e9),
    ]
}

/// How data reaches the kernels, in words.
pub fn describe_path(client: &Client) -> String {
    let reason = client.staged_reason().map(|reason| format!(", since {reason}")).unwrap_or_default();
    format!("{}, over {}{reason}", client.data_path(), client.link_name())
}

/// What runs the kernels, in words.
pub fn describe_lanes(client: &Client) -> String {
    match (client.gpu(), client.no_gpu_reason()) {
        (Some(gpu), _) => format!("GPU, {}", gpu.name),
        (None, Some(reason)) => format!("CPU lanes, since {reason}"),
        (None, None) => "CPU lanes".into(),
    }
}

/// The start of a volume, in units of one I/O, with a checksum for each.
pub struct Load<'a> {
    client: &'a Client,
    volume: &'a Volume,
    units: u64,
    unit_bytes: u64,
    checksums: Buffer,
    tally: Buffer,
    seed: u64,
}

impl<'a> Load<'a> {
    pub fn new(client: &'a Client, volume: &'a Volume, span_bytes: u64, unit_bytes: u64) -> Result<Self> {
        let units = span_bytes / unit_bytes;
        ensure!(units > 0, "{span_bytes} bytes hold no I/O of {unit_bytes}");
        let (checksums, tally) = (client.alloc(8 * units as usize)?, client.alloc(size_of::<Tally>())?);
        // New for each load, so that what an earlier one wrote cannot pass for this one's.
        let seed = std::time::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
        Ok(Self { client, volume, units, unit_bytes, checksums, tally, seed })
    }

    /// As many threads as the rings' staging has room for.
    pub fn default_threads(&self) -> u32 {
        let slots_each = self.unit_bytes.div_ceil(4096).min(self.client.depth().min(32).into()) as u32;
        (self.client.queues() * (self.client.depth() / slots_each)).min(self.max_threads())
    }

    fn max_threads(&self) -> u32 {
        if self.client.gpu().is_some() { MAX_GPU_THREADS } else { MAX_CPU_THREADS }
    }

    /// Overwrites every unit with a pattern.
    pub fn fill(&mut self) -> Result<()> {
        self.sweep("filling", WRITE)?;
        Ok(self.client.flush(self.volume)?)
    }

    /// Reads every unit, to learn what later reads must return.
    pub fn survey(&mut self) -> Result<()> {
        self.sweep("surveying", RECORD)
    }

    fn sweep(&mut self, doing: &'static str, action: u32) -> Result<()> {
        let bar = output::progress(doing, Some(self.units * self.unit_bytes));
        let (step, threads) = (SWEEP_BYTES / self.unit_bytes, self.default_threads());
        for first_unit in (0..self.units).step_by(step as usize) {
            let units = step.min(self.units - first_unit);
            let (tally, _) = self.launch(Plan { first_unit, units, ..self.plan(action) }, threads)?;
            ensure!(tally.operations == units, "the kernel did {} of {units} I/Os", tally.operations);
            bar.inc(units * self.unit_bytes);
        }
        Ok(())
    }

    /// Reads random units, and checks each. After [`Self::fill`] it may write them instead, and then
    /// checks the whole span.
    pub fn measure(
        &mut self,
        control: &Control,
        write: bool,
        threads: u32,
        time: Duration,
    ) -> Result<Measurement> {
        let most = self.max_threads();
        ensure!((1..=most).contains(&threads), "these lanes can run 1 to {most} threads, not {threads}");
        self.seed += 1;
        let plan =
            Plan { duration_ns: time.as_nanos() as u64, ..self.plan(if write { WRITE } else { CHECK }) };
        let before = self.served_bytes(control)?;
        let (tally, elapsed) = self.launch(plan, threads)?;
        let (operations, seconds) = (tally.operations, elapsed.as_secs_f64());
        let served = self.served_bytes(control)?.wrapping_sub(before);
        let bytes = operations * self.unit_bytes;
        ensure!(operations > 0, "the kernel did no I/O");
        ensure!(served == bytes, "the kernel counted {bytes} bytes, but the service {served}");
        if write {
            self.sweep("verifying", CHECK)?;
        }
        Ok(Measurement {
            threads,
            io_bytes: self.unit_bytes,
            operations,
            seconds,
            iops: operations as f64 / seconds,
            gigabytes_per_second: bytes as f64 / seconds / 1e9,
            p50_microseconds: tally.latency_ns(0.5) / 1e3,
            p99_microseconds: tally.latency_ns(0.99) / 1e3,
            waiting: tally.waited_ns as f64 / 1e9 / seconds / f64::from(threads),
        })
    }

    fn served_bytes(&self, control: &Control) -> Result<u64> {
        let attachments = control.status()?.attachments;
        match attachments.iter().find(|attachment| attachment.id == self.client.id()) {
            Some(ours) => Ok(ours.direct_bytes + ours.staged_bytes),
            None => bail!("the service has ended the attachment"),
        }
    }

    fn plan(&self, action: u32) -> Plan {
        let Self { units, unit_bytes, seed, .. } = *self;
        Plan { first_unit: 0, units, unit_bytes, duration_ns: 0, seed, nsid: self.volume.nsid(), action }
    }

    fn launch(&mut self, plan: Plan, threads: u32) -> Result<(Tally, Duration)> {
        // On a GPU a block is one warp, of which as many lanes make requests as one grab of slots can
        // serve. The others help to copy.
        let (lanes, active) = match self.client.gpu() {
            Some(_) => (32, (32 / self.unit_bytes.div_ceil(4096)).max(1) as u32),
            None => (1, 1),
        };
        let shape = Shape::new(threads.div_ceil(active), lanes);
        let buffers = self.client.alloc(threads as usize * self.unit_bytes as usize)?;
        let mut tally = Tally::new_zeroed();
        self.tally.upload(0, tally.as_bytes())?;
        let (client, data, checksums, results) =
            (self.client.address(), buffers.address(), self.checksums.address(), self.tally.address());
        let started = Instant::now();
        // SAFETY: the kernel's arguments, with a unit of buffer for each thread and a checksum for each unit.
        unsafe {
            self.client.builtin().launch(
                "forebay_load",
                shape,
                &[&client, &plan, &threads, &active, &data, &checksums, &results],
            )?
        };
        let elapsed = started.elapsed();
        self.client.check()?;
        self.tally.download(0, tally.as_mut_bytes())?;
        if tally.failure != 0 {
            bail!(Error::Io { volume: self.volume.name().into(), status: Status(tally.failure as u16) });
        }
        ensure!(
            tally.mismatches == 0,
            "{} reads returned other data than expected; is something else writing to the volume?",
            tally.mismatches
        );
        Ok((tally, elapsed))
    }
}
