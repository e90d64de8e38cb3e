//! The state folder: everything that survives a restart. Its formats are stored data, and stay readable.

pub(crate) mod crash;
pub(crate) mod folder;
pub(crate) mod records;
pub(crate) mod saved;
pub(crate) mod usage;
