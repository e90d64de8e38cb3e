//! Tenant limits on IOPS and bandwidth.
//!
//! A tenant has one [`Budget`], which all reactors draw on. Each reactor queues that tenant's commands
//! at its own [`Gate`]. Throttling delays a command and never fails it.

mod budget;
mod gate;
mod limits;

pub use budget::Budget;
pub use gate::Gate;
pub use limits::{Cost, Direction, Limits};
