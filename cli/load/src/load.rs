//! The launches of `kernels/builtin/load.cu` on one volume, and the checksums that they keep between them.

use std::ops::ControlFlow;
use std::time::{Duration, Instant, UNIX_EPOCH};

use forebay_gpu_client::{Argument, Buffer, Client, Shape, Status, Volume};
use forebay_kernels::load::{CHECK, Plan, RECORD, Tally, WRITE};
use zerocopy::{FromZeros, IntoBytes};

use crate::error::{Error, Result};
use crate::grid::{self, Grid};

pub const DEFAULT_SPAN_BYTES: u64 = 1 << 30;
/// How much of a sweep one launch does.
const STEP_BYTES: u64 = 256 << 20;

/// Is told the bytes of each launch of a sweep over the span, and may stop the sweep.
pub type OnStep<'a> = &'a dyn Fn(u64) -> ControlFlow<()>;
pub const UNWATCHED: OnStep = &|_| ControlFlow::Continue(());

/// The start of a volume, called its span, in units of one I/O, with a checksum for each.
pub struct Load {
    pub client: Client,
    pub volume: Volume,
    units: u64,
    io_bytes: u64,
    threads: u32,
    checksums: Buffer,
    tally: Buffer,
    /// A unit for each thread, if all launches use the same ones. See [`Self::run_beside_others`].
    kept_buffers: Option<Buffer>,
    moved_bytes: u64,
    seed: u64,
}

impl Load {
    /// It has as many threads as the rings' staging has room for.
    pub fn new(client: &Client, volume: &Volume, span_bytes: u64, io_bytes: u64) -> Result<Self> {
        let units = span_bytes / io_bytes;
        if units == 0 {
            return Err(Error::SpanTooSmall { span_bytes, io_bytes });
        }
        let slots_each = io_bytes.div_ceil(4096).min(client.depth().min(32).into()) as u32;
        Ok(Self {
            client: client.clone(),
            volume: volume.clone(),
            units,
            io_bytes,
            threads: (client.queues() * (client.depth() / slots_each)).min(grid::max_threads(client)),
            checksums: client.alloc(8 * units as usize)?,
            tally: client.alloc(size_of::<Tally>())?,
            kept_buffers: None,
            moved_bytes: 0,
            // New for each load, so that what an earlier one wrote cannot pass for this one's.
            seed: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        })
    }

    /// Refuses a number of threads that these lanes cannot run at once.
    pub fn check_threads(&self, threads: u32) -> Result<()> {
        let most = grid::max_threads(&self.client);
        if (1..=most).contains(&threads) { Ok(()) } else { Err(Error::Threads { threads, most }) }
    }

    /// Sets the number of threads, and has all launches keep one set of buffers, since freeing waits for every
    /// kernel on the GPU. A buffer then starts with the unit that it last held. So the span must have two units
    /// for each thread, or a check would not prove that a read delivered anything.
    pub fn run_beside_others(&mut self, threads: u32) -> Result<()> {
        let most = grid::max_concurrent_threads(&self.client, self.io_bytes);
        if !(1..=most).contains(&threads) {
            return Err(Error::ConcurrentThreads { threads, most });
        }
        self.kept_buffers = Some(self.client.alloc(threads as usize * self.io_bytes as usize)?);
        self.threads = threads;
        Ok(())
    }

    pub fn threads(&self) -> u32 {
        self.threads
    }

    /// How many threads return from a call together, so that each is timed as the slowest of them.
    pub fn threads_together(&self) -> u32 {
        Grid::new(&self.client, self.io_bytes, self.threads).active_lanes
    }

    /// What its kernels have read and written so far.
    pub fn moved_bytes(&self) -> u64 {
        self.moved_bytes
    }

    pub fn io_bytes(&self) -> u64 {
        self.io_bytes
    }

    pub fn span_bytes(&self) -> u64 {
        self.units * self.io_bytes
    }

