//! Encrypted volumes over any block device.

mod key;

pub use key::{Key, KeyError};
