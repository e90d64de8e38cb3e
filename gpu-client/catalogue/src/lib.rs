//! Named files in a volume, published atomically. docs/formats.md has the stored format.
//!
//! A [`Catalogue`] is what a volume held at one moment. A [`Change`] writes only to space that no published
//! file has, and then publishes all of itself with one write.

#![forbid(unsafe_code)]

mod catalogue;
mod change;
mod disk;
mod error;
mod format;
mod import;
mod lease;

pub use catalogue::Catalogue;
pub use change::Change;
pub use disk::Disk;
pub use error::Error;
pub use format::File;
pub use import::Import;
