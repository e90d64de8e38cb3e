//! What holds the volumes' bytes: the service's own disk and memory, and a storage node with two paths.
//! Volumes are neighbouring slices of them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::{Ram, Slice};
use forebay_block::Device;
use forebay_cipher::Gcm;
use forebay_doubles::archive::MemoryArchive;
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::net::SimNetwork;
use forebay_fabrics::{
    AnaState, Endpoint, ListenerConfig, PathAddress, SubsystemConfig, Target, TargetOptions,
};
use forebay_qos::Limits;
use forebay_reactor::{Reactor, Simulation};
use forebay_volume::{Cache, Export, Tenant, Volume};
use uuid::Uuid;

use crate::plan::{BackEnd, HONEST_VOLUMES, NODE, RIVALS_PATH, ROGUE_VOLUME, nsid};
use crate::random::Random;
use crate::stamps::BLOCK;

pub const SERVICE_ID: Uuid = Uuid::nil();
pub const SERVICE_NQN: &str = "nqn.2020-01.com.example:service";
const NODE_NQN: &str = "nqn.2020-01.com.example:node";
const EXTENT_BYTES: u64 = 3 << 20;
const TOTAL_BYTES: u64 = EXTENT_BYTES * (ROGUE_VOLUME as u64 + 1);

pub fn sound() -> Faults {
    Faults { latency: Duration::from_micros(200), ..Faults::default() }
}

pub struct Storage {
    pub local: Arc<Disk>,
    pub remote: Arc<Disk>,
    pub node_archive: MemoryArchive,
    /// The back ends on which the name of each honest volume's place leads to its neighbour's.
    pub swapped: Cell<&'static [BackEnd]>,
    ram: Arc<Ram>,
    node: RefCell<Option<(Reactor, Arc<Target>)>>,
}

impl Storage {
    pub fn new(random: &Random) -> Self {
        let [local, remote] = [(); 2].map(|()| Disk::new(random.seed(), TOTAL_BYTES));
        for disk in [&local, &remote] {
            if !random.one_in(4) {
                disk.tear_writes();
            }
        }
        Self {
            local,
            remote,
            node_archive: MemoryArchive::default(),
            swapped: Cell::new(&[]),
            ram: Ram::new(TOTAL_BYTES).unwrap(),
            node: None.into(),
        }
    }

    /// Which place the name of a volume's own leads to.
    pub fn resolve(&self, volume: usize, back_end: BackEnd) -> usize {
        let is_swapped = self.swapped.get().contains(&back_end) && volume < HONEST_VOLUMES;
        volume ^ usize::from(is_swapped)
    }

    /// A volume's place, with no network in between.
    pub fn extent(&self, volume: usize, back_end: BackEnd) -> Arc<dyn Device> {
        let whole: Arc<dyn Device> = match back_end {
            BackEnd::Remote => self.remote.clone(),
            BackEnd::Disk => self.local.clone(),
            BackEnd::Ram => self.ram.clone(),
        };
        Slice::new(whole, volume as u64 * EXTENT_BYTES, Some(EXTENT_BYTES)).unwrap()
    }

    /// The disk under a GCM volume, and where its first block of data lies on that.
    pub fn data_of_gcm(&self, volume: usize, back_end: BackEnd) -> Option<(Arc<Disk>, u64)> {
        let disk = match back_end {
            BackEnd::Remote => &self.remote,
            BackEnd::Disk => &self.local,
            BackEnd::Ram => return None,
        };
        Some((disk.clone(), volume as u64 * EXTENT_BYTES + Gcm::backend_bytes(BLOCK).unwrap() - BLOCK))
    }

    pub fn paths(volume: usize) -> [PathAddress; 2] {
        NODE.map(|address| PathAddress { endpoint: address.into(), nqn: NODE_NQN.into(), nsid: nsid(volume) })
    }

    /// Starts the node, unless it runs.
    pub fn start_node(&self, simulation: &Simulation, net: &SimNetwork, random: &Random) {
        if self.node.borrow().is_some() {
            return;
        }
        let reactors = simulation.add_service(2);
        let export = |index| {
            let place = self.resolve(index, BackEnd::Remote);
            let volume = Volume::new("extent", Uuid::from_u128(100 + place as u128));
            let export = Export { volume: volume.clone(), read_only: false };
            let device = self.extent(place, BackEnd::Remote);
            let archive = self.node_archive.shared();
            volume.set_opening(true);
            reactors[0].spawn(async move {
                volume.open_record(&archive, &*device, Arc::new(|| Cache::Local)).await.unwrap();
                volume.bring_online(device);
            });
            (nsid(index), export)
        };
        let tenant = Tenant::new("service", Limits::default());
        tenant.set_exports((0..=ROGUE_VOLUME).map(export).collect());
        let options = TargetOptions { token: random.seed(), ..TargetOptions::default() };
        let target = Arc::new(Target::new(reactors[0].peers().clone(), Arc::new(net.clone()), options));
        self.node.replace(Some((reactors[0].clone(), target.clone())));
        let subsystem = SubsystemConfig { nqn: NODE_NQN.into(), tenant, hosts: vec![SERVICE_NQN.into()] };
        reactors[0].spawn(async move { target.set_subsystems(vec![subsystem]).await });
        self.set_ana_states([AnaState::OPTIMIZED; 2]);
    }

    pub fn crash_node(&self, simulation: &Simulation) {
        if let Some((reactor, _target)) = self.node.take() {
            simulation.crash(&reactor);
        }
    }

    pub fn set_ana_states(&self, states: [AnaState; 2]) {
        let Some((reactor, target)) = self.node.borrow().clone() else { return };
        let listener = |(address, ana_state)| ListenerConfig { endpoint: Endpoint::from(address), ana_state };
        let listeners =
            NODE.into_iter().zip(states).chain([(RIVALS_PATH, AnaState::OPTIMIZED)]).map(listener).collect();
        reactor.spawn(async move { target.set_listeners(listeners).await });
    }
}
