//! Verified I/O from rings and NVMe/TCP hosts while the services are killed and restarted. All are real
//! processes. For the first half the DPU service lives on, and for the second the storage target does.
//!
//! `cargo test --workspace --test soak -- --time 20m`

mod footprint;
mod front_end;
mod services;
mod worker;

use forebay_harness::{self as harness, host};

use std::sync::Arc;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
use rustix::process::Signal;

use footprint::Footprint;
use front_end::FrontEnd;
use harness::eventually;
use services::{Services, VOLUMES};
use worker::Worker;

const DEFAULT_TIME: Duration = Duration::from_secs(15);

fn main() {
    let mut args: Vec<_> = std::env::args().collect();
    let time = args.iter().position(|arg| arg == "--time").map_or(DEFAULT_TIME, |at| {
        let time = args.drain(at..args.len().min(at + 2)).nth(1).unwrap_or_default();
        forebay_units::parse_duration(&time).expect("--time takes a time, such as 20m")
    });
    let trial = Trial::test("nothing_flushed_is_lost_and_nothing_leaks_across_restarts", move || {
        soak(time);
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_iter(args), vec![trial]).exit();
}

fn soak(time: Duration) {
    let mut services = Services::start();
    let client = services.attach();
    let start = |(index, volume)| {
        [services.rings(&client, volume), services.host(index)]
            .into_iter()
            .zip(0..)
            .map(move |(front_end, half): (FrontEnd, _)| Worker::start(volume, front_end, half))
    };
    let workers: Vec<Arc<Worker>> = VOLUMES.into_iter().enumerate().flat_map(start).collect();
    let all_go_on = |flushes| {
        for (worker, before) in workers.iter().map(|it| (it, it.flushes())).collect::<Vec<_>>() {
            eventually(&format!("{worker} goes on"), || (worker.flushes() >= before + flushes).then_some(()));
        }
    };
    all_go_on(2);

    let mut ours = Footprint::of("the client", std::process::id());
    for dpu_lives in [true, false] {
        let mut theirs = match dpu_lives {
            true => Footprint::of("the DPU service", services.dpu.pid()),
            false => Footprint::of("the storage target", services.storage.pid()),
        };
        let started = Instant::now();
        let mut restarts = 0;
        while restarts == 0 || started.elapsed() < time / 2 {
            for signal in [Signal::KILL, Signal::TERM] {
                services.restart(!dpu_lives, signal);
                all_go_on(2);
                services.visit();
                ours.sample();
                theirs.sample();
                restarts += 1;
            }
        }
        println!("{restarts} restarts of the other service in {:.0?}, beside {theirs}", started.elapsed());
        theirs.assert_flat();
    }
    println!("{ours}");
    ours.assert_flat();
    workers.iter().for_each(|worker| worker.finish());
}
