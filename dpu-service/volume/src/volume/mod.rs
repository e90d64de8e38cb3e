//! A volume: the object that all threads share, and each reactor's channel to its device.

pub(crate) mod contents;
mod failures;
pub(crate) mod hosts;
pub(crate) mod local_channel;
mod losses;
pub(crate) mod pacing;
mod range_lock;
mod reservations;
pub(crate) mod shared;
mod status;
