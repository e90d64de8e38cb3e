//! Devices that wrap another device, whatever its kind, and store nothing themselves.

mod read_back;
mod slice;

pub use read_back::ReadBack;
pub use slice::Slice;
