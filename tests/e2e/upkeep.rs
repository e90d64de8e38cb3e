//! Looking after an encrypted volume: rotation, scrubbing, erasure and takeover, with real data.

use std::fs;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;

use forebay_block::IoError;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::fabrics::{GCM, PLAIN, dpu, host, served, text, under_load};
use crate::harness::{Outcome, Service};
use crate::host::path;

/// Where the first block of data lies in a GCM volume's back end.
const FIRST_BLOCK: u64 = (2 << 20) + 32 * 4096;

fn with_text(fields: &str) -> Service {
    let service = Service::with(&served(fields));
    host(&service).write(0, &text(0), true).unwrap();
    service
}

#[track_caller]
fn assert_text(service: &Service, round: u64) {
    assert!(host(service).read(0, 1 << 16).unwrap() == text(round));
}

#[test]
fn keys_and_the_cache_size_change_under_load() {
    let mut service = Service::with(&served(GCM));
    host(&service).write(1 << 20, &text(0), true).unwrap();
    ["second.key", "third.key"].iter().for_each(|name| drop(service.run(&["key", "new", name]).ok()));
    under_load(host(&service), |progress| {
        service.apply(&served(&format!("{GCM}; metadata_cache = '4KiB'"))).ok();
        for key in ["file:second.key", "exec:cat third.key"] {
            progress();
            service.run(&["rotate", "a", "--key", key]).ok();
            service.run(&["scrub", "a"]).ok();
        }
        progress();
    });
    service.kill();
    service.start();
    assert!(host(&service).read(1 << 20, 1 << 16).unwrap() == text(0));
    let export = service.export();
    assert!(
        export.contains("exec:cat third.key") && export.contains("metadata_cache = \"4KiB\""),
        "{export}"
    );
    for old in ["k.key", "second.key"] {
        service.apply(&served(&GCM.replace("k.key", old))).refused(&["the key is wrong"]);
    }
}

#[test]
fn a_refused_rotation_changes_nothing() {
    let mut service = with_text(GCM);
    let export = service.export();
    let rotate = |name, key| service.run(&["rotate", name, "--key", key]);
    rotate("a", "file:typo.key").refused(&["cannot read the key file"]);
    rotate("a", "file:start.toml").refused(&["forebay key new"]);
    rotate("b", "file:k.key").refused(&["no volume \"b\""]);
    let secret = "5e".repeat(64);
    let pasted = rotate("a", &secret);
    assert!(
        !(pasted.stderr.clone() + &fs::read_to_string(service.path("state/audit.log")).unwrap())
            .contains("5e5e")
    );
    pasted.refused(&["must be a reference"]);

    // The state cannot be saved, so the rotation stops between its two halves.
    service.run(&["key", "new", "new.key"]).ok();
    fs::create_dir(service.path("state/state.json.new")).unwrap();
    rotate("a", "file:new.key").refused(&["cannot save the state"]);
    fs::remove_dir(service.path("state/state.json.new")).unwrap();
    service.kill();
    service.start();
    assert_eq!(service.export(), export);
    assert_text(&service, 0);
    service.apply(&served(&GCM.replace("k.key", "new.key"))).refused(&["the key is wrong"]);
}

#[test]
fn only_a_gcm_volume_takes_these_commands() {
    let xts = format!("{GCM}; cipher = 'aes-256-xts'");
    let service = with_text(&xts);
    for command in [&["rotate", "a", "--key", "file:k.key"][..], &["scrub", "a"], &["erase", "a", "--yes"]] {
        service.run(command).refused(&["its cipher is aes-256-xts"]);
    }
    service.apply(&served(&format!("{xts}; metadata_cache = '1MiB'"))).refused(&["only to aes-256-gcm"]);
    assert_text(&service, 0);
}

#[test]
fn damage_is_a_media_error_that_a_scrub_finds_and_a_write_heals() {
    let service = with_text(&GCM.replace("4MiB", "1TiB"));
    let host = host(&service);
    host.write((1 << 40) - (1 << 16), &text(1), true).unwrap();
    let image = fs::File::options().write(true).open(service.path("a.img")).unwrap();
    image.write_all_at(b"rot, bit by bit", FIRST_BLOCK + 4096).unwrap();

    assert_eq!(host.read(4096, 4096), Err(IoError::Corrupt));
    assert!(host.read(8192, 4096).unwrap() == text(0)[8192..][..4096]);
    let volume = service.volume("a");
    assert_eq!((&volume["counters"]["media_errors"], &volume["health"]), (&json!(1), &json!("degraded")));
    assert!(service.log().contains("fails its authentication"));

    let scrub = service.run(&["scrub", "a", "--json"]);
    let found: Value = serde_json::from_str(&scrub.stdout).unwrap();
    assert_eq!(found["damaged"], json!([{ "offset_bytes": 4096, "length_bytes": 4096 }]));
    assert_eq!(found["checked_bytes"], 16 << 20);
    scrub.refused(&["has damaged blocks"]);

    host.write(0, &text(0), false).unwrap();
    assert!(service.run(&["scrub", "a"]).ok().contains("Damaged blocks: 0"));
    assert_eq!(service.volume("a")["health"], "healthy");
}

