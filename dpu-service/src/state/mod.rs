//! What survives a restart.

pub(crate) mod crash;
pub(crate) mod saved;
pub(crate) mod usage;
