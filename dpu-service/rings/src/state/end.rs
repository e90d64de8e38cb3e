//! The ways in which an attachment ends.

use crate::link::interface::LinkDown;

/// Why an attachment ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum End {
    #[error("it was detached")]
    Detached,
    #[error("it was suspended")]
    Suspended,
    #[error("the client's memory can no longer be reached")]
    LinkDown,
    #[error("queue {queue} is mangled: {fault}")]
    Mangled { queue: u32, fault: &'static str },
}

impl End {
    /// Whether kernels are left to wait, for another attachment to finish their commands.
    pub fn is_resumable(self) -> bool {
        matches!(self, Self::Suspended | Self::LinkDown)
    }
}

impl From<LinkDown> for End {
    fn from(_: LinkDown) -> Self {
        Self::LinkDown
    }
}
