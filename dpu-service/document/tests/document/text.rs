//! Documents as users write and save them, the refusals they get, and the export.

use std::path::Path;
use std::time::Duration;

use forebay_document::*;
use forebay_units::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SAMPLE: &str = r#"listeners = ["nvme+tcp://127.0.0.1:4420", "nvme+tcp://[::1]"]

[tenants.train]  # café
hosts = ["nqn.2020-01.com.example:a", { nqn = "nqn.2020-01.com.example:b" }]
uids = [1000]
limit = { iops = 20000, bandwidth = "200MB/s" }
burst = "250ms"

[tenants."eval.v2"]
nqn = "nqn.2020-01.com.example:eval"

[volumes.corpus]
tenant = "train"
nsid = 1
size = "1536MiB"
backend = "file:./corpus.img"
key = "file:train.key"

[volumes.models]
tenant = "train"
readers = ["eval.v2"]
backend = ["nvme+tcp://a.example.com:4420/nqn.2020-01.com.example:array/7", "nvme+rdma://b.example.com/nqn.2020-01.com.example:array/7"]
offset = "2TiB"
size = "1TiB"
read_only = true
uuid = "0b1c6f3e-52a7-4d0e-9c41-7e5d2a8f6b90"
key = "exec:./fetch-key 'my models'"
fabric = { keep_alive = "5s", fast_io_fail = "20s", data_digest = true, tos = 104, host_iface = "p0" }
"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Document, Error> {
    parse(bytes.as_ref(), Path::new("/etc/forebay")).map(|(document, _)| document)
}

fn edited(from: &str, to: &str) -> String {
    assert!(SAMPLE.contains(from), "{from}");
    SAMPLE.replacen(from, to, 1)
}

#[track_caller]
fn assert_refused(from: &str, to: &str, line: usize, words: &str) {
    let error = read(edited(from, to)).expect_err(to);
    assert!(error.line == Some(line) && error.message.contains(words), "{to}: {error}");
}

#[test]
fn values_are_read_and_paths_start_at_the_document() {
    let document = read(SAMPLE).unwrap();
    assert_eq!(document.listeners[1], Endpoint { transport: Transport::Tcp, host: "::1".into(), port: 4420 });
    let train = &document.tenants["train"];
    assert_eq!((&*train.nqn, train.burst), ("nqn.2026-12.io.forebay:train", Duration::from_millis(250)));
    assert_eq!(train.limit.bandwidth.unwrap().get(), 200_000_000);
    let corpus = &document.volumes["corpus"];
    assert_eq!(corpus.backend, Backend::File("/etc/forebay/corpus.img".into()));
    assert_eq!(corpus.cipher, Cipher::Gcm);
    assert_eq!(corpus.key, Some(Secret::File("/etc/forebay/train.key".into())));
    let words = vec!["./fetch-key".into(), "my models".into()];
    let command = Secret::Exec { words, folder: "/etc/forebay".into() };
    assert_eq!(document.volumes["models"].key, Some(command));
}

#[test]
fn every_way_of_saving_gives_the_same_document() {
    let marked = format!("\u{FEFF}{}", SAMPLE.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 5] = [
        marked.clone().into(),
        SAMPLE.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        SAMPLE.chars().map(|latin1| latin1 as u8).collect(),
    ];
    for bytes in saved {
        assert_eq!(read(bytes), Ok(read(SAMPLE).unwrap()));
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_with_a_remedy() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let error = read(SAMPLE.encode_utf16().flat_map(unit).collect::<Vec<_>>()).unwrap_err();
        assert!(error.message.contains("save the file as UTF-8"), "{error}");
    }
}

