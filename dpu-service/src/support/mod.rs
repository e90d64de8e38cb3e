//! Small tools that know nothing of the service: limits, named locks, and ways to run work elsewhere.

mod limit;
mod locks;
mod tasks;

pub(crate) use limit::{LimitReached, PerCallerLimit, Permit};
pub(crate) use locks::{HeldLocks, Lock, Locks};
pub(crate) use tasks::{Reactors, blocking, until};
