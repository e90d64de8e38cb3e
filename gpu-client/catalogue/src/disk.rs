//! What this crate needs of a volume. `HostVolume` of `forebay-gpu-client` provides it.

use std::io;

use forebay_calls::Key;

/// Names the bytes of a file, a value or a draft, in reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub key: Key,
    /// Unless it is zero, a read is only for that value of the key.
    pub version: u32,
    pub size_bytes: u64,
}

/// Offsets and lengths need not be aligned.
pub trait Disk: Send + Sync {
    fn name(&self) -> &str;

    fn size_bytes(&self) -> u64;

    /// The volume's raw bytes.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// A store refuses it.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// The same for zeros in whole blocks of 4 KiB, which then take no space if the back end can help it.
    fn write_zeroes(&self, offset: u64, len_bytes: u64) -> io::Result<()>;

    fn flush(&self) -> io::Result<()>;

    /// An object that is gone is [`io::ErrorKind::NotFound`].
    fn read_object(&self, object: Object, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Writes bytes at an offset of each draft or file, all at the same time.
    fn write_objects(&self, parts: &[(Object, u64, &[u8])]) -> io::Result<()>;

    /// At least 4 KiB.
    fn max_call_bytes(&self) -> usize;

    /// Sends the call in the first `call_bytes` of `payload`, and gets the reply in the rest.
    fn call(&self, payload: &mut [u8], call_bytes: usize) -> io::Result<()>;
}
