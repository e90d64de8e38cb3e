//! What the target's reactors share.
//!
//! The `registry` has the ports and the subsystems, and a subsystem knows its controllers. A controller
//! reaches its queues, which may be on any reactors, through their handles.

mod auth_policy;
mod connections;
mod controller;
pub(crate) mod discovery;
pub(crate) mod events;
mod handle;
mod loss_reports;
mod nsid_map;
mod port;
mod registry;
pub(crate) mod sizing;
mod subsystem;

pub(crate) use auth_policy::{Protection, Tls};
pub(crate) use connections::Connection;
pub(crate) use controller::{Controller, ControllerLimits, Kind};
pub(crate) use handle::{Message, QueueHandle};
pub(crate) use loss_reports::HostWriter;
pub(crate) use port::Port;
pub(crate) use registry::{Registry, Shared};
pub(crate) use sizing::OVER_CAP;
pub(crate) use subsystem::{NamespaceView, Subsystem};
