//! Counts of the objects that this process holds.

use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Connections and listeners.
    pub endpoints: usize,
    pub queue_pairs: usize,
    pub completion_queues: usize,
    pub regions: usize,
    pub windows: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Endpoint,
    QueuePair,
    CompletionQueue,
    Region,
    Window,
}

// Statistics only, so every access is relaxed.
static LIVE: [AtomicUsize; 5] = [const { AtomicUsize::new(0) }; 5];

impl Kind {
    pub fn created(self) {
        LIVE[self as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// An object that the library refused to destroy stays counted.
    pub fn destroyed(self, code: std::ffi::c_int) {
        if code == 0 {
            LIVE[self as usize].fetch_sub(1, Ordering::Relaxed);
        }
    }
}

pub fn census() -> Census {
    let live = |kind: Kind| LIVE[kind as usize].load(Ordering::Relaxed);
    Census {
        endpoints: live(Kind::Endpoint),
        queue_pairs: live(Kind::QueuePair),
        completion_queues: live(Kind::CompletionQueue),
        regions: live(Kind::Region),
        windows: live(Kind::Window),
    }
}
