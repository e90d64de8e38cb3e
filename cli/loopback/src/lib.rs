//! Private services for `forebay demo`, `bench` and `accept`: child processes with their volumes in RAM, and a
//! temporary folder. They and the folder go when this process ends, also by a signal.

mod error;
mod services;
mod supervisor;

pub use error::Error;
pub use services::{Loopback, ScratchVolume, Setup, Storage, TENANT, VOLUME};
pub use supervisor::Service;
