//! What a store needs of its volume, on the calling reactor. Objects' own bytes do not go through it.

use forebay_block::IoBuf;
use forebay_calls::Error;
use forebay_nvme::Status;
use forebay_reactor::Op;

/// The unit in which space is given out.
pub const BLOCK: u64 = 4096;

pub type DiskOp<'a> = Op<'a, Result<(), Status>>;

/// Offsets and lengths are whole blocks, and a read or a write moves at most 1 MiB.
pub trait Disk {
    /// It may grow.
    fn size_bytes(&self) -> u64;

    /// How often the volume may have lost writes that were not flushed. A flush brings it up to date.
    fn losses(&self) -> u64;

    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a>;

    /// It is durable at completion.
    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a>;

    /// Makes a range read as zeros, and gives its space back to the storage.
    fn trim(&self, offset: u64, len_bytes: u64) -> DiskOp<'_>;

    fn flush(&self) -> DiskOp<'_>;

    /// Lets the reactor's other tasks run.
    fn yield_now(&self) -> Op<'_, ()>;

    /// Waits a moment for I/O on other reactors.
    fn nap(&self) -> Op<'_, ()>;
}

/// Reads bytes that the index depends on. They are damaged if the medium or the cipher says so.
pub(crate) async fn read_index(disk: &dyn Disk, offset: u64, len_bytes: u64) -> Result<IoBuf, Error> {
    let mut buf = IoBuf::new(len_bytes.next_multiple_of(BLOCK) as usize);
    if offset.checked_add(buf.len() as u64).is_none_or(|end| end > disk.size_bytes()) {
        return Err(Error::Outgrown);
    }
    match disk.read(offset, &mut buf).await {
        Err(status) if status.kind() == Status::UNRECOVERED_READ_ERROR => return Err(Error::Damaged),
        result => result?,
    }
    buf.truncate(len_bytes as usize);
    Ok(buf)
}

/// The same for bytes that it can do without.
pub(crate) async fn read_or_zeros(disk: &dyn Disk, offset: u64, len_bytes: u64) -> Result<IoBuf, Error> {
    match read_index(disk, offset, len_bytes).await {
        Err(Error::Damaged) => Ok(IoBuf::zeroed(len_bytes as usize)),
        result => result,
    }
}
