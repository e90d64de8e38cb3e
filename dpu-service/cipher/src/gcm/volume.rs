//! The state of an open volume that all reactors share, and what can be asked of it without I/O.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crossbeam::utils::CachePadded;
use forebay_block::{Device, Pacer};
use parking_lot::Mutex;

use super::crypto::SharedKeyring;
use super::header::{GcmInfo, Header, UnlockedHeader, WriterEpoch};
use super::health::{Counters, Faults, Halt};
use super::io::Backlog;
use super::metadata::{PageTable, RegionMap, ReplayBuffer, SlotCache};
use crate::Key;

/// An open volume. What writes change is padded away from what every read looks at.
pub struct Gcm {
    pub(super) info: GcmInfo,
    pub(super) device: Arc<dyn Device>,
    pub(super) pacer: Option<Arc<dyn Pacer>>,
    pub(super) read_only: bool,
    pub(super) is_shared_storage: bool,
    pub(super) replay_bytes: usize,
    pub(super) keys: Arc<SharedKeyring>,
    pub(super) cache: SlotCache,
    pub(super) faults: Faults,
    /// Held while the header is changed and stored.
    pub(super) header: Box<tokio::sync::Mutex<UnlockedHeader>>,
    /// The header as it was last changed or read, for callers that cannot wait for I/O.
    pub(super) header_copy: Box<Mutex<Header>>,
    pub(super) epoch: CachePadded<WriterEpoch>,
    pub(super) regions: CachePadded<RegionMap>,
    pub(super) table: PageTable,
    pub(super) replay: CachePadded<ReplayBuffer>,
    pub(super) counters: CachePadded<Counters>,
    pub(super) backlog: CachePadded<Backlog>,
    /// Operations that are still running though their callers have gone.
    pub(super) detached_ops: AtomicUsize,
}

impl Gcm {
    /// The header as it was once the volume had opened.
    pub fn info(&self) -> &GcmInfo {
        &self.info
    }

    /// Whether `key` would open the volume again. It does no I/O.
    pub fn opens_with(&self, key: &Key) -> bool {
        let key_slots = self.header_copy.lock().key_slots;
        key_slots.iter().any(|slot| slot.unwrap(key.bytes(), self.info.uuid.as_bytes()).is_some())
    }

    /// How far a re-encryption has got, while there is one.
    pub fn reencrypted_bytes(&self) -> Option<u64> {
        let header = self.header_copy.lock();
        header.is_reencrypting().then(|| header.reencrypted_bytes.get())
    }

    /// Whether this reader has stopped, because the volume has been erased, formatted or given another key.
    pub fn must_reopen(&self) -> bool {
        self.read_only && matches!(self.faults.halted(), Some(Halt::Erased | Halt::Rekeyed))
    }
}
