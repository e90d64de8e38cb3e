//! A front end's last word on whether a change may reach the device.

use forebay_block::IoError;

/// Asked after every wait in this crate (a pause, a range lock, a higher class), right before the
/// device gets a change or a piece of one. A change that it stops fails with a path error.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lease<'a>(pub Option<&'a dyn Fn() -> bool>);

impl Lease<'_> {
    pub fn check(self) -> Result<(), IoError> {
        if self.0.is_none_or(|holds| holds()) { Ok(()) } else { Err(IoError::Unreachable) }
    }

    /// Whether `result` is of a change that the lease stopped, which is no fault of the volume's.
    pub fn stopped(self, result: &Result<(), IoError>) -> bool {
        *result == Err(IoError::Unreachable) && self.check().is_err()
    }
}
