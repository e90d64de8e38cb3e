//! AES-256-GCM volumes. This is the part that all reactors share; each has a [`lane::Lane`].

mod barrier;
mod cache;
mod challenge;
mod clean;
mod erase;
mod follow;
mod header;
mod health;
mod insist;
mod keyring;
mod lane;
mod layout;
mod mirror;
mod page;
mod read;
mod regions;
mod rotate;
mod scrub;
mod seal;
mod setup;
mod survey;
mod table;
mod tenure;
mod torn;
mod unlocked;
mod watch;
mod write;
mod writer;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crossbeam::utils::CachePadded;
use forebay_block::{Channel, Device, Geometry, IoError, IoOp, Report};
use forebay_reactor::{Op, Reactor};
use uuid::Uuid;

use self::header::{Header, KeySlot};
use self::lane::{GcmChannel, Lane};
pub use self::scrub::Scrubbed;
pub use self::setup::Contents;
pub use self::writer::{Role, Writer};
use crate::{CipherError, Key};

#[derive(Clone, Debug)]
pub struct GcmOptions {
    pub role: Role,
    /// A writer grows a smaller volume to this size. Without it, the volume keeps the size it has.
    pub size_bytes: Option<u64>,
    /// The most memory for cached slots. Each MiB covers 127 MiB of the volume.
    pub cache_bytes: u64,
    /// How much unflushed data is kept for replay before writes wait for a flush.
    pub replay_bytes: usize,
    /// Whether no lock or reservation keeps other writers off the back end. Then a writer makes sure
    /// that it is the only one, which takes 0.2 s, or 1.5 s after a crash, and answers others who do.
    pub is_shared_storage: bool,
}

impl GcmOptions {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            size_bytes: None,
            cache_bytes: 256 << 20,
            // limit: gcm.replay-bytes
            replay_bytes: 32 << 20,
            is_shared_storage: false,
        }
    }
}

/// What a volume's header says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GcmInfo {
    pub uuid: Uuid,
    pub size_bytes: u64,
    /// The service that has it open for writing, or crashed while it had.
    pub writer: Option<Writer>,
    /// That service, or else the last one that had it.
    pub last_writer: Option<Writer>,
}

/// The part of the header that changes while a volume is open, for callers that cannot wait for I/O.
struct Summary {
    key_slots: [KeySlot; 2],
    reencrypted_bytes: Option<u64>,
}

impl Summary {
    fn of(header: &Header) -> Self {
        let reencrypted_bytes = header.is_reencrypting().then(|| header.reencrypted_bytes.get());
        Self { key_slots: header.key_slots, reencrypted_bytes }
    }
}

/// An open volume. What writes change is padded away from what every read looks at.
pub struct Gcm {
    info: GcmInfo,
    device: Arc<dyn Device>,
    read_only: bool,
    replay_bytes: usize,
    keys: Arc<keyring::SharedKeyring>,
    summary: CachePadded<parking_lot::Mutex<Summary>>,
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
    // limit: gcm.bytes
    pub const MAX_BYTES: u64 = 60 << 40;

    /// The header as it was once the volume had opened.
    pub fn info(&self) -> &GcmInfo {
        &self.info
    }

    /// Whether `key` would open the volume again. It does no I/O.
    pub fn opens_with(&self, key: &Key) -> bool {
        let key_slots = self.summary.lock().key_slots;
        key_slots.iter().any(|slot| slot.unwrap(key.bytes(), self.info.uuid.as_bytes()).is_some())
    }

    fn summarize(&self, header: &Header) {
        *self.summary.lock() = Summary::of(header);
    }

    fn writer_lane(self: &Arc<Self>, reactor: &Reactor) -> Result<Rc<Lane>, CipherError> {
        if self.read_only { Err(CipherError::ReadOnly) } else { Ok(Lane::new(self.clone(), reactor)) }
    }
}

impl Device for Gcm {
    fn geometry(&self) -> Geometry {
        Geometry {
            size_bytes: self.info.size_bytes,
            block_size: layout::BLOCK as u32,
            read_only: self.read_only,
            discard_zeroes: true,
            atomic_4k: self.device.geometry().atomic_4k,
        }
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
