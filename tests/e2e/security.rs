//! TLS and DH-HMAC-CHAP between two services, as the document sets them up and changes them.

use std::fs;

use serde_json::{Value, json};

use crate::fabrics::{DPU_NQN, PLAIN, dpu, host, served, text, under_load};
use crate::harness::{Service, eventually, volume};
use crate::host::path;

/// The bytes from 0 up and from 32 up, with their checksums.
const BODIES: [&str; 2] =
    ["AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR", "ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj/jBqb2"];
const KEYS: &str = "tls_key = 'file:tls', dhchap_key = 'exec:cat host', dhchap_ctrl_key = 'file:controller'";

fn write_secrets(service: &Service) {
    service.write("tls", format!("NVMeTLSkey-1:01:{}:\n", BODIES[0]));
    service.write("host", format!("DHHC-1:00:{}:\r\n", BODIES[0]));
    service.write("controller", format!("DHHC-1:03:{}:", BODIES[1]));
}

fn protected(keys: &str) -> String {
    let hosts = format!("hosts = [{{ nqn = '{DPU_NQN}', {keys} }}]\nrequire = ['tls', 'dhchap']");
    format!("listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.t]\n{hosts}\n{}", volume("a", PLAIN))
}

/// A storage node, a service that uses it with all three secrets, and that service's document.
fn pair() -> (Service, Service, String) {
    let storage = Service::with("listeners = []");
    let dpu = dpu("listeners = []");
    [&storage, &dpu].into_iter().for_each(write_secrets);
    storage.apply(&protected(KEYS)).ok();
    let fabric = format!("fabric = {{ {KEYS}, reconnect_delay = '50ms', keep_alive = '60s' }}");
    let document = served(&format!("backend = '{}'; cipher = 'none'; {fabric}", path(&storage, 0, "t", 1)));
    dpu.apply(&document).ok();
    (storage, dpu, document)
}

fn connects(dpu: &Service) -> Value {
    dpu.volume("a")["device_counters"]["connects"].clone()
}

#[test]
fn secrets_are_replaced_under_load_and_never_shown() {
    let (storage, dpu, document) = pair();
    let expected = json!({ "tls": "TLS_AES_128_GCM_SHA256", "dhchap": "SHA-256, ffdhe2048, mutual" });
    assert_eq!(dpu.volume("a")["paths"][0]["protection"], expected);
    assert_eq!(storage.status()["tenants"][0]["controllers"][0]["protection"], expected);
    under_load(host(&dpu), |progress| {
        for (file, prefix, count) in [("host", "DHHC-1:01", 1), ("tls", "NVMeTLSkey-1:00", 2)] {
            for (service, document) in [(&storage, &protected(KEYS)), (&dpu, &document)] {
                service.write(file, format!("{prefix}:{}:", BODIES[1]));
                service.apply(document).ok();
            }
            progress();
            match file {
                "host" => eventually("it has authenticated again", || {
                    dpu.log().contains("authenticated again").then_some(())
                }),
                _ => eventually("it has reconnected", || (connects(&dpu) != 1).then_some(())),
            }
            assert_eq!(connects(&dpu), count);
        }
    });
    for service in [&storage, &dpu] {
        let status = service.run(&["status"]).ok();
        assert!(status.contains("TLS 1.3 (TLS_AES_128_GCM_SHA256), DH-HMAC-CHAP (SHA-256"), "{status}");
        let saved = ["state/state.json", "state/audit.log"]
            .map(|name| fs::read_to_string(service.path(name)).unwrap());
        let all = [status, service.export(), service.log(), saved.concat()].concat();
        assert!(BODIES.iter().all(|body| !all.contains(&body[..12])), "{all}");
    }
}

#[test]
fn a_malformed_secret_refuses_a_document_that_brings_it_in_and_changes_nothing() {
    let (storage, dpu, document) = pair();
    for (file, text, words) in [
        ("tls", format!("DHHC-1:00:{}:", BODIES[0]), ["tls_key", "in fact a DH-HMAC-CHAP secret"]),
        ("host", format!("DHHC-1:00:B{}:", &BODIES[0][1..]), ["dhchap_key", "checksum"]),
        ("controller", BODIES[0].into(), ["dhchap_ctrl_key", "nvme gen-dhchap-key"]),
    ] {
        for (service, document) in [(&storage, &protected(KEYS)), (&dpu, &document)] {
            service.write("new", &text);
            let old = if file == "host" { "exec:cat host".into() } else { format!("file:{file}") };
            let outcome = service.apply(&document.replace(&old, "file:new"));
            assert!(!outcome.stderr.contains(&BODIES[0][1..12]), "{outcome:?}");
            outcome.refused(&words);
        }
    }
    storage.apply(&protected(&KEYS.replace("file:tls", "file:typo"))).refused(&["line 3", "typo"]);
    host(&dpu).write(0, &text(0), true).unwrap();
    assert_eq!(connects(&dpu), 1);
}

#[test]
fn a_secret_that_is_replaced_badly_or_removed_stops_working_on_either_end() {
    let (storage, dpu, document) = pair();
    for (service, document, effect) in
        [(&storage, &protected(KEYS), "is refused for now"), (&dpu, &document, "is locked")]
    {
        for (file, text) in [("host", Some("badly pasted")), ("tls", Some("")), ("controller", None)] {
            match text {
                Some(text) => service.write(file, text),
                None => fs::remove_file(service.path(file)).unwrap(),
            }
            let outcome = service.apply(document);
            assert!(outcome.stderr.contains(effect), "{file}: {outcome:?}");
            let controllers = || storage.status()["tenants"][0]["controllers"].clone();
            eventually("the old secret's controller has ended", || {
                (controllers() == json!([])).then_some(())
            });
            write_secrets(service);
            service.apply(document).ok();
            eventually("the new secret has a controller", || (controllers() != json!([])).then_some(()));
            dpu.wait_until_healthy();
        }
    }
}

#[test]
fn an_unavailable_secret_cuts_nobody_off_but_locks_its_host_at_a_start() {
    let (mut storage, dpu, _) = pair();
    fs::remove_file(storage.path("host")).unwrap();
    assert!(storage.apply(&protected(KEYS)).stderr.contains("keeps the secrets that it had"));
    host(&dpu).write(0, &text(0), true).unwrap();
    assert_eq!(connects(&dpu), 1);

    storage.stop();
    storage.start();
    let status = storage.status();
    assert_eq!((&status["health"], &status["locked_hosts"][0]["nqn"]), (&json!("degraded"), &json!(DPU_NQN)));
    assert_eq!(status["tenants"][0]["controllers"], json!([]));
    write_secrets(&storage);
    storage.wait_until_healthy();
    assert!(host(&dpu).read(0, 1 << 16).unwrap() == text(0));
}

#[test]
fn a_secret_that_hangs_does_not_hold_up_a_change_that_leaves_it_alone() {
    let storage = Service::with("listeners = []");
    write_secrets(&storage);
    storage.write("fetch", "cat host");
    let document = protected(&KEYS.replace("cat host", "sh fetch"));
    storage.apply(&document).ok();
    storage.write(
        "fetch",
        "touch started; while [ ! -e go ]; do sleep 0.1; done; touch ended; echo badly pasted",
    );
    storage.apply(&format!("{document}\n[tenants.other]\n")).ok();
    eventually("the command runs", || storage.path("started").exists().then_some(()));
    assert!(!storage.path("ended").exists() && storage.status()["locked_hosts"] == json!([]));
    // What it gives at last still takes effect.
    storage.write("go", "");
    eventually("the host is locked", || (storage.status()["locked_hosts"] != json!([])).then_some(()));
}
