//! A named volume and the device behind it, which may come and go. Shared by all threads.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_block::{Channel, Device, Geometry};
use forebay_qos::Pool;
use forebay_reactor::{Instant, PerReactor, RateLimit, Reactor};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use uuid::Uuid;

use crate::failures::Failures;
use crate::latency::Totals;
use crate::losses::Losses;
use crate::range_lock::RangeLock;
use crate::record::Record;
use crate::stats::Shards;
use crate::{Histogram, Meter, Stats};

/// A volume is online while it has a device. Commands to an offline one fail as "not ready", unless it
/// is opening: then front ends hold them back for a while.
pub struct Volume {
    name: String,
    uuid: Uuid,
    is_stand_in: bool,
    opening: Mutex<Option<Opening>>,
    backing: RwLock<Backing>,
    /// Changes only under the write lock of `backing`.
    paused: watch::Sender<bool>,
    ports: PerReactor<Port>,
    setting: RwLock<Setting>,
    setting_version: AtomicU64,
    pub(crate) writes: RangeLock,
    pub(crate) stats: Shards,
    pub(crate) latencies: Shards<Totals>,
    pub(crate) back_end: Arc<Meter>,
    pub(crate) failures: Failures,
    pub(crate) error_log: RateLimit,
    pub(crate) record: Record,
    pub(crate) losses: Losses,
    pub(crate) cannot_save: AtomicBool,
}

#[derive(Default)]
struct Opening {
    /// When a command first waited for it.
    awaited_since: Option<Instant>,
}

/// What the scheduler needs to know of a volume. By default it has a pool to itself.
#[derive(Clone, Default)]
pub struct Setting {
    pub pool: Arc<Pool>,
    /// Whether the time for which its device keeps the reactor busy counts as the cipher's.
    pub is_encrypted: bool,
}

#[derive(Default)]
struct Backing {
    device: Option<Arc<dyn Device>>,
    /// Rises when the volume goes offline. A command never outlives the term in which it was checked.
    term: u64,
}

impl Volume {
    /// Makes a volume that is offline.
    pub fn new(name: impl Into<String>, uuid: Uuid) -> Arc<Self> {
        Self::offline(name.into(), uuid, false)
    }

    /// Holds the place of a volume whose UUID is not known yet. It never goes online, and nobody binds to it.
    pub fn stand_in(name: impl Into<String>) -> Arc<Self> {
        Self::offline(name.into(), Uuid::nil(), true)
    }

