//! Local back ends: memory, files and block devices, and slices of any back end.

mod error;
mod file;
mod ram;
mod slice;

pub use error::BackendError;
pub use file::{Access, File, FileOptions};
pub use ram::Ram;
pub use slice::Slice;

/// The block size of every back end but a block device, which has its own.
const BLOCK_BYTES: u32 = 4096;

fn check_size(size_bytes: u64, block_size: u32) -> Result<(), BackendError> {
    match size_bytes > 0 && size_bytes.is_multiple_of(block_size.into()) {
        true => Ok(()),
        false => Err(BackendError::BadSize { size_bytes, block_size }),
    }
}
