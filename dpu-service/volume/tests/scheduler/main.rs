//! The scheduler as front ends meet it, on the virtual clock.

mod classes;
mod fleet;
mod gcm;
mod limits;
mod memory;
mod pools;
mod rig;
