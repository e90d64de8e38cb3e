//! The three workloads at once, each launched from a thread of its own.
//!
//! On a GPU they share the primary context, and each thread has its own stream, so their kernels run side by
//! side. No kernel waits for another or for the host. Nothing here may allocate, free, attach or detach: those
//! wait for every kernel on the GPU, and would stall one tenant for another.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use forebay_kernels::load::Tally;
use indicatif::ProgressBar;
use serde::Serialize;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::workload::Role;
use crate::load::Load;
use crate::output;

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

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tail {
    pub operations: u64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
    pub max_seconds: f64,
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

impl Tail {
    fn of(tally: &Tally) -> Option<Self> {
        let [p50_seconds, p90_seconds, p99_seconds, p999_seconds, max_seconds] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|fraction| tally.latency_ns(fraction) / 1e9);
        let operations = tally.operations;
        (operations > 0).then_some(Self {
            operations,
            p50_seconds,
            p90_seconds,
            p99_seconds,
            p999_seconds,
            max_seconds,
        })
    }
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
}

/// The loads must be filled. The first fault ends the run.
pub fn run([dataset, checkpoint, kv]: &mut [Load; 3], time: Duration, bursts: u32) -> Mix {
    let clock = Clock { started: Instant::now(), over: false.into(), edges: 0.into() };
    let launch_time = (time / 200).clamp(Duration::from_millis(100), Duration::from_secs(1));
    let unit_bytes = [dataset.unit_bytes(), 2 * checkpoint.span_bytes(), kv.unit_bytes()];
    let mut checkpoints = Vec::new();
    let (saved, [(dataset, dataset_end), (kv, kv_end)]) = std::thread::scope(|scope| {
        let readers = [dataset, kv].map(|load| scope.spawn(|| read(load, &clock, launch_time)));
        let saved = save(checkpoint, &clock, time, bursts, &mut checkpoints);
        clock.over.store(true, Relaxed);
        (saved, readers.map(|reader| reader.join().expect("a reader does not panic")))
    });
    let ends = [(Role::Dataset, dataset_end), (Role::Checkpoint, saved), (Role::Kv, kv_end)];
    let fault =
        |(workload, end): (Role, Result<()>)| Some(Fault { workload, message: format!("{:#}", end.err()?) });
    let units = [dataset.operations, checkpoints.len() as u64, kv.operations];
    Mix {
        seconds: clock.started.elapsed().as_secs_f64(),
        bytes: std::array::from_fn(|index| units[index] * unit_bytes[index]),
        faults: ends.into_iter().filter_map(fault).collect(),
        dataset,
        kv,
        checkpoints,
    }
}

fn read(load: &mut Load, clock: &Clock, launch_time: Duration) -> (Reads, Result<()>) {
    let (mut between, mut during) = (Tally::new_zeroed(), Tally::new_zeroed());
    let (mut samples, mut seconds, mut running_seconds) = (Vec::new(), 0.0, 0.0);
    let mut edges = 0u32;
    let end = loop {
        let tally = match load.read_for(launch_time) {
            Ok(tally) => tally,
            Err(error) => break Err(error),
        };
        let is_last = clock.over.load(Relaxed);
        let before = std::mem::replace(&mut edges, clock.edges.load(Relaxed));
        let is_quiet = before == edges && edges.is_multiple_of(2);
        add(if is_quiet { &mut between } else { &mut during }, &tally);
        running_seconds +=
            launch_time.as_secs_f64().max(tally.waited_ns as f64 / 1e9 / f64::from(load.threads()));
        let start = std::mem::replace(&mut seconds, clock.started.elapsed().as_secs_f64());
        samples.push(Sample {
            end_seconds: seconds,
            operations_per_second: tally.operations as f64 / (seconds - start),
            p99_seconds: Tail::of(&tally).map(|tail| tail.p99_seconds),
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
    let (operations, seconds) =
        (between.operations + during.operations, clock.started.elapsed().as_secs_f64());
    let reads = Reads {
        operations,
        operations_per_second: operations as f64 / seconds,
        bytes_per_second: (operations * load.unit_bytes()) as f64 / seconds,
        mean_in_flight: (between.waited_ns + during.waited_ns) as f64 / 1e9 / seconds,
        running: running_seconds / seconds,
        between_checkpoints: Tail::of(&between),
        during_checkpoints: Tail::of(&during),
        samples,
    };
    (reads, end)
}

/// A tally without a failure is nothing but counts.
fn add(total: &mut Tally, more: &Tally) {
    const WORDS: &str = "a tally is whole, aligned words";
    let totals = <[u64]>::mut_from_bytes(total.as_mut_bytes()).expect(WORDS);
    let counts = <[u64]>::ref_from_bytes(more.as_bytes()).expect(WORDS);
    totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
}

/// Starts each checkpoint in the middle of its share of `time`, or as soon as the one before allows.
fn save(load: &mut Load, clock: &Clock, time: Duration, bursts: u32, done: &mut Vec<Burst>) -> Result<()> {
    let (bar, no_bar) = (output::timer("mixing", time), ProgressBar::hidden());
    let reaches = |moment: Duration| {
        while !clock.over.load(Relaxed) {
            let now = clock.started.elapsed();
            bar.set_position(now.as_millis() as u64);
            let Some(left) = moment.checked_sub(now) else { return true };
            std::thread::sleep(left.min(Duration::from_millis(50)));
        }
        false
    };
    let now = || clock.started.elapsed().as_secs_f64();
    for _ in (0..bursts).take_while(|index| reaches(time * (2 * index + 1) / (2 * bursts))) {
        clock.edges.fetch_add(1, Relaxed);
        let start_seconds = now();
        load.store(&no_bar)?;
        let drained = now();
        load.verify(&no_bar)?;
        done.push(Burst {
            start_seconds,
            drain_seconds: drained - start_seconds,
            restore_seconds: now() - drained,
        });
        clock.edges.fetch_add(1, Relaxed);
    }
    reaches(time);
    Ok(())
}
