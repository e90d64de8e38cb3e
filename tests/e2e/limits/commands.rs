//! The limits on the commands' flags.

use crate::harness::{Outcome, Service, document};

fn run(service: &Service, line: &str) -> Outcome {
    service.run(&line.split(' ').collect::<Vec<_>>())
}

#[test]
fn a_flag_past_its_limit_is_refused_with_that_limit() {
    let folder = Service::new();
    // No service listens, so a value that passes gets as far as finding that out.
    for (command, within, beyond, words) in [
        (
            "bench v --io-size",
            &["512", "1MiB"][..],
            &["0", "513", "1049088"][..],
            "multiple of 512 up to 1MiB",
        ),
        ("bench v --time", &["1ms", "1h"], &["999us", "3601s"], "from 1ms to an hour"),
        ("scrub v --rate", &["1MB/s"], &["999999"], "at least 1MB/s"),
        ("top --interval", &["100ms", "60s"], &["99ms", "60001ms"], "from 100ms to 1min"),
        (
            "accept --dataset=a --checkpoint=b --kv=c --size",
            &["1KiB", "1TiB"],
            &["1023", "1025GiB"],
            "1KiB to 1TiB",
        ),
        ("accept --dataset=a --checkpoint=b --kv=c --bursts", &["1", "100"], &["0", "101"], "1..=100"),
    ] {
        for (values, words) in [(within, "no service is listening"), (beyond, words)] {
            values.iter().for_each(|value| run(&folder, &format!("{command} {value}")).refused(&[words]));
        }
    }
    let hosts = |count| (0..count).map(|at| format!(" --host=h{at}")).collect::<String>();
    for (line, words) in [
        ("serve --state-dir=new --cores=1024", "from 0 to 1023"),
        ("serve --state-dir=new --idle-poll=1001ms", "the limit is 1s"),
        ("bench --loopback=ram --size=1025GiB", "to 1TiB"),
        ("bench --loopback=ram --cores=1025", "cores here, not 1025"),
        ("cert new new --days=0", "1..=3650"),
        ("cert new new --days=3651", "1..=3650"),
        (&format!("cert new new{}", hosts(101)), "at most 100"),
    ] {
        run(&folder, line).refused(&[words]);
    }
    assert!(!folder.path("new").exists());
    run(&folder, &format!("cert new new --days=3650{}", hosts(100))).ok();
}

#[test]
fn bench_refuses_too_many_threads_before_it_writes() {
    let service = Service::with(&document(&[(
        "v",
        "backend = 'ram:'; size = '64KiB'; cipher = 'none'; scratch = true",
    )]));
    for threads in ["0", "65", "1,65"] {
        run(&service, &format!("bench v --cpu --time=1ms --threads={threads}")).refused(&["1 to 64 threads"]);
    }
    assert_eq!(service.volume("v")["counters"]["writes"], 0);
    run(&service, "bench v --cpu --time=100ms --threads=64").ok();
}

#[test]
fn a_control_sockets_path_leaves_room_for_the_socket_beside_it() {
    let mut service = Service::new();
    service.write("start.toml", "[tenants.t]");
    let flag = |len: usize, end: &str| format!("--control=unix:{end:s>len$}");
    for (len, end, words) in [(108, ".sock", "107 bytes"), (103, "", "102 bytes")] {
        run(&service, &format!("serve --state-dir=state --apply=start.toml {}", flag(len, end)))
            .refused(&[words]);
    }
    assert!(!service.path("state").exists());
    let longest = [flag(107, ".sock"), flag(102, ".other")];
    service.start_with(&[&longest[0], &longest[1], "--control=unix:state/control.sock"]);
    longest.iter().for_each(|flag| _ = service.run(&["status", flag]).ok());
}

#[test]
fn a_file_of_certificates_has_at_most_a_mebibyte() {
    let mut service = Service::new();
    run(&service, "cert new tls").ok();
    let flags = ["--tls-cert=tls/service.pem", "--tls-key=tls/service.key", "--tls-ca=padded.pem"];
    let authority = std::fs::read_to_string(service.path("tls/ca.pem")).unwrap();
    let padded = |len: usize| "#".repeat(len - authority.len() - 1) + "\n" + &authority;
    service.write("padded.pem", padded((1 << 20) + 1));
    run(&service, &format!("serve --state-dir=state {}", flags.join(" ")))
        .refused(&["padded.pem", "at most 1 MiB"]);
    service.write("padded.pem", padded(1 << 20));
    service.start_with(&flags);
}
