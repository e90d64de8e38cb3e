//! Copying between a file system and a volume, through the rings: raw bytes, and the named files of a store.
//!
//! What is fetched is plaintext, so it is written such that a failure leaves none of it behind. Each function
//! blocks, and tells its `on_copied` the bytes of each chunk.

#![forbid(unsafe_code)]

mod destination;
mod error;
mod files;
mod holes;
mod raw;

use std::sync::Arc;

pub use error::{Error, Result};
use forebay_admin::Control;
use forebay_gpu_client::{HostVolume, Lanes, Launcher, Options};
pub use raw::{Fetch, Source, put};

#[derive(PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Attaches with CPU lanes. The bytes start and end in host memory, so a GPU would only be a detour.
pub fn open(control: &Control, tenant: Option<&str>, name: &str, mode: Access) -> Result<HostVolume> {
    let (client, volume) = control.attach(tenant, name, Options::default().lanes(Lanes::Cpu))?;
    if mode == Access::Write && volume.is_read_only() {
        return Err(Error::ReadOnly(name.into()));
    }
    Ok(HostVolume::new(Arc::new(Launcher::new(&client)?), volume)?)
}
