//! Starting, stopping, crashing, and who may talk to the service.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Signal, geteuid};

use crate::harness::{Outcome, Service, binary, document};

const FILE: &str = "backend = 'file:a.img'; size = '1MiB'; cipher = 'none'";
const RAM: &str = "backend = 'ram:'; size = '1MiB'; cipher = 'none'";

#[test]
fn only_a_start_after_a_crash_waits_for_old_controllers() {
    let mut service = Service::with("[tenants.t]");
    let warnings = |service: &Service| service.log().matches("did not stop in order").count();
    service.stop();
    service.start();
    assert_eq!(warnings(&service), 0);
    service.kill();
    service.start();
    assert_eq!(warnings(&service), 1);
}

#[test]
fn identifiers_and_configuration_survive_any_kind_of_stop() {
    let mut service = Service::with(&document(&[("b", RAM), ("a", FILE)]));
    let export = service.export();
    let host_nqn = service.status()["host_nqn"].clone();
    assert_eq!(export.matches("uuid = ").count(), 1);
    let mut in_ram = vec![service.volume("b")["uuid"].clone()];
    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        assert_eq!(service.end_by(signal).success(), signal != Signal::KILL);
        assert_eq!(service.socket().exists(), signal == Signal::KILL);
        service.run(&["status"]).refused(&["no service is listening"]);
        service.start();
        let status = service.status();
        assert_eq!((&status["health"], &status["generation"]), (&"healthy".into(), &1.into()));
        assert_eq!((&service.export(), &status["host_nqn"]), (&export, &host_nqn));
        let uuid = service.volume("b")["uuid"].clone();
        assert!(!in_ram.contains(&uuid), "an emptied volume is {uuid} again");
        in_ram.push(uuid);
    }
}

#[test]
fn a_kill_during_applies_leaves_one_whole_configuration() {
    let documents = [1, 2].map(|round| {
        let names: Vec<_> = (0..20).map(|index| format!("v{round}-{index}")).collect();
        document(&names.iter().map(|name| (name.as_str(), RAM)).collect::<Vec<_>>())
    });
    let mut service = Service::with(&documents[0]);
    for round in 1..=12 {
        service.write("next.toml", &documents[round % 2]);
        let mut apply = service
            .command(&["apply", "next.toml"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(std::time::Duration::from_millis(3 * round as u64));
        service.kill();
        let acknowledged = apply.wait().unwrap().success();
        service.start();
        let counts = ["[volumes.v1-", "[volumes.v2-"].map(|prefix| service.export().matches(prefix).count());
        assert!(counts == [20, 0] || counts == [0, 20], "{counts:?}");
        assert!(!acknowledged || counts[round % 2] == 20);
    }
}

#[test]
fn a_second_service_gets_neither_the_state_nor_the_socket_nor_the_file() {
    let service = Service::with(&document(&[("a", FILE)]));
    let second = |flags: &[&str]| service.run(&[&["serve", "--state-dir"], flags].concat());
    second(&["state"]).refused(&["another service is using the state folder"]);
    second(&["other", "--control", "unix:state/control.sock"]).refused(&["another service is listening"]);
    second(&["other", "--apply", "start.toml"]).refused(&["line 4", "held by another writer"]);
    assert_eq!(service.status()["health"], "healthy");
}

#[test]
fn a_refused_start_says_why_and_leaves_no_socket() {
    let service = Service::new();
    let serve = |flags: &[&str]| service.run(&[&["serve", "--state-dir", "state"], flags].concat());
    service.write("bad.toml", "[tenants.t]\nlimits = {}\n");
    serve(&["--apply", "bad.toml"]).refused(&["bad.toml", "line 2", "did you mean `limit`?"]);
    serve(&["--apply", "missing.toml"]).refused(&["cannot read \"missing.toml\""]);
    serve(&["--cores", "1023"]).refused(&["core 1023"]);
    serve(&["--host-nqn", "me"]).refused(&["not an NQN"]);
    serve(&["--control", "k.key"]).refused(&["is not a socket"]);
    serve(&["--metrics", ":9470"]).refused(&["is not HOST:PORT"]);
    for (state, words) in [("{\"format\": 3}", "has format 3"), ("{\"form", "is damaged")] {
        service.write("state/state.json", state);
        serve(&[]).refused(&[words]);
        assert_eq!(fs::read_to_string(service.path("state/state.json")).unwrap(), state);
    }
    assert!(!service.socket().exists());
}

#[test]
fn a_state_of_format_1_is_migrated_with_all_that_it_holds() {
    let mut service = Service::new();
    fs::create_dir(service.path("state")).unwrap();
    service.write("state/state.json", include_str!("../released/0.1/stored/small-state.json"));
    let old: serde_json::Value =
        serde_json::from_str(include_str!("../released/0.1/stored/small-state.json")).unwrap();
    for _ in 0..2 {
        service.start();
        assert_eq!(
            (&service.volume("a")["nsid"], &service.status()["health"]),
            (&2.into(), &"healthy".into())
        );
        assert!(service.export().contains("iops = 20000"));
        service.stop();
        let new: serde_json::Value =
            serde_json::from_slice(&fs::read(service.path("state/state.json")).unwrap()).unwrap();
        assert_eq!(new["format"], 2);
        for field in ["generation", "service_id", "nsid_holders", "ports"] {
            assert_eq!(new[field], old[field], "{field}");
        }
    }
}

#[test]
fn forebayd_takes_the_flags_of_serve() {
    let mut forebayd = Command::new(binary().with_file_name("forebayd"));
    Outcome::of(forebayd.args(["--state-dir", "unused", "--idle-poll", "2s"])).refused(&["the limit is 1s"]);
}

#[test]
fn another_user_reaches_the_socket_but_may_not_administer() {
    if !geteuid().is_root() {
        return crate::harness::skip("acting as another user needs root");
    }
    let service = Service::with("[tenants.t]\nuids = [65534]\n");
    fs::set_permissions(service.path(""), Permissions::from_mode(0o755)).unwrap();
    let program = service.copy_binary();
    for args in [&["export"][..], &["apply", "start.toml"], &["format", "a", "--yes"]] {
        let mut command = Command::new(&program);
        command.args(args).env("FOREBAY_CONTROL", service.socket()).current_dir(service.path(""));
        Outcome::of(command.uid(65534).gid(65534)).refused(&["only root and the service's own user"]);
    }
    let audit = fs::read_to_string(service.path("state/audit.log")).unwrap();
    assert!(audit.lines().any(|line| line.contains("\"denied\"") && line.contains("65534")), "{audit}");
}

#[test]
fn a_key_file_is_private_and_never_overwritten() {
    let service = Service::new();
    let key = fs::read_to_string(service.path("k.key")).unwrap();
    assert_eq!(key.trim().len(), 128);
    assert_eq!(fs::metadata(service.path("k.key")).unwrap().permissions().mode() & 0o777, 0o600);
    service.run(&["key", "new", "k.key"]).refused(&["never overwritten"]);
    assert_eq!(fs::read_to_string(service.path("k.key")).unwrap(), key);
}
