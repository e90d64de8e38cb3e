//! Control over TCP, as the commands and the client library meet it.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use forebay_control::{Address, TlsFiles};
use forebay_gpu_client::{Client, Lanes, Options};

use crate::harness::{Outcome, Service, eventually, volume};

pub const FLAGS: [&str; 3] =
    ["--tls-cert=tls/service.pem", "--tls-key=tls/service.key", "--tls-ca=tls/ca.pem"];

/// A service with the tenants `t` and `u`, a trial set in `tls`, and its address.
fn service() -> (Service, String) {
    let mut service = Service::new();
    let access = service.run(&["cert", "new", "tls", "--tenant=t", "--tenant=u"]).ok();
    service.write(
        "start.toml",
        access + &volume("a", "backend = 'file:a.img'; size = '1MiB'; key = 'file:k.key'"),
    );
    service.start_with(&[&FLAGS[..], &["--apply=start.toml", "--control=127.0.0.1:0"]].concat());
    let address = service.status()["control_addresses"][0].as_str().unwrap().into();
    (service, address)
}

/// `forebay ARGS` with the certificate `holder`, such as `tls/admin`, trusting the authority of `set`.
fn run_as(service: &Service, address: &str, holder: &str, set: &str, args: &[&str]) -> Outcome {
    let flags = [
        format!("--tls-cert={holder}.pem"),
        format!("--tls-key={holder}.key"),
        format!("--tls-ca={set}/ca.pem"),
    ];
    Outcome::of(service.command(args).args(flags).args(["--control", address]))
}

fn audit(service: &Service) -> String {
    fs::read_to_string(service.path("state/audit.log")).unwrap()
}

#[test]
fn commands_work_as_far_as_the_certificates_role_allows() {
    let (service, address) = service();
    let run = |holder: &str, args: &[&str]| run_as(&service, &address, &format!("tls/{holder}"), "tls", args);
    assert_eq!(run("admin", &["apply", "start.toml"]).ok(), "No changes.\n");
    assert_eq!(run("viewer", &["export"]).ok(), service.export());
    run("viewer", &["apply", "start.toml"]).refused(&["[\"viewer\"] may only view"]);
    run("viewer", &["put", "a", "k.key"]).refused(&["may not attach"]);

    service.write("data", "over TLS");
    run("tenant-t", &["put", "a", "data"]).ok();
    assert_eq!(run("admin", &["get", "a", "-", "--length=8"]).ok(), "over TLS");
    run("tenant-t", &["export"]).refused(&["may only attach"]);
    run("tenant-u", &["get", "a", "-"]).refused(&["no volume \"a\""]);
    run("tenant-u", &["get", "a", "-", "--tenant=t"]).refused(&["may not attach", "`clients`"]);
}

#[test]
fn each_end_says_why_it_does_not_trust_the_other() {
    let (service, address) = service();
    service.run(&["cert", "new", "other"]).ok();
    let status = |holder, set| run_as(&service, &address, holder, set, &["status"]);
    status("other/admin", "tls").refused(&["the service refuses our certificate"]);
    status("tls/service", "tls").refused(&["the service refuses our certificate"]);
    status("tls/admin", "other").refused(&["the service's certificate is not trusted"]);
    status("tls/missing", "tls").refused(&["tls/missing.pem", "cannot be read"]);
    service.run(&["status", "--control", &address]).refused(&["takes mutual TLS"]);
    eventually("the refusals are in the audit log", || {
        (audit(&service).matches("\"denied\"").count() >= 2).then_some(())
    });

    for name in ["admin.pem", "admin.key", "ca.pem"] {
        let text = fs::read_to_string(service.path("tls").join(name)).unwrap();
        service.write(&format!("other/{name}"), format!("\u{FEFF}{}", text.replace('\n', "\r\n")));
    }
    status("other/admin", "other").ok();
}

#[test]
fn the_services_certificate_must_name_the_host() {
    let mut service = Service::new();
    service.write("start.toml", service.run(&["cert", "new", "tls", "--host=127.0.0.2"]).ok());
    service.start_with(
        &[&FLAGS[..], &["--apply=start.toml", "--control=127.0.0.2:0", "--control=127.0.0.3:0"]].concat(),
    );
    let addresses = service.status()["control_addresses"].clone();
    let status =
        |index: usize| run_as(&service, addresses[index].as_str().unwrap(), "tls/admin", "tls", &["status"]);
    status(0).ok();
    status(1).refused(&["not trusted", "127.0.0.3"]);
}

