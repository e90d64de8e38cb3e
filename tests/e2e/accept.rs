//! `forebay accept`. A gate that must hold is one that any machine meets, and one that must fail is beyond the
//! tenant's limit.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Outcome, Service, eventually};

const VOLUMES: &str = "--dataset d --checkpoint c --kv k";
const WORK: &str = "--cpu --checkpoint-io 64KiB --bursts 2 --out out";

/// Tenants `a`, `b` and `c` own the volumes `d`, `c` and `k`.
const DOCUMENT: &str = "
[tenants]
a = {}
b = {}
c = {}
[volumes]
d = { tenant = 'a', nsid = 11, size = '1MiB', scratch = true, backend = 'ram:', cipher = 'none' }
c = { tenant = 'b', nsid = 12, size = '1MiB', scratch = true, backend = 'file:<img src=x>&.img', key = 'file:k.key' }
k = { tenant = 'c', nsid = 13, size = '1MiB', scratch = true, backend = 'ram:', key = 'file:k.key' }
";

fn accept(service: &Service, flags: &str) -> Outcome {
    service.run(&format!("accept {WORK} {flags}").split_whitespace().collect::<Vec<_>>())
}

/// The JSON and the page.
fn report(service: &Service) -> (Value, String) {
    let read = |name| fs::read_to_string(service.path(name)).unwrap();
    (serde_json::from_str(&read("out/report.json")).unwrap(), read("out/report.html"))
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn failed_gates(report: &Value) -> Vec<&str> {
    let gates = report["gates"].as_array().unwrap().iter();
    gates.filter(|gate| gate["held"] == false).map(|gate| gate["name"].as_str().unwrap()).collect()
}

#[test]
fn a_service_that_meets_its_gates_passes_and_the_report_agrees_with_its_counters() {
    let service = Service::with(DOCUMENT);
    let gates =
        "--min-dataset-rate 1B/s --max-dataset-p99 1h --max-kv-p99 1h --max-drain 1h --max-restore 1h";
    let summary = accept(&service, &format!("{VOLUMES} --time 600ms {gates}")).ok();
    assert!(summary.contains("passed: 7 of 7 gates held; 1 figure has no gate"), "{summary}");
    let (report, page) = report(&service);
    assert_eq!((&report["format"], &report["passed"]), (&json!(1), &json!(true)));
    assert_eq!(report["service"]["version"], service.status()["version"]);
    assert_eq!(column(&report["workloads"], "tenant"), json!(["a", "b", "c"]));
    assert_eq!(column(&report["workloads"], "gpu"), json!([null, null, null]));
    assert_eq!(column(&report["workloads"], "path"), json!(["staged", "staged", "staged"]));
    assert_eq!(column(&report["workloads"], "direct_bytes"), json!([0, 0, 0]));
    assert_eq!(column(&report["unauthorized_reads"], "outcome"), json!(vec!["refused"; 6]));

    // Beside the mix, each volume is filled, and its owner reads its start once for each other tenant.
    let counters = |volume| service.volume(volume)["counters"].clone();
    assert_eq!(counters("k")["reads"], report["kv"]["operations"].as_u64().unwrap() + 2);
    assert_eq!(counters("d")["reads"], report["dataset"]["operations"].as_u64().unwrap() + 2);
    let saved = counters("c");
    assert_eq!([&saved["writes"], &saved["metadata_ops"], &saved["reads"]], [3 * 16, 3, 2 * 16 + 2]);
    assert!(report["kv"]["during_checkpoints"]["operations"].as_u64() > Some(0));

    assert!(
        ["Passed", "CPU lanes, no GPU", "staged", "&lt;img src=x&gt;&amp;.img"]
            .iter()
            .all(|it| page.contains(it))
    );
    assert!(["<img", "<script", "<link", "href=", "url(", "NaN"].iter().all(|it| !page.contains(it)));
    assert_eq!(page.matches("<svg").count(), 8);

    accept(&service, VOLUMES).refused(&["holds a report already"]);
    assert_eq!(counters("c"), saved);
}

#[test]
fn gates_beyond_the_tenants_limits_fail() {
    let limit = |rate| format!("= {{ limit = {{ {rate} }}, burst = '1ms' }}");
    let document = DOCUMENT
        .replacen("= {}", &limit("read_bandwidth = '5MB/s'"), 1)
        .replacen("= {}", &limit("bandwidth = '8MB/s'"), 1)
        .replacen("= {}", &limit("read_iops = 200"), 1);
    let service = Service::with(&document);
    let gates = "--min-dataset-rate 10MB/s --min-kv-rate 400 --max-dataset-p99 1ns --max-kv-p99 1ns \
                 --max-drain 50ms --max-restore 50ms";
    accept(&service, &format!("{VOLUMES} --time 300ms {gates}")).refused(&["6 of 8 gates failed"]);
    let (report, page) = report(&service);
    assert_eq!(
        failed_gates(&report),
        ["dataset_rate", "dataset_p99", "kv_rate", "kv_p99", "drain", "restore"]
    );
    assert!(report["passed"] == false && page.contains("<title>Failed"));
}

#[test]
fn a_tenant_that_can_read_anothers_volume_fails_the_test() {
    // `a` also has the NSID of `c` for a volume outside the test, which must not be read.
    let document = DOCUMENT.replace("nsid = 13", "nsid = 13, readers = ['a']")
        + "live = { tenant = 'a', nsid = 12, size = '1MiB', backend = 'ram:', cipher = 'none' }";
    let service = Service::with(&document);
    let outcome = accept(&service, &format!("{VOLUMES} --time 1ms"));
    assert!(outcome.stdout.contains("Tenant a reading k: it got the owner's bytes"), "{outcome:?}");
    outcome.refused(&["1 of 2 gates failed"]);
    let (report, _) = report(&service);
    assert_eq!(failed_gates(&report), ["isolation"]);
    let outcomes = json!(["leaked", "refused", "refused", "refused", "refused"]);
    assert_eq!(column(&report["unauthorized_reads"], "outcome"), outcomes);
    assert_eq!(service.volume("live")["counters"]["reads"], 0);
}

#[test]
fn an_nsid_that_tenants_share_reaches_only_their_own_volumes() {
    let service =
        Service::with(&DOCUMENT.replace("nsid = 12", "nsid = 11").replace("nsid = 13", "nsid = 11"));
    accept(&service, &format!("{VOLUMES} --time 1ms")).ok();
    assert_eq!(column(&report(&service).0["unauthorized_reads"], "outcome"), json!(vec!["own_volume"; 6]));
}

#[test]
fn wrong_data_ends_the_run_and_fails_it() {
    let service = Service::with(DOCUMENT);
    service.write("in", vec![1; 1 << 20]);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| accept(&service, &format!("{VOLUMES} --time 2min --max-drain 1h")));
        eventually("the mix runs", || {
            (service.volume("k")["counters"]["reads"].as_u64() > Some(2)).then_some(())
        });
        service.run(&["put", "k", "in"]).ok();
        run.join().unwrap().refused(&["not accepted"]);
    });
    let (report, page) = report(&service);
    assert!(failed_gates(&report).contains(&"faults"));
    assert_eq!(column(&report["faults"], "workload"), json!(["kv"]));
    assert!(page.contains("other data than expected") && !page.contains("NaN"));
}