    /// Overwrites every unit with a new pattern, and flushes.
    pub fn fill(&mut self, on_step: OnStep) -> Result<()> {
        self.seed += 1;
        self.sweep(WRITE, on_step)?;
        Ok(self.client.flush(&self.volume)?)
    }

    /// Reads every unit, to learn what later reads must return.
    pub fn record_checksums(&mut self, on_step: OnStep) -> Result<()> {
        self.sweep(RECORD, on_step)
    }

    /// Reads every unit, and checks each.
    pub fn verify(&mut self, on_step: OnStep) -> Result<()> {
        self.sweep(CHECK, on_step)
    }

    /// The share of the units whose checksum equals that of the one before, as those of unwritten ones do.
    pub fn uniform_share(&self) -> Result<f64> {
        let mut checksums = vec![0u64; self.units as usize];
        self.checksums.download(0, checksums.as_mut_bytes())?;
        let repeats = checksums.windows(2).filter(|pair| pair[0] == pair[1]).count();
        Ok(repeats as f64 / self.units as f64)
    }

    /// Reads random units for `time`, and checks each.
    pub fn read_for(&mut self, time: Duration) -> Result<Tally> {
        Ok(self.at_random(CHECK, self.threads, time)?.0)
    }

    /// Does the kernel's `action` to random units for `time`. Also says how long the launch took.
    pub(crate) fn at_random(
        &mut self,
        action: u32,
        threads: u32,
        time: Duration,
    ) -> Result<(Tally, Duration)> {
        self.check_threads(threads)?;
        self.seed += 1;
        self.launch(Plan { duration_ns: time.as_nanos() as u64, ..self.plan(action) }, threads)
    }

    fn sweep(&mut self, action: u32, on_step: OnStep) -> Result<()> {
        let step = STEP_BYTES / self.io_bytes;
        for first_unit in (0..self.units).step_by(step as usize) {
            let units = step.min(self.units - first_unit);
            let (tally, _) = self.launch(Plan { first_unit, units, ..self.plan(action) }, self.threads)?;
            if tally.operations != units {
                return Err(Error::Incomplete { done: tally.operations, wanted: units });
            }
            on_step(units * self.io_bytes).continue_value().ok_or(Error::Stopped)?;
        }
        Ok(())
    }

    fn plan(&self, action: u32) -> Plan {
        let Self { units, io_bytes: unit_bytes, seed, .. } = *self;
        Plan { first_unit: 0, units, unit_bytes, duration_ns: 0, seed, nsid: self.volume.nsid(), action }
    }

    fn launch(&mut self, plan: Plan, threads: u32) -> Result<(Tally, Duration)> {
        let Grid { blocks, block_lanes, active_lanes } = Grid::new(&self.client, self.io_bytes, threads);
        let buffers = match &self.kept_buffers {
            Some(kept) if threads <= self.threads => kept,
            // New ones, so that what an earlier launch left cannot pass for a read's bytes.
            _ => &self.client.alloc(threads as usize * self.io_bytes as usize)?,
        };
        let mut tally = Tally::new_zeroed();
        self.tally.upload(0, tally.as_bytes())?;
        let client = self.client.address();
        let [data, checksums, results] = [buffers, &self.checksums, &self.tally].map(Buffer::address);
        let arguments: [&dyn Argument; _] =
            [&client, &plan, &threads, &active_lanes, &data, &checksums, &results];
        let started = Instant::now();
        // SAFETY: the kernel's arguments, with a unit of buffer for each thread and a checksum for each unit.
        unsafe { self.client.builtin().launch("forebay_load", Shape::new(blocks, block_lanes), &arguments)? };
        let elapsed = started.elapsed();
        self.client.check()?;
        self.tally.download(0, tally.as_mut_bytes())?;
        self.moved_bytes += tally.operations * self.io_bytes;
        if tally.failure != 0 {
            let status = Status(tally.failure as u16);
            return Err(forebay_gpu_client::Error::Io { volume: self.volume.name().into(), status }.into());
        }
        if tally.mismatches == 0 { Ok((tally, elapsed)) } else { Err(Error::Mismatches(tally.mismatches)) }
    }
}
