//! Verified load from the built-in kernel, for `bench`, `accept`, `check` and `demo`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use forebay_document::units::{parse_duration, parse_size};
use forebay_gpu_client::{Buffer, Client, Error, Shape, Status, Volume};
use forebay_kernels::load::{CHECK, Plan, RECORD, Tally, WRITE};
use zerocopy::{FromZeros, IntoBytes};

use crate::client::{Control, find_volume};
use crate::output;

pub const DEFAULT_SPAN_BYTES: u64 = 1 << 30;
/// The CPU build runs this many threads at once, and a timed run needs all of them to.
// limit: load.cpu-threads
const MAX_CPU_THREADS: u32 = 64;
// limit: load.gpu-threads
const MAX_GPU_THREADS: u32 = 1 << 16;
/// Meant to leave room for two more such kernels on a data-centre GPU. `accept` checks that its readers overlap.
// limit: load.sharing-warps
const MAX_SHARING_WARPS: u32 = 256;
/// A block runs on one multiprocessor. Warps are packed into this many, so that most of the GPU stays free.
const BLOCKS: u32 = 16;
/// The kernel's launch bound.
const MAX_BLOCK_WARPS: u32 = 16;
/// How much of a sweep one launch does, between reports of its progress.
const SWEEP_BYTES: u64 = 256 << 20;

pub fn parse_io_size(text: &str) -> Result<u64> {
    let bytes = parse_size(text)?;
    ensure!(
        bytes.is_multiple_of(512) && (512..=1 << 20).contains(&bytes),
        "it must be a multiple of 512 up to 1MiB"
    );
    Ok(bytes)
}

