//! A shared cache as its volume's device, which has a size and a health but no blocks.

use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_block::{Channel, Device, Geometry, Health, IoBuf, IoError, IoOp, Report};
use forebay_nvme::Status;
use forebay_reactor::{Op, Reactor};

use crate::cache::{Options, SharedCache};
use crate::node::Node;

/// How often the node hears that this service's session is alive.
const HEARTBEAT: Duration = Duration::from_secs(1);

impl SharedCache {
    /// It waits for nothing. `reactor` keeps the session alive for as long as the cache lives.
    pub fn open(
        reactor: &Reactor,
        node: Arc<dyn Node>,
        key: &forebay_cipher::Key,
        options: Options,
    ) -> Arc<Self> {
        let cache = Arc::new(Self::new(reactor, node, key, options));
        reactor.spawn(keep_alive(reactor.clone(), Arc::downgrade(&cache)));
        cache
    }
}

async fn keep_alive(reactor: Reactor, cache: Weak<SharedCache>) {
    while let Some(cache) = cache.upgrade() {
        cache.session.lock().renew_if_due(reactor.now());
        cache.settle(&reactor).await;
        if cache.ask_for_usage(&reactor).await {
            cache.faults.note_heartbeat();
        }
        let owing = cache.owing.clone();
        drop(cache);
        let _ = reactor.timeout(HEARTBEAT, owing.notified()).await;
    }
}

impl Device for SharedCache {
    fn geometry(&self) -> Geometry {
        self.node.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        // This has the reactor connect its queues before the first command needs them.
        self.node.clone().channel(reactor);
        Rc::new(NoBlocks)
    }

    fn report(&self) -> Report {
        let mut report = self.node.report();
        report.counters.extend(self.faults.counters());
        let health = match (report.health, self.faults.cause()) {
            (Health::Failed(cause), _) => Health::Degraded(format!("it gives only misses, since {cause}")),
            (_, Some(cause)) => Health::Degraded(format!("it gives misses or stores nothing, since {cause}")),
            (health, None) => health,
        };
        Report { engine: format!("shared cache over {}", report.engine), health, ..report }
    }

    /// The connection is its back end's, and stays open.
    fn close(self: Arc<Self>, _: &Reactor) -> IoOp<'static> {
        Op::ready(Ok(()))
    }
}

/// The volume refuses raw commands before they come this far.
struct NoBlocks;

fn refuse() -> IoOp<'static> {
    Op::ready(Err(IoError::from(Status::IS_A_STORE)))
}

impl Channel for NoBlocks {
    fn read<'a>(&'a self, _: u64, _: &'a mut IoBuf) -> IoOp<'a> {
        refuse()
    }

    fn write<'a>(&'a self, _: u64, _: &'a mut IoBuf, _: bool) -> IoOp<'a> {
        refuse()
    }

    /// The node makes values durable by itself, within a second.
    fn flush(&self) -> IoOp<'_> {
        Op::ready(Ok(()))
    }

    fn write_zeroes(&self, _: u64, _: u64, _: bool) -> IoOp<'_> {
        refuse()
    }

    fn discard(&self, _: u64, _: u64) -> IoOp<'_> {
        refuse()
    }
}
