//! Several services on one back end: clones, neighbours, and two paths to one volume.

use std::fs;

use forebay_gpu_client::{Client, Lanes, Options};
use serde_json::json;

use crate::fabrics::{DPU_NQN, PLAIN, dpu, host, served, text};
use crate::harness::{Service, eventually};
use crate::host::path;

const GCM: &str = "key = 'file:k.key'";

fn slice(backend: &str, fields: &str) -> String {
    served(&format!("backend = '{backend}'; {fields}"))
}

fn start_dpu(service: &mut Service) {
    service.start_with(&["--host-nqn", DPU_NQN]);
}

fn wait_for_reason(service: &Service, words: &str) {
    eventually(words, || service.volume("a")["reason"].as_str()?.contains(words).then_some(()));
}

#[test]
fn a_copy_of_a_running_services_folder_stays_offline_and_the_original_restarts_by_one_command() {
    let storage = Service::with(&served(PLAIN));
    let mut original = dpu(&slice(&path(&storage, 0, "t", 1), GCM));
    original.run(&["format", "a", "--yes"]).ok();
    let mut clone = Service::new();
    fs::create_dir(clone.path("state")).unwrap();
    for name in ["state/state.json", "state/running", "state/lock"] {
        fs::copy(original.path(name), clone.path(name)).unwrap();
    }
    start_dpu(&mut clone);
    wait_for_reason(&clone, "copy of this state folder");
    host(&original).write(0, &text(0), true).unwrap();
    clone.kill();

    original.kill();
    start_dpu(&mut original);
    original.wait_until_healthy();
    assert!(host(&original).read(0, 1 << 16).unwrap() == text(0));
    assert_eq!(original.volume("a")["device_counters"]["fenced_by_command"], 1);
}

#[test]
fn a_slice_over_a_stopped_services_is_refused_until_that_drops_it() {
    let storage = Service::with(&served(PLAIN));
    let backend = path(&storage, 0, "t", 1);
    let mut first = dpu(&slice(&backend, "size = '4MiB'; key = 'file:k.key'"));
    first.run(&["format", "a", "--yes"]).ok();
    first.stop();
    // GCM's metadata takes the first slice past its `size`.
    let second = dpu(&slice(&backend, "offset = '4MiB'; size = '4MiB'; key = 'file:k.key'"));
    second.run(&["format", "a", "--yes"]).refused(&["overlaps a volume of the service", "bytes 0 to"]);

    start_dpu(&mut first);
    first.wait_until_healthy();
    first.apply("listeners = []").ok();
    second.run(&["format", "a", "--yes"]).ok();
}

#[test]
fn a_takeover_leaves_another_services_slice_alone() {
    let storage = Service::with(&served(PLAIN));
    let backend = path(&storage, 0, "t", 1);
    let old = dpu(&slice(&backend, "size = '4MiB'; key = 'file:k.key'"));
    old.run(&["format", "a", "--yes"]).ok();
    let neighbour = dpu(&slice(&backend, "offset = '15MiB'; cipher = 'none'"));
    let spare = dpu("listeners = []");
    spare.write("export.toml", old.export());
    spare.run(&["takeover", "export.toml"]).ok();
    for service in [&spare, &neighbour] {
        host(service).write(0, &text(0), true).unwrap();
    }
    assert!(host(&old).write(0, &text(1), true).is_err());
}

#[test]
fn two_paths_to_a_headerless_volume_write_whole_blocks_and_refuse_parts() {
    let storage = Service::with(&served(PLAIN));
    let file = storage.path("shared.img");
    let key = storage.path("k.key");
    let xts = format!("size = '1MiB'; cipher = 'aes-256-xts'; key = 'file:{}'", key.display());
    let remote = slice(&path(&storage, 0, "t", 1), &xts);
    let local = slice(&format!("file:{}", file.display()), &format!("{xts}; shared = true"));
    for document in [remote, local] {
        let first = dpu(&document);
        first.write("part", "a few bytes");
        first.run(&["put", "a", "part"]).ok();
        let mut second = dpu(&document);
        second.wait_until_healthy();
        first.run(&["put", "a", "part"]).refused(&["part of a block", "another service"]);
        assert_eq!(first.volume("a")["health"], json!("healthy"));
        for service in [&first, &second] {
            host(service).write(0, &text(0), true).unwrap();
        }
        second.stop();
        first.run(&["put", "a", "part"]).ok();
    }
}

#[test]
fn a_flush_through_one_service_covers_a_write_through_another() {
    let storage = Service::with(&served(PLAIN));
    let document = slice(&path(&storage, 0, "t", 1), "cipher = 'none'");
    let mut first = dpu(&document);
    let second = dpu(&document);
    second.wait_until_healthy();
    let through_second = host(&second);
    through_second.write(1 << 20, &text(0), false).unwrap();
    through_second.flush().unwrap();
    host(&first).write(0, &text(0), false).unwrap();
    first.kill();

    let flushes = || storage.volume("a")["counters"]["metadata_ops"].as_u64().unwrap();
    let before = flushes();
    let options = Options::default().lanes(Lanes::Cpu);
    let client = Client::attach(second.socket().to_str().unwrap(), "t", options).unwrap();
    client.flush(&client.volume("a").unwrap()).unwrap();
    assert!(flushes() > before);
}

#[test]
fn after_a_takeover_a_host_hears_once_that_writes_may_be_lost() {
    let storage = Service::with(&served(PLAIN));
    let mut old = dpu(&slice(&path(&storage, 0, "t", 1), GCM));
    old.run(&["format", "a", "--yes"]).ok();
    let spare = dpu("listeners = []");
    spare.write("export.toml", old.export());
    old.kill();
    spare.run(&["takeover", "export.toml"]).ok();
    let host = host(&spare);
    host.write(0, &text(0), false).unwrap();
    assert!(host.flush().is_err());
    host.write(0, &text(0), false).unwrap();
    host.flush().unwrap();
}

#[test]
fn a_takeover_of_a_headerless_volume_from_a_service_that_may_live_needs_force() {
    let storage = Service::with(&served(PLAIN));
    let old = dpu(&slice(&path(&storage, 0, "t", 1), "cipher = 'none'"));
    host(&old).write(0, &text(0), true).unwrap();
    let spare = dpu("listeners = []");
    spare.write("export.toml", old.export());
    spare.run(&["takeover", "export.toml"]).refused(&["writes the volume too", "--force"]);
    spare.run(&["takeover", "export.toml", "--force"]).ok();
    assert!(host(&spare).read(0, 1 << 16).unwrap() == text(0));
}
