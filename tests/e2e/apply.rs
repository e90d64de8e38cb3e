//! Applying documents to a running service, on volumes without a cipher.

use std::fs;

use crate::harness::{Service, document};

fn plain(backend: &str, rest: &str) -> String {
    format!("backend = '{backend}'; cipher = 'none'; {rest}")
}

fn file_len(service: &Service, name: &str) -> u64 {
    fs::metadata(service.path(name)).unwrap().len()
}

#[test]
fn applying_a_document_or_its_export_again_changes_nothing() {
    let text =
        document(&[("a", &plain("file:a.img", "size = '1MiB'")), ("r", &plain("ram:", "size = '2MiB'"))]);
    let service = Service::with(&text);
    let export = service.export();
    fs::create_dir(service.path("elsewhere")).unwrap();
    service.write("elsewhere/export.toml", &export);
    assert_eq!(service.apply(&text).ok(), "No changes.\n");
    assert_eq!(service.run(&["apply", "elsewhere/export.toml"]).ok(), "No changes.\n");
    assert_eq!((service.export(), service.status()["generation"].as_u64()), (export, Some(1)));
    assert_eq!(service.log().matches("online").count(), 2);
}

#[test]
fn a_refused_document_changes_nothing_and_leaves_no_file() {
    let service = Service::with(&document(&[("a", &plain("file:a.img", "size = '1MiB'"))]));
    let export = service.export();
    let grown = plain("file:a.img", "size = '2MiB'");
    let new = plain("file:b.img", "size = '1MiB'");
    let with = |last: &str| document(&[("a", &grown), ("b", &new), ("c", last)]);
    service.apply(&with(&plain("file:no/c.img", "size = '1MiB'"))).refused(&["line 14", "volumes.c.backend"]);
    service.apply(&with(&plain("file:c.img", ""))).refused(&["line 14", "does not exist"]);
    service.apply(&with(&plain("file:state", ""))).refused(&["neither a regular file"]);
    service.apply(&with(&plain("ram:", "size = '900TiB'"))).refused(&["line 16", "RAM"]);
    assert_eq!((service.export(), file_len(&service, "a.img")), (export, 1 << 20));
    assert!(!service.path("b.img").exists());
    let audit = fs::read_to_string(service.path("state/audit.log")).unwrap();
    assert_eq!((audit.matches("\"done\"").count(), audit.matches("\"refused\"").count()), (1, 4));
}

#[test]
fn a_state_that_cannot_be_saved_refuses_the_document() {
    let service = Service::with("[tenants.t]");
    fs::create_dir(service.path("state/state.json.new")).unwrap();
    service
        .apply(&document(&[("a", &plain("file:a.img", "size = '1MiB'"))]))
        .refused(&["cannot save the state"]);
    assert!(!service.path("a.img").exists() && !service.export().contains("volumes"));
}

#[test]
fn a_reader_may_lie_in_a_file_that_a_writer_of_the_same_document_creates() {
    let service = Service::with(&document(&[]));
    let reader = "size = '1MiB'; backend = 'file:both.img'; cipher = 'none'; read_only = true";
    let writer = "size = '1MiB'; backend = 'file:both.img'; offset = '1MiB'; key = 'file:k.key'";
    service.write("bad.key", "not a key");
    let mistaken = document(&[("a", reader), ("b", &writer.replace("k.key", "bad.key"))]);
    service.apply(&mistaken).refused(&["volumes.b.key"]);

    service.write("next.toml", document(&[("a", reader), ("b", writer)]));
    service.run(&["apply", "next.toml", "--dry-run"]).ok();
    assert!(!service.path("both.img").exists());
    service.run(&["apply", "next.toml"]).ok();
    assert_eq!(service.volume("a")["state"], "online");
}

#[test]
fn a_dry_run_shows_the_difference_and_makes_none() {
    let service = Service::with(&document(&[("a", &plain("file:a.img", "size = '1MiB'"))]));
    let export = service.export();
    let next = document(&[
        ("a", &plain("file:a.img", "size = '2MiB'")),
        ("b", &plain("file:b.img", "size = '1MiB'")),
    ]);
    service.write("next.toml", next);
    let shown = service.run(&["apply", "next.toml", "--dry-run"]).ok();
    assert!(shown.starts_with("update volume a\n    size: \"1MiB\" -> \"2MiB\"\nadd volume b\n"), "{shown}");
    assert_eq!((service.export(), file_len(&service, "a.img")), (export, 1 << 20));
    assert!(!service.path("b.img").exists());
}

#[test]
fn an_apply_for_an_older_generation_is_refused() {
    let service = Service::with("[tenants.t]");
    service.write("next.toml", "[tenants.u]");
    service.run(&["apply", "next.toml", "--if-generation", "1"]).ok();
    service.run(&["apply", "start.toml", "--if-generation", "1"]).refused(&["at generation 2, not 1"]);
}

