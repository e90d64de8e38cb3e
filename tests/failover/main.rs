//! Verified I/O through a DPU service's rings while its paths and storage services fail. All are real
//! processes. How long the pauses are is tested on the virtual clock, in the fabrics crate.

mod relay;

use forebay_harness as harness;

use std::fs;

use harness::{Service, document, eventually, volume};
use relay::Relay;
use rustix::process::Signal;

const DPU_NQN: &str = "nqn.2020-01.test:dpu";
const FILE_BYTES: usize = 8 << 20;
const GCM: &str = "key = 'file:k.key'";
const XTS: &str = "key = 'file:k.key'; cipher = 'aes-256-xts'";
const PLAIN: &str = "cipher = 'none'";

/// A storage service for `image`, which others may serve too.
fn storage(image: &std::path::Path) -> Service {
    let fields = format!(
        "backend = 'file:{}'; size = '16MiB'; cipher = 'none'; shared = true; \
         uuid = '7d0c2f6e-1b7a-4c59-8a0e-3f6b9d2c4e11'",
        image.display()
    );
    let head = format!("listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.t]\nhosts = ['{DPU_NQN}']\n");
    Service::with(&(head + &volume("a", &fields)))
}

fn relay(storage: &Service) -> Relay {
    Relay::to(storage.status()["listeners"][0]["bound"].as_str().unwrap().parse().unwrap())
}

/// A DPU service whose volume `v` lies behind the relays.
struct Dpu(Service);

impl Dpu {
    fn new(relays: &[Relay], cipher: &str, fabric: &str) -> Self {
        let path = |relay: &Relay| format!("'nvme+tcp://{}/nqn.2026-12.io.forebay:t/1'", relay.address);
        let paths = relays.iter().map(path).collect::<Vec<_>>().join(", ");
        let fields =
            format!("backend = [{paths}]; {cipher}; fabric = {{ reconnect_delay = '100ms', {fabric} }}");
        let mut service = Service::new();
        service.start_with(&["--host-nqn", DPU_NQN]);
        service.apply(&document(&[("v", &fields)])).ok();
        if cipher == GCM {
            service.run(&["format", "v", "--yes"]).ok();
        }
        Self(service)
    }

    /// Stores a file that differs for each `round`, and flushes it.
    fn put(&self, round: u64) {
        let words = (0..FILE_BYTES as u64 / 8).flat_map(|index| (round << 32 | index).to_le_bytes());
        self.0.write("written", words.collect::<Vec<_>>());
        self.0.run(&["put", "v", "written"]).ok();
    }

    /// Reads back what was stored last.
    fn check(&self) {
        self.0.run(&["get", "v", "read", "--length", &FILE_BYTES.to_string()]).ok();
        assert!(fs::read(self.0.path("read")).unwrap() == fs::read(self.0.path("written")).unwrap());
    }

    fn wait_for_all_paths(&self) {
        eventually("all paths are live", || {
            let volume = self.0.volume("v");
            let paths = volume["paths"].as_array().unwrap();
            (!paths.is_empty() && paths.iter().all(|path| path["state"] == "live, optimized")).then_some(())
        });
    }

    fn counter(&self, name: &str) -> u64 {
        self.0.volume("v")["device_counters"][name].as_u64().unwrap()
    }

    /// Has `relay` stall in the middle of a put and then of a get. `fault` strikes once it has
    /// stalled, and recovers once the transfer is over.
    fn survive(&self, round: u64, relay: &Relay, mut fault: impl FnMut(Step)) {
        for transfer in [&(|| self.put(round)) as &(dyn Fn() + Sync), &|| self.check()] {
            self.wait_for_all_paths();
            relay.stall_after(FILE_BYTES / 5);
            std::thread::scope(|scope| {
                let transfer = scope.spawn(transfer);
                eventually("the path stalls", || {
                    (relay.has_stalled() || transfer.is_finished()).then_some(())
                });
                assert!(relay.has_stalled(), "the path was not in use");
                fault(Step::Strike);
            });
            fault(Step::Recover);
            relay.mend();
        }
        self.wait_for_all_paths();
        self.check();
    }
}

