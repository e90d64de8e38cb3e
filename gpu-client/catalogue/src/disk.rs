//! What a catalogue needs of the volume that holds it.

use std::io;

pub(crate) const BLOCK: u64 = 4096;

/// A volume. Offsets and lengths need not be aligned, and a write is durable after a later flush.
pub trait Disk: Send + Sync {
    fn name(&self) -> &str;
    fn size_bytes(&self) -> u64;
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn flush(&self) -> io::Result<()>;
}
