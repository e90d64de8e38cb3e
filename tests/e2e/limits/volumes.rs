//! The limits on a document that only a service can check.

use forebay_control::v1::ApplyRequest;
use forebay_control::v1::control_service_client::ControlServiceClient;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::grpc::connect;
use crate::harness::{Service, document, volume};

/// A dry run must refuse what an apply does, and neither may change anything.
#[track_caller]
fn assert_refused(service: &Service, document: &str, words: &[&str]) {
    let before = service.export();
    service.apply(document).refused(words);
    service.run(&["apply", "--dry-run", "doc.toml"]).refused(words);
    assert_eq!(service.export(), before);
}

#[test]
fn ram_grows_to_64_times_its_first_size() {
    let sized = |size: u64| document(&[("v", &format!("backend = 'ram:'; size = {size}; cipher = 'none'"))]);
    let service = Service::with(&sized(4096));
    service.write("in", "kept");
    service.run(&["put", "v", "in"]).ok();
    assert_refused(&service, &sized(65 * 4096), &["volumes.v.size", "262144 bytes", "64 times"]);
    service.apply(&sized(64 * 4096)).ok();
    assert_eq!(service.run(&["get", "v", "-", "--length=4"]).ok(), "kept");
}

#[test]
fn a_volume_that_is_too_large_for_its_cipher_or_for_memory_is_refused() {
    let service = Service::with("[tenants.t]");
    std::fs::File::create(service.path("sparse.img")).unwrap().set_len(1 << 43).unwrap();
    for (fields, words) in [
        (
            &*format!("backend = 'file:v.img'; size = {}; key = 'file:k.key'", (60u64 << 40) + 4096),
            "to 60 TiB",
        ),
        ("backend = 'ram:'; size = '1PiB'; cipher = 'none'", "that this service can have"),
        (
            "backend = 'file:sparse.img'; cipher = 'none'; read_only = true; resident = true",
            "half of the memory",
        ),
    ] {
        assert_refused(&service, &document(&[("v", fields)]), &["volumes.v.", words]);
    }
    assert!(!service.path("v.img").exists());
}

#[test]
fn a_key_has_at_most_1024_bytes() {
    let service = Service::with("[tenants.t]");
    let key = std::fs::read_to_string(service.path("k.key")).unwrap();
    let keyed = |key: &str| document(&[("v", &format!("backend = 'ram:'; size = 4096; key = '{key}'"))]);
    service.write("long.key", format!("{key:1025}"));
    for source in ["file:long.key", "exec:cat long.key"] {
        assert_refused(&service, &keyed(source), &["volumes.v.key", "longer than 1024 bytes"]);
    }
    service.write("long.key", format!("{key:1024}"));
    service.apply(&keyed("file:long.key")).ok();
    assert_eq!(service.volume("v")["health"], "healthy");
}

#[test]
fn a_command_that_the_saved_state_could_not_hold_is_refused() {
    // The export puts each of these words in quotes.
    let with = |words| {
        let key = format!("exec:env{} cat k.key", " a=b".repeat(words));
        document(&[("v", &format!("backend = 'ram:'; size = 4096; key = '{key}'"))])
    };
    let mut service = Service::with(&with(679));
    assert_refused(&service, &with(680), &["volumes.v.key", "4096 bytes"]);
    service.stop();
    service.start();
}

#[tokio::test]
async fn a_document_whose_export_would_be_too_large_is_refused() {
    let service = Service::with("[tenants.t]");
    let table =
        |at| volume(&format!("v{at}"), &format!("nsid = {at}; backend = 'file:{at}'; cipher = 'none'"));
    let document = (1..=1100).fold(document(&[]), |text, at| text + &table(at)).into();
    let folder = service.path(&"f".repeat(3900)).display().to_string();
    let mut client = ControlServiceClient::new(connect(&service).await);
    let refusal = client.apply(ApplyRequest { document, folder, ..Default::default() }).await.unwrap_err();
    assert!(
        refusal.message().contains("with its paths written out, the document exceeds 4 MiB"),
        "{refusal}"
    );
    assert_eq!(service.status()["generation"], 1);
}

#[test]
fn more_files_than_the_service_may_open_are_refused() {
    let table =
        |at| volume(&format!("v{at}"), &format!("backend = 'file:{at}.img'; size = 4096; cipher = 'none'"));
    let with = |count| (0..count).fold(document(&[]), |text, at| text + &table(at));
    let service = Service::with(&with(1));
    let limit = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Pid::from_raw(service.pid() as i32), Resource::Nofile, limit).unwrap();
    service.apply(&with(64)).refused(&["raise the service's hard limit on open files"]);
    assert!((1..64).all(|at| !service.path(&format!("{at}.img")).exists()));
    service.run(&["put", "v0", "k.key"]).ok();
}
