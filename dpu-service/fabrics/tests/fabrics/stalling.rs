//! A device whose writes a test can hold back.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_block::{Channel, Device, Geometry, IoOp, Report};
use forebay_doubles::delay::delay_writes;
use forebay_reactor::Reactor;
use tokio::sync::watch;

pub struct Stalling {
    device: Arc<dyn Device>,
    to_hold: AtomicUsize,
    released: watch::Sender<bool>,
}

impl Stalling {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device, to_hold: 0.into(), released: watch::Sender::new(false) })
    }

    /// Holds the next `count` writes until [`Self::release`]. Later ones overtake them.
    pub fn hold(&self, count: usize) {
        self.released.send_replace(false);
        self.to_hold.store(count, Ordering::Relaxed);
    }

    pub fn release(&self) {
        self.to_hold.store(0, Ordering::Relaxed);
        self.released.send_replace(true);
    }
}

impl Device for Stalling {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        delay_writes(self.device.clone().channel(reactor), async move |_| {
            if self
                .to_hold
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
                .is_ok()
            {
                self.released.subscribe().wait_for(|released| *released).await.unwrap();
            }
        })
    }

    fn report(&self) -> Report {
        self.device.report()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.device.clone().close(reactor)
    }
}
