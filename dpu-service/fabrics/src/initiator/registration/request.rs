//! What a writer asks for, and why it may be refused.

use std::ops::Range;

use forebay_block::IoError;
use forebay_nvme::Status;
use forebay_nvme::writer::Contents;
use uuid::Uuid;

/// What may be done about another service that writes where we are to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Takeover {
    #[default]
    Refused,
    /// The volume's one writer is replaced, where it can be fenced.
    Fenced,
    /// Whoever is in the way is replaced: the operator says that it is powered off.
    Forced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistrationRequest {
    /// It starts at the offset that the namespace was opened with.
    pub extent: Range<u64>,
    pub contents: Contents,
    pub takeover: Takeover,
    /// The service that the volume's header names as its writer, if that is another.
    pub replaces: Option<Uuid>,
}

impl RegistrationRequest {
    pub fn new(extent: Range<u64>, contents: Contents) -> Self {
        Self { extent, contents, takeover: Takeover::Refused, replaces: None }
    }
}

/// A `service` is the start of a service's ID.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegistrationError {
    #[error(
        "it overlaps a volume of the service {service:07x}…, which has bytes {} to {} of the namespace",
        extent.start,
        extent.end
    )]
    Overlap { extent: Range<u64>, service: u32 },
    #[error("the volume is held for writing by the service {service:07x}…")]
    Held { service: u32 },
    #[error("the volume is held for writing by another service that runs from a copy of this state folder")]
    Clone,
    #[error("the service {service:07x}… writes the volume too, and one of the two writes parts of blocks")]
    ReadModifyWrite { service: u32 },
    #[error("the service {service:07x}… writes the volume too, and without a header nothing can keep it out")]
    Shared { service: u32 },
    #[error("another service has taken the volume over")]
    Replaced,
    #[error("the registration lapsed during a write to part of a block")]
    Interrupted,
    #[error("another host has reserved its namespace")]
    Reserved,
    #[error("its target has no room for another registrant")]
    NoRoom,
    #[error("its namespace has too many registrants to list")]
    TooManyRegistrants,
    #[error("a slice must start where it was opened, and end within the first 8 PiB of its namespace")]
    BadExtent,
    #[error("the target refused a reservation command: {0}")]
    Status(Status),
    #[error("{0}")]
    Unreachable(String),
}

impl From<RegistrationError> for IoError {
    fn from(error: RegistrationError) -> Self {
        match error {
            RegistrationError::Unreachable(_) | RegistrationError::Interrupted => Self::Unreachable,
            RegistrationError::ReadModifyWrite { .. } => Self::SharedBlock,
            RegistrationError::Status(status) => status.into(),
            _ => Self::Fenced,
        }
    }
}
