//! Formatting, rotating, scrubbing and erasing volumes.

pub(crate) mod format;
pub(crate) mod operation;
pub(crate) mod rekeying;
