//! The process.

pub(crate) mod options;
pub(crate) mod process;
pub(crate) mod systemd;
