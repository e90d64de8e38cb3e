//! One seeded history of a volume: several lives of a service under load and faults, each ending in a
//! crash or a close, with a read-only service beside it throughout. Some start from format 1, some are on a
//! disk that tears blocks, and some rotate the key.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, IoError};
use forebay_cipher::{CipherError, Gcm, GcmOptions, Scrubbed};
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::model::Model;
use forebay_reactor::{Reactor, Simulation};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::commands::{HOT_SPOTS, PATCHED, SECTORS};
use super::sabotage::{Barrier, Sabotaged};
use crate::decryptor::{data_offset, has_data, make_format_1, slots};
use crate::rig::{UUID, key, key_bytes, reader, reencrypt, writer};

pub const LATENCY: Duration = Duration::from_micros(100);
const VOLUME_BYTES: u64 = 4300 * 4096;

pub struct World {
    pub disk: Arc<Disk>,
    missing: Option<Barrier>,
    random: RefCell<SmallRng>,
    pub model: RefCell<Model>,
    pub last_version: Cell<u32>,
    pub patching: tokio::sync::Mutex<()>,
    rotates: bool,
    /// The key that the service has recorded.
    pub key_byte: Cell<u8>,
    /// Whether the disk is failing commands, so that ours may fail too.
    faulty: Cell<bool>,
    violation: RefCell<Option<String>>,
}

impl World {
    pub fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().random_range(0..limit)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    pub fn violate(&self, what: String) {
        self.violation.borrow_mut().get_or_insert(what);
    }

    pub fn succeeded(&self, what: &str, result: Result<(), impl Into<CipherError>>) -> bool {
        let Err(error) = result.map_err(Into::into) else { return true };
        let injected =
            matches!(error, CipherError::Io(IoError::Os(_) | IoError::Unreachable | IoError::LostWrites));
        if !(injected && self.faulty.get()) {
            self.violate(format!("{what} failed: {error}"));
        }
        false
    }

    fn set_faults(&self, faulty: bool) {
        let chance = || if faulty { self.pick(&[0.0, 0.02, 0.15]) } else { 0.0 };
        self.faulty.set(faulty);
        self.disk.set_faults(Faults {
            latency: LATENCY,
            read_error: chance() / 4.0,
            write_error: chance(),
            flush_error: chance(),
            cache_loss: chance() / 4.0,
            ..Faults::default()
        });
    }

    async fn open(&self, reactor: &Reactor, is_idle: bool) -> Option<Arc<Gcm>> {
        let device: Arc<dyn Device> = match self.missing {
            Some(missing) => {
                Arc::new(Sabotaged { disk: self.disk.clone(), missing, has_flushed: false.into(), is_idle })
            }
            None => self.disk.clone(),
        };
        let cache_bytes = self.pick(&[4096, 8192, 1 << 20]);
        let options =
            GcmOptions { cache_bytes, replay_bytes: self.pick(&[4096, 65536, 1 << 25]), ..writer("a") };
        self.open_as(reactor, device, options).await
    }

    async fn open_as(
        &self,
        reactor: &Reactor,
        device: Arc<dyn Device>,
        options: GcmOptions,
    ) -> Option<Arc<Gcm>> {
        let opened = Gcm::open(reactor, device, &key(self.key_byte.get()), &options).await;
        self.succeeded("opening", opened.as_ref().map(drop).map_err(Clone::clone));
        opened.ok()
    }

    /// Perhaps rotates the key, and goes on with any re-encryption.
    async fn look_after(&self, volume: &Arc<Gcm>, reactor: &Reactor) {
        if self.rotates && self.below(2) == 0 {
            reactor.sleep(LATENCY * self.below(20) as u32).await;
            let next = self.key_byte.get() + 1;
            if self.succeeded("adding a key", volume.add_key(reactor, &key(next)).await) {
                self.key_byte.set(next);
                self.succeeded("switching keys", volume.switch_key(reactor, &key(next)).await);
            }
        }
        for _ in 0..3 {
            self.succeeded("re-encrypting", reencrypt(volume, reactor).await);
        }
    }

    async fn scrub(&self, volume: &Arc<Gcm>, reactor: &Reactor) {
        let start = self.model.borrow_mut().tick();
        let mut found = Scrubbed::default();
        self.succeeded(
            "a scrub",
            volume.scrub_step(reactor, &mut found, async |len_bytes| ((), len_bytes)).await.map(drop),
        );
        let mut damaged = found.damaged.iter().flat_map(|bytes| bytes.start / 4096..bytes.end / 4096);
        if !self.faulty.get() && damaged.any(|block| !self.may_be_unreadable(block, start, true)) {
            self.violate(format!("a scrub found {found:?}"));
        }
    }

