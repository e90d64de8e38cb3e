//! Who calls, and what they may do.

pub(crate) mod caller;
pub(crate) mod certificate;
pub(crate) mod policy;
pub(crate) mod view;
