//! Keeps other services from writing our slice, by carrying out the rules of `registration` at each target.
//!
//! A reservation is taken only to fence a writer on a target that cannot end its controllers.

mod acquisition;
mod keeper;
pub(super) mod monitor;
mod registrar;

pub(crate) use keeper::RegistrationKeeper;
pub(crate) use registrar::Registrar;