#[test]
fn limits_and_readers_change_without_reopening_a_volume() {
    let text = document(&[("a", &plain("ram:", "size = '1MiB'"))]);
    let service = Service::with(&text);
    let limited = text.replace("[tenants.t]", "[tenants.u]\n[tenants.t]\nlimit = { iops = '20k' }");
    service.apply(&(limited + "readers = ['u']")).ok();
    assert_eq!(service.status()["tenants"][0]["limits"]["iops"], 20000);
    assert!(service.run(&["status"]).ok().contains("iops 20000"));
    assert_eq!(service.log().matches("online").count(), 1);
}

#[test]
fn a_volume_grows_but_never_shrinks_or_changes_its_nsid() {
    let sized = |rest: &str| document(&[("a", &plain("file:a.img", rest)), ("r", &plain("ram:", rest))]);
    let service = Service::with(&sized("size = '1MiB'"));
    service.apply(&sized("size = '3MiB'")).ok();
    assert_eq!(file_len(&service, "a.img"), 3 << 20);
    assert!(["a", "r"].iter().all(|name| service.volume(name)["size_bytes"] == 3 << 20));
    service.apply(&sized("size = '2MiB'")).refused(&["line 6", "cut off data"]);
    service.apply(&(sized("size = '3MiB'") + "nsid = 7")).refused(&["line 12", "never changes"]);
}

#[test]
fn slices_share_a_file_and_overlaps_are_found_through_links() {
    let first = plain("file:a.img", "size = '1MiB'");
    let service = Service::with(&document(&[
        ("a", &first),
        ("b", &plain("file:a.img", "offset = '1MiB'; size = '2MiB'")),
    ]));
    assert_eq!((file_len(&service, "a.img"), &service.status()["health"]), (3 << 20, &"healthy".into()));
    std::os::unix::fs::symlink("a.img", service.path("link.img")).unwrap();
    let linked = |offset| document(&[("a", &first), ("c", &plain("file:link.img", offset))]);
    service.apply(&linked("offset = '512KiB'")).refused(&["overlaps volume \"a\""]);
    service.apply(&linked("offset = '4MiB'")).refused(&["has only"]);
    service.apply(&linked("offset = '1MiB'")).ok();
    assert_eq!(service.volume("c")["size_bytes"], 2 << 20);
}

#[test]
fn dropping_a_volume_erases_nothing_and_frees_its_file() {
    let mut service = Service::new();
    service.write("a.img", [7; 8192]);
    service.start();
    service.apply(&document(&[("a", &plain("file:a.img", ""))])).ok();
    service.apply(&document(&[("renamed", &plain("file:a.img", ""))])).ok();
    service.apply(&document(&[])).ok();
    let other =
        Service::with(&document(&[("a", &plain(&format!("file:{}", service.path("a.img").display()), ""))]));
    assert_eq!(other.volume("a")["size_bytes"], 8192);
    assert_eq!(fs::read(service.path("a.img")).unwrap(), [7; 8192]);
}

#[test]
fn two_services_can_be_two_paths_to_a_shared_file() {
    let fields = "size = '1MiB'; shared = true; uuid = '0b1c6f3e-52a7-4d0e-9c41-7e5d2a8f6b90'";
    let first = Service::with(&document(&[("a", &plain("file:a.img", fields))]));
    let second = Service::with(&first.export());
    assert_eq!((second.export(), &second.status()["health"]), (first.export(), &"healthy".into()));
}

#[test]
fn a_file_that_has_vanished_is_awaited_and_not_recreated() {
    let text =
        document(&[("a", &plain("file:a.img", "size = '1MiB'")), ("r", &plain("ram:", "size = '1MiB'"))]);
    let mut service = Service::with(&text);
    service.stop();
    fs::rename(service.path("a.img"), service.path("moved.img")).unwrap();
    service.start_with(&["--apply", "start.toml"]);
    assert!(service.volume("a")["reason"].as_str().unwrap().contains("has vanished"));
    assert_eq!(
        (&service.status()["health"], &service.volume("r")["health"]),
        (&"degraded".into(), &"healthy".into())
    );
    assert!(!service.path("a.img").exists());
    fs::rename(service.path("moved.img"), service.path("a.img")).unwrap();
    service.wait_until_healthy();
}

#[test]
fn a_read_only_file_becomes_resident_and_ceases_to_while_it_is_online() {
    let mut service = Service::new();
    let bytes: Vec<u8> = (0..8 * 4096u32).map(|at| (at % 251) as u8).collect();
    service.write("a.img", &bytes);
    service.start();
    for resident in [false, true, false] {
        let fields = plain("file:a.img", &format!("read_only = true; resident = {resident}"));
        service.apply(&document(&[("a", &fields)])).ok();
        let engine = service.volume("a")["engine"].to_string();
        assert_eq!(
            (engine.contains("resident"), service.export().contains("resident")),
            (resident, resident)
        );
        let copy = format!("copy-{}", service.status()["generation"]);
        service.run(&["get", "a", &copy]).ok();
        assert_eq!(fs::read(service.path(&copy)).unwrap(), bytes);
    }
    assert!(!service.log().contains("failed"), "{}", service.log());
}
