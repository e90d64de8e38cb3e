//! Who writes a volume, and who may open it for writing.

use uuid::Uuid;

/// A service, as a volume's header names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Writer {
    /// The same after a restart, and no other service's.
    pub service_id: Uuid,
    /// What others are told when they are refused. It may change from one open to the next.
    pub name: String,
}

impl Writer {
    pub const MAX_NAME_BYTES: usize = 256;

    /// Format 1 has only a name, which is `NQN (ID)` or an NQN that ends in `:ID`.
    pub(crate) fn of_format_1(name: String) -> Self {
        let last_part = name.trim_end_matches(')').rsplit([':', '(']).next();
        Self { service_id: last_part.and_then(|id| id.parse().ok()).unwrap_or_default(), name }
    }
}

/// How a service opens a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OpenAs {
    /// Any number may read beside the writer.
    Reader,
    /// Refused while another service holds the volume.
    Writer(Writer),
    /// A writer that has had the volume before. It is also refused if another has had it since.
    Returning(Writer),
    /// Replaces another writer, which must be powered off or fenced.
    Takeover(Writer),
}

impl OpenAs {
    pub(crate) fn writer(&self) -> Option<&Writer> {
        match self {
            Self::Reader => None,
            Self::Writer(writer) | Self::Returning(writer) | Self::Takeover(writer) => Some(writer),
        }
    }
}
