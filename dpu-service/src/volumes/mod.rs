//! From a volume in the document to a device that serves I/O.
//!
//! Opening has three stages. [`Supplies::gather`] waits for others, and needs no turn. A [`Batch`] opens
//! back ends and checks them, and can be abandoned without trace. [`Slot::open`] then starts to serve.

mod batch;
pub(crate) mod cipher;
mod problem;
mod remote;
mod slot;
pub(crate) mod stand_in;
mod store;
mod supplies;
mod takeover;

pub(crate) use batch::{Batch, Prepared};
pub(crate) use problem::Problem;
pub(crate) use slot::Slot;
pub(crate) use store::{Placement, Store};
pub(crate) use supplies::Supplies;
pub(crate) use takeover::Takeover;
