//! The block device interface and its buffers.
//!
//! Back ends implement [`Device`]; ciphers and fault injection wrap one and are one.

mod buffer;
mod device;
mod error;
mod exclusion;
mod pool;
mod prefetch;
mod slab;

pub use buffer::{IoBuf, Mapped};
pub use device::{Channel, Device, Geometry, Health, IoOp, PathReport, Protection, Report};
pub use error::IoError;
pub use exclusion::{Exclusion, WriterLock};
pub use pool::buffers_in_use;
pub use prefetch::{Lead, prefetch_block, prefetch_destination, prefetch_line};
pub use slab::Slab;

/// The most that one read or write of a [`Channel`] may cover: a front end's largest command, plus the
/// blocks that its unaligned ends touch. A device that takes less splits the call itself.
pub const MAX_IO_BYTES: usize = (1 << 20) + 4096;
