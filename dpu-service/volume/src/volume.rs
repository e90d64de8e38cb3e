//! A named volume and the device behind it, which may come and go. Shared by all threads.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Device, Geometry};
use forebay_reactor::{PerReactor, RateLimit, Reactor};
use parking_lot::RwLock;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::Stats;
use crate::range_lock::RangeLock;
use crate::stats::Shards;

/// A volume is online while it has a device. Commands to an offline one fail as "not ready".
pub struct Volume {
    name: String,
    uuid: Uuid,
    device: RwLock<Option<Arc<dyn Device>>>,
    ports: PerReactor<Port>,
    pub(crate) writes: RangeLock,
    pub(crate) stats: Shards,
    pub(crate) error_log: RateLimit,
}

impl Volume {
    /// Makes a volume that is offline.
    pub fn new(name: impl Into<String>, uuid: Uuid) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            uuid,
            device: RwLock::new(None),
            ports: PerReactor::default(),
            writes: RangeLock::default(),
            stats: Shards::default(),
            error_log: RateLimit::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn uuid(&self) -> Uuid {
        self.uuid
    }

    pub fn device(&self) -> Option<Arc<dyn Device>> {
        self.device.read().clone()
    }

    pub fn geometry(&self) -> Option<Geometry> {
        self.device().map(|device| device.geometry())
    }

    pub fn stats(&self) -> Stats {
        self.stats.sum()
    }

    /// Puts an offline volume online. Follow it with [`crate::Tenant::announce`], so that hosts rescan.
    pub fn bring_online(&self, device: Arc<dyn Device>) {
        let previous = self.device.write().replace(device);
        assert!(previous.is_none(), "volume {:?} was already online", self.name);
    }

    /// Refuses new commands, waits for those at the device, and hands the device back to be closed.
    pub async fn take_offline(&self) -> Option<Arc<dyn Device>> {
        let device = self.device.write().take();
        self.ports.clear(|port| async move { port.shut().await }).await;
        device
    }

    /// This reactor's way to the device, if the volume is online.
    pub(crate) fn port(&self, reactor: &Reactor) -> Option<Rc<Port>> {
        // Held throughout, so that `take_offline` cannot miss a port that is being made.
        let device = self.device.read();
        let device = device.as_ref()?;
        let port = self.ports.get_or_init(reactor, || {
            Rc::new(Port {
                geometry: device.geometry(),
                channel: RefCell::new(Some(device.clone().channel(reactor))),
                in_flight: Cell::new(0),
                drained: Notify::new(),
            })
        });
        Some(port)
    }
}

/// One reactor's channel to one device, and the commands that are using it.
pub(crate) struct Port {
    pub geometry: Geometry,
    channel: RefCell<Option<Rc<dyn Channel>>>,
    in_flight: Cell<u32>,
    drained: Notify,
}

impl Port {
    pub fn is_open(&self) -> bool {
        self.channel.borrow().is_some()
    }

    pub fn enter(&self) -> Option<Entered<'_>> {
        let channel = self.channel.borrow().clone()?;
        self.in_flight.set(self.in_flight.get() + 1);
        Some(Entered { channel, port: self })
    }

    async fn shut(&self) {
        let _channel = self.channel.take();
        while self.in_flight.get() > 0 {
            self.drained.notified().await;
        }
    }
}

/// Keeps the device online for one command.
pub(crate) struct Entered<'a> {
    pub channel: Rc<dyn Channel>,
    port: &'a Port,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.port.in_flight.set(self.port.in_flight.get() - 1);
        if !self.port.is_open() {
            self.port.drained.notify_one();
        }
    }
}
