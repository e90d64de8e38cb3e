//! Seeded stand-ins for the disk, the network and the link, and what simulations share.

pub mod allocator;
pub mod archive;
pub mod delay;
pub mod disk;
pub mod drive;
pub mod link;
pub mod model;
pub mod net;
pub mod ring;
pub mod seeds;
pub mod wire;

/// Says that a test cannot run here. It writes past the test runner's capture, so that `tests/run` lists it.
pub fn skip(reason: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {reason}\n").as_bytes()).unwrap();
}