pub fn parse_run_time(text: &str) -> Result<Duration> {
    let time = parse_duration(text)?;
    ensure!(
        // limit: load.time
        (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(&time),
        "it must be from 1ms to an hour"
    );
    Ok(time)
}

/// A run whose data was verified.
#[derive(serde::Serialize)]
pub struct Measurement {
    pub threads: u32,
    /// On a GPU, the kernel used no more multiprocessors than this.
    pub blocks: u32,
    pub io_bytes: u64,
    pub operations: u64,
    pub seconds: f64,
    pub iops: f64,
    pub gigabytes_per_second: f64,
    pub mean_microseconds: f64,
    pub p50_microseconds: f64,
    pub p99_microseconds: f64,
    /// The share of their time that the threads spent waiting in calls.
    pub waiting: f64,
    /// What the service asked of the volume's back end meanwhile, for all its clients.
    pub backend_read_bytes: u64,
    pub backend_written_bytes: u64,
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

/// A launch's blocks, the lanes of each, and how many of a warp's make requests. The others help to copy.
struct Spread {
    blocks: u32,
    lanes: u32,
    active: u32,
}

/// The start of a volume, in units of one I/O, with a checksum for each.
pub struct Load<'a> {
    client: &'a Client,
    volume: &'a Volume,
    units: u64,
    unit_bytes: u64,
    checksums: Buffer,
    tally: Buffer,
    /// What [`Self::share_lanes`] settled: the threads, and a unit of buffer for each.
    shared: Option<(u32, Buffer)>,
    moved_bytes: u64,
    seed: u64,
}

impl<'a> Load<'a> {
    pub fn new(client: &'a Client, volume: &'a Volume, span_bytes: u64, unit_bytes: u64) -> Result<Self> {
        let units = span_bytes / unit_bytes;
        ensure!(
            units > 0,
            "{span_bytes} bytes hold no I/O of {unit_bytes}; use more of the volume, or smaller I/Os"
        );
        let (checksums, tally) = (client.alloc(8 * units as usize)?, client.alloc(size_of::<Tally>())?);
        // New for each load, so that what an earlier one wrote cannot pass for this one's.
        let seed = std::time::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
        Ok(Self { client, volume, units, unit_bytes, checksums, tally, shared: None, moved_bytes: 0, seed })
    }

    /// As many threads as the rings' staging has room for.
    pub fn default_threads(&self) -> u32 {
        let slots_each = self.unit_bytes.div_ceil(4096).min(self.client.depth().min(32).into()) as u32;
        (self.client.queues() * (self.client.depth() / slots_each)).min(self.max_threads())
    }

    fn max_threads(&self) -> u32 {
        if self.client.gpu().is_some() { MAX_GPU_THREADS } else { MAX_CPU_THREADS }
    }

    /// Refuses what [`Self::measure`] would.
    pub fn check_threads(&self, threads: u32) -> Result<()> {
        let most = self.max_threads();
        ensure!((1..=most).contains(&threads), "these lanes can run 1 to {most} threads, not {threads}");
        Ok(())
    }

    /// The most lanes of a warp that make requests: as many as one grab of slots can serve.
    fn most_active(&self) -> u32 {
        if self.client.gpu().is_some() { (32 / self.unit_bytes.div_ceil(4096)).max(1) as u32 } else { 1 }
    }

    /// On a GPU, threads are spread over two warps for each queue, since a warp copies its lanes' payloads
    /// one after the other.
    fn spread(&self, threads: u32) -> Spread {
        if self.client.gpu().is_none() {
            return Spread { blocks: threads, lanes: 1, active: 1 };
        }
        let wanted_warps = (2 * self.client.queues()).min(BLOCKS * MAX_BLOCK_WARPS);
        let active = threads.div_ceil(wanted_warps).min(self.most_active());
        let warps = threads.div_ceil(active);
        let each = warps.div_ceil(BLOCKS).min(MAX_BLOCK_WARPS);
        Spread { blocks: warps.div_ceil(each), lanes: 32 * each, active }
    }

    /// How many threads return from a call together, so that each is timed as the slowest of them.
    pub fn threads_together(&self) -> u32 {
        self.spread(self.threads()).active
    }

    /// Settles the number of threads, and readies the load to run beside others: its launches then keep one
    /// set of buffers, since freeing waits for every kernel on the GPU. A buffer so starts with the unit that
    /// it last held, and the span must have two units for each thread if a check is to prove a delivery.
    pub fn share_lanes(&mut self, threads: u32) -> Result<()> {
        let most = self.max_threads().min(MAX_SHARING_WARPS * self.most_active());
        ensure!(
            (1..=most).contains(&threads),
            "these lanes can run 1 to {most} threads with I/Os of this size, not {threads}"
        );
        self.shared = Some((threads, self.new_buffers(threads)?));
        Ok(())
    }

    fn new_buffers(&self, threads: u32) -> Result<Buffer> {
        Ok(self.client.alloc(threads as usize * self.unit_bytes as usize)?)
    }

    pub fn threads(&self) -> u32 {
        self.shared.as_ref().map_or_else(|| self.default_threads(), |(threads, _)| *threads)
    }

    /// What its kernels have read and written so far.
    pub fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }

    pub fn unit_bytes(&self) -> u64 {
        self.unit_bytes
    }

    pub fn span_bytes(&self) -> u64 {
        self.units * self.unit_bytes
    }

    fn progress(&self, doing: &'static str) -> impl Fn(u64) -> Result<()> + use<> {
        let bar = output::progress(doing, Some(self.span_bytes()));
        move |bytes| {
            bar.inc(bytes);
            Ok(())
        }
    }

    /// [`Self::store`], with a progress bar.
    pub fn fill(&mut self) -> Result<()> {
        self.store(self.progress("filling"))
    }

    /// Overwrites every unit with a new pattern, and flushes. `stepped` is told the bytes of each launch,
    /// and its error ends the work.
    pub fn store(&mut self, stepped: impl Fn(u64) -> Result<()>) -> Result<()> {
        self.seed += 1;
        self.sweep(WRITE, stepped)?;
        Ok(self.client.flush(self.volume)?)
    }

    /// Reads every unit, and checks each. `stepped` is as for [`Self::store`].
    pub fn verify(&mut self, stepped: impl Fn(u64) -> Result<()>) -> Result<()> {
        self.sweep(CHECK, stepped)
    }

    /// Reads every unit, to learn what later reads must return.
    pub fn survey(&mut self) -> Result<()> {
        self.sweep(RECORD, self.progress("surveying"))
    }

    /// After [`Self::survey`], the share of the units that equal the one before, as unwritten ones do.
    pub fn uniform_share(&self) -> Result<f64> {
        let mut checksums = vec![0u64; self.units as usize];
        self.checksums.download(0, checksums.as_mut_bytes())?;
        let repeats = checksums.windows(2).filter(|pair| pair[0] == pair[1]).count();
        Ok(repeats as f64 / self.units as f64)
    }

    /// Reads random units for `time`, and checks each.
    pub fn read_for(&mut self, time: Duration) -> Result<Tally> {
        Ok(self.at_random(CHECK, self.threads(), time)?.0)
    }

    fn at_random(&mut self, action: u32, threads: u32, time: Duration) -> Result<(Tally, Duration)> {
        self.seed += 1;
        self.launch(Plan { duration_ns: time.as_nanos() as u64, ..self.plan(action) }, threads)
    }

    fn sweep(&mut self, action: u32, stepped: impl Fn(u64) -> Result<()>) -> Result<()> {
        let (step, threads) = (SWEEP_BYTES / self.unit_bytes, self.threads());
        for first_unit in (0..self.units).step_by(step as usize) {
            let units = step.min(self.units - first_unit);
            let (tally, _) = self.launch(Plan { first_unit, units, ..self.plan(action) }, threads)?;
            ensure!(tally.operations == units, "the kernel did {} of {units} I/Os", tally.operations);
            stepped(units * self.unit_bytes)?;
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
        self.check_threads(threads)?;
        let (before, backend_before) = (self.served_bytes(control)?, self.backend_bytes(control)?);
        let (tally, elapsed) = self.at_random(if write { WRITE } else { CHECK }, threads, time)?;
        let (operations, seconds) = (tally.operations, elapsed.as_secs_f64());
        let served = self.served_bytes(control)?.wrapping_sub(before);
        let bytes = operations * self.unit_bytes;
        ensure!(operations > 0, "the kernel did no I/O");
        ensure!(served == bytes, "the kernel counted {bytes} bytes, but the service {served}");
        if write {
            self.client.flush(self.volume)?;
        }
        let backend = self.backend_bytes(control)?;
        if write {
            self.verify(self.progress("verifying"))?;
        }
        Ok(Measurement {
            threads,
            blocks: self.spread(threads).blocks,
            io_bytes: self.unit_bytes,
            operations,
            seconds,
            iops: operations as f64 / seconds,
            gigabytes_per_second: bytes as f64 / seconds / 1e9,
            mean_microseconds: tally.waited_ns as f64 / operations as f64 / 1e3,
            p50_microseconds: tally.latency_ns(0.5) / 1e3,
            p99_microseconds: tally.latency_ns(0.99) / 1e3,
            waiting: tally.waited_ns as f64 / 1e9 / seconds / f64::from(threads),
            backend_read_bytes: backend.0.saturating_sub(backend_before.0),
            backend_written_bytes: backend.1.saturating_sub(backend_before.1),
        })
    }

    fn backend_bytes(&self, control: &Control) -> Result<(u64, u64)> {
        let status = control.status()?;
        find_volume(&status, self.volume.name()).map(|it| (it.backend_read_bytes, it.backend_written_bytes))
    }

    fn served_bytes(&self, control: &Control) -> Result<u64> {
        control.attachment(self.client).map(|ours| ours.direct_bytes + ours.staged_bytes)
    }

    fn plan(&self, action: u32) -> Plan {
        let Self { units, unit_bytes, seed, .. } = *self;
        Plan { first_unit: 0, units, unit_bytes, duration_ns: 0, seed, nsid: self.volume.nsid(), action }
    }

    fn launch(&mut self, plan: Plan, threads: u32) -> Result<(Tally, Duration)> {
        let Spread { blocks, lanes, active } = self.spread(threads);
        let shape = Shape::new(blocks, lanes);
        // Otherwise they are new, so that what an earlier launch left cannot pass for a read's bytes.
        let new;
        let data = match &self.shared {
            Some((most, buffers)) if threads <= *most => buffers.address(),
            _ => {
                new = self.new_buffers(threads)?;
                new.address()
            }
        };
        let mut tally = Tally::new_zeroed();
        self.tally.upload(0, tally.as_bytes())?;
        let (client, checksums, results) =
            (self.client.address(), self.checksums.address(), self.tally.address());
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
        self.moved_bytes += tally.operations * self.unit_bytes;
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