#[test]
fn what_is_refused_is_refused_before_anything_is_written() {
    let rest = "size = '1MiB', backend = 'ram:', cipher = 'none'";
    let service = Service::with(&format!(
        "{DOCUMENT}live = {{ tenant = 'c', {rest} }}
         d2 = {{ tenant = 'a', scratch = true, {rest} }}
         d3 = {{ tenant = 'a', scratch = true, {rest} }}"
    ));
    for (flags, cause) in [
        (
            "--dataset d --checkpoint c --kv live",
            "\"live\"; it needs writable volumes marked `scratch = true`",
        ),
        ("--dataset d --checkpoint c --kv none", "no volume \"none\""),
        ("--dataset d --checkpoint c --kv d", "a volume of their own"),
        ("--dataset d --checkpoint d2 --kv d3", "two tenants or more"),
        ("--dataset d --checkpoint c", "--kv <VOLUME>"),
        (&format!("{VOLUMES} --checkpoint-size 2MiB"), "\"c\" has 1048576 bytes"),
        (&format!("{VOLUMES} --dataset-threads 5"), "lower --dataset-io or --dataset-threads"),
        (&format!("{VOLUMES} --kv-io 512 --kv-threads 65"), "1 to 64 threads"),
        (&format!("{VOLUMES} --kv-io 100"), "a multiple of 512"),
        (&format!("{VOLUMES} --min-kv-rate 0"), "cannot fail"),
        (&format!("{VOLUMES} --time 2h"), "to an hour"),
    ] {
        accept(&service, flags).refused(&[cause]);
    }
    assert!(!service.path("out").exists());
    service.write("out", "");
    accept(&service, VOLUMES).refused(&["cannot write in \"out\""]);
    assert_eq!(column(&column(&service.status()["volumes"], "counters"), "writes"), json!(vec![0; 6]));
}

#[test]
fn a_private_service_needs_nothing_set_up_and_is_named_as_one() {
    let folder = Service::new();
    let printed = accept(&folder, "--loopback tcp --size 1MiB --time 200ms --json").ok();
    let (report, page) = report(&folder);
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), report);
    assert_eq!(column(&report["unauthorized_reads"], "outcome"), json!(vec!["refused"; 6]));
    assert!(report["service"]["loopback"].as_str().unwrap().contains("NVMe/TCP"));
    assert!(page.contains("says nothing of a cluster") && page.contains("nvme+tcp://127.0.0.1"));
}
