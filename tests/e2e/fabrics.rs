//! Data through listeners and remote back ends, across applies, stops and crashes.

use std::fs;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::Signal;

use crate::harness::{Service, eventually, volume};
use crate::host::{HOST_NQN, Host, path};

pub const DPU_NQN: &str = "nqn.2020-01.test:dpu";
pub const GCM: &str = "backend = 'file:a.img'; size = '4MiB'; key = 'file:k.key'";
pub const PLAIN: &str = "backend = 'file:a.img'; size = '16MiB'; cipher = 'none'";

/// Two listeners, and the volume `a` for the test's host and for a service named `DPU_NQN`.
pub fn served(fields: &str) -> String {
    let listeners = "listeners = ['nvme+tcp://127.0.0.1:0', 'nvme+tcp://127.0.0.2:0']";
    format!("{listeners}\n[tenants.t]\nhosts = ['{HOST_NQN}', '{DPU_NQN}']\n{}", volume("a", fields))
}

pub fn dpu(document: &str) -> Service {
    let mut service = Service::new();
    service.write("start.toml", document);
    service.start_with(&["--apply", "start.toml", "--host-nqn", DPU_NQN]);
    service
}

pub fn host(service: &Service) -> Host {
    Host::connect(&path(service, 0, "t", 1)).unwrap()
}

/// 64 KiB that can be searched for.
pub fn text(round: u64) -> Vec<u8> {
    format!("plain text {round:020}\n").repeat(2048).into()
}

fn holds_text(service: &Service) -> bool {
    String::from_utf8_lossy(&fs::read(service.path("a.img")).unwrap()).contains("plain text")
}

/// Runs `changes` while a host writes and verifies. Each call of its argument waits for more I/O.
pub fn under_load(host: Host, changes: impl FnOnce(&dyn Fn())) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    let rounds = AtomicU64::new(0);
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            for round in (0..).take_while(|_| !stopped.load(Relaxed)) {
                host.write((round % 8) << 16, &text(round), false).unwrap();
                let earlier = round.saturating_sub(7);
                assert!(host.read((earlier % 8) << 16, 1 << 16).unwrap() == text(earlier));
                rounds.store(round, Relaxed);
            }
        });
        let _stop = Stop(&stopped);
        let progress = || {
            let goal = rounds.load(Relaxed) + 8;
            eventually("I/O goes on", || (rounds.load(Relaxed) >= goal || load.is_finished()).then_some(()));
        };
        progress();
        changes(&progress);
    });
}

#[test]
fn data_survives_a_kill_a_stop_and_a_move_by_export() {
    for fields in [GCM.into(), format!("{GCM}; cipher = 'aes-256-xts'"), PLAIN.into()] {
        let mut service = Service::with(&served(&fields));
        host(&service).write(0, &text(0), true).unwrap();
        let counters = &service.volume("a")["counters"];
        assert_eq!((&counters["writes"], &counters["written_bytes"]), (&1.into(), &65536.into()));
        service.kill();
        service.start();
        host(&service).write(1 << 16, &text(1), false).unwrap();
        let export = service.export();
        service.stop();
        assert_eq!(holds_text(&service), fields == PLAIN);

        let heir = Service::with(&export);
        assert!(host(&heir).read(0, 3 << 16).unwrap() == [text(0), text(1), vec![0; 1 << 16]].concat());
        assert_eq!(heir.export(), export);
    }
}

#[test]
fn growth_and_other_changes_give_a_connected_host_no_error() {
    for fields in [GCM.into(), GCM.replace("file:a.img", "ram:"), PLAIN.replace("16MiB", "4MiB")] {
        let service = Service::with(&served(&fields));
        under_load(host(&service), |progress| {
            let other = volume("b", "backend = 'ram:'; size = '1MiB'; cipher = 'none'");
            for (size, rest) in
                [("8MiB", other.as_str()), ("24MiB", "[tenants.u]"), ("24MiB", "scratch = true")]
            {
                service.apply(&(served(&fields.replace("4MiB", size)) + rest)).ok();
                progress();
            }
        });
        let host = host(&service);
        assert_eq!(host.size_bytes(), 24 << 20);
        assert_eq!(host.read((24 << 20) - 4096, 4096).unwrap(), [0; 4096]);
    }
}

#[test]
fn a_lowered_limit_throttles_a_connected_host() {
    let service = Service::with(&served(PLAIN));
    under_load(host(&service), |_| {
        service.apply(&served(PLAIN).replace("hosts", "limit = { iops = 64 }\nburst = 0\nhosts")).ok();
        eventually("it is throttled", || {
            (service.status()["tenants"][0]["counters"]["throttled"] != 0).then_some(())
        });
    });
}

#[test]
fn only_listed_hosts_get_in_and_readers_only_read() {
    let with_reader = |hosts: &str| format!("{}readers = ['u']\n[tenants.u]\nhosts = [{hosts}]", served(GCM));
    let service = Service::with(&with_reader(""));
    host(&service).write(0, &text(0), false).unwrap();
    let as_reader = || Host::connect(&path(&service, 0, "u", 1));
    assert!(as_reader().is_err());
    service.apply(&with_reader(&format!("'{HOST_NQN}'"))).ok();
    let reader = as_reader().unwrap();
    let status = service.run(&["status"]).ok();
    assert!(status.lines().any(|line| line.contains(HOST_NQN) && line.contains(" u ")), "{status}");
    assert!(reader.is_read_only() && reader.read(0, 1 << 16).unwrap() == text(0));
    service.apply(&with_reader("")).ok();
    assert!(as_reader().is_err());
}

