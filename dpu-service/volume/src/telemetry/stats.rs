//! Counters that each reactor keeps for itself and any thread may sum.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

/// Totals since the service started. Only commands that succeeded count as operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats<T = u64> {
    pub reads: T,
    pub writes: T,
    pub read_bytes: T,
    pub written_bytes: T,
    /// Flushes, trims and write-zeroes.
    pub metadata_ops: T,
    /// Commands that the device failed.
    pub errors: T,
    /// Those of `errors` in which stored data was damaged.
    pub media_errors: T,
    /// Commands that a limit or a pool's capacity delayed.
    pub throttled: T,
    pub throttled_nanos: T,
}

/// Written by one reactor only, so it needs no atomic addition.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// One reactor's part of the totals.
pub(crate) type Shard = CachePadded<Stats<Counter>>;

/// A `T` for each reactor, by its index.
#[derive(Default)]
pub(crate) struct Shards<T = Shard>(Mutex<Vec<Option<Arc<T>>>>);

impl<T: Default> Shards<T> {
    pub fn of_reactor(&self, index: usize) -> Arc<T> {
        let mut shards = self.0.lock();
        if shards.len() <= index {
            shards.resize(index + 1, None);
        }
        shards[index].get_or_insert_default().clone()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().flatten().cloned().collect()
    }
}

impl Shards {
    pub fn sum(&self) -> Stats {
        let shards = self.all();
        let sum = |counter: fn(&Shard) -> &Counter| shards.iter().map(|shard| counter(shard).get()).sum();
        Stats {
            reads: sum(|shard| &shard.reads),
            writes: sum(|shard| &shard.writes),
            read_bytes: sum(|shard| &shard.read_bytes),
            written_bytes: sum(|shard| &shard.written_bytes),
            metadata_ops: sum(|shard| &shard.metadata_ops),
            errors: sum(|shard| &shard.errors),
            media_errors: sum(|shard| &shard.media_errors),
            throttled: sum(|shard| &shard.throttled),
            throttled_nanos: sum(|shard| &shard.throttled_nanos),
        }
    }
}
