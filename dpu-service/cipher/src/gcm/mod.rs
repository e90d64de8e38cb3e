//! AES-256-GCM volumes. This is the part that all reactors share; each has a [`lane::Lane`].

mod admin;
mod barrier;
mod cache;
mod clean;
mod follow;
mod header;
mod health;
mod insist;
mod lane;
mod layout;
mod page;
mod read;
mod regions;
mod seal;
mod setup;
mod table;
mod tenure;
mod write;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crossbeam::utils::CachePadded;
use forebay_block::{Channel, Device, Geometry, IoError, IoOp, Report};
use forebay_reactor::{Op, Reactor};
use uuid::Uuid;

pub use self::admin::Scrubbed;
use self::lane::{GcmChannel, Lane};
pub use self::setup::Contents;

/// How a service opens a volume. A writer's name is what others are told when they are refused; it
/// must be the same after a restart, and no other service's. The host NQN is such a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// Any number may read beside the writer.
    Reader,
    /// Refused if the header names another writer.
    Writer(String),
    /// Replaces another writer, which must be powered off or fenced.
    Takeover(String),
}

#[derive(Clone, Debug)]
pub struct GcmOptions {
    pub role: Role,
    /// A writer grows a smaller volume to this size. Without it, the volume keeps the size it has.
    pub size_bytes: Option<u64>,
    /// The most memory for cached slots. Each MiB covers 127 MiB of the volume.
    pub cache_bytes: u64,
    /// How much unflushed data is kept for replay before writes wait for a flush.
    pub replay_bytes: usize,
}

impl GcmOptions {
    pub const MAX_WRITER_BYTES: usize = 256;

    pub fn new(role: Role) -> Self {
        Self { role, size_bytes: None, cache_bytes: 256 << 20, replay_bytes: 32 << 20 }
    }
}

/// What a volume's header says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GcmInfo {
    pub uuid: Uuid,
    pub size_bytes: u64,
    /// The service that has it open for writing, or crashed while it had.
    pub writer: Option<String>,
}

/// An open volume. What writes change is padded away from what every read looks at.
pub struct Gcm {
    info: GcmInfo,
    device: Arc<dyn Device>,
    read_only: bool,
    replay_bytes: usize,
    keys: Arc<seal::VolumeKeys>,
    cache: cache::Cache,
    faults: health::Faults,
    regions: CachePadded<regions::Regions>,
    table: table::Table,
    barrier: CachePadded<barrier::Barrier>,
    tenure: Box<tenure::Tenure>,
    counters: CachePadded<health::Counters>,
    /// Held by the checkpoint that is cleaning up, and by `close`. It holds the last one's flush.
    cleaning: CachePadded<tokio::sync::Mutex<barrier::Epoch>>,
    flush_failure: CachePadded<parking_lot::Mutex<Option<IoError>>>,
    /// Operations that are still running though their callers have gone.
    orphans: AtomicUsize,
}

impl Gcm {
    pub const MAX_BYTES: u64 = 60 << 40;

    /// The header as it was once the volume had opened.
    pub fn info(&self) -> &GcmInfo {
        &self.info
    }
}

impl Device for Gcm {
    fn geometry(&self) -> Geometry {
        let (size_bytes, read_only) = (self.info.size_bytes, self.read_only);
        Geometry { size_bytes, block_size: layout::BLOCK as u32, read_only, discard_zeroes: true }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(GcmChannel(Lane::new(self, reactor)))
    }

    fn report(&self) -> Report {
        let mut report = self.device.report();
        self.add_to_report(&mut report);
        report
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let lane = Lane::new(self, reactor);
        Op::new(async move {
            let stepped_down = lane.close().await;
            lane.volume.halt(health::Halt::Closed);
            stepped_down.and(lane.volume.device.clone().close(&lane.reactor).await)
        })
    }
}
