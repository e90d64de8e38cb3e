//! A tenant's own socket, here used by the user who administers the service.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Service, volume};

const RAM: &str = "backend = 'ram:'; size = '1MiB'; cipher = 'none'";

fn with_sockets(of_t: &str, of_u: &str) -> String {
    format!("[tenants.t]\n{of_t}\n[tenants.u]\n{of_u}\n")
        + &volume("own", RAM)
        + &volume("theirs", RAM).replace("'t'", "'u'")
}

#[test]
fn even_an_admin_can_only_attach_as_the_tenant_through_it() {
    let mut service = Service::with(&with_sockets("socket = 'pod/attach.sock'", ""));
    assert_eq!(fs::metadata(service.path("pod")).unwrap().permissions().mode() & 0o777, 0o700);
    let run =
        |service: &Service, args: &[&str]| service.run(&[args, &["--control", "pod/attach.sock"]].concat());
    let get = |name, tenant| ["get", name, "-", "--length", "1", "--tenant", tenant];
    for _ in 0..2 {
        assert_eq!(run(&service, &get("own", "t")).ok(), "\0");
        assert!(!run(&service, &get("theirs", "u")).status.success());
        assert!(!run(&service, &["status", "--json"]).ok().contains("theirs"));
        for args in [&["export"][..], &["apply", "start.toml", "--dry-run"], &["erase", "own", "--yes"]] {
            run(&service, args).refused(&["only for attaching"]);
        }
        service.kill();
        service.start();
    }
    service.apply(&with_sockets("", "")).ok();
    assert_eq!(fs::read_dir(service.path("pod")).unwrap().count(), 0);
}

#[test]
fn a_socket_whose_folder_would_give_a_container_more_is_refused() {
    let service = Service::with(&with_sockets("", ""));
    fs::create_dir(service.path("pod")).unwrap();
    service.write("pod/file", "kept");
    let long = format!("socket = '{}/attach.sock'", "x".repeat(100));
    for (of_t, of_u, words) in [
        ("socket = 'pod/t.sock'", "socket = 'pod/u/attach.sock'", "socket of tenant \"u\""),
        ("socket = 'state/t.sock'", "", "state or control socket"),
        ("socket = 't.sock'", "", "state or control socket"),
        (
            "socket = 'pod/t.sock'",
            "hosts = [{ nqn = 'nqn.2020-01.test:h', tls_key = 'file:pod/file' }]",
            "pod/file",
        ),
        ("socket = 'pod/file'", "", "is not a socket"),
        (&long, "", "102 bytes"),
    ] {
        service.apply(&with_sockets(of_t, of_u)).refused(&["tenants.t.socket", words]);
    }
    assert_eq!(fs::read(service.path("pod/file")).unwrap(), b"kept");
}
