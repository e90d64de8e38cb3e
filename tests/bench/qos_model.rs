//! The modelled drive of the benchmark's suite `qos`: `qos_model WORK TENANTS SECONDS SEED`. It runs the scheduler,
//! the cipher and the store on a virtual clock, so its figures do not depend on the machine. It prints them as JSON.
//!
//! A reader has 4 KiB in flight, and a writer 64 MiB in commands of 1 MiB, on the same two reactors and the same drive.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Channel, Device, Geometry, IoBuf, IoError, IoOp, Report};
use forebay_calls::{Key, Kind};
use forebay_cipher::{Gcm, GcmOptions, OpenAs, Writer};
use forebay_doubles::drive::Drive;
use forebay_qos::{Class, Limits, Pool, Share};
use forebay_reactor::{Op, PerReactor, Reactor, Simulation};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Condition, Export, Grant, Namespace, Setting, Tenant, Terms, Volume, VolumeKind};
use futures_util::future::join_all;
use uuid::Uuid;

const BLOCK: usize = 4096;
const MIB: usize = 1 << 20;
const REACTORS: usize = 2;
/// The writer's commands in flight on each reactor.
const DEPTH: usize = 32;
/// What the writer covers from each reactor. In a store, that is one rank's part of a checkpoint.
const PART_BYTES: usize = 128 * MIB;
const READER_BLOCKS: usize = 256;

const DRIVE_BYTES_PER_SECOND: u64 = 2_000_000_000;
const DRIVE_DELAY: Duration = Duration::from_micros(100);
/// What a reactor manages in a nanosecond: about what the example `cost` of `forebay-cipher` measures.
const COPIED_BYTES: usize = 10;
const CIPHERED_BYTES: usize = 5;

/// Long enough for the writer to have covered its parts once.
const WARM_UP: Duration = Duration::from_millis(300);
/// The service's own.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    Plain,
    Gcm,
    /// Gets from a cache, beside checkpoints that replace each other. Both stores are on GCM volumes.
    Store,
}

/// The simulation's account of the time for which a reactor is busy.
#[derive(Clone)]
struct Cpu(Rc<Cell<Duration>>);

impl Cpu {
    fn spend(&self, len_bytes: usize, bytes_per_nanosecond: usize) {
        self.0.update(|spent| spent + Duration::from_nanos((len_bytes / bytes_per_nanosecond) as u64));
    }
}

/// A cipher whose work takes virtual time.
struct TimedCipher {
    cipher: Arc<dyn Device>,
    cpus: Arc<PerReactor<Cpu>>,
}

impl Device for TimedCipher {
    fn geometry(&self) -> Geometry {
        self.cipher.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        let cpu = self.cpus.get(reactor).expect("each reactor has one");
        Rc::new(TimedChannel { cipher: self.cipher.clone().channel(reactor), cpu })
    }

    fn report(&self) -> Report {
        self.cipher.report()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.cipher.clone().close(reactor)
    }
}

struct TimedChannel {
    cipher: Rc<dyn Channel>,
    cpu: Rc<Cpu>,
}

impl Channel for TimedChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        Op::new(async move {
            self.cipher.read(offset, buf).await?;
            self.cpu.spend(buf.len(), CIPHERED_BYTES);
            Ok(())
        })
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.cpu.spend(buf.len(), CIPHERED_BYTES);
        self.cipher.write(offset, buf, fua)
    }

    fn flush(&self) -> IoOp<'_> {
        self.cipher.flush()
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.cipher.write_zeroes(offset, len_bytes, deallocate)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.cipher.discard(offset, len_bytes)
    }

    fn skip_holes(&self, offset: u64) -> Op<'_, Result<u64, IoError>> {
        self.cipher.skip_holes(offset)
    }
}

struct Service {
    simulation: Simulation,
    reactors: Vec<Reactor>,
    cpus: Arc<PerReactor<Cpu>>,
    pool: Arc<Pool>,
    drive: Arc<Drive>,
    work: Work,
}

impl Service {
    fn new(work: Work, seed: u64) -> Self {
        let simulation = Simulation::repeatable(seed);
        let reactors = simulation.add_service(REACTORS);
        let cpus = Arc::<PerReactor<Cpu>>::default();
        for reactor in &reactors {
            cpus.get_or_init(reactor, || Rc::new(Cpu(simulation.cpu())));
        }
        let drive = Drive::new(DRIVE_BYTES_PER_SECOND, DRIVE_DELAY);
        Self { simulation, reactors, cpus, pool: Arc::default(), drive, work }
    }

