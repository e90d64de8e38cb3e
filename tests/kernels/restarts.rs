//! Kernels whose service goes away and comes back.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use forebay_gpu_client::{Error, Options, Shape};
use rustix::process::Signal;

use crate::fabric::Port;
use crate::harness::eventually;
use crate::rdma;
use crate::rig::*;

const SIZE: usize = 1 << 20;

fn options(deadline_secs: u64) -> Options {
    Options::default().queues(2).depth(8).deadline(Duration::from_secs(deadline_secs))
}

fn rig(build: Build, deadline_secs: u64) -> Rig {
    Rig::on("file:data.img", build, SIZE, options(deadline_secs))
}

/// Runs verified writes and reads, from more threads than there are slots, for as long as `action` takes.
fn churn(mut rig: Rig, build: Build, action: impl FnOnce(&Rig) + Send) {
    // Neighbours share blocks.
    const LEN: usize = 1000;
    let shape = if build.is_gpu() { Shape::new(4, 64) } else { Shape::new(1, 20) };
    let threads = (shape.grid[0] * shape.block[0]) as usize;
    let data = rig.client.alloc(threads * (2 * LEN + 8)).unwrap();
    let rounds = rig.results(threads);
    let statuses = rig.results(threads);
    let stop_offset = SIZE - 8;
    let pointers = [data.address(), rounds.address(), statuses.address()];
    rig.launch_beside(
        "churn",
        shape,
        &[&1u32, &(LEN as u32), &stop_offset, &pointers[0], &pointers[1], &pointers[2]],
        || {
            action(&rig);
            keeps_writing(&rig);
            rig.service().write("zeros", [0; 8]);
            rig.service().run(&["put", "data", "zeros", "--offset", &stop_offset.to_string()]).ok();
        },
    );
    assert_eq!(words(&statuses), vec![0; threads]);
    for (thread, round) in words(&rounds).into_iter().enumerate() {
        let pattern = (0..LEN).map(|at| (thread + 7 * round as usize + at) as u8);
        rig.model.splice(thread * LEN..(thread + 1) * LEN, pattern);
    }
    rig.model[stop_offset..].fill(0);
    rig.assert_stored();
}

fn keeps_writing(rig: &Rig) {
    rig.wait_for("writes", rig.counter("writes") + 40);
}

pub fn a_kernel_sees_only_a_pause_when_the_service_restarts(build: Build) {
    churn(rig(build, 600), build, |rig| {
        for (signal, limit) in
            [(Signal::TERM, 0), (Signal::KILL, 0), (Signal::KILL, 100), (Signal::TERM, 100)]
        {
            // Under a limit most commands wait for their turn, and without one they are at the back end.
            rig.reconfigure(&if limit > 0 { format!("limit = {{ iops = {limit} }}") } else { String::new() });
            keeps_writing(rig);
            rig.restart(signal, |_| {});
        }
        rig.reconfigure("");
    });
}

pub fn a_kernel_waits_for_a_volume_that_comes_back_late(build: Build) {
    churn(rig(build, 600), build, |rig| {
        keeps_writing(rig);
        let [key, hidden] = ["k.key", "hidden.key"].map(|name| rig.service().path(name));
        rig.restart(Signal::KILL, |_| fs::rename(&key, &hidden).unwrap());
        eventually("the client is back", || rig.service().status()["attachments"].get(0).map(drop));
        assert_eq!(rig.service().volume("data")["state"], "locked");
        fs::rename(&hidden, &key).unwrap();
    });
}

pub fn a_kernel_outlasts_the_loss_of_the_control_socket(build: Build) {
    churn(rig(build, 600), build, |rig| {
        let socket = rig.service().socket();
        let hidden = rig.service().path("hidden");
        let id = rig.client.id();
        fs::rename(&socket, &hidden).unwrap();
        std::thread::scope(|scope| {
            let registering = scope.spawn(|| rig.client.alloc(4096).and_then(|_| rig.client.volume("data")));
            std::thread::sleep(Duration::from_millis(300));
            fs::rename(&hidden, &socket).unwrap();
            registering.join().unwrap().unwrap();
        });
        assert_eq!(rig.client.id(), id);
    });
}

pub fn a_kernel_outlasts_a_cut_of_its_link(build: Build) {
    let Some(fabric) = rdma::fabric_to_cut() else { return };
    churn(Rig::new(build, SIZE, options(600).nic(&fabric.device(Port::Far))), build, |rig| {
        keeps_writing(rig);
        let cut = fabric.cut();
        eventually("the service lets go", || {
            rig.service().status()["attachments"].get(0).is_none().then_some(())
        });
        drop(cut);
    });
}

pub fn what_a_restart_has_taken_away_is_an_error(build: Build) {
    let rig = rig(build, 600);
    let lent = rig.client.volume("lent").unwrap();
    let mut early = rig.client.alloc(4096).unwrap();
    rig.client.read(&lent, 0, &mut early, ..).unwrap();
    let mut late = None;
    rig.restart(Signal::KILL, |_| late = rig.client.alloc(4096).ok());
    for mut buffer in [early, late.expect("a buffer can be registered while the service is away")] {
        rig.client.read(&rig.volume, 5, &mut buffer, ..).unwrap();
        assert_same(&download(&buffer), &rig.model[5..4101], "what was read");
        // It is in RAM.
        let lost = rig.client.read(&lent, 0, &mut buffer, ..);
        assert!(matches!(lost, Err(Error::Io { status, .. }) if u32::from(status.0) == INVALID_NAMESPACE));
    }

    // A service that starts afresh is another one, though it has a tenant of the same name.
    rig.restart(Signal::TERM, |service| {
        fs::remove_dir_all(service.path("state")).unwrap();
        service.write("other.toml", "[tenants.t]");
        let mut other = service.command(&["serve", "--state-dir", "state", "--apply", "other.toml"]);
        let mut other = other.args(["--control", "other.sock"]).stderr(Stdio::null()).spawn().unwrap();
        eventually("it has saved its state", || service.path("other.sock").exists().then_some(()));
        other.kill().and_then(|()| other.wait()).unwrap();
    });
    let error = rig.client.flush(&rig.volume).unwrap_err();
    assert!(matches!(&error, Error::NotResumed(reason) if reason.contains("another service")), "{error}");
}

pub fn a_write_that_has_timed_out_is_never_taken_up(build: Build) {
    let rig = rig(build, 3);
    let buffer = rig.buffer(&[1; 4096]);
    rig.restart(Signal::KILL, |_| {
        assert!(matches!(rig.client.write(&rig.volume, 0, &buffer, ..), Err(Error::TimedOut)));
    });
    eventually("the rings are back", || rig.service().log().contains("resumed").then_some(()));
    eventually("the service lets go", || {
        rig.service().status()["attachments"].get(0).is_none().then_some(())
    });
    assert!(matches!(rig.client.check(), Err(Error::TimedOut)));
    rig.assert_stored();
}
