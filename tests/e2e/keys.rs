//! Volumes' keys that are no secret, in the wrong place, or wrong.

use std::fs;

use crate::harness::{Service, document, eventually};
use crate::identity::{GCM, XTS, assert_waits, on};

#[test]
fn a_key_within_a_command_is_refused_and_repeated_nowhere() {
    let service = Service::with(&document(&[("a", &on("0", GCM))]));
    let key = fs::read_to_string(service.path("k.key")).unwrap().trim().to_owned();
    let (first_half, second_half) = key.split_at(64);
    let base64 = format!("{}==", &key[..86]);
    for command in [
        format!("echo {key}"),
        format!("echo {first_half} {second_half}"),
        format!("decode {} {}", &base64[..76], &base64[76..]),
    ] {
        let reference = format!("exec:{command}");
        for outcome in [
            service.apply(&document(&[("a", &on("0", &format!("key = '{reference}'")))])),
            service.run(&["rotate", "a", "--key", &reference]),
        ] {
            assert!(!outcome.stderr.contains(first_half), "{outcome:?}");
            outcome.refused(&["the reference holds a key"]);
        }
    }
    let secret = format!("exec:echo DHHC-1:00:{}:", &key[..48]);
    let host = format!("[tenants.t]\nhosts = [{{ nqn = 'nqn.2020-01.test:h', dhchap_key = '{secret}' }}]");
    service.apply(&host).refused(&["the reference holds a key"]);
    let audit = fs::read_to_string(service.path("state/audit.log")).unwrap();
    assert!(!(audit + &service.log()).contains(&key[..48]));

    // The name of a key may be a hash.
    service
        .apply(&document(&[("a", &on("0", &format!("key = 'exec:sh -c \"cat k.key\" {first_half}'")))]))
        .ok();
}

#[test]
fn new_data_is_not_put_under_a_key_that_is_text_or_zeros() {
    let service = Service::with(&document(&[("a", &on("0", GCM))]));
    service.write("used", vec![1; 4 << 20]);
    for key in [format!("{:.<64}", "error: the vault is sealed"), "0".repeat(128)] {
        service.write("bad.key", key);
        for (file, cipher) in [("new", GCM), ("new", XTS), ("used", GCM), ("used", XTS)] {
            let fields = on(file, &cipher.replace("k.key", "bad.key"));
            service.apply(&document(&[("b", &fields)])).refused(&["volumes.b.key", "forebay key new"]);
        }
        service.run(&["rotate", "a", "--key", "file:bad.key"]).refused(&["forebay key new"]);
    }
    assert!(!service.path("new").exists());
}

#[test]
fn an_export_tells_another_service_that_an_xts_key_is_wrong() {
    let mut first = Service::with(&document(&[("a", &on("0", XTS))]));
    let export = first.export();
    first.stop();
    let second = Service::with(&document(&[]));
    let key_of = |service: &Service| service.path("k.key").display().to_string();
    second.apply(&export.replace(&key_of(&first), &key_of(&second))).refused(&["the key is wrong"]);
    second.apply(&export).ok();
}

#[test]
fn status_tells_of_a_key_file_that_would_not_open_its_volume_again() {
    let mut service = Service::with(&document(&[("gcm", &on("0", GCM)), ("xts", &on("1", XTS))]));
    let shows = |service: &Service, words: &str| {
        for name in ["gcm", "xts"] {
            eventually(words, || {
                let volume = service.volume(name);
                (volume["health"] == "degraded" && volume["reason"].as_str()?.contains(words)).then_some(())
            });
        }
    };
    fs::rename(service.path("k.key"), service.path("kept")).unwrap();
    shows(&service, "cannot read the key file");
    fs::copy(service.path("kept"), service.path("k.key")).unwrap();
    service.wait_until_healthy();
    service.run(&["key", "new", "other.key"]).ok();
    fs::rename(service.path("other.key"), service.path("k.key")).unwrap();
    shows(&service, "holds another key");
    service.stop();
    service.start();
    assert_waits(&service, "gcm", &["the key is wrong"]);
}
