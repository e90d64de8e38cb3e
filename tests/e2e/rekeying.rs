//! What a rotation and an erasure leave to an old key, an old header and a service that reads the volume.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::fabrics::{GCM, host, served, text};
use crate::harness::{Service, eventually};

/// Where the first metadata page and the first block of data lie in a GCM volume's back end.
const FIRST_PAGE: u64 = 2 << 20;
const FIRST_BLOCK: u64 = FIRST_PAGE + 32 * 4096;

fn stored(service: &Service, offset: u64) -> [u8; 4096] {
    let mut block = [0; 4096];
    fs::File::open(service.path("a.img")).unwrap().read_exact_at(&mut block, offset).unwrap();
    block
}

/// A writer with some text and a second key, and a service that reads its volume.
fn writer_and_reader() -> (Service, Service) {
    let writer = Service::with(&served(GCM));
    host(&writer).write(0, &text(0), true).unwrap();
    writer.run(&["key", "new", "new.key"]).ok();
    let reader = Service::with("listeners = []");
    reader.apply(&(writer.export() + "read_only = true")).ok();
    assert!(host(&reader).read(0, 1 << 16).unwrap() == text(0));
    (writer, reader)
}

fn wait_for_state(service: &Service, state: &str) {
    eventually(state, || (service.volume("a")["state"] == state).then_some(()));
}

#[test]
fn a_rotation_rewrites_the_data_and_locks_a_reader_until_it_has_the_new_key() {
    let (writer, reader) = writer_and_reader();
    let before = stored(&writer, FIRST_BLOCK);
    assert!(writer.run(&["rotate", "a", "--key", "file:new.key"]).ok().contains("has been re-encrypted"));
    assert!(stored(&writer, FIRST_BLOCK) != before && writer.volume("a")["reencrypted_bytes"].is_null());
    wait_for_state(&reader, "locked");
    reader.apply(&(writer.export() + "read_only = true")).ok();
    assert!(host(&reader).read(0, 1 << 16).unwrap() == text(0));
}

#[test]
fn a_reencryption_shows_in_the_status_and_goes_on_after_a_crash() {
    // The first step, of 8 MiB, will use up this pool for minutes.
    let volume = GCM.replace("4MiB", "16MiB") + "; pool = 'p'";
    let document = |capacity| format!("{}\n[pools.p]\n{capacity}", served(&volume));
    let mut service = Service::with(&document(""));
    let data = [text(0), text(1)].concat().repeat(8);
    for offset in (0..8).chain([15]).map(|mib| mib << 20) {
        host(&service).write(offset, &data, true).unwrap();
    }
    service.apply(&document("capacity = { iops = 1 }")).ok();
    service.run(&["key", "new", "new.key"]).ok();
    service.run(&["rotate", "a", "--key", "file:new.key", "--no-wait"]).ok();
    eventually("one step", || (service.volume("a")["reencrypted_bytes"] == 8 << 20).then_some(()));
    assert!(service.run(&["status"]).ok().contains("re-encrypted: 8.00 MiB of 16.00 MiB"));

    service.kill();
    service.start();
    eventually("the rest", || {
        let volume = service.volume("a");
        (volume["state"] == "online" && volume["reencrypted_bytes"].is_null()).then_some(())
    });
    service.apply(&document("").replace("k.key", "new.key")).ok();
    assert!([0, 15 << 20].iter().all(|offset| host(&service).read(*offset, data.len()).unwrap() == data));
}

#[test]
fn an_erasure_destroys_the_slots_and_stops_a_reader() {
    let (writer, reader) = writer_and_reader();
    assert!(stored(&writer, FIRST_PAGE) != [0; 4096]);
    writer.run(&["erase", "a", "--yes"]).ok();
    assert!(stored(&writer, FIRST_PAGE) == [0; 4096]);
    wait_for_state(&reader, "unformatted");
}
