//! What has gone wrong with a volume, for its report. All reactors share it.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Health, IoError, Report};
use forebay_reactor::{Instant, RateLimit};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Gcm;
use super::layout::{Run, place_of};

/// The most damaged blocks that are remembered until they are rewritten.
// limit: health.damaged
const MAX_DAMAGED: usize = 4096;

/// Why a volume does no more I/O.
pub enum Halt {
    Closed,
    Erased,
    /// A reader's keys are no longer the volume's.
    Rekeyed,
    Replaced(Option<String>),
}

/// These guard no memory, so their accesses are relaxed.
#[derive(Default)]
pub struct Counters {
    pub tag_failures: AtomicU64,
    pub metadata_reads: AtomicU64,
    pub metadata_writes: AtomicU64,
    pub replayed_writes: AtomicU64,
    pub torn_blocks: AtomicU64,
    pub stale_regions: AtomicU64,
}

#[derive(Default)]
pub struct Faults {
    halt: OnceLock<Halt>,
    /// Dropped at the halt.
    until_halt: Mutex<Option<oneshot::Sender<()>>>,
    reencryption_failure: Mutex<Option<IoError>>,
    /// Relaxed: it is set while the blocks are claimed.
    pub any_write_failed: AtomicBool,
    any_damaged: AtomicBool,
    damaged: Mutex<BTreeSet<u64>>,
    damage_log: RateLimit,
}

impl Gcm {
    pub(super) fn running(&self) -> Result<(), IoError> {
        match self.faults.halt.get() {
            None => Ok(()),
            Some(Halt::Replaced(_)) => Err(IoError::Fenced),
            Some(Halt::Closed | Halt::Erased | Halt::Rekeyed) => Err(IoError::Unreachable),
        }
    }

    pub(super) fn halt(&self, why: Halt) {
        if let Halt::Replaced(writer) = &why {
            tracing::error!(uuid = %self.info.uuid, ?writer, "another service has taken the volume over");
        }
        let _ = self.faults.halt.set(why);
        self.faults.until_halt.lock().take();
    }

    /// Ends once the volume has halted or is gone. There is one for each volume.
    pub(super) fn halting(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        *self.faults.until_halt.lock() = Some(sender);
        receiver
    }

    /// Whether this reader has stopped, because the volume has been erased, formatted or given another key.
    pub fn must_reopen(&self) -> bool {
        self.read_only && matches!(self.faults.halt.get(), Some(Halt::Erased | Halt::Rekeyed))
    }

    pub(super) fn note_reencryption(&self, failure: Option<IoError>) {
        *self.faults.reencryption_failure.lock() = failure;
    }

    pub(super) fn is_erased(&self) -> bool {
        matches!(self.faults.halt.get(), Some(Halt::Erased))
    }

    /// Records that the blocks of `run` in the `damaged` mask are bad, and that the others are sound.
    pub(super) fn note_damage(&self, run: Run, damaged: u64, now: Instant) {
        let faults = &self.faults;
        if damaged == 0 && !faults.any_damaged.load(Ordering::Relaxed) {
            return;
        }
        self.counters.tag_failures.fetch_add(damaged.count_ones().into(), Ordering::Relaxed);
        let mut known = faults.damaged.lock();
        for block in run.blocks() {
            if damaged >> place_of(block) & 1 == 0 {
                known.remove(&block);
                continue;
            }
            if known.len() < MAX_DAMAGED {
                known.insert(block);
            }
            if faults.damage_log.allows(now) {
                tracing::warn!(uuid = %self.info.uuid, block, "a block fails its authentication");
            }
        }
        faults.any_damaged.store(!known.is_empty(), Ordering::Relaxed);
    }

    pub(super) fn note_flush(&self, result: Result<(), IoError>) -> Result<(), IoError> {
        *self.flush_failure.lock() = result.err();
        result
    }

    pub(super) fn add_to_report(&self, report: &mut Report) {
        report.health = match (self.own_health(), std::mem::take(&mut report.health)) {
            (ours @ Health::Failed(_), _) => ours,
            (Health::Healthy, below) | (_, below @ Health::Failed(_)) => below,
            (ours, _) => ours,
        };
        let Counters {
            tag_failures,
            metadata_reads,
            metadata_writes,
            replayed_writes,
            torn_blocks,
            stale_regions,
        } = &*self.counters;
        let counters = [
            ("tag_failures", tag_failures),
            ("metadata_reads", metadata_reads),
            ("metadata_writes", metadata_writes),
            ("replayed_writes", replayed_writes),
            ("torn_blocks", torn_blocks),
            ("stale_regions", stale_regions),
        ];
        report.counters.extend(counters.map(|(name, counter)| (name, counter.load(Ordering::Relaxed))));
    }

    fn own_health(&self) -> Health {
        let damaged = self.faults.damaged.lock();
        match (self.faults.halt.get(), *self.flush_failure.lock(), damaged.first()) {
            (Some(Halt::Replaced(Some(writer))), ..) => {
                Health::Failed(format!("{writer:?} has taken the volume over"))
            }
            (Some(Halt::Replaced(None)), ..) => {
                Health::Failed("another service has taken the volume over".into())
            }
            (Some(Halt::Erased), ..) => Health::Failed("the volume has been erased".into()),
            (Some(Halt::Rekeyed), ..) => Health::Failed("its writer has given the volume another key".into()),
            (Some(Halt::Closed), ..) => Health::Failed("the volume is closed".into()),
            (_, Some(error), _) => Health::Degraded(format!("writes cannot be made durable: {error}")),
            (.., Some(first)) => Health::Degraded(format!(
                "blocks that fail their authentication: {}{}, the first at byte {}; rewriting heals them",
                if damaged.len() == MAX_DAMAGED { "at least " } else { "" },
                damaged.len(),
                first * super::layout::BLOCK,
            )),
            _ if self.regions.is_lost() => Health::Degraded(
                "both copies of the region map are damaged: blocks that were never written fail to read"
                    .into(),
            ),
            _ => self.faults.reencryption_failure.lock().map_or(Health::Healthy, |error| {
                Health::Degraded(format!(
                    "its re-encryption is held up: {error}; `forebay scrub` lists bad blocks"
                ))
            }),
        }
    }
}