#[test]
fn a_port_that_is_taken_refuses_a_document_but_not_a_restart() {
    let squatter = TcpListener::bind("127.0.0.3:0").unwrap();
    let address = squatter.local_addr().unwrap();
    let document = format!("listeners = [\n'nvme+tcp://{address}']");
    let mut service = Service::with("listeners = []");
    service.apply(&document).refused(&["line 2", "cannot listen"]);
    drop(squatter);
    eventually("the port is free", || service.apply(&document).status.success().then_some(()));
    service.stop();
    let squatter = TcpListener::bind(address).unwrap();
    service.start();
    assert_eq!(service.status()["listeners"][0]["health"], "failed");
    drop(squatter);
    service.wait_until_healthy();
}

#[test]
fn an_encrypted_volume_on_a_remote_target_outlives_both_services() {
    let mut target = Service::with(&served(PLAIN));
    let remote = format!(
        "backend = '{}'; key = 'file:k.key'; fabric = {{ data_digest = true }}",
        path(&target, 0, "t", 1)
    );
    let mut dpu = dpu(&served(&remote));
    assert!(dpu.run(&["format", "a", "--yes"]).ok().contains("no data was found"));
    host(&dpu).write(0, &text(0), true).unwrap();
    assert!(!holds_text(&target));

    dpu.kill();
    target.kill();
    dpu.start_with(&["--host-nqn", DPU_NQN]);
    assert_eq!((&dpu.status()["health"], &dpu.volume("a")["state"]), (&"degraded".into(), &"offline".into()));
    target.start();
    dpu.wait_until_healthy();
    assert!(host(&dpu).read(0, 1 << 16).unwrap() == text(0));
    dpu.stop();
}

#[test]
fn paths_change_and_a_remote_volume_grows_under_load() {
    let target = Service::with(&served(PLAIN));
    let paths = [0, 1].map(|listener| path(&target, listener, "t", 1));
    let remote = |paths: &[String], size: &str| {
        served(&format!("backend = {paths:?}; size = '{size}'; key = 'file:k.key'"))
    };
    let dpu = dpu(&remote(&paths[..1], "4MiB"));
    dpu.run(&["format", "a", "--yes"]).ok();
    under_load(host(&dpu), |progress| {
        dpu.apply(&remote(&paths, "4MiB")).ok();
        assert_eq!(dpu.volume("a")["paths"].as_array().unwrap().len(), 2);
        progress();
        dpu.apply(&remote(&paths[1..], "32MiB")).refused(&["has only"]);
        target.apply(&served(&PLAIN.replace("16MiB", "64MiB"))).ok();
        dpu.apply(&remote(&paths[1..], "32MiB")).ok();
        progress();
    });
    assert_eq!(host(&dpu).size_bytes(), 32 << 20);
}

#[test]
fn services_agree_on_a_remote_volume_and_tell_others_apart() {
    let targets = [(); 2].map(|()| Service::with(&served(PLAIN)));
    let remote = |paths: &[(usize, usize)]| {
        let paths: Vec<_> =
            paths.iter().map(|(target, listener)| path(&targets[*target], *listener, "t", 1)).collect();
        served(&format!("backend = {paths:?}; cipher = 'none'"))
    };
    let dpus = [&[(0, 0)], &[(0, 1)], &[(1, 0)]].map(|paths| dpu(&remote(paths)));
    let uuids = dpus.each_ref().map(|dpu| dpu.volume("a")["uuid"].clone());
    assert!(uuids[0] != "" && uuids[0] == uuids[1] && uuids[0] != uuids[2], "{uuids:?}");
    dpus[0].apply(&remote(&[(0, 0), (1, 0)])).refused(&["line 6", "do not lead to one namespace"]);
}

#[test]
fn one_service_does_not_write_a_remote_volume_twice_by_different_addresses() {
    let target = Service::with(&served(PLAIN));
    let fields = |listener| format!("backend = '{}'; key = 'file:k.key'", path(&target, listener, "t", 1));
    let dpu = dpu(&served(&fields(0)));
    dpu.run(&["format", "a", "--yes"]).ok();
    let plain = fields(1).replace("key = 'file:k.key'", "cipher = 'none'");
    dpu.apply(&(served(&fields(0)) + &volume("b", &plain))).refused(&["overlap", "\"a\""]);

    // Under another identifier, only the header gives it away.
    fs::copy(target.path("a.img"), target.path("b.img")).unwrap();
    target.confirm(&(served(PLAIN) + &volume("b", &PLAIN.replace("a.img", "b.img"))), "b").ok();
    let twice = served(&fields(0)) + &volume("b", &fields(1).replace(":t/1", ":t/2"));
    dpu.apply(&twice).refused(&["holds volume \"a\""]);
    dpu.apply(&(twice + "read_only = true")).ok();
}

#[test]
fn a_stop_under_load_drains_and_the_host_carries_on_after_the_restart() {
    let mut service = Service::with(&served(GCM));
    under_load(host(&service), |progress| {
        for _ in 0..2 {
            service.stop();
            service.start();
            progress();
        }
    });
    assert_eq!(service.volume("a")["counters"]["errors"], 0);
}

#[test]
fn a_stop_that_cannot_flush_fails() {
    let mut target = Service::with(&served(PLAIN));
    let fields = format!(
        "backend = '{}'; cipher = 'none'; fabric = {{ fast_io_fail = '1s' }}",
        path(&target, 0, "t", 1)
    );
    let mut dpu = dpu(&served(&fields));
    host(&dpu).write(0, &text(0), false).unwrap();
    target.kill();
    eventually("the volume has failed", || (dpu.volume("a")["health"] == "failed").then_some(()));
    assert_eq!(dpu.end_by(Signal::TERM).code(), Some(1));
    assert!(dpu.log().contains("could not be flushed"));
}
