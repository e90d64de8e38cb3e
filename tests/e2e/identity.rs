//! A volume is its data, whatever path leads to it.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::fabrics::{DPU_NQN, dpu, served};
use crate::harness::{Outcome, Service, document, eventually, volume};
use crate::host::path;

pub const GCM: &str = "key = 'file:k.key'";
pub const XTS: &str = "key = 'file:k.key'; cipher = 'aes-256-xts'";
pub const PLAIN: &str = "cipher = 'none'";

pub fn on(file: &str, cipher: &str) -> String {
    format!("backend = 'file:{file}'; size = '1MiB'; {cipher}")
}

fn uuid(service: &Service, name: &str) -> Value {
    service.volume(name)["uuid"].clone()
}

#[track_caller]
pub fn assert_waits(service: &Service, name: &str, words: &[&str]) {
    let volume = service.volume(name);
    let reason = volume["reason"].as_str().unwrap();
    assert!(volume["state"] != "online" && words.iter().all(|word| reason.contains(word)), "{volume}");
}

pub fn copy_with_attributes(service: &Service, from: &str, to: &str) {
    Outcome::of(Command::new("cp").arg("-a").arg(service.path(from)).arg(service.path(to))).ok();
}

fn swap(service: &Service, first: &str, second: &str) {
    for (from, to) in [(first, "spare"), (second, first), ("spare", second)] {
        fs::rename(service.path(from), service.path(to)).unwrap();
    }
}

#[test]
fn files_that_trade_names_serve_neither_volume_until_the_document_follows() {
    for cipher in [GCM, XTS, PLAIN] {
        let mut service = Service::with(&document(&[("a", &on("0", cipher)), ("b", &on("1", cipher))]));
        service.put_text("a", 0, "A").ok();
        let before = uuid(&service, "a");
        service.stop();
        swap(&service, "0", "1");
        let image = fs::read(service.path("0")).unwrap();
        service.start();
        assert_waits(&service, "a", &["take the place of", "--confirm a"]);
        assert_waits(&service, "b", &["--confirm b"]);
        assert!(fs::read(service.path("0")).unwrap() == image);

        service.apply(&document(&[("a", &on("1", cipher)), ("b", &on("0", cipher))])).ok();
        assert_eq!((service.get_text("a", 0, 1).ok(), uuid(&service, "a")), ("A".into(), before));
    }
}

#[test]
fn copies_of_one_image_are_told_apart() {
    let mut service = Service::with(&document(&[("a", &on("0", GCM))]));
    service.stop();
    copy_with_attributes(&service, "0", "1");
    service.start();
    service.apply(&document(&[("a", &on("0", GCM)), ("b", &on("1", GCM))])).ok();
    assert_ne!(uuid(&service, "a"), uuid(&service, "b"));
    service.stop();
    swap(&service, "0", "1");
    service.start();
    assert_waits(&service, "a", &["data of volume \"b\""]);
}

#[test]
fn a_gcm_image_may_be_restored_but_not_swapped_for_a_copy_while_it_serves() {
    let mut service = Service::with(&document(&[("a", &on("0", GCM))]));
    service.put_text("a", 0, "A").ok();
    let before = uuid(&service, "a");
    service.stop();
    fs::copy(service.path("0"), service.path("1")).unwrap();
    fs::copy(service.path("0"), service.path("backup")).unwrap();
    fs::rename(service.path("backup"), service.path("0")).unwrap();
    service.start();
    assert_eq!((service.get_text("a", 0, 1).ok(), uuid(&service, "a")), ("A".into(), before));
    service.apply(&document(&[("a", &on("1", GCM))])).refused(&["a copy", "--confirm a"]);
}

