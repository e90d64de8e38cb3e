//! What outlives the services of one history.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_calls::{Key, Kind};
use forebay_doubles::archive::MemoryArchive;
use forebay_doubles::disk::{Disk, Faults};
use forebay_reactor::{Reactor, Simulation};
use forebay_volume::SessionId;

use super::contents::numbered;
use super::files::Names;
use crate::plan::Cipher;
use crate::random::Random;
use crate::trace::Trace;

pub const BLOCK: u64 = 4096;
pub const LATENCY: Duration = Duration::from_micros(100);
const DISK_BYTES: u64 = 16 << 20;

/// A value that has been offered to the store.
pub struct Offer {
    pub key: Key,
    pub size_bytes: u64,
    /// How many clearings had begun when its draft was there.
    pub clearings_before: Option<u64>,
}

pub struct World {
    pub reactor: Reactor,
    pub random: Random,
    pub trace: Trace,
    pub disk: Arc<Disk>,
    pub archive: MemoryArchive,
    pub cipher: Cipher,
    pub kind: Kind,
    pub blocks: Cell<u64>,
    /// Whether the disk may fail commands or lose writes.
    pub is_troubled: Cell<bool>,
    /// How often the writing service has started, and how many of those starts followed a power cut.
    pub starts: Cell<u64>,
    pub power_cuts: Cell<u64>,
    pub ended_sessions: RefCell<BTreeSet<SessionId>>,
    /// By stamp.
    pub offers: RefCell<BTreeMap<Key, Offer>>,
    /// How many clearings have begun, and the number of the last that has finished.
    pub clearings: Cell<u64>,
    pub cleared: Cell<u64>,
    /// Every set of names that a folder may ever have had.
    pub folders: RefCell<BTreeMap<String, BTreeSet<Names>>>,
    last_number: Cell<u64>,
}

impl World {
    pub fn new(simulation: &Simulation, random: Random, cipher: Cipher, kind: Kind, blocks: u64) -> Rc<Self> {
        let reactor = simulation.add_service(1).remove(0);
        let disk = Disk::new(random.seed(), DISK_BYTES);
        disk.tear_writes();
        disk.set_faults(Faults { latency: LATENCY, ..Faults::default() });
        let trace = Trace::new(&reactor);
        trace.log(format!("{kind:?} on {blocks} blocks of {cipher:?}"));
        Rc::new(Self {
            reactor,
            random,
            trace,
            disk,
            archive: MemoryArchive::default(),
            cipher,
            kind,
            blocks: blocks.into(),
            is_troubled: false.into(),
            starts: 0.into(),
            power_cuts: 0.into(),
            ended_sessions: RefCell::default(),
            offers: RefCell::default(),
            clearings: 0.into(),
            cleared: 0.into(),
            folders: RefCell::default(),
            last_number: 1000.into(),
        })
    }

    pub fn next_number(&self) -> u64 {
        self.last_number.replace(self.last_number.get() + 1)
    }

    pub fn new_stamp(&self) -> Key {
        numbered(self.next_number())
    }

    /// Sizes at and around the edges of blocks, and none.
    pub fn pick_size(&self) -> u64 {
        let whole = self.random.below(7) * BLOCK;
        whole + self.random.pick(&[0, 0, 1, 513, BLOCK - 1])
    }

    pub fn cut_power(&self) {
        self.disk.power_cut();
        self.archive.reboot();
        self.power_cuts.update(|count| count + 1);
    }
}

/// Prints the history if it fails.
pub struct Reporter(pub Rc<World>);

impl Drop for Reporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.trace.print();
        }
    }
}
