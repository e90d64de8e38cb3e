//! Pools, reservations, classes and caps in a document.

use std::path::Path;

use forebay_document::*;

const SAMPLE: &str = r#"[pools.array]
capacity = { iops = 500000, bandwidth = "10GB/s" }
[tenants.serve]
class = "Latency"
reserve = { iops = "300k" }
[tenants.train]
hosts = ["nqn.2020-01.com.example:a"]
class = "bulk"
weight = 2
limit = { iops = 250000, bandwidth = "200MB/s" }
reserve = { iops = 200000, bandwidth = "50MB/s" }
caps = { connections = 4, queues = 64, pinned_memory = "1GiB", pooled_memory = "8MiB" }
[volumes.v]
tenant = "train"
readers = ["serve"]
backend = "file:v.img"
cipher = "none"
pool = "array"
"#;

fn read(text: &str) -> Result<Document, Error> {
    parse(text.as_bytes(), Path::new("/etc")).map(|(document, _)| document)
}

#[track_caller]
fn assert_refused(from: &str, to: &str, line: usize, words: &str) {
    let error = read(&SAMPLE.replacen(from, to, 1)).expect_err(to);
    assert!(error.line == Some(line) && error.message.contains(words), "{to}: {error}");
}

#[test]
fn terms_are_read_exported_and_compared() {
    let document = read(SAMPLE).unwrap();
    assert_eq!(document.tenants["serve"].class, forebay_qos::Class::Latency);
    let train = &document.tenants["train"];
    assert_eq!((train.weight.get(), train.caps.pooled_bytes), (2, Some(8 << 20)));
    assert_eq!(read(&document.to_string()).as_ref(), Ok(&document));
    let changes = document.changes_to(&read(&SAMPLE.replace("10GB", "9GB")).unwrap());
    assert_eq!(changes.iter().map(|it| (it.kind, &*it.name)).collect::<Vec<_>>(), [("pool", "array")]);
}

#[test]
fn over_booking_is_refused_with_the_sums() {
    let sums = "300000 for \"serve\" + 200001 for \"train\" = 500001, and the capacity is 500000";
    assert_refused("200000", "200001", 2, sums);
    let sums =
        "60MB/s for \"serve\" + 50MB/s for \"train\" = 110MB/s, and the capacity is 100MB/s; \"serve\" books";
    assert_refused("10GB/s", "100MB/s", 2, sums);
    read(&SAMPLE.replace("10GB/s", "100MB/s").replace("\"300k\"", "300000, bandwidth = '50MB/s'")).unwrap();
}

#[test]
fn a_promise_that_cannot_be_kept_is_refused() {
    assert_refused("iops = 500000, ", "", 11, "has no `iops` in its `capacity`");
    assert_refused("pool = \"array\"", "", 5, "none of the tenant's volumes has a `pool`");
    assert_refused("50MB/s", "201MB/s", 11, "more than the tenant's limit of 200MB/s");
    assert_refused("iops = 250000", "metadata_ops = 15", 10, "at least 16 for a tenant with `hosts`");
    assert_refused(
        "iops = 250000",
        "read_iops = 90000, write_iops = 90000",
        11,
        "180000 for reads and writes",
    );
    read(&SAMPLE.replace("iops = 250000", "read_iops = 90000")).unwrap();
    assert_refused("iops = 250000", "read_bandwidth = \"100kB/s\"", 10, "at least 128KiB/s");
}

#[test]
fn the_floor_grows_with_the_connections_that_hosts_may_have() {
    let listeners =
        "listeners = ['nvme+tcp://127.0.0.1:1', 'nvme+tcp://127.0.0.1:2', 'nvme+tcp://127.0.0.1:3']";
    let text = format!("{listeners}\n{SAMPLE}").replace("iops = 250000", "write_iops = 47");
    let error = read(&text).unwrap_err();
    assert!(error.message.contains("at least 48") && error.message.contains("16 for each of 3"), "{error}");
    read(&text.replace("connections = 4", "connections = 2")).unwrap();
}

#[test]
fn mistakes_get_their_line_and_a_remedy() {
    assert_refused("pool = \"array\"", "pool = \"aray\"", 18, "did you mean `array`?");
    assert_refused("\"bulk\"", "\"batch\"", 8, "\"latency\", \"standard\" or \"bulk\"");
    assert_refused("weight = 2", "weight = 0", 9, "from 1 to 10000");
    assert_refused("8MiB", "1MiB", 12, "from 2MiB to 1GiB");
    assert_refused("capacity", "capasity", 2, "did you mean `capacity`?");
}
