//! Why a volume is not online.

use std::fmt::Display;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Problem {
    /// The volume's state in `status`.
    pub state: &'static str,
    /// The field of the volume that is most likely at fault.
    pub field: &'static str,
    pub reason: String,
    /// Whether it is a mistake, for which a document that adds or changes the volume is refused.
    /// Otherwise, and for a volume that is already saved, the volume waits and is tried again.
    pub refuses: bool,
}

impl Problem {
    pub fn mistake(field: &'static str, reason: impl Display) -> Self {
        Self { state: "offline", field, reason: reason.to_string(), refuses: true }
    }

    pub fn unreachable(reason: impl Display) -> Self {
        Self { refuses: false, ..Self::mistake("backend", reason) }
    }

    pub fn bad_key(reason: impl Display) -> Self {
        Self { state: "locked", ..Self::mistake("key", reason) }
    }

    pub fn key_unavailable(reason: impl Display) -> Self {
        Self { refuses: false, ..Self::bad_key(reason) }
    }

    /// Makes a problem of one of the secrets in `fabric` that of the volume.
    pub fn in_fabric(self) -> Self {
        Self { field: "fabric", reason: format!("{}: {}", self.field, self.reason), ..self }
    }

    pub fn unformatted(name: &str) -> Self {
        let reason = format!("its back end has no GCM header; `forebay format {name}` writes one");
        Self { state: "unformatted", ..Self::unreachable(reason) }
    }
}
