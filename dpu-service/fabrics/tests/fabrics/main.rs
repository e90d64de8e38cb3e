//! The real target and initiator, on a simulated network and clock unless a test says otherwise.

mod data;
mod world;
