//! Small tools that the other parts share.

pub(crate) mod limit;
pub(crate) mod locks;
