//! Fetches volumes' keys and NVMe-oF secrets. A document holds only references to them: a file or a command.

pub(crate) mod cache;
pub(crate) mod hosts;
