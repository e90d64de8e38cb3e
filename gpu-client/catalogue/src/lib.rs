//! Files, checkpoints and KV blocks in a volume's store, which the service owns.
//!
//! - A [`Catalogue`] lists files, [`OpenFiles`] keep their bytes, and a [`Change`] publishes any number at once.
//! - A [`Checkpoint`] is the tensors of safetensors files.
//! - A [`Cache`] is one model's view of a volume of KV blocks.
//!
//! All of them reach the service through a [`Disk`], and block. They name bytes by an [`Object`], which a kernel on any
//! of the tenant's attachments can read or write.

#![forbid(unsafe_code)]

mod cache;
mod calls;
mod catalogue;
mod change;
mod checkpoint;
mod disk;
mod error;
mod hold;
mod import;
mod keys;
mod read_ahead;

pub use cache::{Cache, Evictions, Get, Identity, Put};
pub use calls::{erase, erase_for_blocks, usage};
pub use catalogue::{Catalogue, File, OpenFiles};
pub use change::Change;
pub use checkpoint::{Checkpoint, Header, Runs, Tensor, TensorSpec};
pub use disk::{Disk, Object};
pub use error::Error;
pub use forebay_calls::{Key, Kind, NameFault, Usage};
pub use import::Import;
