//! The three workloads at once, each launched from a thread of its own.
//!
//! On a GPU they share the primary context, and each thread has its own stream, so that their kernels can run
//! side by side. No kernel waits for another or for the host. Nothing here may allocate, free, attach or detach: those
//! wait for every kernel on the GPU, and would stall one tenant for another.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use forebay_load::{Error as LoadError, Load};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::latency::{Histogram, Percentiles};
use crate::workload::{Kind, Workload};

const TICK: Duration = Duration::from_millis(50);

#[derive(Default, Serialize)]
pub struct Mix {
    pub seconds: f64,
    pub dataset: Reads,
    pub kv: Reads,
    pub checkpoints: Vec<Checkpoint>,
    /// Failed I/O, wrong data, and counts that the service does not confirm.
    pub faults: Vec<Fault>,
}

#[derive(Serialize)]
pub struct Fault {
    pub workload: Kind,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct Reads {
    pub operations: u64,
    pub operations_per_second: f64,
    pub bytes_per_second: f64,
    pub mean_in_flight: f64,
    /// The least share of the time for which its kernel was running.
    pub running: f64,
    pub between_checkpoints: Option<Percentiles>,
    pub during_checkpoints: Option<Percentiles>,
    pub samples: Vec<Sample>,
}

/// One launch of a reader's kernel. It starts where the one before ends.
#[derive(Serialize)]
pub struct Sample {
    pub end_seconds: f64,
    pub operations_per_second: f64,
    pub p99_seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct Checkpoint {
    pub start_seconds: f64,
    /// From the first write until the flush has completed.
    pub drain_seconds: f64,
    pub restore_seconds: f64,
}

impl Reads {
    /// The worse of the two. Over the whole run, the many quick reads between checkpoints would hide the few
    /// slow ones during them.
    pub fn p99_seconds(&self) -> Option<f64> {
        let tails = self.between_checkpoints.iter().chain(&self.during_checkpoints);
        tails.map(|tail| tail.p99_seconds).reduce(f64::max)
    }
}

impl Mix {
    /// Keeps only a workload's first fault, since one that broke off has no count to compare.
    pub(crate) fn note_fault(&mut self, workload: Kind, result: Result<()>) {
        match result {
            // It is another workload's fault that stops a load.
            Ok(()) | Err(Error::Load(LoadError::Stopped)) => {}
            Err(_) if self.faults.iter().any(|fault| fault.workload == workload) => {}
            Err(error) => self.faults.push(Fault { workload, message: format!("{:#}", anyhow!(error)) }),
        }
    }
}

/// What the threads share. The atomics order nothing else.
struct Shared {
    started: Instant,
    /// The least that the run lasts.
    time: Duration,
    is_over: AtomicBool,
    /// Rises as a checkpoint starts and as it ends, so it is odd during one.
    edges: AtomicU32,
    /// The length of the checkpoints that have ended.
    checkpoint_ns: AtomicU64,
}

impl Shared {
    fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Fails, also when `moment` has passed, if the run is over.
    fn wait_until(&self, moment: Duration) -> Result<()> {
        while !self.is_over.load(Relaxed) {
            let Some(left) = moment.checked_sub(self.started.elapsed()) else { return Ok(()) };
            std::thread::sleep(left.min(TICK));
        }
        Err(LoadError::Stopped.into())
    }
}

/// The loads must be filled. The first fault ends the run.
pub fn run([dataset, checkpoint, kv]: &mut [Workload; 3], time: Duration, checkpoints: u32) -> Mix {
    let started = Instant::now();
    let shared = Shared { started, time, is_over: false.into(), edges: 0.into(), checkpoint_ns: 0.into() };
    let launch_time = (time / 200).clamp(Duration::from_millis(100), Duration::from_secs(1));
    let mut mix = Mix::default();
    let results = std::thread::scope(|scope| {
        let dataset = scope.spawn(|| read(&mut dataset.load, &shared, launch_time, &mut mix.dataset));
        let kv = scope.spawn(|| read(&mut kv.load, &shared, launch_time, &mut mix.kv));
        let saved = save(checkpoint, &shared, checkpoints, &mut mix.checkpoints);
        shared.is_over.store(true, Relaxed);
        let [dataset, kv] = [dataset, kv].map(|reader| reader.join().expect("a reader does not panic"));
        [dataset, saved, kv]
    });
    mix.seconds = shared.seconds();
    Kind::ALL.into_iter().zip(results).for_each(|(kind, result)| mix.note_fault(kind, result));
    mix
}

/// Launches a reader's kernel until the run is over. `reads` holds its figures even if a launch fails.
fn read(load: &mut Load, shared: &Shared, launch_time: Duration, reads: &mut Reads) -> Result<()> {
    let mut between = Histogram::EMPTY;
    let mut during = Histogram::EMPTY;
    let mut waited_seconds = 0.0;
    let mut running_seconds = 0.0;
    let mut overlapping_seconds = 0.0;
    let mut edges = 0u32;
    let result = loop {
        let tally = match load.read_for(launch_time) {
            Ok(tally) => tally,
            Err(error) => break Err(error.into()),
        };
        let is_last = shared.is_over.load(Relaxed);
        let edges_before = std::mem::replace(&mut edges, shared.edges.load(Relaxed));
        let end_seconds = shared.seconds();
        let seconds = end_seconds - reads.samples.last().map_or(0.0, |it| it.end_seconds);
        let latencies = Histogram(tally.latencies);
        if edges == edges_before && edges.is_multiple_of(2) {
            between.add(&latencies);
        } else {
            during.add(&latencies);
            overlapping_seconds += seconds;
        }
        let waited = tally.waited_ns as f64 / 1e9;
        waited_seconds += waited;
        running_seconds += launch_time.as_secs_f64().max(waited / f64::from(load.threads()));
        reads.operations += tally.operations;
        let operations_per_second = tally.operations as f64 / seconds;
        let p99_seconds = latencies.percentiles(1.0).map(|it| it.p99_seconds);
        reads.samples.push(Sample { end_seconds, operations_per_second, p99_seconds });
        if is_last {
            break Ok(());
        }
    };
    shared.is_over.store(true, Relaxed);
    // The time of a launch that failed counts too.
    let seconds = shared.seconds();
    // A launch that overlaps a checkpoint also has quick reads from before and after it.
    let checkpoint_seconds = shared.checkpoint_ns.load(Relaxed) as f64 / 1e9;
    let part = if checkpoint_seconds > 0.0 { checkpoint_seconds / overlapping_seconds } else { 1.0 };
    reads.operations_per_second = reads.operations as f64 / seconds;
    reads.bytes_per_second = (reads.operations * load.io_bytes()) as f64 / seconds;
    reads.mean_in_flight = waited_seconds / seconds;
    reads.running = running_seconds / seconds;
    reads.between_checkpoints = between.percentiles(1.0);
    reads.during_checkpoints = during.percentiles(part.min(1.0));
    result
}

/// Starts each checkpoint in the middle of its share of the time, or as soon as the one before allows. One that
/// the readers did not accompany to its end is dropped.
fn save(saver: &mut Workload, shared: &Shared, count: u32, done: &mut Vec<Checkpoint>) -> Result<()> {
    let until_over = |_| if shared.is_over.load(Relaxed) { Break(()) } else { Continue(()) };
    for index in 0..count {
        shared.wait_until(shared.time * (2 * index + 1) / (2 * count))?;
        saver.confirm_scratch()?;
        shared.edges.fetch_add(1, Relaxed);
        let start_seconds = shared.seconds();
        saver.load.fill(&until_over)?;
        let drain_seconds = shared.seconds() - start_seconds;
        shared.wait_until(Duration::ZERO)?;
        saver.load.verify(&until_over)?;
        let seconds = shared.seconds() - start_seconds;
        done.push(Checkpoint { start_seconds, drain_seconds, restore_seconds: seconds - drain_seconds });
        shared.checkpoint_ns.fetch_add((seconds * 1e9) as u64, Relaxed);
        shared.edges.fetch_add(1, Relaxed);
    }
    shared.wait_until(shared.time)
}