    fn offline(name: String, uuid: Uuid, is_stand_in: bool) -> Arc<Self> {
        Arc::new(Self {
            name,
            uuid,
            is_stand_in,
            opening: Mutex::default(),
            backing: RwLock::default(),
            paused: watch::Sender::new(false),
            ports: PerReactor::default(),
            setting: RwLock::default(),
            setting_version: AtomicU64::new(0),
            writes: RangeLock::default(),
            stats: Shards::default(),
            latencies: Shards::default(),
            back_end: Arc::default(),
            failures: Failures::default(),
            error_log: RateLimit::default(),
            record: Record::new(uuid),
            losses: Losses::default(),
            cannot_save: AtomicBool::new(false),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A stand-in's is nil.
    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    pub fn is_stand_in(&self) -> bool {
        self.is_stand_in
    }

    /// Says whether an offline volume is expected online shortly. Going online ends that too. Export a
    /// stand-in's successor before ending the stand-in's.
    pub fn set_opening(&self, is_opening: bool) {
        let mut opening = self.opening.lock();
        *opening = is_opening.then(|| opening.take().unwrap_or_default());
    }

    pub fn is_opening(&self) -> bool {
        self.opening.lock().is_some()
    }

    /// Whether it is opening, and the first command to wait for that has waited for less than `patience`.
    pub(crate) fn is_worth_waiting_for(&self, now: Instant, patience: Duration) -> bool {
        let mut opening = self.opening.lock();
        opening.as_mut().is_some_and(|opening| now - *opening.awaited_since.get_or_insert(now) < patience)
    }

    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.backing.read().device.clone()
    }

    pub fn geometry(&self) -> Option<Geometry> {
        self.device().map(|device| device.geometry())
    }

    pub fn stats(&self) -> Stats {
        self.stats.sum()
    }

    /// Of all tenants together, as [`crate::Latencies::total`].
    pub fn latencies(&self) -> Histogram {
        Totals::sum(&self.latencies.all())
    }

    /// Applies to the commands that arrive from now on.
    pub fn set_setting(&self, new: Setting) {
        let mut setting = self.setting.write();
        if !Arc::ptr_eq(&setting.pool, &new.pool) || setting.is_encrypted != new.is_encrypted {
            *setting = new;
            // Relaxed, as is the load: whoever sees the new number takes the lock next.
            self.setting_version.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(crate) fn setting(&self) -> Setting {
        self.setting.read().clone()
    }

    pub(crate) fn setting_version(&self) -> u64 {
        self.setting_version.load(Ordering::Relaxed)
    }

    /// Puts an offline volume online. Follow it with [`crate::Tenant::announce`], so that hosts rescan.
    pub fn bring_online(&self, device: Arc<dyn Device>) {
        self.failures.clear();
        self.losses.follow(&*device);
        let previous = self.backing.write().device.replace(device);
        assert!(previous.is_none(), "volume {:?} was already online", self.name);
        self.set_opening(false);
    }

    /// Refuses new commands, waits for those at the device, and hands the device back to be closed.
    pub async fn take_offline(&self) -> Option<Arc<dyn Device>> {
        let device = {
            let mut backing = self.backing.write();
            backing.term += 1;
            self.paused.send_replace(false);
            backing.device.take()
        };
        self.ports.clear(|port| async move { port.shut().await }).await;
        device
    }

    /// Holds back new commands and waits for those at the device, which may then be closed. Hosts see
    /// only a delay. Follow it with [`Self::resume`] or [`Self::take_offline`].
    pub async fn pause(&self) -> Option<Arc<dyn Device>> {
        let device = {
            let backing = self.backing.write();
            self.paused.send_replace(backing.device.is_some());
            backing.device.clone()
        };
        self.ports.clear(|port| async move { port.shut().await }).await;
        device
    }

    /// Ends a pause with a device that has the same data and blocks, and is at least as large.
    pub fn resume(&self, device: Arc<dyn Device>) {
        let mut backing = self.backing.write();
        assert!(self.paused.send_replace(false), "volume {:?} was not paused", self.name);
        self.failures.clear();
        self.losses.follow(&*device);
        backing.device = Some(device);
    }

    /// This reactor's way to the device, if the volume is online. During a pause it is a shut one.
    pub(crate) fn port(&self, reactor: &Reactor) -> Option<Rc<Port>> {
        // Held throughout, so that `take_offline` and `pause` cannot miss a port that is being made.
        let backing = self.backing.read();
        let device = backing.device.as_ref()?;
        let port = |channel| {
            Rc::new(Port {
                geometry: device.geometry(),
                device: Arc::downgrade(device),
                term: backing.term,
                channel: RefCell::new(channel),
                in_flight: Cell::new(0),
                drained: Notify::new(),
                shutting: Notify::new(),
            })
        };
        Some(match *self.paused.borrow() {
            true => port(None),
            false => self.ports.get_or_init(reactor, || port(Some(device.clone().channel(reactor)))),
        })
    }

    /// Takes a command whose port has been `shut` to the device that follows a pause.
    pub(crate) async fn reenter(&self, reactor: &Reactor, shut: &Port) -> Option<Entered> {
        loop {
            drop(self.paused.subscribe().wait_for(|paused| !paused).await);
            if let Some(entered) = self.port(reactor).filter(|port| port.term == shut.term)?.enter() {
                return Some(entered);
            }
        }
    }
}

/// One reactor's channel to one device, and the commands that are using it.
pub(crate) struct Port {
    pub geometry: Geometry,
    device: Weak<dyn Device>,
    term: u64,
    /// I/O that may wait must [`Self::enter`] instead.
    pub channel: RefCell<Option<Rc<dyn Channel>>>,
    in_flight: Cell<u32>,
    drained: Notify,
    shutting: Notify,
}

impl Port {
    pub fn is_open(&self) -> bool {
        self.channel.borrow().is_some()
    }

    pub fn enter(self: &Rc<Self>) -> Option<Entered> {
        let channel = self.channel.borrow().clone()?;
        self.in_flight.set(self.in_flight.get() + 1);
        Some(Entered { channel, port: self.clone() })
    }

    async fn shut(&self) {
        let _channel = self.channel.take();
        self.shutting.notify_waiters();
        while self.in_flight.get() > 0 {
            self.drained.notified().await;
        }
    }
}

/// Keeps the device online for one command.
pub(crate) struct Entered {
    pub channel: Rc<dyn Channel>,
    port: Rc<Port>,
}

impl Entered {
    pub fn is_read_only(&self) -> bool {
        self.port.geometry.read_only
    }

    pub fn loss_count(&self) -> Option<u64> {
        self.port.device.upgrade().map(|device| device.loss_count())
    }

    /// Waits until a pause or a closing waits for this.
    pub async fn is_awaited(&self) {
        if self.port.is_open() {
            self.port.shutting.notified().await;
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.port.in_flight.set(self.port.in_flight.get() - 1);
        if !self.port.is_open() {
            self.port.drained.notify_one();
        }
    }
}
