//! Small tools that know nothing of the service: limits, named locks, and ways to run work elsewhere.

pub(crate) mod limit;
pub(crate) mod locks;
mod tasks;

pub(crate) use tasks::{Reactors, blocking, until};
