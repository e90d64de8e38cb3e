//! A target and an initiator on one reactor, joined by real sockets.

use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::Device;
use forebay_fabrics::*;
use forebay_net::Sockets;
use forebay_reactor::Reactor;
use forebay_volume::{Export, Tenant, Volume};

const NQN: &str = "nqn.2020-01.com.example:both";
/// The bytes from 0 up, as a key for AES-128-GCM.
pub const TLS_KEY: &str = "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";

/// Gives the target, and its namespace of 16 MiB in RAM as the initiator has it.
pub async fn connect(
    reactor: &Reactor,
    tls_key: Option<&str>,
    data_digest: bool,
) -> (Target, Arc<dyn Device>) {
    let tls = tls_key.map(|text| Arc::new(TlsKey::parse(text.as_bytes()).unwrap()));
    let credentials = Credentials { tls, ..Credentials::default() };
    let tenant = Tenant::new("t", Default::default());
    let volume = Volume::new("v", uuid::Uuid::max());
    volume.bring_online(Ram::new(16 << 20).unwrap());
    tenant.set_exports([(1, Export { volume, read_only: false })].into());
    let target = Target::new(reactor.peers().clone(), Arc::new(Sockets), TargetOptions::default());
    let hosts = vec![HostConfig { credentials: Some(credentials.clone()), ..NQN.into() }];
    target.set_subsystems(vec![SubsystemConfig { nqn: NQN.into(), tenant, hosts }]).await;
    target.set_listeners(vec!["nvme+tcp://127.0.0.1:0".parse::<Endpoint>().unwrap().into()]).await;

    let endpoint = target.report().listeners[0].bound.as_ref().unwrap()[0].into();
    let options = InitiatorOptions {
        keep_alive: Duration::from_secs(600),
        data_digest: Some(data_digest),
        ..Default::default()
    };
    let initiator = Initiator::new(reactor.peers().clone(), Arc::new(Sockets), NQN);
    let remote =
        initiator.open(&[PathAddress { endpoint, nqn: NQN.into(), nsid: 1 }], options, credentials).await;
    (target, remote.unwrap().device())
}
