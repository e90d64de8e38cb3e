//! What a volume remembers across restarts, so that no writer is told that a lost write is durable, and no
//! reservation is forgotten.

pub(crate) mod archive;
pub(crate) mod cache;
pub(crate) mod host_writes;
pub(crate) mod reservation;
pub(crate) mod saved;
pub(crate) mod unflushed;