#[test]
fn every_way_of_spelling_gives_the_same_document() {
    for (from, to) in [
        ("200MB/s", "200 MB/s"),
        ("200MB/s", "0.2 GBps"),
        ("\"200MB/s\"", "200_000_000"),
        ("1536MiB", "1.5GiB"),
        ("1536MiB", " 1.5\u{A0}gib "),
        ("\"1536MiB\"", "0x6000_0000"),
        ("20000", "\"20k\""),
        ("20000", "\"20K IOPS\""),
        ("20000", "2e4"),
        ("250ms", "0.25 s"),
        ("nsid = 1", "nsid = \"1\"\ncipher = \"AES-256-GCM\""),
        ("file:./corpus.img", "FILE:///etc/forebay/corpus.img"),
        ("nvme+tcp://a.example.com", "NVMe+TCP://A.example.com"),
    ] {
        assert_eq!(read(edited(from, to)), Ok(read(SAMPLE).unwrap()), "{to}");
    }
}

#[test]
fn ambiguous_amounts_are_refused() {
    assert_refused("1536MiB", "2G", 15, "GiB for powers of 1024");
    assert_refused("1536MiB", "1,5GiB", 15, "ambiguous");
    assert_refused("1536MiB", "1GB", 15, "whole number of blocks");
    assert_refused("\"1536MiB\"", "1536MiB", 15, "not valid TOML");
    assert_refused("200MB/s", "200Mb/s", 6, "bits");
    assert_refused("200MB/s", "10Gbps", 6, "bits");
    assert_refused("\"200MB/s\"", "200", 6, "from 4KiB/s");
    assert_refused("20000", "20.000", 6, "ambiguous");
    assert_refused("20000", "0", 6, "from 1 to");
    assert_refused("20000", "-5", 6, "positive");
    assert_refused("\"250ms\"", "250", 7, "units");
}

#[test]
fn mistakes_get_their_line_and_a_remedy() {
    assert_refused("read_only", "readonly", 25, "did you mean `read_only`?");
    assert_refused("bandwidth", "bandwith", 6, "did you mean `bandwidth`?");
    assert_refused("[volumes.corpus]", "[volume.corpus]", 12, "did you mean `volumes`?");
    assert_refused("tenant = \"train\"", "tenant = \"trian\"", 13, "did you mean `train`?");
    assert_refused("[\"eval.v2\"]", "[\"nobody\"]", 21, "no tenant \"nobody\"");
    assert_refused("key = \"file:train.key\"", "", 12, "cipher = \"none\"");
    assert_refused("nsid = 1", "cipher = \"none\"", 17, "would not be used");
    assert_refused("nsid = 1", "sector_size = 512", 14, "only to aes-256-xts");
    assert_refused("nsid = 1", "shared = true", 14, "one writer");
    assert_refused("nsid = 1", "resident = true", 14, "read_only = true");
    assert_refused("read_only = true", "nsid = 1", 25, "already sees volume \"corpus\"");
    assert_refused("nsid = 1", "uuid = \"0B1C6F3E52A74D0E9C417E5D2A8F6B90\"", 26, "also the UUID");
    assert_refused("nqn.2020-01.com.example:eval", "nqn.2026-12.io.forebay:train", 10, "also the NQN");
    assert_refused("[::1]", "127.0.0.1", 1, "listed twice");
    assert_refused("\"train\"", "“train”", 13, "typographic");
    assert_refused("[volumes.corpus]", "[volumes.\"a\\u001b[2J\"]", 12, "volumes.\"a\\u{1b}[2J\": a name is");
    assert_refused("'my models'", "a | b", 27, "no shell");
}

#[test]
fn the_targets_settings_are_checked_exported_and_compared() {
    let with = |fields: &str| format!("target = {{ {fields} }}\nlisteners =");
    let document =
        read(edited("listeners =", &with("ana_state = 'non-optimized', controller_ids = [5, 9]"))).unwrap();
    assert_eq!(document.target.controller_ids, Some(5..=9));
    assert_eq!(read(document.to_string()).as_ref(), Ok(&document));
    assert_eq!(read(SAMPLE).unwrap().changes_to(&document)[0].details.len(), 2);
    assert_refused("listeners =", &with("ana_state = 'standby'"), 1, "non-optimized");
    assert_refused("listeners =", &with("controller_ids = [9, 5]"), 1, "lowest and the highest");
    assert_refused("listeners =", &with("controller_ids = [1, 65535]"), 1, "65519");
}

