//! NVMe and NVMe over Fabrics wire formats.

#![no_std]

mod status;

pub use status::Status;
