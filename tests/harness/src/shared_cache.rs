//! A storage node with a cache, and services that share it.

use std::fs;

use crate::host::{HOST_NQN, path};
use crate::service::{Service, volume};

/// Its cache is the volume `kv`, on a back end that `fields` describe. It has two listeners.
pub fn node(fields: &str) -> Service {
    let listeners = "listeners = ['nvme+tcp://127.0.0.1:0', 'nvme+tcp://127.0.0.2:0']";
    let cache = volume("kv", &format!("kind = 'cache'; cipher = 'none'; {fields}"));
    Service::with(&format!("{listeners}\n[tenants.t]\nhosts = ['{HOST_NQN}']\n{cache}"))
}

/// The fields of a volume that shares the node's cache, and soon notices when that comes and goes.
pub fn fields(node: &Service) -> String {
    let fabric = "{ keep_alive = '2s', reconnect_delay = '50ms' }";
    format!("kind = 'cache'; backend = '{}'; key = 'file:k.key'; fabric = {fabric}", path(node, 0, "t", 1))
}

/// A running service with no volumes, which has the same key as the node's other sharers.
pub fn host(node: &Service) -> Service {
    let mut service = Service::new();
    fs::copy(node.path("k.key"), service.path("k.key")).unwrap();
    service.start_with(&["--host-nqn", HOST_NQN]);
    service
}

/// One that has the node's cache as the volume `data`.
pub fn sharer(node: &Service) -> Service {
    let service = host(node);
    service.apply(&format!("[tenants.t]\n{}", volume("data", &fields(node)))).ok();
    service
}