    /// Opens the volume, loads it from every reactor, and perhaps closes it.
    async fn live(self: Rc<Self>, reactors: Vec<Reactor>) {
        let workers = if self.rotates && self.below(4) == 0 { 0 } else { 1 + self.below(5) };
        let Some(volume) = self.open(&reactors[0], workers == 0).await else { return };
        let flush_weight = self.pick(&[0, 1, 5]);
        let (running, mut finished) = tokio::sync::mpsc::channel::<()>(1);
        for reactor in reactors.iter().cycle().take(workers as usize) {
            let world = self.clone();
            let volume = volume.clone();
            let running = running.clone();
            spawn(reactor, async move |reactor| {
                world.work(reactor, &*volume.channel(reactor), flush_weight).await;
                drop(running);
            });
        }
        drop(running);
        if self.below(60) == 0 {
            self.scrub(&volume, &reactors[0]).await;
        }
        self.look_after(&volume, &reactors[0]).await;
        finished.recv().await;
        let start = self.model.borrow_mut().tick();
        if self.below(3) == 0 && self.succeeded("closing", volume.close(&reactors[0]).await) {
            self.model.borrow_mut().flushed(start);
        }
    }

    /// A marker beside flushed data would turn damage to that data into zeros.
    fn check_markers(&self) {
        let now = self.model.borrow_mut().tick();
        let model = self.model.borrow();
        for block in model.written_blocks().into_iter().filter(|block| !SECTORS.contains(block)) {
            if !model.permits(block, 0, now, false) && !slots(&self.disk, block).iter().all(has_data) {
                self.violate(format!("block {block} has been flushed but still has a marker"));
            }
        }
    }
}

/// Starts a task on another reactor of the simulation, which all share this thread.
fn spawn(reactor: &Reactor, task: impl AsyncFnOnce(&Reactor) + 'static) {
    let own = reactor.clone();
    reactor.spawn(async move { task(&own).await });
}

/// Returns the first thing that went wrong, if any did.
pub fn run(seed: u64, missing: Option<Barrier>) -> Option<String> {
    let simulation = Simulation::new(seed);
    let world = Rc::new(World {
        disk: Disk::with_noise(seed, Gcm::backend_bytes(VOLUME_BYTES).unwrap()),
        missing,
        random: SmallRng::seed_from_u64(!seed).into(),
        model: RefCell::default(),
        last_version: Cell::new(0),
        patching: Default::default(),
        rotates: seed.is_multiple_of(5),
        key_byte: Cell::new(1),
        faulty: Cell::new(false),
        violation: RefCell::default(),
    });
    if world.below(4) > 0 {
        world.disk.tear_writes();
    }
    let outside = simulation.add_service(1).remove(0);
    let reactor = outside.clone();
    let disk = world.disk.clone() as Arc<dyn Device>;
    simulation
        .block_on(&outside, async move { Gcm::format(&reactor, &disk, &key(1), UUID, None).await })
        .unwrap();
    if world.below(3) == 0 {
        make_format_1(&world.disk, &key_bytes(1), "");
    }
    let mut follower: Option<Arc<Gcm>> = None;
    let mut follow = || {
        if follower.as_ref().is_none_or(|follower| follower.must_reopen()) {
            world.set_faults(false);
            let reactor = outside.clone();
            let shared = world.clone();
            let opening = async move { shared.open_as(&reactor, shared.disk.clone(), reader()).await };
            follower = simulation.block_on(&outside, opening);
        }
        follower.clone()
    };

    for _ in 0..2 + world.below(4) {
        let Some(follower) = follow() else { return world.violation.take() };
        world.set_faults(world.below(2) == 0);
        let reactors = simulation.add_service(1 + world.below(3) as usize);
        reactors[0].spawn(world.clone().live(reactors.clone()));
        let (reading, done) = tokio::sync::oneshot::channel();
        let shared = world.clone();
        spawn(&outside, async move |reactor| {
            let channel = follower.clone().channel(reactor);
            for _ in 0..shared.below(8) {
                reactor.sleep(LATENCY * shared.below(10) as u32).await;
                shared.read(&*channel, shared.pick_blocks(), Some(&follower)).await;
            }
            reading.send(()).unwrap();
        });
        // The shortest lives end during recovery, and the longest once all is quiet.
        let life = world.below(world.pick(&[1_500, 5_000, 5_000, 10_000, 20_000, 3_000_000]));
        simulation.run_for(Duration::from_micros(life));
        simulation.crash(&reactors[0]);
        if world.below(3) > 0 {
            world.disk.power_cut();
        }
        world.model.borrow_mut().crash();
        world.check_markers();
        simulation.block_on(&outside, done).unwrap();
    }

    let Some(follower) = follow() else { return world.violation.take() };
    world.set_faults(false);
    let reactor = outside.clone();
    let shared = world.clone();
    simulation.block_on(&outside, async move {
        let Some(volume) = shared.open(&reactor, false).await else { return };
        // Whatever is still under a retired key fails after this.
        shared.succeeded("re-encrypting", reencrypt(&volume, &reactor).await);
        let channel = volume.channel(&reactor);
        let followed = follower.clone().channel(&reactor);
        // One by one where that keeps a torn block from hiding its neighbours.
        let runs = |first| match (first..first + 11).any(|block| shared.disk.has_torn(data_offset(block))) {
            true => (first..first + 11).map(|block| (block, 1)).collect(),
            false => vec![(first, 11)],
        };
        for blocks in HOT_SPOTS.into_iter().flat_map(runs).chain([(PATCHED, 1)]) {
            shared.read(&*channel, blocks, None).await;
            shared.read(&*followed, blocks, Some(&follower)).await;
        }
    });
    world.violation.take()
}
