use std::cell::{Cell, RefCell};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, IoBuf};
use forebay_doubles::drive::Drive;
use forebay_qos::{Class, Limits, Pool, Rates, Share};
use forebay_reactor::{Reactor, Simulation};
use forebay_volume::{Direction, Export, Setting, Tenant, Terms, Volume};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MIB: usize = 1 << 20;
pub const SIZE: u64 = 64 << 20;

pub fn rates(iops: u64, bandwidth: u64) -> Rates {
    Rates { iops: NonZeroU64::new(iops), bandwidth: NonZeroU64::new(bandwidth) }
}

pub fn class(class: Class) -> Share {
    Share { class, ..Share::default() }
}

pub fn weight(weight: u32) -> Share {
    Share { weight: weight.try_into().unwrap(), ..Share::default() }
}

#[track_caller]
pub fn assert_within(found: f64, expected: f64, percent: f64) {
    assert!((found - expected).abs() <= expected * percent / 100.0, "{found} is not {expected}");
}

/// One pool on one drive, by default a 2 GB/s FIFO with 100 µs of delay.
pub struct Rig {
    pub simulation: Simulation,
    pub reactors: Vec<Reactor>,
    pub pool: Arc<Pool>,
    pub drive: Arc<Drive>,
    /// If not zero, the loads' writes cost their reactor a copy at so many bytes a nanosecond.
    pub copy_speed: u64,
    /// How long the loads wait between commands.
    pub pause: Duration,
    /// Whether the loads come from hosts rather than rings.
    pub as_host: bool,
    /// The namespace that the loads use.
    pub nsid: u32,
    /// A load goes through so much of it, again and again. With zero, all commands are for its start.
    pub span_bytes: u64,
}

#[derive(Default)]
pub struct Load {
    pub latencies: RefCell<Vec<Duration>>,
    pub stop: Cell<bool>,
    started_bytes: Cell<u64>,
}

impl Load {
    pub fn longest(&self) -> Duration {
        self.latencies.borrow().iter().copied().max().expect("a command has completed")
    }

    pub fn p99(&self) -> Duration {
        let mut latencies = self.latencies.borrow_mut();
        latencies.sort();
        latencies[latencies.len() * 99 / 100]
    }
}

impl Rig {
    pub fn new(seed: u64, reactors: usize, capacity: Rates) -> Self {
        let simulation = Simulation::new(seed);
        let pool = Arc::<Pool>::default();
        pool.set_capacity(capacity);
        let drive = Drive::new(2_000_000_000, Duration::from_micros(100));
        let reactors = simulation.add_service(reactors);
        Self {
            reactors,
            simulation,
            pool,
            drive,
            copy_speed: 0,
            pause: Duration::ZERO,
            as_host: false,
            nsid: 1,
            span_bytes: 0,
        }
    }

    pub fn tenant(&self, share: Share) -> Arc<Tenant> {
        self.tenant_on(share, self.drive.hollow(SIZE))
    }

    pub fn tenant_on(&self, share: Share, device: Arc<dyn Device>) -> Arc<Tenant> {
        let tenant = Tenant::new("t", Limits::default());
        tenant.set_terms(Terms { share, ..Terms::default() });
        self.add_volume(&tenant, device);
        tenant
    }

    /// Gives the tenant its next namespace, in the pool.
    pub fn add_volume(&self, tenant: &Tenant, device: Arc<dyn Device>) {
        let mut exports = (*tenant.exports()).clone();
        let volume = Volume::new("v", uuid::Uuid::max());
        volume.set_setting(Setting { pool: self.pool.clone(), ..Setting::default() });
        volume.bring_online(device);
        exports.insert(exports.len() as u32 + 1, Export { volume, read_only: false });
        tenant.set_exports(exports);
    }

    /// Keeps `depths[n]` commands going on reactor `n`.
    pub fn load(
        &self,
        tenant: &Tenant,
        direction: Direction,
        len_bytes: usize,
        depths: &[usize],
    ) -> Rc<Load> {
        let (load, &Self { copy_speed, pause, nsid, span_bytes, .. }) = (Rc::new(Load::default()), self);
        for (reactor, depth) in self.reactors.iter().zip(depths) {
            for _ in 0..*depth {
                let io = if self.as_host { tenant.host_io(reactor) } else { tenant.io(reactor) };
                let load = load.clone();
                let clock = reactor.clone();
                let cpu = self.simulation.cpu();
                reactor.spawn(async move {
                    while !load.stop.get() {
                        let namespace = io.namespace(nsid).unwrap();
                        let started = clock.now();
                        let before = load.started_bytes.replace(load.started_bytes.get() + len_bytes as u64);
                        let offset = before.checked_rem(span_bytes).unwrap_or(0);
                        let grant = namespace.admit(direction, offset, len_bytes).await.unwrap();
                        let mut buf = IoBuf::new(len_bytes);
                        if direction == Direction::Write && copy_speed > 0 {
                            let copy = async |_, step: &mut IoBuf| {
                                cpu.set(cpu.get() + Duration::from_nanos(step.len() as u64 / copy_speed));
                                Ok::<(), ()>(())
                            };
                            grant.copy(&mut buf, copy).await.unwrap();
                            clock.yield_now().await;
                        }
                        match direction {
                            Direction::Read => grant.read(&mut buf).await.unwrap(),
                            Direction::Write => grant.write(&mut buf, false).await.unwrap(),
                        }
                        assert_eq!(buf.len(), len_bytes);
                        load.latencies.borrow_mut().push(clock.now() - started);
                        drop(grant);
                        if !pause.is_zero() {
                            clock.sleep(pause).await;
                        }
                    }
                });
            }
        }
        load
    }

    /// Commands a second over `span`, after a fifth of a second to settle.
    pub fn measure<const N: usize>(&self, span: Duration, loads: [&Rc<Load>; N]) -> [f64; N] {
        self.simulation.run_for(SECOND / 5);
        loads.iter().for_each(|load| load.latencies.borrow_mut().clear());
        self.simulation.run_for(span);
        loads.map(|load| load.latencies.borrow().len() as f64 / span.as_secs_f64())
    }
}
