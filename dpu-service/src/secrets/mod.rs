//! Fetches keys and NVMe-oF secrets.

pub(crate) mod cache;
pub(crate) mod hosts;
