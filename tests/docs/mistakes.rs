//! A new user's mistakes, whose errors must say what to do next.

use std::net::TcpListener;

use crate::harness::{Service, document};

#[test]
fn errors_name_the_remedy() {
    let ram = "backend = 'ram:'; size = '1MiB'; cipher = 'none'";
    let service = Service::with(&document(&[("v", ram)]));
    service.write("empty", "");
    for (command, remedy) in [
        ("status --control state", "state/control.sock"),
        ("demo state", "name a file"),
        ("demo empty", "name a file with data"),
        ("cert new tls --tenant t --tenant t", "give it once"),
        ("get v copy --offset 2MiB", "lower --offset"),
        ("bench v --cpu --size 2MiB", "leave it out"),
        ("bench v --cpu --size 512", "smaller I/Os"),
    ] {
        service.run(&command.split(' ').collect::<Vec<_>>()).refused(&[remedy]);
    }
}

#[test]
fn a_certificate_of_another_authority_points_to_the_flags() {
    let mut service = Service::new();
    for folder in ["tls", "other"] {
        service.run(&["cert", "new", folder]).ok();
    }
    let files = ["--tls-cert=tls/service.pem", "--tls-key=tls/service.key", "--tls-ca=tls/ca.pem"];
    service.start_with(&[&["--control=127.0.0.1:0"], &files[..]].concat());
    let control = format!("--control={}", service.status()["control_addresses"][0].as_str().unwrap());
    let files = ["--tls-cert=other/admin.pem", "--tls-key=other/admin.key", "--tls-ca=other/ca.pem"];
    service.run(&[&["status", &control], &files[..]].concat()).refused(&["not trusted", "--tls-ca"]);
}

#[test]
fn a_peer_that_hangs_up_is_not_put_down_to_certificates() {
    let service = Service::new();
    service.run(&["cert", "new", "tls"]).ok();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let control = format!("--control={}", listener.local_addr().unwrap());
    std::thread::spawn(move || drop(listener.accept()));
    let files = ["--tls-cert=tls/admin.pem", "--tls-key=tls/admin.key", "--tls-ca=tls/ca.pem"];
    let ran = service.run(&[&["status", &control], &files[..]].concat());
    assert!(!ran.stderr.contains("--tls-ca"), "{ran:?}");
    ran.refused(&["hung up"]);
}
