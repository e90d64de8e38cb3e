//! Keys, formatting, and who may write an encrypted volume.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Outcome, Service, document};

const GCM: &str = "backend = 'file:a.img'; size = '4MiB'; key = 'file:k.key'";

fn with_key(fields: &str, key: &str) -> String {
    document(&[("a", &fields.replace("file:k.key", key))])
}

#[test]
fn new_storage_is_formatted_and_reopens_after_a_crash() {
    let ram = "backend = 'ram:'; size = '4MiB'; key = 'file:k.key'";
    let mut service = Service::with(&document(&[("a", GCM), ("r", ram)]));
    let export = service.export();
    service.kill();
    service.start_with(&["--host-nqn", "nqn.2020-01.test:renamed"]);
    for name in ["a", "r"] {
        let volume = service.volume(name);
        assert!(volume["health"] == "healthy" && volume["size_bytes"] == 4 << 20, "{volume}");
    }
    assert_eq!(service.export(), export);
}

#[test]
fn a_wrong_key_is_refused_at_apply_and_locks_the_volume_at_a_start() {
    for fields in [GCM.into(), format!("{GCM}; cipher = 'aes-256-xts'")] {
        let mut service = Service::with(&document(&[("a", &fields)]));
        service.run(&["key", "new", "other.key"]).ok();
        service.apply(&with_key(&fields, "file:other.key")).refused(&["line 6", "the key is wrong"]);
        service.apply(&with_key(&fields, "file:start.toml")).refused(&["line 6", "forebay key new"]);
        service.apply(&with_key(&fields, "file:typo.key")).refused(&[
            "line 6",
            "cannot read the key file",
            "forebay key new",
        ]);
        assert_eq!(service.volume("a")["state"], "online");

        service.stop();
        fs::rename(service.path("k.key"), service.path("right.key")).unwrap();
        fs::rename(service.path("other.key"), service.path("k.key")).unwrap();
        service.start();
        assert_eq!(service.volume("a")["state"], "locked");
        fs::rename(service.path("right.key"), service.path("k.key")).unwrap();
        service.wait_until_healthy();
    }
}

#[test]
fn an_unavailable_key_locks_its_volume_alone_and_is_never_shown() {
    let late = "backend = 'file:late.img'; size = '4MiB'; key = 'exec:./fetch \"late key\"'";
    let mut service = Service::new();
    service.write("fetch", "#!/bin/sh -x\necho \"$(cat \"$1\")\"; test -e released");
    fs::set_permissions(service.path("fetch"), Permissions::from_mode(0o700)).unwrap();
    fs::copy(service.path("k.key"), service.path("late key")).unwrap();
    service.start();
    let applied = service.apply(&document(&[("a", GCM), ("late", late)]));
    assert!(applied.status.success() && applied.stderr.contains("\"late\" is locked"), "{applied:?}");
    assert_eq!(
        (&service.volume("a")["state"], &service.volume("late")["state"]),
        (&"online".into(), &"locked".into())
    );
    assert!(!service.path("late.img").exists());
    let mut shown = applied.stderr + &service.status().to_string();

    service.write("released", "");
    service.wait_until_healthy();
    let export = service.export();
    service.kill();
    service.start();
    assert_eq!((&service.export(), &service.status()["health"]), (&export, &"healthy".into()));
    for name in ["service.log", "state/state.json", "state/audit.log"] {
        shown += &fs::read_to_string(service.path(name)).unwrap();
    }
    assert!(!(shown + &export).contains(&fs::read_to_string(service.path("k.key")).unwrap()[..16]));
}

#[test]
fn existing_storage_waits_for_a_confirmed_format() {
    let mut service = Service::new();
    let precious = vec![0x5a; 8 << 20];
    service.write("a.img", &precious);
    service.start();
    let applied = service.apply(&document(&[("a", "backend = 'file:a.img'; key = 'file:k.key'")]));
    assert!(applied.status.success() && applied.stderr.contains("`forebay format a`"), "{applied:?}");
    assert_eq!(service.volume("a")["state"], "unformatted");

    let unconfirmed = service.run(&["format", "a"]);
    assert!(
        unconfirmed.stdout.contains("a.img") && unconfirmed.stdout.contains("HOLDS DATA"),
        "{unconfirmed:?}"
    );
    unconfirmed.refused(&["nothing was formatted"]);
    assert!(fs::read(service.path("a.img")).unwrap() == precious);

    service.write("answer", "yes\n");
    Outcome::of(service.command(&["format", "a"]).stdin(fs::File::open(service.path("answer")).unwrap()))
        .ok();
    assert_eq!(service.volume("a")["state"], "online");
    service.run(&["format", "a", "--yes"]).refused(&["formatted and online"]);
    service.run(&["format", "b", "--yes"]).refused(&["no volume \"b\""]);
}

#[test]
fn slices_must_leave_room_for_metadata() {
    let service = Service::with("[tenants.t]");
    let pair = |offset: &str| document(&[("a", GCM), ("b", &format!("{GCM}; offset = '{offset}'"))]);
    service.apply(&pair("4MiB")).refused(&["line 12", "with any metadata"]);
    service.apply(&pair("8MiB")).ok();
    assert_eq!(service.status()["health"], "healthy");
    service.apply(&pair("8MiB").replacen("'4MiB'", "'7MiB'", 1)).refused(&["overlaps"]);
}

#[test]
fn a_volume_keeps_its_size_and_uuid_on_another_service_and_a_copy_gets_its_own() {
    let mut first = Service::with(&document(&[("a", GCM)]));
    first.apply(&document(&[("a", &GCM.replace("4MiB", "40MiB"))])).ok();
    let uuid = first.volume("a")["uuid"].clone();
    first.stop();
    fs::copy(first.path("a.img"), first.path("copy.img")).unwrap();
    let fields = |name| {
        format!(
            "backend = 'file:{}'; key = 'file:{}'",
            first.path(name).display(),
            first.path("k.key").display()
        )
    };
    let second = Service::with(&document(&[("a", &fields("a.img")), ("copy", &fields("copy.img"))]));
    assert_eq!((&second.volume("a")["uuid"], &second.volume("a")["size_bytes"]), (&uuid, &(40 << 20).into()));
    assert!(second.volume("copy")["uuid"] != uuid && second.status()["health"] == "healthy");
}

#[test]
fn a_crashed_writer_keeps_other_writers_out_but_not_readers() {
    let mut writer = Service::with(&document(&[("a", GCM)]));
    let export = writer.export();
    let status = writer.status();
    writer.kill();
    let other = Service::with("listeners = []");
    other.apply(&export).refused(&["held for writing", status["host_nqn"].as_str().unwrap()]);
    other.apply(&(export + "read_only = true")).ok();
    writer.start();
    assert!([&writer, &other].iter().all(|service| service.volume("a")["state"] == "online"));
}

#[test]
fn the_cipher_of_stored_data_does_not_change() {
    let service = Service::with(&document(&[("a", GCM)]));
    let plain = GCM.replace("key = 'file:k.key'", "cipher = 'none'");
    service.apply(&document(&[("a", &plain)])).refused(&["line 6", "not converted"]);
}