#[test]
fn other_storage_under_a_name_takes_a_confirmation_and_gets_another_uuid() {
    for cipher in [GCM, XTS, PLAIN] {
        let service = Service::with(&document(&[("a", &on("0", cipher))]));
        service.put_text("a", 0, "A").ok();
        let before = uuid(&service, "a");
        let original = service.export();
        let edited = original.replace("/0\"", "/1\"");
        service.apply(&edited).refused(&["volumes.a.backend", "empty volume", "--confirm a"]);
        assert!(!service.path("1").exists());
        service.confirm(&edited, "typo").refused(&["no such volume"]);
        assert_eq!(service.get_text("a", 0, 1).ok(), "A");

        service.confirm(&edited, "a").ok();
        let after = uuid(&service, "a");
        assert!(service.get_text("a", 0, 1).ok() == "\0" && after != before);
        // The stale `uuid` in the file does not come back, and neither does the old data unasked.
        assert!(service.apply(&edited).stderr.contains("stands for other data"));
        assert_eq!(uuid(&service, "a"), after);
        service.apply(&original).refused(&["--confirm a"]);
        service.confirm(&original, "a").ok();
        assert!(service.get_text("a", 0, 1).ok() == "A" && uuid(&service, "a") != after);
    }
}

#[test]
fn a_file_that_is_replaced_or_cut_short_while_the_service_is_down_is_not_served() {
    let mut service = Service::with(&document(&[("a", &on("0", PLAIN)), ("b", &on("1", XTS))]));
    let before = uuid(&service, "a");
    service.stop();
    fs::remove_file(service.path("0")).unwrap();
    service.write("0", vec![0; 1 << 20]);
    fs::File::options().write(true).open(service.path("1")).unwrap().set_len(8192).unwrap();
    service.start();
    assert_waits(&service, "a", &["a file with no mark", "--confirm a"]);
    assert_waits(&service, "b", &["cut short from 1MiB to 8KiB"]);
    assert_eq!(fs::metadata(service.path("1")).unwrap().len(), 8192);

    service.stop();
    service.start_with(&["--apply", "start.toml", "--confirm", "a"]);
    assert!(service.volume("a")["state"] == "online" && uuid(&service, "a") != before);
    assert_waits(&service, "b", &["cut short"]);
    service.run(&["apply", "start.toml", "--confirm", "b"]).ok();
    assert_eq!(service.volume("b")["size_bytes"], 1 << 20);
}

#[test]
fn status_tells_of_a_file_that_is_moved_or_deleted_under_its_volume() {
    let service = Service::with(&document(&[("a", &on("0", PLAIN))]));
    let shows = |health: &str, words: &str| {
        eventually(words, || {
            let volume = service.volume("a");
            (volume["health"] == health && volume["reason"].as_str()?.contains(words)).then_some(())
        })
    };
    fs::rename(service.path("0"), service.path("1")).unwrap();
    shows("degraded", "no longer at");
    service.apply(&document(&[("a", &on("1", PLAIN))])).ok();
    service.wait_until_healthy();
    fs::remove_file(service.path("1")).unwrap();
    shows("failed", "deleted or replaced");
    assert!(!service.put_text("a", 0, "A").status.success());
}

#[test]
fn an_nsid_that_a_target_gives_to_another_namespace_is_not_served() {
    let storage = Service::with(&served(&on("0", PLAIN)));
    let mut client = dpu(&document(&[("v", &format!("backend = '{}'; {XTS}", path(&storage, 0, "t", 1)))]));
    client.stop();
    let other = served(&on("1", PLAIN)).replace("volumes.a", "volumes.b") + "nsid = 1\n";
    storage.apply(&other).ok();
    client.start_with(&["--host-nqn", DPU_NQN]);
    assert_waits(&client, "v", &[&uuid(&storage, "b").as_str().unwrap().replace('-', ""), "--confirm v"]);
}

#[test]
fn data_in_ram_is_not_destroyed_unasked() {
    let ram = "backend = 'ram:'; size = '1MiB'; cipher = 'none'";
    let service = Service::with(&document(&[("used", ram), ("empty", ram)]));
    service.put_text("used", 0, "A").ok();
    let before = uuid(&service, "used");
    service.apply(&document(&[("used", &ram.replace("1MiB", "2MiB"))])).ok();
    for next in [document(&[]), document(&[("used", &on("0", PLAIN))])] {
        service.apply(&next).refused(&["data in ram:", "--confirm used"]);
    }
    assert_eq!((service.get_text("used", 0, 1).ok(), uuid(&service, "used")), ("A".into(), before));
    service.confirm(&document(&[]), "used").ok();
}

