//! What all tasks of one history share, and what outlives the service.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use forebay_cipher::Key;
use forebay_doubles::archive::MemoryArchive;
use forebay_doubles::net::SimNetwork;
use forebay_reactor::Reactor;
use forebay_stack::Identity;

use crate::oracle::Oracle;
use crate::plan::{HONEST, Plan};
use crate::random::Random;
use crate::storage::Storage;
use crate::trace::Trace;

pub struct World {
    /// The clients' reactor, which never crashes.
    pub reactor: Reactor,
    pub random: Random,
    pub trace: Trace,
    pub net: SimNetwork,
    pub storage: Storage,
    /// The records in the service's state folder.
    pub archive: MemoryArchive,
    /// What the service's saved state says that each volume holds.
    pub identities: RefCell<HashMap<usize, Identity>>,
    pub plan: RefCell<Plan>,
    pub oracle: RefCell<Oracle>,
    /// For each tenant, rises with each event that may cost its host a connection.
    pub upsets: [Cell<u64>; HONEST],
    processes: Cell<u32>,
}

impl World {
    pub fn new(seed: u64, reactor: Reactor) -> Self {
        let random = Random::new(seed);
        let plan = Plan::new(seed);
        let storage = Storage::new(&random);
        let net = SimNetwork::new(random.seed());
        let oracle = Oracle::new(&plan, &storage).into();
        let trace = Trace::new(&reactor);
        Self {
            reactor,
            random,
            trace,
            net,
            storage,
            archive: MemoryArchive::default(),
            identities: RefCell::default(),
            plan: plan.into(),
            oracle,
            upsets: Default::default(),
            processes: Cell::new(0),
        }
    }

    /// A number that no earlier process of a service has had.
    pub fn next_nonce(&self) -> u32 {
        self.processes.update(|count| count + 1);
        self.processes.get()
    }

    pub fn upset(&self, tenants: impl IntoIterator<Item = usize>) {
        tenants.into_iter().for_each(|tenant| self.upsets[tenant].update(|count| count + 1));
    }
}

/// The key that a volume starts with.
pub fn key(volume: usize) -> Key {
    rotated_key(volume, 0)
}

pub fn rotated_key(volume: usize, rotations: usize) -> Key {
    Key::parse(&std::array::from_fn::<u8, 64, _>(|at| (128 + at + volume + 8 * rotations) as u8)).unwrap()
}
