//! The atomics and locks that the service's files use under `cfg(loom)`. Each can be weakened at one call site.

pub mod atomic;
mod lock;

pub use atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
pub use lock::{Backoff, Mutex};
