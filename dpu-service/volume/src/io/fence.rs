//! A front end's last check of whether a change may reach the device.

use forebay_block::IoError;

/// It is made after every wait in this crate (a pause, a range lock, a higher class), right before the
/// device gets a change or a chunk of one. A change that it fences off fails with a path error.
#[derive(Clone, Copy, Default)]
pub(super) struct FenceCheck<'a>(pub Option<&'a dyn Fn() -> bool>);

impl FenceCheck<'_> {
    #[inline]
    pub fn check(self) -> Result<(), IoError> {
        if self.0.is_none_or(|is_allowed| is_allowed()) { Ok(()) } else { Err(IoError::Unreachable) }
    }

    /// Whether `result` is that of a change which has been fenced off, and so no fault of the volume's.
    pub fn has_fenced(self, result: Result<(), IoError>) -> bool {
        result == Err(IoError::Unreachable) && self.check().is_err()
    }
}
