//! Seeded stand-ins for the disk, the network and the link.

pub mod disk;
pub mod drive;
pub mod link;
pub mod net;
