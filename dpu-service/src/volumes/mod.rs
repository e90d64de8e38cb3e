//! From a volume in the document to a device that serves I/O.
//!
//! | Stage | Does | Holds |
//! |---|---|---|
//! | [`Supplies::gather`] | Fetches the key, and connects | Nothing |
//! | [`check`] | Opens the back end, and finds out whose data it holds. It can be abandoned without trace. | The volume's lock |
//! | [`admission::Admission`] | Claims the space, picks the UUID, and records both in the state | That, and the service's turn |
//! | [`Slot::open`] | Builds the stack, and starts to serve | The volume's lock |
//!
//! Only admission holds the turn, and it waits for no key and no target. So a volume that is stuck holds up no
//! other. Take a volume's lock before the turn, never after it.

mod admission;
mod check;
mod clearing;
pub(crate) mod monitor;
pub(crate) mod opener;
mod placement;
mod problem;
mod provenance;
pub(crate) mod records;
mod remote;
mod slot;
pub(crate) mod stand_in;
mod store;
mod stores;
mod supplies;
pub(crate) mod takeover;

pub(crate) use admission::{Admitted, Claims, check_unheld};
pub(crate) use check::{Checked, Request, cannot_shrink, check, locate, site_of};
pub(crate) use placement::Placement;
pub(crate) use problem::Problem;
pub(crate) use provenance::Continuity;
pub(crate) use slot::Slot;
pub(crate) use store::Store;
pub(crate) use supplies::Supplies;
pub(crate) use takeover::Takeover;

use crate::support::locks::Locks;

/// What all openings of volumes share.
#[derive(Default)]
pub(crate) struct Volumes {
    /// By a volume's name. Whoever opens, closes or changes the volume holds it.
    pub locks: Locks,
    pub claims: Claims,
    pub opener: opener::Opener,
    stores: stores::Stores,
}
