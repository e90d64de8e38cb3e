//! Recycled, page-aligned memory for payloads. Each thread has a pool; any thread may give back to it.
//!
//! A pool grows to its working set and then allocates no more. What bounds it is admission: front ends
//! get a grant of memory before they start a command.

use std::alloc::{self, Layout};
use std::cell::OnceCell;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use crossbeam::queue::ArrayQueue;

const ALIGN: usize = 4096;
/// Sizes from 4 KiB to 2 MiB, doubling.
const CLASSES: usize = 10;
/// The most free memory that one thread keeps in one size class.
const CACHED_BYTES: usize = 32 << 20;

type FreeList = ArrayQueue<Arc<Chunk>>;

thread_local! {
    static POOL: [OnceCell<Arc<FreeList>>; CLASSES] = const { [const { OnceCell::new() }; CLASSES] };
}

pub(crate) struct Chunk {
    pub start: NonNull<u8>,
    layout: Layout,
    home: Weak<FreeList>,
}

// SAFETY: a chunk only owns its allocation; `IoBuf` governs access to the bytes.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

impl Chunk {
    /// A chunk of at least `len` initialised bytes that nothing else refers to.
    pub fn take(len: usize) -> Arc<Self> {
        let size = len.max(ALIGN).next_power_of_two();
        POOL.with(|pool| {
            let Some(list) = pool.get((size / ALIGN).ilog2() as usize) else {
                return Self::allocate(len, Weak::new());
            };
            let list = list.get_or_init(|| Arc::new(ArrayQueue::new(CACHED_BYTES / size)));
            list.pop().unwrap_or_else(|| Self::allocate(size, Arc::downgrade(list)))
        })
    }

    fn allocate(size: usize, home: Weak<FreeList>) -> Arc<Self> {
        let layout = Layout::from_size_align(size, ALIGN).expect("a buffer fits the address space");
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Arc::new(Self { start: start.unwrap_or_else(|| alloc::handle_alloc_error(layout)), layout, home })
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
        // SAFETY: `allocate` made it with this layout, and no buffer refers to it any more.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}
