//! A device whose writes a test can hold back.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_block::{Channel, Device, Geometry, IoBuf, IoOp, Report};
use forebay_reactor::{Op, Reactor};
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
        Rc::new(StallingChannel(self.device.clone().channel(reactor), self))
    }

    fn report(&self) -> Report {
        self.device.report()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.device.clone().close(reactor)
    }
}

struct StallingChannel(Rc<dyn Channel>, Arc<Stalling>);

impl Channel for StallingChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.0.read(offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        Op::new(async move {
            if self
                .1
                .to_hold
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
                .is_ok()
            {
                self.1.released.subscribe().wait_for(|released| *released).await.unwrap();
            }
            self.0.write(offset, buf, fua).await
        })
    }

    fn flush(&self) -> IoOp<'_> {
        self.0.flush()
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.0.write_zeroes(offset, len_bytes, deallocate)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.0.discard(offset, len_bytes)
    }
}
