//! What the tests set up: storage nodes and hosts on one simulated network.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Device, IoBuf, IoError};
use forebay_doubles::net::SimNetwork;
use forebay_fabrics::{
    ConnectError, Endpoint, Initiator, InitiatorOptions, ListenerConfig, PathAddress, SubsystemConfig,
    Target, TargetOptions,
};
use forebay_qos::Limits;
use forebay_reactor::{Instant, Reactor, Simulation};
use forebay_volume::{Export, Tenant, Volume};
use tokio::sync::oneshot;
use uuid::Uuid;

pub const NQN: &str = "nqn.2026-12.io.forebay:train";
pub const HOST: &str = "nqn.2020-01.com.example:host";
pub const SIZE: u64 = 64 << 20;
pub const BLOCK: usize = 4096;

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn address(index: u8) -> SocketAddr {
    ([10, 0, 0, index], 4420).into()
}

pub fn path(index: u8) -> PathAddress {
    PathAddress { endpoint: address(index).into(), nqn: NQN.into(), nsid: 1 }
}

pub fn listeners(indexes: &[u8]) -> Vec<ListenerConfig> {
    indexes.iter().map(|index| Endpoint::from(address(*index)).into()).collect()
}

pub fn ram() -> Arc<dyn Device> {
    Ram::new(SIZE).unwrap()
}

pub fn export(uuid: u128, device: Arc<dyn Device>) -> Export {
    let volume = Volume::new(format!("volume-{uuid}"), Uuid::from_u128(uuid));
    volume.bring_online(device);
    Export { volume, read_only: false }
}

/// A tenant with `device` as namespace 1.
pub fn tenant(device: Arc<dyn Device>) -> Arc<Tenant> {
    let tenant = Tenant::new("train", Limits::default());
    tenant.set_exports([(1, export(1, device))].into());
    tenant
}

pub fn subsystem(nqn: &str, tenant: &Arc<Tenant>, hosts: &[&str]) -> SubsystemConfig {
    SubsystemConfig {
        nqn: nqn.into(),
        tenant: tenant.clone(),
        hosts: hosts.iter().map(|host| (*host).into()).collect(),
    }
}

/// Bytes that differ for each `stamp` and from block to block.
pub fn pattern(stamp: u64, len: usize) -> IoBuf {
    let mut buf = IoBuf::new(len);
    for (index, sector) in buf.chunks_mut(512).enumerate() {
        sector.fill((stamp as usize * 31 + index * 7) as u8);
        sector[..8].copy_from_slice(&(stamp << 16 | index as u64).to_le_bytes());
    }
    buf
}

pub fn states(device: &Arc<dyn Device>) -> Vec<String> {
    device.report().paths.into_iter().map(|path| path.state).collect()
}

pub fn counter(device: &Arc<dyn Device>, name: &str) -> u64 {
    device.report().counters.iter().find(|counter| counter.0 == name).unwrap().1
}

/// Work that goes on while the test does.
pub struct Task<T>(oneshot::Receiver<T>);

impl<T: 'static> Task<T> {
    pub fn start(reactor: &Reactor, work: impl Future<Output = T> + 'static) -> Self {
        let (done, result) = oneshot::channel();
        reactor.spawn(async move { drop(done.send(work.await)) });
        Self(result)
    }

    pub fn is_finished(&self) -> bool {
        !self.0.is_empty()
    }
}

pub struct Node {
    pub reactors: Vec<Reactor>,
    pub target: Arc<Target>,
    pub tenant: Arc<Tenant>,
}

pub struct World {
    pub seed: u64,
    pub net: SimNetwork,
    /// The host's reactors.
    pub reactors: Vec<Reactor>,
    nodes: std::cell::Cell<u64>,
    pub sim: Simulation,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self::with_reactors(seed, 2)
    }

    pub fn with_reactors(seed: u64, count: usize) -> Self {
        println!("seed {seed}");
        let sim = Simulation::new(seed);
        Self { seed, net: SimNetwork::new(seed), reactors: sim.add_service(count), nodes: 0.into(), sim }
    }

    pub fn run<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> T {
        self.sim.block_on(&self.reactors[0], task)
    }

    pub fn start<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Task<T> {
        Task::start(&self.reactors[0], work)
    }

    pub fn finish<T: 'static>(&self, task: Task<T>) -> T {
        self.run(task.0).unwrap()
    }

    pub fn now(&self) -> Instant {
        self.reactors[0].now()
    }

    /// A storage node that serves `device` to [`HOST`] on the given addresses.
    pub fn node(&self, device: Arc<dyn Device>, addresses: &[u8]) -> Node {
        self.node_with(tenant(device), addresses, TargetOptions::default())
    }

    pub fn node_with(&self, tenant: Arc<Tenant>, addresses: &[u8], options: TargetOptions) -> Node {
        let reactors = self.sim.add_service(2);
        self.nodes.set(self.nodes.get() + 1);
        let options = TargetOptions { token: (self.seed * 100 + self.nodes.get()) * 7919, ..options };
        let target = Arc::new(Target::new(reactors[0].peers().clone(), Arc::new(self.net.clone()), options));
        let node = Node { reactors, target, tenant };
        self.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST])]);
        self.set_listeners(&node, listeners(addresses));
        node
    }

    pub fn set_subsystems(&self, node: &Node, subsystems: Vec<SubsystemConfig>) {
        let target = node.target.clone();
        self.run(async move { target.set_subsystems(subsystems).await });
    }

    pub fn set_listeners(&self, node: &Node, listeners: Vec<ListenerConfig>) {
        let target = node.target.clone();
        self.run(async move { target.set_listeners(listeners).await });
    }

    pub fn initiator(&self, host: &str) -> Initiator {
        Initiator::new(self.reactors[0].peers().clone(), Arc::new(self.net.clone()), host)
    }

    pub fn connect_as(
        &self,
        host: &str,
        paths: Vec<PathAddress>,
        options: InitiatorOptions,
    ) -> Result<Arc<dyn Device>, ConnectError> {
        let initiator = self.initiator(host);
        self.run(async move { initiator.connect(&paths, options).await })
    }

    pub fn connect(&self, addresses: &[u8], options: InitiatorOptions) -> Arc<dyn Device> {
        self.connect_as(HOST, addresses.iter().copied().map(path).collect(), options).unwrap()
    }

    pub fn write(&self, device: &Arc<dyn Device>, offset: u64, mut data: IoBuf) -> Result<(), IoError> {
        let channel = device.clone().channel(&self.reactors[0]);
        self.run(async move { channel.write(offset, &mut data, false).await })
    }

    /// Reads on the last reactor, where [`Self::write`] uses the first.
    pub fn read(&self, device: &Arc<dyn Device>, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let reactor = self.reactors.last().unwrap();
        let channel = device.clone().channel(reactor);
        let mut data = IoBuf::new(len);
        self.sim
            .block_on(reactor, async move { channel.read(offset, &mut data).await.map(|()| data.to_vec()) })
    }

    pub fn flush(&self, device: &Arc<dyn Device>) -> Result<(), IoError> {
        let channel = device.clone().channel(&self.reactors[0]);
        self.run(async move { channel.flush().await })
    }
}

pub fn assert_holds_nothing(target: &Target) {
    let report = target.report();
    assert!(
        report.listeners.is_empty() && report.controllers.is_empty() && report.connections == 0,
        "{report:?}"
    );
}