#[test]
fn a_start_with_unusable_tls_is_refused_and_a_trial_set_overwrites_nothing() {
    let (service, address) = service();
    let serve = |flags: &[&str]| service.run(&[&["serve", "--state-dir=second"], flags].concat());
    serve(&["--control=127.0.0.1:0"]).refused(&["takes mutual TLS", "forebay cert new"]);
    serve(&FLAGS[..1]).refused(&["--tls-key", "--tls-ca"]);
    serve(&[FLAGS[0], "--tls-key=tls/admin.key", FLAGS[2]]).refused(&["is not the key of the certificate"]);
    serve(&[FLAGS[0], FLAGS[1], "--tls-ca=k.key"]).refused(&["k.key", "no certificate"]);
    serve(&[&FLAGS[..], &["--control", &address]].concat()).refused(&["cannot listen on --control"]);
    serve(&["--metrics", &address]).refused(&["cannot listen on --metrics"]);
    service.run(&["cert", "new", "tls"]).refused(&["never overwritten"]);
    service.run(&["cert", "new", "more", "--tenant=../t"]).refused(&["no certificate can be named"]);
    service.run(&["cert", "new", "more", "--host=dpu:7470"]).refused(&["leave out any port"]);
}

#[test]
fn certificates_change_under_an_attachment_which_lasts_as_long_as_its_name_is_listed() {
    let (mut service, address) = service();
    let [cert, key, ca] =
        ["tenant-t.pem", "tenant-t.key", "ca.pem"].map(|name| service.path("tls").join(name));
    let client =
        Client::attach(&address, "t", Options::default().lanes(Lanes::Cpu).tls(cert, key, ca)).unwrap();
    let volume = client.volume("a").unwrap();
    let mut buffer = client.alloc(100).unwrap();
    assert_eq!(service.status()["attachments"][0]["client_names"][0], "tenant-t");

    service.run(&["cert", "new", "next", "--tenant=t"]).ok();
    fs::rename(service.path("next/service.key"), service.path("tls/service.key")).unwrap();
    eventually("half a change is refused", || audit(&service).contains("is not the key").then_some(()));
    run_as(&service, &address, "tls/admin", "tls", &["status"]).ok();
    for name in ["service.pem", "ca.pem", "tenant-t.pem", "tenant-t.key"] {
        fs::copy(service.path("next").join(name), service.path("tls").join(name)).unwrap();
    }
    service.signal(rustix::process::Signal::HUP);
    eventually("the new set works", || {
        run_as(&service, &address, "next/admin", "next", &["status"]).status.success().then_some(())
    });
    run_as(&service, &address, "tls/admin", "tls", &["status"]).refused(&["refuses our certificate"]);
    client.read(&volume, 0, &mut buffer, ..).unwrap();

    // The port is fixed from here on, so that the client finds the service again.
    service.kill();
    service.start_with(&[&FLAGS[..], &["--control", &address]].concat());
    client.read(&volume, 0, &mut buffer, ..).unwrap();
    service.apply(&service.export().replace("tenant-t", "somebody")).ok();
    eventually("the attachment ends", || client.read(&volume, 0, &mut buffer, ..).err());
}

#[test]
fn a_tenant_does_not_learn_which_admin_has_attached_as_it() {
    let (service, address) = service();
    let [cert, key, ca] = ["admin.pem", "admin.key", "ca.pem"].map(|name| service.path("tls").join(name));
    let options = || Options::default().lanes(Lanes::Cpu);
    let _remote = Client::attach(&address, "t", options().tls(cert, key, ca)).unwrap();
    let _local =
        Client::attach(service.path("state/control.sock").to_str().unwrap(), "t", options()).unwrap();
    for (holder, is_shown) in [("tls/viewer", true), ("tls/tenant-t", false)] {
        let status = run_as(&service, &address, holder, "tls", &["status", "--json"]).ok();
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        let [remote, local] = &status["attachments"].as_array().unwrap()[..] else { panic!("{status}") };
        assert_eq!([remote["client_names"][0] == "admin", local["pid"] != 0], [is_shown; 2]);
    }
}

#[test]
fn handshakes_and_connections_have_limits() {
    let (service, address) = service();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let connect = |holder: &str| {
        let file = |name: &str| service.path("tls").join(name);
        let files = TlsFiles {
            cert: file(&format!("{holder}.pem")),
            key: file(&format!("{holder}.key")),
            ca: file("ca.pem"),
        };
        runtime.block_on(address.parse::<Address>().unwrap().with_tls(Some(files)).connect())
    };
    let held: Vec<_> = std::iter::from_fn(|| connect("tenant-t").ok()).take(300).collect();
    assert_eq!(held.len(), 256);
    connect("tenant-u").unwrap();

    let mut silent: Vec<_> = (0..65).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(silent[64].read(&mut [0]).unwrap(), 0);
    assert!(audit(&service).contains("64 handshakes from one address"));
    drop(silent);
    eventually("handshakes are taken again", || connect("admin").ok());
}
