//! What clients are told when a volume, a cache or a certificate has gone under them.

use std::fs;

use forebay_gpu_client::{Client, Error, Lanes, Options, Status};
use rustix::process::Signal;

use crate::harness::{Service, document, eventually, volume};
use crate::host::{self, HOST_NQN};
use crate::tls::FLAGS;

fn plain(backend: &str) -> String {
    format!("backend = '{backend}'; size = '1MiB'; cipher = 'none'")
}

fn attach(service: &Service) -> Client {
    Client::attach(service.socket().to_str().unwrap(), "t", Options::default().lanes(Lanes::Cpu)).unwrap()
}

#[track_caller]
fn assert_fails(result: Result<(), Error>, expected: Status) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(&expected.do_not_retry().to_string()), "{message}");
}

/// Gives the volume's record another boot, as after a power cut.
fn pretend_reboot(service: &Service) {
    let uuid = service.volume("a")["uuid"].as_str().unwrap().to_owned();
    let name = format!("state/records/volume-{uuid}.json");
    let mut record: serde_json::Value =
        serde_json::from_slice(&fs::read(service.path(&name)).unwrap()).unwrap();
    record["boot"] = uuid.into();
    service.write(&name, record.to_string());
}

#[test]
fn a_flush_fails_after_a_power_cut_and_not_after_a_crash_or_a_stop() {
    let mut service = Service::with(&document(&[("a", &plain("file:a.img"))]));
    let client = attach(&service);
    let volume = client.volume("a").unwrap();
    let buffer = client.alloc(4096).unwrap();
    for (signal, reboots, is_lost) in
        [(Signal::KILL, false, false), (Signal::KILL, true, true), (Signal::TERM, false, false)]
    {
        client.write(&volume, 0, &buffer, ..).unwrap();
        if reboots {
            pretend_reboot(&service);
        }
        service.end_by(signal);
        service.start();
        if is_lost {
            assert_fails(client.flush(&volume), Status::WRITE_FAULT);
        }
        client.flush(&volume).unwrap();
    }
}

#[test]
fn after_a_crash_a_flush_fails_only_if_the_storage_node_has_crashed_too() {
    let served = format!("listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.t]\nhosts = ['{HOST_NQN}']\n");
    let mut node = Service::with(&(served + &volume("a", &plain("file:a.img"))));
    let mut dpu = Service::new();
    let fields = plain(&host::path(&node, 0, "t", 1)) + "; fabric = { keep_alive = '1s' }";
    dpu.write("start.toml", document(&[("a", &fields)]));
    let flags = ["--apply=start.toml", "--host-nqn", HOST_NQN];
    dpu.start_with(&flags);
    let client = attach(&dpu);
    let volume = client.volume("a").unwrap();
    let buffer = client.alloc(4096).unwrap();
    let mut crash_node = |is_now| {
        if is_now {
            node.kill();
            node.start();
        }
    };
    for (before_start, after_start) in [(false, false), (true, false), (false, true)] {
        client.write(&volume, 0, &buffer, ..).unwrap();
        dpu.kill();
        crash_node(before_start);
        dpu.start_with(&flags);
        crash_node(after_start);
        if before_start || after_start {
            assert_fails(client.flush(&volume), Status::WRITE_FAULT);
        }
        client.flush(&volume).unwrap();
    }
}

#[test]
fn a_volume_that_a_client_learnt_of_late_stays_the_one_that_it_means() {
    let mut service = Service::with("[tenants.t]");
    let client = attach(&service);
    let with = |name: &str| document(&[(name, &(plain(&format!("file:{name}.img")) + "; nsid = 1"))]);
    service.apply(&with("old")).ok();
    let old = client.volume("old").unwrap();
    service.apply(&with("new")).ok();
    let buffer = client.alloc(4096).unwrap();
    for _ in 0..2 {
        assert_fails(client.write(&old, 0, &buffer, ..), Status::INVALID_NAMESPACE);
        service.kill();
        service.start();
    }
}

#[test]
fn a_damaged_record_keeps_its_volume_offline_and_says_what_to_do() {
    let mut service = Service::with(&document(&[("a", &plain("file:a.img"))]));
    service.run(&["put", "a", "start.toml"]).ok();
    let record = format!("volume-{}.json", service.volume("a")["uuid"].as_str().unwrap());
    service.stop();
    service.write(&format!("state/records/{record}"), "{");
    service.start();
    let reason = service.volume("a")["reason"].to_string();
    assert!(reason.contains(&record) && reason.contains("remove that file"), "{reason}");
    fs::remove_file(service.path("state/records").join(record)).unwrap();
    service.wait_until_healthy();
}

#[test]
fn a_lapsed_certificate_ends_its_attachment_unless_it_has_been_renewed() {
    let mut service = Service::new();
    let access = service.run(&["cert", "new", "tls", "--tenant=t"]).ok();
    service.run(&["cert", "new", "next", "--tenant=t"]).ok();
    service.write("start.toml", access + &volume("a", &plain("ram:")));
    service.start_with(&[&FLAGS[..], &["--apply=start.toml", "--control=127.0.0.1:0"]].concat());
    let address = service.status()["control_addresses"][0].as_str().unwrap().to_owned();
    let copy = |from: &str, to: &str| fs::copy(service.path(from), service.path(to)).unwrap();
    copy("tls/ca.pem", "ca.pem");
    let [renewed, lapsed] = ["renewed", "lapsed"].map(|name| {
        let [cert, key] = ["pem", "key"].map(|kind| format!("{name}.{kind}"));
        copy("tls/tenant-t.pem", &cert);
        copy("tls/tenant-t.key", &key);
        let [cert, key, ca] = [&cert, &key, "ca.pem"].map(|name| service.path(name));
        Client::attach(&address, "t", Options::default().lanes(Lanes::Cpu).tls(cert, key, ca)).unwrap()
    });
    let first_id = renewed.id();
    copy("next/tenant-t.pem", "renewed.pem");
    copy("next/tenant-t.key", "renewed.key");
    // A certificate lapses with the trust in its authority as it does with its date.
    copy("next/ca.pem", "tls/ca.pem");

    let error = eventually("the attachment ends", || lapsed.check().err()).to_string();
    assert!(error.contains("certificate has lapsed"), "{error}");
    eventually("the other has come back", || (renewed.id() != first_id).then_some(()));
    renewed.read(&renewed.volume("a").unwrap(), 0, &mut renewed.alloc(100).unwrap(), ..).unwrap();
    assert_eq!(service.status()["attachments"].as_array().unwrap().len(), 1);
}
