//! Counters that each reactor keeps for itself and any thread may sum.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam::utils::CachePadded;
use forebay_reactor::Reactor;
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
pub struct Shards<T>(Mutex<Vec<Option<Arc<T>>>>);

impl<T: Default> Shards<T> {
    /// The one that `reactor` writes.
    pub fn on(&self, reactor: &Reactor) -> Arc<T> {
        let mut shards = self.0.lock();
        if shards.len() <= reactor.index() {
            shards.resize(reactor.index() + 1, None);
        }
        shards[reactor.index()].get_or_insert_default().clone()
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().flatten().cloned().collect()
    }

    /// One counter's total over all reactors.
    pub fn sum(&self, counter: fn(&T) -> &Counter) -> u64 {
        self.0.lock().iter().flatten().map(|shard| counter(shard).get()).sum()
    }
}

impl Stats {
    pub(crate) fn sum(shards: &Shards<Shard>) -> Self {
        Self {
            reads: shards.sum(|shard| &shard.reads),
            writes: shards.sum(|shard| &shard.writes),
            read_bytes: shards.sum(|shard| &shard.read_bytes),
            written_bytes: shards.sum(|shard| &shard.written_bytes),
            metadata_ops: shards.sum(|shard| &shard.metadata_ops),
            errors: shards.sum(|shard| &shard.errors),
            media_errors: shards.sum(|shard| &shard.media_errors),
            throttled: shards.sum(|shard| &shard.throttled),
            throttled_nanos: shards.sum(|shard| &shard.throttled_nanos),
        }
    }
}
