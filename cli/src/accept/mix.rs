//! The three workloads at once, each launched from a thread of its own.
//!
//! On a GPU they share the primary context, and each thread has its own stream, so that their kernels can run
//! side by side. No kernel waits for another or for the host. Nothing here may allocate, free, attach or detach: those
//! wait for every kernel on the GPU, and would stall one tenant for another.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::latency::{Histogram, Tail};
use super::workload::{Role, Workload};
use crate::load::Load;
use crate::output;

const TICK: Duration = Duration::from_millis(50);

#[derive(Default, Serialize)]
pub struct Mix {
    pub seconds: f64,
    pub dataset: Reads,
    pub kv: Reads,
    pub checkpoints: Vec<Burst>,
    /// Failed I/O, wrong data, and counts that the service does not confirm.
    pub faults: Vec<Fault>,
    /// What each workload's kernels moved.
    #[serde(skip)]
    bytes: [u64; 3],
}

#[derive(Serialize)]
pub struct Fault {
    pub workload: Role,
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
    pub between_checkpoints: Option<Tail>,
    pub during_checkpoints: Option<Tail>,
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
pub struct Burst {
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
    /// Takes the bytes that the service counted for a workload. One that broke off has no count to compare.
    pub fn compare(&mut self, workload: Role, served: Result<u64>) {
        let bytes = self.bytes[workload as usize];
        let message = match served {
            _ if self.faults.iter().any(|fault| fault.workload == workload) => return,
            Ok(served) if served == bytes => return,
            Ok(served) => format!("the kernels counted {bytes} bytes, but the service {served}"),
            Err(error) => format!("{error:#}"),
        };
        self.faults.push(Fault { workload, message });
    }
}

/// What the threads share. The atomics order nothing else.
struct Clock {
    started: Instant,
    over: AtomicBool,
    /// Rises as a checkpoint starts and as it ends, so it is odd during one.
    edges: AtomicU32,
    /// The length of the checkpoints that have ended.
    checkpoint_ns: AtomicU64,
}

/// Another workload's fault has ended the run.
#[derive(Debug, thiserror::Error)]
#[error("the run is over")]
struct Over;

/// The loads must be filled, and `saver` is the checkpoints' workload. The first fault ends the run.
pub fn run(loads: &mut [Load; 3], saver: &Workload, time: Duration, bursts: u32) -> Mix {
    let clock =
        Clock { started: Instant::now(), over: false.into(), edges: 0.into(), checkpoint_ns: 0.into() };
    let launch_time = (time / 200).clamp(Duration::from_millis(100), Duration::from_secs(1));
    let moved_before = loads.each_ref().map(Load::moved_bytes);
    let mut checkpoints = Vec::new();
    let [dataset, checkpoint, kv] = loads.each_mut();
    let (saved, [(dataset, dataset_end), (kv, kv_end)]) = std::thread::scope(|scope| {
        let readers = [dataset, kv].map(|load| scope.spawn(|| read(load, &clock, launch_time)));
        scope.spawn(|| show_progress(&clock, time));
        let saved = save(checkpoint, saver, &clock, time, bursts, &mut checkpoints);
        clock.over.store(true, Relaxed);
        (saved, readers.map(|reader| reader.join().expect("a reader does not panic")))
    });
    let ends = [(Role::Dataset, dataset_end), (Role::Checkpoint, saved), (Role::Kv, kv_end)];
    let fault = |(workload, end): (Role, Result<()>)| {
        let error = end.err().filter(|error| !error.is::<Over>())?;
        Some(Fault { workload, message: format!("{error:#}") })
    };
    Mix {
        seconds: clock.started.elapsed().as_secs_f64(),
        bytes: std::array::from_fn(|index| loads[index].moved_bytes() - moved_before[index]),
        faults: ends.into_iter().filter_map(fault).collect(),
        dataset,
        kv,
        checkpoints,
    }
}

fn show_progress(clock: &Clock, time: Duration) {
    let bar = output::timer("mixing", time);
    while !clock.over.load(Relaxed) {
        bar.set_position(clock.started.elapsed().as_millis() as u64);
        std::thread::sleep(TICK);
    }
}

fn read(load: &mut Load, clock: &Clock, launch_time: Duration) -> (Reads, Result<()>) {
    let (mut between, mut during) = (Histogram::EMPTY, Histogram::EMPTY);
    let (mut operations, mut waited_ns) = (0, 0);
    let (mut samples, mut seconds, mut running_seconds) = (Vec::new(), 0.0, 0.0);
    let mut edges = 0u32;
    let mut overlapping_seconds = 0.0;
    let end = loop {
        let tally = match load.read_for(launch_time) {
            Ok(tally) => tally,
            Err(error) => break Err(error),
        };
        let is_last = clock.over.load(Relaxed);
        let before = std::mem::replace(&mut edges, clock.edges.load(Relaxed));
        let is_quiet = before == edges && edges.is_multiple_of(2);
        let latencies = Histogram::of(&tally);
        if is_quiet { &mut between } else { &mut during }.add(&latencies);
        operations += tally.operations;
        waited_ns += tally.waited_ns;
        running_seconds +=
            launch_time.as_secs_f64().max(tally.waited_ns as f64 / 1e9 / f64::from(load.threads()));
        let start = std::mem::replace(&mut seconds, clock.started.elapsed().as_secs_f64());
        if !is_quiet {
            overlapping_seconds += seconds - start;
        }
        samples.push(Sample {
            end_seconds: seconds,
            operations_per_second: tally.operations as f64 / (seconds - start),
            p99_seconds: latencies.tail().map(|tail| tail.p99_seconds),
        });
        if is_last {
            break Ok(());
        }
    };
    clock.over.store(true, Relaxed);
    if samples.is_empty() {
        return (Reads::default(), end);
    }
    // The time of a launch that failed counts too.
    let seconds = clock.started.elapsed().as_secs_f64();
    // A launch that overlaps a checkpoint also has quick reads from before and after it.
    let checkpoint_seconds = clock.checkpoint_ns.load(Relaxed) as f64 / 1e9;
    let part =
        if checkpoint_seconds > 0.0 { (checkpoint_seconds / overlapping_seconds).min(1.0) } else { 1.0 };
    let reads = Reads {
        operations,
        operations_per_second: operations as f64 / seconds,
        bytes_per_second: (operations * load.unit_bytes()) as f64 / seconds,
        mean_in_flight: waited_ns as f64 / 1e9 / seconds,
        running: running_seconds / seconds,
        between_checkpoints: between.tail(),
        during_checkpoints: during.tail_of_slowest(part),
        samples,
    };
    (reads, end)
}

/// Starts each checkpoint in the middle of its share of `time`, or as soon as the one before allows. One that
/// the readers did not accompany to its end is dropped.
fn save(
    load: &mut Load,
    saver: &Workload,
    clock: &Clock,
    time: Duration,
    bursts: u32,
    done: &mut Vec<Burst>,
) -> Result<()> {
    let go_on = || {
        ensure!(!clock.over.load(Relaxed), Over);
        Ok(())
    };
    let wait_until = |moment: Duration| loop {
        go_on()?;
        let Some(left) = moment.checked_sub(clock.started.elapsed()) else { return anyhow::Ok(()) };
        std::thread::sleep(left.min(TICK));
    };
    let now = || clock.started.elapsed().as_secs_f64();
    for index in 0..bursts {
        wait_until(time * (2 * index + 1) / (2 * bursts))?;
        saver.confirm_scratch()?;
        clock.edges.fetch_add(1, Relaxed);
        let start_seconds = now();
        load.store(|_| go_on())?;
        let drained = now();
        go_on()?;
        load.verify(|_| go_on())?;
        done.push(Burst {
            start_seconds,
            drain_seconds: drained - start_seconds,
            restore_seconds: now() - drained,
        });
        clock.checkpoint_ns.fetch_add(((now() - start_seconds) * 1e9) as u64, Relaxed);
        clock.edges.fetch_add(1, Relaxed);
    }
    wait_until(time)
}
