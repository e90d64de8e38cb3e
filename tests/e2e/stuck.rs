//! A key command or a target that hangs holds up nothing else. Each stays stuck until the test lets it go.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;

use crate::fabrics::{DPU_NQN, dpu, served};
use crate::harness::{Service, document, eventually, volume};
use crate::host::path;
use crate::identity::{GCM, PLAIN, on};

/// Gives the key once the file `go` exists. Its argument makes each command another.
const FETCH: &str = "touch started; while [ ! -e go ]; do sleep 0.5; done; cat k.key";

fn slow(index: usize) -> String {
    volume(
        &format!("slow{index}"),
        &format!("backend = 'ram:'; size = '4KiB'; key = 'exec:sh fetch {index}'"),
    )
}

#[test]
fn key_commands_that_hang_keep_neither_the_service_nor_other_volumes_from_starting() {
    let mut service = Service::new();
    service.write("fetch", FETCH);
    let quick = document(&[("z", &on("0", "key = 'exec:cat k.key'"))]);
    service.write("start.toml", (0..40).map(slow).fold(quick, |text, volume| text + &volume));
    // As a new document, and then as the saved state.
    for flags in [&["--apply", "start.toml"][..], &[]] {
        service.launch(flags);
        eventually("the quick volume is online", || (service.volume("z")["state"] == "online").then_some(()));
        assert_eq!(service.volume("slow0")["state"], "opening");

        let mut get = service.command(&["get", "slow39", "-", "--length", "2"]);
        let waiting = get.stdout(Stdio::piped()).spawn().unwrap();
        service.write("go", "");
        assert_eq!(waiting.wait_with_output().unwrap().stdout, [0, 0]);
        service.wait_until_healthy();
        service.stop();
        fs::remove_file(service.path("go")).unwrap();
    }
}

#[test]
fn a_change_that_waits_for_a_key_holds_up_no_other_and_undoes_none() {
    let service = Service::with(&document(&[("a", &on("0", GCM))]));
    service.write("fetch", FETCH);
    service.write(
        "slow.toml",
        service.export().replace("listeners = []", "listeners = []\nexec_dir = '.'") + &slow(0),
    );
    let mut slow_apply = service.command(&["apply", "slow.toml"]).stdout(Stdio::null()).spawn().unwrap();
    eventually("the command runs", || service.path("started").exists().then_some(()));

    service.apply(&(service.export() + "[tenants.other]\n")).ok();
    assert_eq!(slow_apply.try_wait().unwrap(), None);
    service.write("go", "");
    assert!(!slow_apply.wait().unwrap().success());
    assert!(service.export().contains("other") && !service.export().contains("slow0"));
}

#[test]
fn a_silent_target_holds_up_neither_a_start_nor_a_change_of_other_things() {
    let storage = Service::with(&served(&on("0", PLAIN)));
    let fabric = "fabric = { keep_alive = '5min', io_timeout = '5min' }";
    let text = document(&[("far", &format!("backend = '{}'; {PLAIN}; {fabric}", path(&storage, 0, "t", 1)))]);
    let mut client = dpu(&text);
    client.stop();
    storage.signal(Signal::STOP);
    client.launch(&["--host-nqn", DPU_NQN]);
    client.apply(&(text + &volume("near", &on("1", PLAIN)))).ok();
    assert_eq!(
        (&client.volume("far")["state"], &client.volume("near")["state"]),
        (&"opening".into(), &"online".into())
    );
    storage.signal(Signal::CONT);
    client.wait_until_healthy();
}
