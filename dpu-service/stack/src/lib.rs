//! The block devices between a volume and its back end.
//!
//! A [`Format`] says how the bytes rest, and what follows from that. [`examine`] finds out what a slice of a
//! back end holds, an [`Identity`] says whose data that is, and [`build`] puts the layers on it. The control
//! plane and the simulation both open volumes through these, on a reactor.

#![forbid(unsafe_code)]

mod build;
mod examine;
mod format;
mod identity;

pub use build::{Encryption, Stack, StackSpec, build};
pub use examine::{Signature, examine, find_signature};
pub use format::{Format, Writers};
pub use identity::{Identity, StorageId};
