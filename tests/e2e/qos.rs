//! Pools and caps from a document, and `forebay top`.

use std::process::Stdio;

use serde_json::Value;

use crate::harness::*;

fn document(tenant: &str, pool: &str) -> String {
    let volume = volume("v", "backend = 'ram:'; size = '4MiB'; key = 'file:k.key'; pool = 'p'");
    format!("[pools.p]\n{pool}\n[tenants.t]\n{tenant}\n{volume}")
}

#[test]
fn over_booking_is_refused_and_terms_survive_a_restart() {
    let terms = "class = 'latency'\nweight = 3\nreserve = { iops = 800 }";
    let mut service = Service::with(&document(terms, "capacity = { iops = 1000 }"));
    let exported = service.export();
    service.apply(&document(terms, "capacity = { iops = 700 }")).refused(&["line 2", "= 800", "is 700"]);
    service.stop();
    service.start();
    assert!(service.export() == exported && exported.contains("weight = 3"));
}

#[test]
fn an_attachment_is_fitted_to_the_caps_or_refused() {
    let service = Service::with(&document("caps = { queues = 2 }", ""));
    service.write("data", [7; 10_000]);
    service.run(&["put", "v", "data"]).ok();
    service.run(&["bench", "v", "--queues", "3", "--time", "10ms"]).refused(&["cap on queues is 2"]);
    service.apply(&document("caps = { pinned_memory = '128KiB' }", "")).ok();
    service.run(&["put", "v", "data"]).refused(&["cap on pinned bytes is 131072"]);
}

#[test]
fn top_shows_that_a_pool_throttles_a_tenant_and_a_scrub_runs_in_it() {
    let service =
        Service::with(&document("class = 'bulk'\nlimit = { iops = 1000 }", "capacity = { iops = 100 }"));
    service.write("data", vec![7; 4 << 20]);
    let mut put = service.command(&["put", "v", "data"]).stderr(Stdio::null()).spawn().unwrap();
    let frame = eventually("top shows writes that waited", || {
        let line = service.run(&["top", "--json", "--count", "1", "--interval", "300ms"]).ok();
        let frame: Value = serde_json::from_str(&line).unwrap();
        (frame["tenants"][0]["throttle"]["p50_nanos"].as_u64()? > 1_000_000).then_some(frame)
    });
    let tenant = &frame["tenants"][0];
    let pool = &frame["pools"][0];
    assert!(
        tenant["quota"].as_f64() > Some(0.0) && tenant["cipher"]["p50_nanos"].as_u64() > Some(0),
        "{frame}"
    );
    assert_eq!((&tenant["class"], &pool["name"]), (&"bulk".into(), &"p".into()));

    service.apply(&document("", "capacity = { iops = 100000 }")).ok();
    assert!(put.wait().unwrap().success());
    service.run(&["scrub", "v"]).ok();
    assert!(service.run(&["top", "--count", "1", "--interval", "100ms"]).ok().contains("standard"));
    service.run(&["top", "--interval", "1ms"]).refused(&["from 100ms"]);
}