#[test]
fn slices_may_touch_but_not_overlap() {
    let with_slice = |offset: &str| {
        let backend = "nvme+tcp://b.example.com:4420/nqn.2020-01.com.example:array/7";
        read(format!(
            "{SAMPLE}[volumes.z]\ntenant='train'\ncipher='none'\nbackend='{backend}'\noffset='{offset}'"
        ))
    };
    assert!(with_slice("3TiB").is_ok());
    assert_eq!(with_slice("2.5TiB").unwrap_err().line, Some(33));
    assert!(with_slice("1TiB").unwrap_err().message.contains("overlaps volume \"models\""));
}

#[test]
fn a_volume_may_reach_one_address_by_both_transports() {
    let paths =
        ["tcp", "rdma"].map(|it| format!("nvme+{it}://c.example.com:4420/nqn.2020-01.com.example:c/1"));
    let volume = |name| format!("[volumes.{name}]\ntenant='train'\ncipher='none'\nbackend={paths:?}\n");
    assert!(read(format!("{SAMPLE}{}", volume("y"))).is_ok());
    let twice = read(format!("{SAMPLE}{}{}", volume("y"), volume("z")));
    assert!(twice.unwrap_err().message.contains("overlaps volume \"y\""));
}

#[test]
fn a_drive_is_named_as_lspci_or_sysfs_spell_it() {
    for (written, meant) in [
        ("spdk:0000:af:1f.7/2", "spdk:0000:af:1f.7/2"),
        ("SPDK: AF:00.0/1/", "spdk:0000:af:00.0/1"),
        ("spdk:10000:01:00.0/1", "spdk:10000:01:00.0/1"),
    ] {
        let document = read(edited("file:./corpus.img", written)).unwrap();
        assert_eq!(document.volumes["corpus"].backend.to_string(), meant);
        assert_eq!(read(document.to_string()).unwrap(), document);
    }
    for bad in ["", "01:00.0", "01:00.0/0", "01:20.0/1", "100:00.0/1", "01:00.8/1", "0:0:1:0.0/1", "../1"] {
        assert_refused("file:./corpus.img", &format!("spdk:{bad}"), 16, "spdk:0000:01:00.0/1");
    }
}

#[test]
fn paths_have_a_transport_and_a_route() {
    let Volume { backend, fabric, .. } = &read(SAMPLE).unwrap().volumes["models"];
    assert!(backend.to_string().contains(", nvme+rdma://b.example.com:4420/"));
    assert_eq!((fabric.tos, fabric.host_iface.as_deref()), (Some(104), Some("p0")));
    assert_refused("tos = 104", "tos = 256", 28, "255");
    assert_refused("\"p0\"", "\"p 0\"", 28, "1 to 15 characters");
}

#[test]
fn a_pasted_key_is_not_repeated() {
    for pasted in ["\"c0ffee00c0ffee\"", "c0ffee00c0ffee", "[\"c0ffee00c0ffee\"]"] {
        let error = read(edited("\"file:train.key\"", pasted)).unwrap_err();
        assert!(error.line == Some(17) && !error.message.contains("c0ffee"), "{error}");
    }
}

#[test]
fn a_value_of_the_wrong_type_is_named_and_not_repeated() {
    for (from, to, line, words) in [
        ("read_only = true", "read_only = 'c0ffee'", 25, "read_only: must be true or false"),
        ("uids = [1000]", "uids = 'c0ffee'", 5, "uids: must be a list"),
        ("burst = \"250ms\"", "caps = 'c0ffee'", 7, "caps: must be a table"),
        ("burst = \"250ms\"", "burst = ['c0ffee']", 7, "burst: must be a number, but is of type array"),
        ("nsid = 1", "cipher = 'c0ffee'", 14, "\"aes-256-gcm\", \"aes-256-xts\" or \"none\""),
        ("nsid = 1", "pool = 0xc0ffee", 14, "pool: must be text in quotes, but is of type integer"),
    ] {
        let error = read(edited(from, to)).unwrap_err();
        assert!(error.line == Some(line) && error.message.contains(words), "{error}");
        assert!(!error.message.contains("c0ffee"), "{error}");
    }
}

