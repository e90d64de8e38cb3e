//! The scheduler as front ends meet it, on the virtual clock.

mod classes;
mod limits;
mod pools;
mod rig;