enum Step {
    Strike,
    Recover,
}

fn cut_then_black_hole(cipher: &str) {
    let folder = tempfile::tempdir().unwrap();
    let storage = storage(&folder.path().join("a.img"));
    let relays = [relay(&storage), relay(&storage)];
    let dpu = Dpu::new(&relays, cipher, "keep_alive = '3s'");
    dpu.survive(1, &relays[0], |_| relays[0].cut());
    // What the black hole has swallowed reaches the target afterwards.
    dpu.survive(2, &relays[1], |_| {});
    assert!(dpu.counter("fenced_by_command") >= 1);
    assert!(dpu.0.volume("v")["reason"].as_str().unwrap().contains("all paths end at one controller"));
}

#[test]
fn an_authenticated_volume_survives_a_cut_and_a_black_hole() {
    cut_then_black_hole(GCM);
}

#[test]
fn a_plain_volume_survives_a_cut_and_a_black_hole() {
    cut_then_black_hole(PLAIN);
}

fn kill_each_controller(cipher: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut nodes = [(); 2].map(|()| storage(&folder.path().join("a.img")));
    let relays = nodes.each_ref().map(relay);
    let dpu = Dpu::new(&relays, cipher, "keep_alive = '3s'");
    for (round, (node, relay)) in (1..).zip(nodes.iter_mut().zip(&relays)) {
        dpu.survive(round, relay, |step| match step {
            Step::Strike => {
                node.kill();
                relay.cut();
            }
            Step::Recover => node.start(),
        });
    }
    assert!(dpu.counter("fenced_by_time") >= 1);
    dpu.0.wait_until_healthy();
}

#[test]
fn an_authenticated_volume_survives_the_kill_of_each_controller() {
    kill_each_controller(GCM);
}

#[test]
fn an_xts_volume_survives_the_kill_of_each_controller() {
    kill_each_controller(XTS);
}

#[test]
fn a_frozen_controller_does_not_store_its_old_writes_when_it_wakes() {
    let folder = tempfile::tempdir().unwrap();
    let nodes = [(); 2].map(|()| storage(&folder.path().join("a.img")));
    let relays = nodes.each_ref().map(relay);
    let dpu = Dpu::new(&relays, PLAIN, "keep_alive = '3s'");
    // Small writes travel with their commands, so they wait whole in the frozen process's socket.
    let small_writes = |byte: u8| {
        dpu.0.write("small", [byte; 4096]);
        (0..4).for_each(|block| {
            drop(dpu.0.run(&["put", "v", "small", "--offset", &(block * 4096).to_string()]).ok())
        });
    };
    small_writes(1);
    let stored = nodes[0].volume("a")["counters"]["writes"].clone();
    nodes[0].signal(Signal::STOP);
    std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| dpu.0.run(&["put", "v", "small"]).ok()))
            .map(|put| put.join().unwrap())
    });
    dpu.put(2);
    nodes[0].signal(Signal::CONT);
    dpu.wait_for_all_paths();
    dpu.check();
    assert_eq!(nodes[0].volume("a")["counters"]["writes"], stored);
}

#[test]
fn with_all_paths_gone_io_fails_and_works_again_when_one_returns() {
    let folder = tempfile::tempdir().unwrap();
    let storage = storage(&folder.path().join("a.img"));
    let relays = [relay(&storage), relay(&storage)];
    let dpu = Dpu::new(&relays, GCM, "fast_io_fail = '500ms'");
    dpu.put(1);
    relays.iter().for_each(Relay::cut);
    dpu.0.run(&["get", "v", "read"]).refused(&["path error"]);
    let volume = dpu.0.volume("v");
    assert_eq!((&volume["health"], &volume["paths"][0]["state"]), (&"failed".into(), &"connecting".into()));
    relays[1].mend();
    eventually("a path is back", || (dpu.0.volume("v")["health"] != "failed").then_some(()));
    dpu.check();
    dpu.put(2);
    dpu.check();
}
