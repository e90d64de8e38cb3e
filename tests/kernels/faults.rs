//! Kernels whose service is slow or gone, and whose host is.

use std::process::Command;
use std::time::{Duration, Instant};

use forebay_gpu_client::{Client, Error, Lanes, Options, Shape};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::harness::eventually;
use crate::rig::*;

/// Makes the test program the process that is stopped, for the service at this address.
pub const ECHO_VARIABLE: &str = "FOREBAY_TEST_ECHO";

pub fn a_throttled_tenant_never_times_out(build: Build) {
    // Each read takes twice the deadline. The second also waits for the slots meanwhile.
    let rig =
        Rig::new(build, 1 << 20, Options::default().queues(1).depth(2).deadline(Duration::from_secs(1)));
    rig.reconfigure("limit = { read_bandwidth = 4096 }\nburst = '1ms'");
    let data = rig.client.alloc(16384).unwrap();
    let statuses = rig.results(2);
    rig.launch(
        "read_each",
        Shape::new(2, 1),
        &[&1u32, &2u32, &8192u32, &8192u64, &16384u64, &data.address(), &statuses.address()],
    );
    assert_eq!(words(&statuses), [0, 0]);
    assert_same(&download(&data), &rig.model[..16384], "what was read");
    assert!(rig.counter("throttled_nanos") > 3_000_000_000);
}

/// Runs more readers than there are slots, calls `fault` once they are under way, and gives the status
/// that ended all of them, with how long after the fault the last one returned.
pub fn read_until(rig: &Rig, build: Build, fault: impl FnOnce() + Send) -> (u32, Duration) {
    let shape = if build.is_gpu() { Shape::new(64, 256) } else { Shape::new(1, 40) };
    let threads = (shape.grid[0] * shape.block[0]) as usize;
    let data = rig.client.alloc(64 * threads).unwrap();
    let statuses = rig.results(threads);
    let reads = rig.counter("reads");
    let faulted = rig.launch_beside(
        "read_until_failure",
        shape,
        &[&1u32, &data.address(), &statuses.address()],
        || {
            rig.wait_for("reads", reads + 50);
            fault();
            Instant::now()
        },
    );
    let waited = faulted.elapsed();
    let statuses = words(&statuses);
    assert!(statuses.iter().all(|status| *status == statuses[0]), "{statuses:x?}");
    (statuses[0], waited)
}

pub fn every_waiter_fails_by_its_deadline_when_the_service_is_killed(build: Build) {
    let deadline = Duration::from_secs(2);
    let rig = Rig::new(build, 1 << 20, Options::default().queues(2).depth(8).deadline(deadline));
    let (status, waited) = read_until(&rig, build, || rig.service().signal(Signal::KILL));
    assert_eq!(status, TIMED_OUT);
    // CPU lanes run only when the operating system lets them, so only a GPU can be held to the clock.
    assert!(!build.is_gpu() || (deadline / 2..=deadline).contains(&waited), "{waited:?}");
    assert!(matches!(rig.client.flush(&rig.volume), Err(Error::TimedOut)));
}

pub fn abort_and_revocation_end_every_call(build: Build) {
    let options = || Options::default().queues(2).depth(8).deadline(Duration::from_secs(3600));
    let rig = Rig::new(build, 1 << 20, options());
    assert_eq!(read_until(&rig, build, || rig.client.abort()).0, ABORTED);
    assert!(matches!(rig.client.flush(&rig.volume), Err(Error::Aborted)));
    let idle = rig.second_client(options());
    idle.abort();
    assert!(matches!((idle.check(), idle.flush(&rig.volume)), (Err(Error::Aborted), Err(Error::Aborted))));

    let rig = Rig::new(build, 1 << 20, options());
    rig.service().write("empty.toml", "listeners = []");
    let apply = ["apply", "empty.toml", "--confirm=data", "--confirm=lent", "--confirm=foreign"];
    assert_eq!(read_until(&rig, build, || drop(rig.service().run(&apply).ok())).0, ABORTED);
    eventually("the attachment is gone", || {
        rig.service().status()["attachments"].as_array().unwrap().is_empty().then_some(())
    });
}

pub fn io_goes_on_while_the_launching_process_is_stopped(build: Build) {
    struct Launcher(std::process::Child);
    impl Drop for Launcher {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
    let rig = Rig::new(build, 1 << 20, Options::default());
    rig.client.trim(&rig.volume, 0, 8192).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut launcher = Launcher(command.env(ECHO_VARIABLE, rig.service().socket()).spawn().unwrap());
    let pid = Pid::from_child(&launcher.0);
    rig.wait_for("reads", 100);
    kill_process(pid, Signal::STOP).unwrap();
    assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());

    rig.wait_for("reads", rig.counter("reads") + 10_000);
    rig.service().write("word", "8 bytes!");
    rig.service().run(&["put", "data", "word"]).ok();
    let echoed = || rig.service().run(&["get", "data", "-", "--offset", "4096", "--length", "8"]).ok();
    eventually("the kernel echoes the word", || (echoed() == "8 bytes!").then_some(()));
    assert!(
        std::fs::read_to_string(format!("/proc/{}/status", launcher.0.id())).unwrap().contains("(stopped)")
    );

    kill_process(pid, Signal::CONT).unwrap();
    assert!(launcher.0.wait().unwrap().success());
}

pub fn echo(control: &str) {
    let client = Client::attach(control, "t", Options::default().lanes(Lanes::Gpu(0))).unwrap();
    let word = client.alloc(8).unwrap();
    let status = client.alloc(4).unwrap();
    launch(
        module(&client, Threads::Gpu),
        &client,
        "echo",
        Shape::new(1, 1),
        &[&1u32, &word.address(), &status.address()],
    );
    assert_eq!(words(&status), [0]);
}
