//! How a volume's bytes rest on its back end, and the properties that follow. No I/O.

use std::fmt;

use forebay_cipher::{CipherError, Gcm};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Plain,
    Xts { sector_size: u32 },
    Gcm,
}

/// How many services may write a volume at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    One,
    Many,
}

impl Format {
    pub fn writers(self) -> Writers {
        match self {
            Self::Plain | Self::Xts { .. } => Writers::Many,
            Self::Gcm => Writers::One,
        }
    }

    /// Whether a header must be written before the first use. It then tells the volume's size and UUID.
    pub fn needs_formatting(self) -> bool {
        self == Self::Gcm
    }

    /// Whether any key opens it, so that only a fingerprint kept elsewhere can tell a wrong one.
    pub fn takes_any_key(self) -> bool {
        matches!(self, Self::Xts { .. })
    }

    /// Whether it writes again what its back end may have lost.
    pub fn replays_lost_writes(self) -> bool {
        self == Self::Gcm
    }

    /// How much of its back end a volume of this size takes.
    pub fn stored_bytes(self, size_bytes: u64) -> Result<u64, CipherError> {
        match self {
            Self::Plain | Self::Xts { .. } => Ok(size_bytes),
            Self::Gcm => Gcm::backend_bytes(size_bytes),
        }
    }

    /// The size of the largest volume that fits in `stored_bytes`.
    pub fn usable_bytes(self, stored_bytes: u64) -> Result<u64, CipherError> {
        match self {
            Self::Plain => Ok(stored_bytes),
            Self::Xts { sector_size } => Ok(stored_bytes - stored_bytes % u64::from(sector_size)),
            Self::Gcm => Gcm::volume_bytes(stored_bytes),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => f.write_str("unencrypted data"),
            Self::Xts { sector_size } => write!(f, "XTS data with {sector_size}-byte sectors"),
            Self::Gcm => f.write_str("a GCM volume"),
        }
    }
}
