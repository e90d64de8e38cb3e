//! What is running.

pub(crate) mod snapshot;
