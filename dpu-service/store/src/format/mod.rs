//! The stored format. Two copies of a root point to the last chunk of a log, whose records describe the objects.

pub(crate) mod chunk;
pub(crate) mod object;
pub(crate) mod record;
pub(crate) mod root;
