//! Recycled, page-aligned memory for payloads. Each thread has a pool; any thread may give back to it.
//!
//! A pool grows to its working set and then allocates no more. What bounds it is admission: front ends
//! get a grant of memory before they start a command.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use crossbeam::queue::ArrayQueue;
use parking_lot::Mutex;

use crate::slab::{CLASSES, Piece, SMALLEST_PIECE};

/// The most free memory that one thread keeps in one size class.
const CACHED_BYTES: usize = 32 << 20;

type FreeList = ArrayQueue<Arc<Chunk>>;

thread_local! {
    static POOL: [OnceCell<Arc<FreeList>>; CLASSES] = const { [const { OnceCell::new() }; CLASSES] };
}

/// Chunks in use or cached. A statistic, so every access is relaxed.
static CHUNKS: AtomicUsize = AtomicUsize::new(0);
static FREE_LISTS: Mutex<Vec<Weak<FreeList>>> = Mutex::new(Vec::new());

/// How many pooled buffers this process holds, for finding leaks. Exact only while none changes hands.
pub fn buffers_in_use() -> usize {
    let cached = FREE_LISTS.lock().iter().filter_map(Weak::upgrade).map(|list| list.len()).sum();
    CHUNKS.load(Ordering::Relaxed).saturating_sub(cached)
}

fn new_free_list(chunk_bytes: usize) -> Arc<FreeList> {
    let (list, mut all) = (Arc::new(ArrayQueue::new(CACHED_BYTES / chunk_bytes)), FREE_LISTS.lock());
    all.retain(|list| list.strong_count() > 0);
    all.push(Arc::downgrade(&list));
    list
}

pub(crate) struct Chunk {
    pub piece: Piece,
    home: Weak<FreeList>,
}

impl Chunk {
    /// A chunk of at least `len` initialised bytes that nothing else refers to.
    pub fn take(len: usize) -> Arc<Self> {
        let size = len.max(SMALLEST_PIECE).next_power_of_two();
        let class = (size / SMALLEST_PIECE).ilog2() as usize;
        POOL.with(|pool| {
            let Some(list) = pool.get(class) else {
                return Self::new(Piece::oversized(len), Weak::new());
            };
            let list = list.get_or_init(|| new_free_list(size));
            list.pop().unwrap_or_else(|| Self::new(Piece::of_class(class), Arc::downgrade(list)))
        })
    }

    fn new(piece: Piece, home: Weak<FreeList>) -> Arc<Self> {
        CHUNKS.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { piece, home })
    }

    /// Recycles the chunk if this is its last user. If two last users race, it is freed instead.
    pub fn give_back(mut self: Arc<Self>) {
        if let Some(home) = Arc::get_mut(&mut self).and_then(|chunk| chunk.home.upgrade()) {
            let _ = home.push(self);
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        CHUNKS.fetch_sub(1, Ordering::Relaxed);
    }
}
