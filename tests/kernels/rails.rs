//! Choosing among a machine's RDMA devices. Only the verbs double can stand for such a machine.

use std::net::SocketAddr;

use forebay_gpu_client::{Client, Error, Lanes, Link, Options};

use crate::fabric::{self, Fabric, Port};
use crate::harness::{Service, document};
use crate::rig::Build;

fn service_at(address: std::net::IpAddr) -> Service {
    let mut service = Service::new();
    service.start_with(&["--rdma-link", &SocketAddr::new(address, 0).to_string()]);
    service.apply(&document(&[("data", "backend = 'ram:'; size = '1MiB'; cipher = 'none'")])).ok();
    service
}

/// Attaches over RDMA, and reads more than one packet holds.
fn read_through(service: &Service, options: Options) -> Result<String, Error> {
    let options = options.lanes(Lanes::Cpu).link(Link::Rdma);
    let client = Client::attach(service.socket().to_str().unwrap(), "t", options)?;
    client.read(&client.volume("data")?, 0, &mut client.alloc(64 << 10)?, ..)?;
    Ok(client.link_name())
}

pub fn among_eight_rails_the_one_that_reaches_the_service_is_taken(_: Build) {
    let Some((address, _rails)) = Fabric::find().and_then(|fabric| fabric.rails()) else {
        return fabric::skip("choosing among eight rails, outside the verbs double");
    };
    let service = service_at(address);
    assert_eq!(read_through(&service, Options::default()).unwrap(), "RDMA on double7");
    assert!(!std::fs::read_to_string(service.path("state/audit.log")).unwrap().contains("token"));
}

pub fn a_mismatch_of_mtus_works_or_is_refused_by_name(_: Build) {
    let Some(fabric @ Fabric::Double(_)) = Fabric::find() else {
        return fabric::skip("a mismatch of MTUs, outside the verbs double");
    };
    let service = service_at(fabric.address(Port::Near));
    let far = || Options::default().nic(&fabric.device(Port::Far));
    let smaller = fabric.set_mtu(Port::Far, 1024);
    read_through(&service, far()).unwrap();
    drop(smaller);
    let _smaller = fabric.set_mtu(Port::Near, 1024);
    let refusal = read_through(&service, far()).unwrap_err().to_string();
    assert!(
        refusal.contains("through double1, the RoCE MTU is 4096 here and 1024 at the service"),
        "{refusal}"
    );
}
