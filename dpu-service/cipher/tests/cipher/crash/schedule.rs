//! One seeded history of a volume: several lives of a service under load and faults, each ending in a
//! crash or a close, with a read-only service beside it throughout.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Channel, Device, IoBuf, IoError};
use forebay_cipher::{CipherError, Gcm, GcmOptions, Role, Scrubbed};
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::model::Model;
use forebay_reactor::{Reactor, Simulation};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::sabotage::{Barrier, Sabotaged};
use crate::decryptor::{has_data, slots};
use crate::rig::{UUID, blocks, key, versions, writer};

const LATENCY: Duration = Duration::from_micros(100);
/// Commands start just after these blocks, so that they collide, and straddle pages and regions.
const HOT_SPOTS: [u64; 4] = [0, 60, 2044, 4200];
const VOLUME_BYTES: u64 = 4300 * 4096;

struct World {
    disk: Arc<Disk>,
    missing: Option<Barrier>,
    random: RefCell<SmallRng>,
    model: RefCell<Model>,
    last_version: Cell<u32>,
    /// Whether the disk is failing commands, so that ours may fail too.
    faulty: Cell<bool>,
    violation: RefCell<Option<String>>,
}

impl World {
    fn below(&self, limit: u64) -> u64 {
        self.random.borrow_mut().random_range(0..limit)
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn pick_blocks(&self) -> (u64, usize) {
        (self.pick(&HOT_SPOTS) + self.below(6), self.pick(&[1, 1, 1, 2, 3, 5]))
    }

    fn violate(&self, what: String) {
        self.violation.borrow_mut().get_or_insert(what);
    }

    fn succeeded(&self, what: &str, result: Result<(), impl Into<CipherError>>) -> bool {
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

    async fn read(&self, channel: &dyn Channel, (first, count): (u64, usize), by_the_writer: bool) {
        let (start, mut buf) = (self.model.borrow_mut().tick(), IoBuf::new(count * 4096));
        if !self.succeeded(&format!("a read at block {first}"), channel.read(first * 4096, &mut buf).await) {
            return;
        }
        let Some(versions) = versions(first, &buf) else {
            return self.violate(format!("garbage at {first}"));
        };
        for (version, block) in versions.into_iter().zip(first..) {
            if !self.model.borrow().permits(block, version, start, by_the_writer) {
                self.violate(format!("block {block} read as version {version} (writer: {by_the_writer})"));
            }
        }
    }

    async fn change(&self, channel: &dyn Channel, trim: bool) {
        let (first, count) = self.pick_blocks();
        let fua = !trim && self.below(5) == 0;
        let version = if trim { 0 } else { self.last_version.replace(self.last_version.get() + 1) + 1 };
        let id = self.model.borrow_mut().start_write(first..first + count as u64, version);
        let result = match trim {
            true => channel.discard(first * 4096, count as u64 * 4096).await,
            false => channel.write(first * 4096, &mut blocks(first, count, version), fua).await,
        };
        self.model.borrow_mut().end_write(id, self.succeeded("a write", result), fua);
    }

    async fn work(&self, reactor: &Reactor, channel: &dyn Channel, flush_weight: u64) {
        for _ in 0..self.below(14) {
            match self.below(20 + flush_weight) {
                0..10 => self.change(channel, false).await,
                10..12 => self.change(channel, true).await,
                12..18 => self.read(channel, self.pick_blocks(), true).await,
                // A reader that gives up.
                18 => drop(reactor.timeout(LATENCY, self.read(channel, self.pick_blocks(), true)).await),
                19 => reactor.sleep(self.pick(&[LATENCY, LATENCY, Duration::from_millis(1100)])).await,
                _ => {
                    let start = self.model.borrow_mut().tick();
                    if self.succeeded("a flush", channel.flush().await) {
                        self.model.borrow_mut().flushed(start);
                    }
                }
            }
        }
    }

    async fn open(&self, reactor: &Reactor) -> Option<Arc<Gcm>> {
        let device: Arc<dyn Device> = match self.missing {
            Some(missing) => {
                Arc::new(Sabotaged { disk: self.disk.clone(), missing, has_flushed: false.into() })
            }
            None => self.disk.clone(),
        };
        let cache_bytes = self.pick(&[4096, 8192, 1 << 20]);
        let options =
            GcmOptions { cache_bytes, replay_bytes: self.pick(&[4096, 65536, 1 << 25]), ..writer("a") };
        let opened = Gcm::open(reactor, device, &key(1), &options).await;
        self.succeeded("opening", opened.as_ref().map(drop).map_err(Clone::clone));
        opened.ok()
    }

    /// Opens the volume, loads it from every reactor, and perhaps closes it.
    async fn live(self: Rc<Self>, reactors: Vec<Reactor>) {
        let Some(volume) = self.open(&reactors[0]).await else { return };
        let (flush_weight, workers) = (self.pick(&[0, 1, 5]), 1 + self.below(5));
        let (running, mut finished) = tokio::sync::mpsc::channel::<()>(1);
        for reactor in reactors.iter().cycle().take(workers as usize) {
            let (world, volume, running) = (self.clone(), volume.clone(), running.clone());
            spawn(reactor, async move |reactor| {
                world.work(reactor, &*volume.channel(reactor), flush_weight).await;
                drop(running);
            });
        }
        drop(running);
        if self.below(60) == 0 {
            let mut found = Scrubbed::default();
            self.succeeded("a scrub", volume.scrub_step(&reactors[0], &mut found).await.map(drop));
            if found.damaged_blocks > 0 && !self.faulty.get() {
                self.violate(format!("a scrub found {found:?}"));
            }
        }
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
        for block in model.written_blocks() {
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
        faulty: Cell::new(false),
        violation: RefCell::default(),
    });
    let outside = simulation.add_service(1).remove(0);
    let (reactor, disk) = (outside.clone(), world.disk.clone() as Arc<dyn Device>);
    let follower = simulation.block_on(&outside, async move {
        Gcm::format(&reactor, &disk, &key(1), UUID, None).await.unwrap();
        Gcm::open(&reactor, disk, &key(1), &GcmOptions::new(Role::Reader)).await.unwrap().channel(&reactor)
    });

    for _ in 0..2 + world.below(4) {
        world.set_faults(world.below(2) == 0);
        let reactors = simulation.add_service(1 + world.below(3) as usize);
        reactors[0].spawn(world.clone().live(reactors.clone()));
        let (reading, done) = tokio::sync::oneshot::channel();
        let (shared, channel) = (world.clone(), follower.clone());
        spawn(&outside, async move |reactor| {
            for _ in 0..shared.below(8) {
                reactor.sleep(LATENCY * shared.below(10) as u32).await;
                shared.read(&*channel, shared.pick_blocks(), false).await;
            }
            reading.send(()).unwrap();
        });
        // The shortest lives end during recovery, and the longest once all is quiet.
        let life = world.below(world.pick(&[1_500, 5_000, 5_000, 10_000, 3_000_000]));
        simulation.run_for(Duration::from_micros(life));
        simulation.crash(&reactors[0]);
        if world.below(3) > 0 {
            world.disk.power_cut();
        }
        world.model.borrow_mut().crash();
        world.check_markers();
        simulation.block_on(&outside, done).unwrap();
    }

    world.set_faults(false);
    let (reactor, shared) = (outside.clone(), world.clone());
    simulation.block_on(&outside, async move {
        let Some(volume) = shared.open(&reactor).await else { return };
        let channel = volume.channel(&reactor);
        for first in HOT_SPOTS {
            shared.read(&*channel, (first, 11), true).await;
            shared.read(&*follower, (first, 11), false).await;
        }
    });
    world.violation.take()
}
