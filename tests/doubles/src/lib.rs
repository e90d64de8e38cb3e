//! Seeded stand-ins for the disk, the network and the link, and what simulations share.

pub mod allocator;
pub mod archive;
pub mod disk;
pub mod drive;
pub mod link;
pub mod model;
pub mod net;
pub mod seeds;
pub mod wire;