    fn run<T: 'static>(&self, task: impl AsyncFnOnce(Reactor) -> T + 'static) -> T {
        let reactor = self.reactors[0].clone();
        self.simulation.block_on(&self.reactors[0], async move { task(reactor).await })
    }

    fn device(&self, volume: &Arc<Volume>, size_bytes: u64) -> Arc<dyn Device> {
        let on_drive = |size_bytes| self.drive.over(Ram::new(size_bytes).unwrap());
        if self.work == Work::Plain {
            return on_drive(size_bytes);
        }
        let (back_end, pacer) = (on_drive(Gcm::backend_bytes(size_bytes).unwrap()), Some(volume.pacer()));
        let cipher = self.run(async move |reactor| {
            let key = forebay_cipher::Key::generate();
            Gcm::format(&reactor, &back_end, &key, Uuid::max(), Some(size_bytes)).await.unwrap();
            let writer = Writer { service_id: Uuid::max(), name: "model".into() };
            let options = GcmOptions { pacer, ..GcmOptions::new(OpenAs::Writer(writer)) };
            Gcm::open(&reactor, back_end, &key, &options).await.unwrap()
        });
        Arc::new(TimedCipher { cipher, cpus: self.cpus.clone() })
    }

    /// It has one volume, which is a store of this `kind` if the work is for stores.
    fn tenant(&self, class: Class, size_bytes: usize, kind: Kind) -> Arc<Tenant> {
        let volume = Volume::new("v", Uuid::max());
        let is_encrypted = self.work != Work::Plain;
        volume.set_setting(Setting { pool: self.pool.clone(), is_encrypted, ..Setting::default() });
        volume.set_use("t", (self.work == Work::Store).then_some(VolumeKind::Store(kind)));
        volume.bring_online(self.device(&volume, size_bytes as u64));
        if self.work == Work::Store {
            let store = volume.clone();
            self.run(async move |reactor| store.keep_store(&reactor, &|| true).await.unwrap());
            self.reactors[0].spawn(keep_store(self.reactors[0].clone(), volume.clone()));
        }
        let tenant = Tenant::new("t", Limits::default());
        tenant.set_terms(Terms { share: Share { class, ..Share::default() }, ..Terms::default() });
        tenant.set_exports([(1, Export { volume, read_only: false })].into());
        tenant
    }

    fn client(&self, tenant: &Tenant, reactor: &Reactor) -> Client {
        let namespace = tenant.io(reactor).namespace(1).unwrap();
        Client { namespace, reactor: reactor.clone(), cpu: Cpu(self.simulation.cpu()) }
    }

    /// Gives the latencies, to which it goes on adding.
    fn start_reader(&self, class: Class, seed: u64) -> Rc<RefCell<Vec<Duration>>> {
        let tenant = self.tenant(class, 64 * MIB, Kind::Cache);
        let client = self.client(&tenant, &self.reactors[0]);
        let is_store = self.work == Work::Store;
        let client = self.run(async move |_| {
            for number in 0..READER_BLOCKS {
                match is_store {
                    true => client.save(number, BLOCK).await,
                    false => client.write(number * BLOCK, BLOCK).await,
                }
            }
            client
        });
        let latencies = Rc::<RefCell<Vec<Duration>>>::default();
        let recorded = latencies.clone();
        self.reactors[0].spawn(async move {
            let mut noise = seed;
            for number in (0..READER_BLOCKS).cycle() {
                // Up to one delay of the drive, or the reader would fall into step with the writer.
                noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let due = client.reactor.now() + DRIVE_DELAY.mul_f64((noise >> 48) as f64 / 65_536.0);
                client.reactor.sleep_until(due).await;
                match is_store {
                    true => client.get(number).await,
                    false => client.read(number * BLOCK).await,
                }
                recorded.borrow_mut().push(client.reactor.now() - due);
            }
        });
        latencies
    }

    fn start_writer(&self, class: Class) -> Arc<Tenant> {
        // Room for the old checkpoint, the new one, and as much again that waits to be trimmed.
        let tenant = self.tenant(class, 3 * REACTORS * PART_BYTES, Kind::Objects);
        let is_store = self.work == Work::Store;
        for (rank, reactor) in self.reactors.iter().enumerate() {
            let client = self.client(&tenant, reactor);
            reactor.spawn(async move {
                if is_store {
                    loop {
                        client.save(rank, PART_BYTES).await;
                    }
                }
                let lanes = (0..DEPTH).map(async |lane| {
                    for offset in offsets_of(lane, PART_BYTES).cycle() {
                        client.write(rank * PART_BYTES + offset, MIB).await;
                    }
                });
                join_all(lanes).await;
            });
        }
        tenant
    }
}

async fn keep_store(reactor: Reactor, volume: Arc<Volume>) {
    loop {
        reactor.sleep(UPKEEP_INTERVAL).await;
        while volume.keep_store(&reactor, &|| true).await.unwrap() {}
    }
}

/// The commands of one of [`DEPTH`] lanes that cover `len_bytes` together.
fn offsets_of(lane: usize, len_bytes: usize) -> impl Iterator<Item = usize> + Clone {
    (lane * MIB..len_bytes).step_by(DEPTH * MIB)
}