#[test]
fn a_required_field_cannot_be_left_out_or_empty() {
    assert_refused("tenant = \"train\"", "", 12, "corpus.tenant: is missing");
    assert_refused("backend = \"file:./corpus.img\"", "", 12, "corpus.backend: is missing");
    assert_refused("\"file:./corpus.img\"", "[]", 16, "corpus.backend: is missing");
    assert_refused("nqn = \"nqn.2020-01.com.example:b\"", "", 4, "hosts[1].nqn: is missing");
    assert_refused("nqn.2020-01.com.example:eval", "", 10, "is not an NQN");
}

#[test]
fn limits_on_size_and_counts_hold() {
    let tenants = |count| (0..count).map(|index| format!("[tenants.t{index}]\n")).collect::<String>();
    assert!(read(tenants(MAX_TENANTS)).is_ok());
    assert!(read(tenants(MAX_TENANTS + 1)).unwrap_err().message.contains("4097 entries"));
    assert!(read(vec![b' '; MAX_DOCUMENT_BYTES + 1]).unwrap_err().message.contains("4 MiB"));
    assert!(read("# nothing\n").unwrap_err().message.contains("empty"));
    assert_eq!(read(Document::default().to_string()), Ok(Document::default()));
}

#[test]
fn changes_name_the_fields_that_differ() {
    let old = read(SAMPLE).unwrap();
    let new = read(edited("1536MiB", "2GiB").replace("[::1]", "[::2]")).unwrap();
    assert_eq!(old.changes_to(&old), []);
    let changes = old.changes_to(&new);
    let actions: Vec<_> = changes.iter().map(|change| change.action).collect();
    assert_eq!(actions, ["remove", "add", "update"]);
    assert_eq!(changes[2].details, ["size: \"1536MiB\" -> \"2GiB\""]);
}

#[test]
fn core_lists_are_sorted_sets() {
    assert_eq!(parse_cores("8, 0-2,1"), Ok(vec![0, 1, 2, 8]));
    for bad in ["", "3-1", "a", "0-99999999999", "1,,2"] {
        assert!(parse_cores(bad).is_err(), "{bad}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn amounts_are_written_exactly(amount: u64, shift in 0..64) {
        let amount = amount >> shift << (shift / 2);
        prop_assert_eq!(parse_size(&format_size(amount)), Ok(amount));
        let time = Duration::from_nanos(amount);
        prop_assert_eq!(parse_duration(&format_duration(time)), Ok(time));
    }

    #[test]
    fn odd_paths_and_commands_survive_an_export(name in "[ -~é]{0,12}x", word in "[ -~é]{0,12}x") {
        let mut document = read(SAMPLE).unwrap();
        let volume = document.volumes.get_mut("models").unwrap();
        volume.key = Some(Secret::Exec { words: vec![word; 2], folder: "/keys".into() });
        document.volumes.get_mut("corpus").unwrap().backend = Backend::File(format!("/d{name}").into());
        prop_assert_eq!(read(document.to_string()), Ok(document));
    }

    #[test]
    fn a_mangled_document_is_refused_with_a_line_or_round_trips(at in 0..SAMPLE.len(), cut in 0..6usize, new in "[ -~\n]{0,3}") {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        bytes.splice(at..(at + cut).min(SAMPLE.len()), new.bytes());
        match read(bytes) {
            Ok(document) => {
                let again = parse(document.to_string().as_bytes(), Path::new("/elsewhere"));
                prop_assert_eq!(again.map(|(again, _)| again), Ok(document));
            }
            Err(error) => prop_assert!(error.line.is_some(), "{}", error),
        }
    }
}
