//! Recycled, page-aligned memory for payloads. Each thread has a pool; any thread may give back to it.
//!
//! A pool grows to its working set and then allocates no more. What bounds it is admission: front ends
//! get a grant of memory before they start a command.

use std::cell::OnceCell;
use std::sync::{Arc, Weak};

use crossbeam::queue::ArrayQueue;

use crate::slab::{CLASSES, Piece, SMALLEST_PIECE};

/// The most free memory that one thread keeps in one size class.
const CACHED_BYTES: usize = 32 << 20;

type FreeList = ArrayQueue<Arc<Chunk>>;

thread_local! {
    static POOL: [OnceCell<Arc<FreeList>>; CLASSES] = const { [const { OnceCell::new() }; CLASSES] };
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
                return Arc::new(Self { piece: Piece::oversized(len), home: Weak::new() });
            };
            let list = list.get_or_init(|| Arc::new(ArrayQueue::new(CACHED_BYTES / size)));
            list.pop().unwrap_or_else(|| {
                Arc::new(Self { piece: Piece::of_class(class), home: Arc::downgrade(list) })
            })
        })
    }

    /// Recycles the chunk if this is its last user. If two last users race, it is freed instead.
    pub fn give_back(mut self: Arc<Self>) {
        if let Some(home) = Arc::get_mut(&mut self).and_then(|chunk| chunk.home.upgrade()) {
            let _ = home.push(self);
        }
    }
}