#[test]
fn a_format_gives_another_uuid() {
    let service = Service::with(&document(&[("a", &on("0", GCM))]));
    let before = uuid(&service, "a");
    service.run(&["erase", "a", "--yes"]).ok();
    service.run(&["format", "a", "--yes"]).ok();
    assert_ne!(uuid(&service, "a"), before);
}

#[test]
fn encrypted_data_is_not_served_in_another_way_by_accident() {
    let owner = Service::with(&document(&[("a", &on("gcm", GCM)), ("b", &on("xts", XTS))]));
    owner.apply(&document(&[])).ok();
    owner.run(&["key", "new", "other.key"]).ok();
    let wrong_key = XTS.replace("k.key", "other.key");
    for (file, cipher, words) in [
        ("gcm", XTS, "a GCM volume"),
        ("xts", PLAIN, "XTS data"),
        ("xts", &wrong_key, "not the key of volume \"b\""),
    ] {
        owner.apply(&document(&[("v", &on(file, cipher))])).refused(&[words, "--confirm v"]);
    }

    // A service that has never seen them goes by their headers.
    let stranger = Service::with(&document(&[]));
    fs::copy(owner.path("gcm"), stranger.path("gcm")).unwrap();
    stranger.write("luks", [&b"LUKS\xba\xbe"[..], &[0; 4 << 20]].concat());
    let inside = "; offset = '2MiB'";
    for (file, offset, words) in [
        ("gcm", "", "the GCM volume"),
        ("gcm", inside, "within the GCM"),
        ("luks", "", "LUKS header"),
        ("luks", inside, "within a LUKS"),
    ] {
        for cipher in [XTS, PLAIN] {
            let text = "[tenants.t]\n".to_owned() + &volume("v", &(on(file, cipher) + offset));
            stranger.apply(&text).refused(&[words, "--confirm v"]);
        }
    }
    stranger.confirm(&document(&[("v", &on("luks", PLAIN))]), "v").ok();
    assert_eq!(stranger.get_text("v", 0, 4).ok(), "LUKS");
}

#[test]
fn a_service_stays_off_a_volume_that_another_has_written_since() {
    let mut first = Service::with(&document(&[("a", &on("0", GCM))]));
    first.write("export.toml", first.export());
    first.stop();
    let mut second = Service::new();
    second.start_with(&["--apply", first.path("export.toml").to_str().unwrap()]);
    second.stop();
    first.start();
    assert_waits(&first, "a", &["has written the volume since", "takeover"]);
    second.start();
    assert_eq!(second.volume("a")["state"], "online");
    second.stop();
    first.run(&["takeover", "export.toml"]).ok();
}

#[test]
fn a_service_that_is_given_an_export_serves_only_the_data_that_it_names() {
    let volumes = [("a", &*on("0", GCM)), ("b", &*on("1", GCM)), ("c", &*on("2", XTS))];
    let mut first = Service::with(&document(&volumes));
    let heir = Service::with(&document(&[]));
    heir.write("export.toml", first.export());
    first.stop();
    swap(&first, "0", "1");
    heir.run(&["takeover", "export.toml"]).refused(&["would be served as the volume", "--confirm a"]);
    swap(&first, "0", "1");
    fs::remove_file(first.path("2")).unwrap();
    heir.run(&["takeover", "export.toml"]).refused(&["empty volume", "--confirm c"]);
}

#[test]
fn a_volume_that_finds_anothers_file_is_not_formatted_over_it() {
    let plain = on("1", PLAIN).replace("1MiB", "4MiB");
    let mut service = Service::with(&document(&[("a", &on("0", GCM)), ("b", &plain)]));
    service.stop();
    swap(&service, "0", "1");
    service.start();
    assert_waits(&service, "a", &["no GCM header", "in the place of the data: the GCM volume"]);
    service.run(&["format", "a", "--yes"]).refused(&["overlaps volume \"b\""]);
}

#[test]
fn two_volumes_cannot_trade_their_uuids() {
    let service = Service::with(&document(&[("a", &on("0", PLAIN)), ("b", &on("1", PLAIN))]));
    let export = service.export();
    let [a, b] = ["a", "b"].map(|name| uuid(&service, name).as_str().unwrap().to_owned());
    service.apply(&export.replace(&a, "spare").replace(&b, &a).replace("spare", &b)).ok();
    assert_eq!(service.export(), export);
}
