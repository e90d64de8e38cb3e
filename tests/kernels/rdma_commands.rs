//! The commands that use the RDMA link, as a user runs them.

use std::process::Command;

use serde_json::Value;

use crate::fabric::{Fabric, Port};
use crate::harness::{Outcome, Service, document};
use crate::rdma;
use crate::rig::{Build, noise};

fn run(service: &Service, line: &str) -> String {
    service.run(&line.split_whitespace().collect::<Vec<_>>()).ok()
}

#[track_caller]
fn assert_says(output: &str, words: &[&str]) {
    assert!(words.iter().all(|word| output.contains(word)), "{words:?} are not all in {output}");
}

pub fn the_demo_takes_the_direct_path(_: Build) {
    let folder = Service::new();
    folder.write("file", noise(1, 300_000));
    let sum = Outcome::of(Command::new("sha256sum").arg(folder.path("file"))).ok();
    assert_says(&run(&folder, "demo file --link rdma"), &[&sum[..64], "direct, over RDMA on ", "NVMe/RDMA"]);
}

pub fn check_and_bench_take_both_paths(_: Build) {
    let mut service = Service::new();
    rdma::start(&mut service);
    service.apply(&document(&[("v", "backend = 'ram:'; size = '512KiB'; key = 'file:k.key'")])).ok();
    service.write("file", noise(1, 300_000));
    run(&service, "put v file");
    assert_says(
        &run(&service, "check"),
        &["port 1: active", "direct, over RDMA", "the staged path read the same"],
    );
    let nic = Fabric::find().map_or(String::new(), |fabric| format!("--nic {}", fabric.device(Port::Far)));
    for path in ["direct", "staged"] {
        let report = run(&service, &format!("bench v --path {path} {nic} --threads 4 --time 200ms --json"));
        assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["path"], path);
    }
}

pub fn the_acceptance_test_takes_the_direct_path(_: Build) {
    let line = "accept --loopback rdma --link rdma --cpu --cores 1 --size 8KiB --time 1ms --bursts 1 \
                --dataset-io 4KiB --checkpoint-io 4KiB --kv-io 4KiB --out accept --json";
    let report: Value = serde_json::from_str(&run(&Service::new(), line)).unwrap();
    assert_eq!(report["verdict"], "speed_not_judged");
    let paths: Vec<_> = report["workloads"].as_array().unwrap().iter().map(|load| &load["path"]).collect();
    assert_eq!(paths, ["direct"; 3]);
}
