//! The key of an object, as in NVMe's Key Value command set.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// 1 to 16 bytes. Keys of different lengths differ, even if one only adds zeros to the other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    padded: [u8; Self::MAX_BYTES],
    len: u8,
}

impl Key {
    // limit: store.key-bytes
    pub const MAX_BYTES: usize = 16;

    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut padded = [0; Self::MAX_BYTES];
        padded.get_mut(..bytes.len())?.copy_from_slice(bytes);
        (!bytes.is_empty()).then_some(Self { padded, len: bytes.len() as u8 })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.padded[..self.len.into()]
    }

    /// Its bytes, and then zeros.
    pub fn padded(&self) -> [u8; Self::MAX_BYTES] {
        self.padded
    }
}

impl From<[u8; Key::MAX_BYTES]> for Key {
    fn from(padded: [u8; Key::MAX_BYTES]) -> Self {
        Self { padded, len: Self::MAX_BYTES as u8 }
    }
}

/// In hex.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        Self::new(bytes).ok_or_else(|| de::Error::invalid_length(bytes.len(), &"1 to 16 bytes"))
    }
}