fn key_of(prefix: &str, number: usize) -> Key {
    Key::new(format!("{prefix}{number}").as_bytes()).unwrap()
}

/// What a front end does for one tenant on one reactor.
struct Client {
    namespace: Rc<Namespace>,
    reactor: Reactor,
    cpu: Cpu,
}

impl Client {
    const BYTE: u8 = 7;

    /// As from a ring, a payload is copied only if the device may not have it in place.
    async fn payload(&self, grant: &Grant<'_>, len_bytes: usize) -> IoBuf {
        let mut buf = IoBuf::new(len_bytes);
        buf.fill(Self::BYTE);
        if !grant.is_unpaced() {
            let copy = async |_, step: &mut IoBuf| {
                self.cpu.spend(step.len(), COPIED_BYTES);
                Ok::<(), ()>(())
            };
            grant.copy(&mut buf, copy).await.unwrap();
        }
        buf
    }

    async fn write(&self, offset: usize, len_bytes: usize) {
        let grant = self.namespace.admit(Write, offset as u64, len_bytes).await.unwrap();
        grant.write(&mut self.payload(&grant, len_bytes).await, false).await.unwrap();
    }

    async fn read(&self, offset: usize) {
        let mut buf = IoBuf::zeroed(BLOCK);
        self.namespace.admit(Read, offset as u64, BLOCK).await.unwrap().read(&mut buf).await.unwrap();
        assert!(*buf == [Self::BYTE; BLOCK], "a read gave other bytes");
    }

    /// Stores the object of this number, in place of any before.
    async fn save(&self, number: usize, size_bytes: usize) {
        let objects = self.namespace.objects(true, &|| true).await.unwrap();
        let draft = key_of("draft", number);
        objects.create(None, draft, size_bytes as u64).await.unwrap();
        let lanes = (0..DEPTH).map(async |lane| {
            for offset in offsets_of(lane, size_bytes) {
                let len_bytes = MIB.min(size_bytes - offset);
                let admission = self.namespace.begin_for_object(Write, offset as u64, len_bytes).unwrap();
                let mut grant = self.namespace.grant(admission).await;
                let buf = self.payload(&grant, len_bytes).await;
                objects.write(&mut grant, draft, offset as u64, buf, false).await.unwrap();
            }
        });
        join_all(lanes).await;
        objects.commit(None, (draft, key_of("value", number)), Condition::Always).await.unwrap();
    }

    async fn get(&self, number: usize) {
        let mut grant = self.namespace.grant(self.namespace.begin_for_object(Read, 0, BLOCK).unwrap()).await;
        let objects = self.namespace.objects(false, &|| true).await.unwrap();
        let mut buf = IoBuf::zeroed(BLOCK);
        objects.read(&mut grant, (key_of("value", number), 0), 0, &mut buf).await.unwrap();
        assert!(*buf == [Self::BYTE; BLOCK], "a get gave other bytes");
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, work, tenants, seconds, seed] = &arguments[..] else {
        return Err("it takes four arguments".into());
    };
    let work = match &work[..] {
        "plain" => Work::Plain,
        "gcm" => Work::Gcm,
        "store" => Work::Store,
        _ => return Err("there is no such work".into()),
    };
    let (reader, writer) = match &tenants[..] {
        "both" => (Some(Class::Latency), Some(Class::Bulk)),
        "classless" => (Some(Class::Standard), Some(Class::Standard)),
        "reader" => (Some(Class::Latency), None),
        "writer" => (None, Some(Class::Standard)),
        _ => return Err("there are no such tenants".into()),
    };
    let span = Duration::try_from_secs_f64(seconds.parse()?)?;
    let seed = seed.parse()?;

    let service = Service::new(work, seed);
    let reader = reader.map(|class| service.start_reader(class, seed));
    let writer = writer.map(|class| service.start_writer(class));
    let written_bytes = || writer.as_ref().map(|tenant| tenant.stats().written_bytes);
    service.simulation.run_for(WARM_UP);
    reader.iter().for_each(|latencies| latencies.borrow_mut().clear());
    let written_before = written_bytes();
    service.simulation.run_for(span);

    let mut figures = Vec::new();
    if let Some(mut latencies) = reader.map(|latencies| latencies.take()) {
        latencies.sort();
        let p99 = latencies.get(latencies.len() * 99 / 100).ok_or("no read has completed")?;
        figures.push(("p99_microseconds", p99.as_secs_f64() * 1e6));
    }
    if let (Some(before), Some(after)) = (written_before, written_bytes()) {
        figures.push(("bytes_per_second", (after - before) as f64 / span.as_secs_f64()));
    }
    println!("{}", serde_json::Value::from_iter(figures));
    Ok(())
}
