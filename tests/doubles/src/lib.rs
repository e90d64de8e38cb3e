//! Seeded stand-ins for the disk, the network and the link.

pub mod disk;
pub mod link;
pub mod net;