#[test]
fn erasing_needs_the_volumes_name_and_leaves_nothing_to_read() {
    let mut service = with_text(GCM);
    let erase = |answer| {
        service.write("answer", answer);
        Outcome::of(service.command(&["erase", "a"]).stdin(fs::File::open(service.path("answer")).unwrap()))
    };
    erase("yes\n").refused(&["nothing was erased"]);
    assert_text(&service, 0);
    assert!(erase("a\n").ok().contains("a.img"));
    assert_eq!(service.volume("a")["state"], "unformatted");
    service.kill();
    service.start();
    service.run(&["scrub", "a"]).refused(&["it is unformatted"]);
    assert!(service.run(&["format", "a", "--yes"]).ok().contains("has been erased"));
    assert_eq!(host(&service).read(0, 4096).unwrap(), [0; 4096]);
}

#[test]
fn a_second_writer_of_a_file_is_told_who_holds_it_even_by_force() {
    let writer = with_text(GCM);
    let other = Service::with("listeners = []");
    let name = writer.status()["host_nqn"].as_str().unwrap().to_owned();
    other.apply(&writer.export()).refused(&["held for writing", &name]);
    other.run(&["takeover", "doc.toml", "--force"]).refused(&["held by another writer"]);

    other.apply(&(writer.export() + "read_only = true")).ok();
    assert_text(&other, 0);
    host(&writer).write(0, &text(1), true).unwrap();
    assert_text(&other, 1);
    other.run(&["scrub", "a"]).ok();
    other.run(&["erase", "a", "--yes"]).refused(&["read-only here"]);
}

/// A storage node, a service with text in a GCM volume there, and a spare that has only that service's
/// export and key.
fn fleet() -> (Service, Service, Service) {
    let [mut old, spare] = [(); 2].map(|()| Service::with("listeners = []"));
    let nqns = [&old, &spare].map(|service| service.status()["host_nqn"].to_string()).join(", ");
    let storage = Service::with(&served(PLAIN).replace("hosts = [", &format!("hosts = [{nqns}, ")));
    old.apply(&served(&format!("backend = '{}'; key = 'file:k.key'", path(&storage, 0, "t", 1)))).ok();
    old.run(&["format", "a", "--yes"]).ok();
    host(&old).write(0, &text(0), true).unwrap();
    spare.write("export.toml", old.export());
    // It goes on from a crash, and has yet to write again.
    old.kill();
    old.start();
    (storage, old, spare)
}

#[test]
fn a_spare_replaces_a_dead_writer_which_is_kept_out_when_it_returns() {
    let (_storage, mut old, spare) = fleet();
    let [old_name, new_name] = [&old, &spare].map(|it| it.status()["host_nqn"].as_str().unwrap().to_owned());
    old.kill();
    spare.run(&["apply", "export.toml"]).refused(&[&old_name, "forebay takeover"]);
    assert!(spare.run(&["takeover", "export.toml", "--dry-run"]).ok().contains(&old_name));
    assert_eq!(spare.status()["volumes"], json!([]));

    spare.run(&["takeover", "export.toml"]).ok();
    assert_text(&spare, 0);
    host(&spare).write(0, &text(1), true).unwrap();
    assert!(fs::read_to_string(spare.path("state/audit.log")).unwrap().contains(&old_name));

    old.start();
    let volume = old.volume("a");
    assert!(
        volume["state"] == "offline" && volume["reason"].as_str().unwrap().contains(&new_name),
        "{volume}"
    );
    assert_text(&spare, 1);
}

#[test]
fn a_writer_that_was_replaced_while_idle_finds_out_before_it_writes() {
    let (_storage, old, spare) = fleet();
    let stale = host(&old);
    spare.run(&["takeover", "export.toml"]).ok();
    assert_eq!(stale.write(0, &text(2), true), Err(IoError::Fenced));
    assert_eq!(old.volume("a")["health"], "failed");
    assert_text(&spare, 0);
}

#[test]
fn a_frozen_writer_is_fenced_at_the_target_even_from_a_spare_with_its_name() {
    let storage = Service::with(&served(PLAIN));
    let old = dpu(&served(&format!("backend = '{}'; key = 'file:k.key'", path(&storage, 0, "t", 1))));
    old.run(&["format", "a", "--yes"]).ok();
    let stale = host(&old);
    let spare = dpu("listeners = []");
    spare.write("export.toml", old.export());
    stale.write(0, &text(0), true).unwrap();
    old.signal(Signal::STOP);
    std::thread::scope(|scope| {
        let late = scope.spawn(|| stale.write(0, &text(2), true));
        let taken = spare.run(&["takeover", "export.toml"]);
        old.signal(Signal::CONT);
        taken.ok();
        assert_eq!(late.join().unwrap(), Err(IoError::Fenced));
    });
    assert_text(&spare, 0);
    host(&spare).write(0, &text(1), true).unwrap();
}

#[test]
fn a_takeover_that_no_reservation_can_make_safe_needs_force() {
    let mut writer = with_text(GCM);
    let heir = Service::with("listeners = []");
    heir.write("export.toml", writer.export());
    writer.kill();
    heir.run(&["takeover", "export.toml"]).refused(&["has no reservations", "powered off", "--force"]);
    assert_eq!(heir.status()["volumes"], json!([]));
    heir.run(&["takeover", "export.toml", "--force"]).ok();
    assert_text(&heir, 0);
}

#[test]
fn a_crash_leaves_no_core_file() {
    let mut service = with_text(GCM);
    let pid = service.status()["pid"].as_i64().unwrap();
    let most = getrlimit(Resource::Core).maximum;
    prlimit(Pid::from_raw(pid as i32), Resource::Core, Rlimit { current: most, maximum: most }).unwrap();
    let status = service.end_by(Signal::ABORT);
    assert!(status.signal() == Some(Signal::ABORT.as_raw()) && !status.core_dumped(), "{status}");
}
