//! The interface between the layers of a volume, and the parts that its implementations share.
//!
//! A back end implements [`Device`], which all reactors share, and [`Channel`], which is one reactor's handle
//! on it. Ciphers, slices and fault injection wrap a device and are one. Data moves in an [`IoBuf`], and a
//! queue keeps the commands that it has handed to a device in an [`InFlight`] table.

mod buffer;
mod coarse_count;
mod device;
mod error;
mod exclusion;
mod failure_streak;
mod huge_pages;
mod in_flight;
mod permits;
mod pool;
mod prefetch;
mod slab;

pub use buffer::{IoBuf, Mapped};
pub use coarse_count::CoarseCount;
pub use device::{Channel, Device, Geometry, Health, IoOp, Pacer, PathReport, Protection, Report};
pub use error::IoError;
pub use exclusion::{Exclusion, WriterLock};
pub use failure_streak::{FailureStreak, Failures};
pub use huge_pages::{HugeOnceUsed, huge_page_bytes};
pub use in_flight::{InFlight, Pending};
pub use permits::{Closed, Permits};
pub use pool::buffers_in_use;
pub use prefetch::{Lead, prefetch_block, prefetch_destination, prefetch_line};
pub use slab::Slab;

/// The most that one read or write of a [`Channel`] may cover: a front end's largest command, plus the
/// blocks that its unaligned ends touch. A device that takes less splits the call itself.
pub const MAX_IO_BYTES: usize = (1 << 20) + 4096;
