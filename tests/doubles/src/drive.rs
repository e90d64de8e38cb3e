//! A drive that takes time: one FIFO of a fixed speed, which all reactors share, and then a delay that
//! commands sit out side by side. It runs on a real or a virtual clock.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_block::{Channel, Device, Geometry, IoBuf, IoOp, Report};
use forebay_reactor::{Instant, Op, Reactor};

pub struct Drive {
    bytes_per_second: u64,
    delay: Duration,
    /// When the FIFO will be empty, in nanoseconds. It guards nothing else.
    free_at: AtomicU64,
}

impl Drive {
    pub fn new(bytes_per_second: u64, delay: Duration) -> Arc<Self> {
        Arc::new(Self { bytes_per_second, delay, free_at: AtomicU64::new(0) })
    }

    /// A device on this drive that keeps its data in `store`.
    pub fn over(self: &Arc<Self>, store: Arc<dyn Device>) -> Arc<dyn Device> {
        Arc::new(Part { drive: self.clone(), geometry: store.geometry(), store: Some(store) })
    }

    /// A device on this drive that keeps no data and leaves buffers as they are. Like a drive with DMA,
    /// it costs the reactor no copy.
    pub fn hollow(self: &Arc<Self>, size_bytes: u64) -> Arc<dyn Device> {
        let geometry = Geometry {
            size_bytes,
            block_size: 4096,
            read_only: false,
            discard_zeroes: false,
            atomic_4k: true,
        };
        Arc::new(Part { drive: self.clone(), geometry, store: None })
    }

    fn completion(&self, len_bytes: usize, now: Instant) -> Instant {
        let busy = len_bytes as u64 * 1_000_000_000 / self.bytes_per_second;
        let end = |free_at: u64| free_at.max(now.as_nanos()) + busy;
        let (Ok(before) | Err(before)) =
            self.free_at.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free_at| Some(end(free_at)));
        Instant::from_nanos(end(before)) + self.delay
    }
}

struct Part {
    drive: Arc<Drive>,
    geometry: Geometry,
    store: Option<Arc<dyn Device>>,
}

impl Device for Part {
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        let store = self.store.clone().map(|store| store.channel(reactor));
        Rc::new(PartChannel { drive: self.drive.clone(), reactor: reactor.clone(), store })
    }

    fn report(&self) -> Report {
        Report { engine: "modelled drive".into(), ..Report::default() }
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.store.clone().map_or(Op::ready(Ok(())), |store| store.close(reactor))
    }
}

struct PartChannel {
    drive: Arc<Drive>,
    reactor: Reactor,
    store: Option<Rc<dyn Channel>>,
}

impl PartChannel {
    fn run<'a>(
        &'a self,
        len_bytes: usize,
        access: impl FnOnce(&'a dyn Channel) -> IoOp<'a> + 'a,
    ) -> IoOp<'a> {
        Op::new(async move {
            let done = self.drive.completion(len_bytes, self.reactor.now());
            if let Some(store) = &self.store {
                access(&**store).await?;
            }
            self.reactor.sleep_until(done).await;
            Ok(())
        })
    }
}

impl Channel for PartChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.run(buf.len(), move |store| store.read(offset, buf))
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.run(buf.len(), move |store| store.write(offset, buf, fua))
    }

    fn flush(&self) -> IoOp<'_> {
        self.run(0, |store| store.flush())
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.run(0, move |store| store.write_zeroes(offset, len_bytes, deallocate))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.run(0, move |store| store.discard(offset, len_bytes))
    }
}
