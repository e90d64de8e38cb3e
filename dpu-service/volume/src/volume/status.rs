//! The one place where a device's errors become NVMe statuses.

use forebay_block::IoError;
use forebay_nvme::Status;
use forebay_qos::Direction;
use forebay_reactor::Reactor;

use super::shared::Volume;

impl Volume {
    /// Logs the error. One of the medium is told by `direction`.
    #[cold]
    pub(crate) fn status_of(&self, reactor: &Reactor, error: IoError, direction: Direction) -> Status {
        if self.error_log.allows(reactor.now()) {
            tracing::warn!(volume = ?self.name(), "I/O failed: {error}");
        }
        match error {
            IoError::Corrupt => Status::UNRECOVERED_READ_ERROR.do_not_retry(),
            IoError::NoSpace => Status::CAPACITY_EXCEEDED.do_not_retry(),
            IoError::ReadOnly => Status::NAMESPACE_WRITE_PROTECTED.do_not_retry(),
            IoError::SharedBlock => Status::SHARED_BLOCK.do_not_retry(),
            IoError::Fenced => Status::RESERVATION_CONFLICT.do_not_retry(),
            // Retryable, so that a host with another path to the data takes it.
            IoError::Unreachable => Status::INTERNAL_PATH_ERROR,
            // A second flush might succeed, and would hide the loss.
            IoError::LostWrites => Status::WRITE_FAULT.do_not_retry(),
            IoError::Os(_) | IoError::Remote(_) => match direction {
                Direction::Read => Status::UNRECOVERED_READ_ERROR.do_not_retry(),
                Direction::Write => Status::WRITE_FAULT.do_not_retry(),
            },
        }
    }
}
