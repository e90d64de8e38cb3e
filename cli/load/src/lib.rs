//! The load generator of `forebay bench`, `accept`, `check` and `demo`: random I/O from the built-in kernel.
//!
//! No figure is given unless every byte that was read matched a checksum, and the service counted as many bytes
//! as the kernel did. A launch blocks the thread that asks for it.

mod error;
mod grid;
mod load;
mod measure;
mod store;

pub use error::Error;
pub use load::{DEFAULT_SPAN_BYTES, Load, OnStep, UNWATCHED};
pub use measure::{Measurement, Work, confirm_count, measure};
pub use store::{erase_scratch_store, wait_for_store};
