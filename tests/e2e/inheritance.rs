//! No tenant finds another's data by accident, or takes the memory that all need.

use std::fs;

use crate::harness::{Service, document, volume};
use crate::identity::{GCM, PLAIN, XTS, copy_with_attributes, on};

/// A document with the tenants `t` and `u`, whose one volume belongs to `u`.
fn of_another_tenant(name: &str, fields: &str) -> String {
    "[tenants.t]\n[tenants.u]\n".to_owned() + &volume(name, fields).replace("'t'", "'u'")
}

#[test]
fn a_new_volume_on_another_tenants_space_is_refused_and_once_confirmed_reads_zeros() {
    for cipher in [GCM, XTS, PLAIN] {
        let mut service = Service::with(&document(&[("a", &on("0", cipher))]));
        service.put_text("a", 8192, "secret").ok();
        let before = service.volume("a")["uuid"].clone();
        let next = of_another_tenant("b", &on("moved", cipher));
        service.apply(&document(&[])).ok();
        service.stop();
        fs::rename(service.path("0"), service.path("moved")).unwrap();
        service.start();
        service.apply(&next).refused(&["tenant \"t\" had in volume \"a\"", "zeroed", "--confirm b"]);

        // Its owner gets it back with no more ado.
        service.apply(&document(&[("c", &on("moved", cipher))])).ok();
        assert_eq!(
            (service.get_text("c", 8192, 6).ok(), &service.volume("c")["uuid"]),
            ("secret".into(), &before)
        );

        service.confirm(&next, "b").ok();
        assert_eq!(service.get_text("b", 8192, 6).ok(), "\0".repeat(6));
        assert_ne!(service.volume("b")["uuid"], before);
        // It is zeroed only once.
        service.put_text("b", 8192, "theirs").ok();
        service.kill();
        service.start();
        assert_eq!(service.get_text("b", 8192, 6).ok(), "theirs");
    }
}

#[test]
fn a_volume_that_grows_into_another_tenants_space_keeps_its_own_data_and_finds_zeros() {
    let small = of_another_tenant("b", &on("0", PLAIN));
    let service = Service::with(&(small.clone() + &volume("a", &(on("0", PLAIN) + "; offset = '1MiB'"))));
    service.put_text("a", 0, "secret").ok();
    service.put_text("b", (1 << 20) - 3, "own").ok();
    let large = small.replace("1MiB", "2MiB");
    service.apply(&large).refused(&["volumes.b.size", "zeroed", "--confirm b"]);
    service.confirm(&large, "b").ok();
    assert_eq!(service.get_text("b", (1 << 20) - 3, 9).ok(), "own\0\0\0\0\0\0");
}

#[test]
fn a_change_of_owner_takes_a_confirmation() {
    let service = Service::with(&document(&[("a", &on("0", GCM))]));
    service.put_text("a", 0, "secret").ok();
    let next = of_another_tenant("a", &on("0", GCM));
    service.apply(&next).refused(&[
        "volumes.a.tenant",
        "of tenant \"t\" would be handed to \"u\"",
        "--confirm a",
    ]);
    service.confirm(&next, "a").ok();
    assert_eq!(service.get_text("a", 0, 6).ok(), "secret");
    assert!(fs::read_to_string(service.path("state/audit.log")).unwrap().contains("\"confirmed\":[\"a\"]"));
}

#[test]
fn ram_volumes_cannot_together_exceed_the_memory() {
    let mib = forebay_backends::memory_limit() * 2 / 5 / (1 << 20);
    let ram = format!("backend = 'ram:'; size = '{mib}MiB'; cipher = 'none'");
    let service = Service::with(&document(&[("a", &ram), ("b", &ram)]));
    let three = document(&[("a", &ram), ("b", &ram), ("c", &ram)]);
    service.apply(&three).refused(&["volumes.c.size", "in all"]);
    let grown = ram.replace(&mib.to_string(), &(2 * mib).to_string());
    service.apply(&document(&[("a", &ram), ("b", &grown)])).refused(&["volumes.b.size", "in all"]);
    service.apply(&document(&[("b", &grown)])).ok();
}

#[test]
fn what_a_volume_leaves_behind_when_it_shrinks_or_is_copied_stays_its_tenants() {
    let whole = on("0", PLAIN).replace("1MiB", "2MiB");
    let mut service = Service::with(&document(&[("a", &whole)]));
    service.apply(&document(&[])).ok();
    service.apply(&document(&[("a", &on("0", PLAIN))])).ok();
    let beside = |file: &str, fields: &str| of_another_tenant("b", fields) + &volume("a", &on(file, PLAIN));
    service.apply(&beside("0", &(on("0", PLAIN) + "; offset = '1MiB'"))).refused(&["zeroed", "--confirm b"]);

    service.stop();
    copy_with_attributes(&service, "0", "1");
    service.write("start.toml", document(&[("a", &on("1", PLAIN))]));
    service.start_with(&["--apply", "start.toml"]);
    service.apply(&beside("1", &on("0", PLAIN))).refused(&["zeroed", "--confirm b"]);
}

#[test]
fn an_owner_gets_its_data_back_after_another_tenant_has_only_read_it() {
    let owned = document(&[("a", &on("0", PLAIN))]);
    let service = Service::with(&owned);
    service.put_text("a", 0, "own").ok();
    service.confirm(&of_another_tenant("b", &(on("0", PLAIN) + "; read_only = true")), "b").ok();
    service.apply(&owned).ok();
    assert_eq!(service.get_text("a", 0, 3).ok(), "own");
}
