//! What tells one volume's data from another's, whatever path leads to it. No I/O.
//!
//! The saved state holds these types, so their serialized form must not change.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Format;

/// A back end, by what outlasts a reboot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StorageId {
    /// It outlasts nothing, and so equals no other.
    Ram,
    /// See [`forebay_backends::FileIdentity`].
    File { mark: Option<Uuid>, inode: u64, born: Option<u64> },
    /// A namespace or a block device, by its UUID, WWID or the like.
    Device { identifier: String },
    /// One that has no identifier, by the ways in which a document has spelled it.
    Unnamed { addresses: Vec<String> },
    /// Another service's cache. One may take the place of another, at the cost of misses.
    SharedCache,
}

impl StorageId {
    /// Whether both are the very same storage.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::File { mark, inode, born },
                Self::File { mark: other_mark, inode: other_inode, born: other_born },
            ) => {
                // File systems soon give a deleted file's inode to a new one.
                let is_reused = born != other_born || (born.is_none() && mark != other_mark);
                inode == other_inode && !is_reused
            }
            (Self::Device { .. } | Self::SharedCache, _) => self == other,
            (Self::Unnamed { addresses }, Self::Unnamed { addresses: others }) => {
                addresses.iter().any(|address| others.contains(address))
            }
            _ => false,
        }
    }

    /// Whether `other` is this storage, or a file that has been moved or restored from it.
    pub fn is_or_was(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { mark: Some(ours), .. }, Self::File { mark: Some(theirs), .. }) => ours == theirs,
            _ => self.is(other),
        }
    }
}

impl fmt::Display for StorageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ram => f.write_str("RAM"),
            Self::SharedCache => f.write_str("a shared cache"),
            Self::File { mark: Some(mark), inode, .. } => write!(f, "the file {mark} (inode {inode})"),
            Self::File { mark: None, inode, .. } => write!(f, "a file with no mark (inode {inode})"),
            Self::Device { identifier } => write!(f, "the device {identifier:?}"),
            Self::Unnamed { addresses } => write!(f, "a device with no identifier at {addresses:?}"),
        }
    }
}

/// What was found where a volume lies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub storage: StorageId,
    pub offset_bytes: u64,
    pub format: Format,
    /// The UUID in its header, if its format has one.
    pub header: Option<Uuid>,
}

impl Identity {
    /// Data with a header is known by that wherever it lies, and other data by its place.
    pub fn is_same_data(&self, other: &Self) -> bool {
        let is_alike = self.format == other.format && self.header == other.header;
        let is_in_place = self.storage.is_or_was(&other.storage) && self.offset_bytes == other.offset_bytes;
        is_alike && (self.header.is_some() || is_in_place)
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        self.storage.is(&other.storage) && self.offset_bytes == other.offset_bytes
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.header {
            _ if self.storage == StorageId::SharedCache => write!(f, "{}", self.storage)?,
            Some(uuid) => write!(f, "the GCM volume {uuid} in {}", self.storage)?,
            None => write!(f, "{} in {}", self.format, self.storage)?,
        }
        match self.offset_bytes {
            0 => Ok(()),
            offset => write!(f, " from byte {offset}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(mark: Option<u128>, inode: u64, born: Option<u64>) -> StorageId {
        StorageId::File { mark: mark.map(Uuid::from_u128), inode, born }
    }

    #[test]
    fn a_file_is_known_by_its_mark_or_else_by_an_inode_that_was_not_reused() {
        for (saved, found, is, is_or_was) in [
            (file(Some(1), 7, Some(5)), file(Some(1), 7, Some(5)), true, true),
            // Moved to another file system, or restored with its attributes.
            (file(Some(1), 7, Some(5)), file(Some(1), 8, Some(6)), false, true),
            // Deleted, and another made under its inode.
            (file(Some(1), 7, Some(5)), file(None, 7, Some(6)), false, false),
            (file(Some(1), 7, None), file(Some(2), 7, None), false, false),
            (file(Some(1), 7, None), file(None, 7, None), false, false),
            // Opened read-only, and marked since by its writer.
            (file(None, 7, Some(5)), file(Some(1), 7, Some(5)), true, true),
            (file(None, 7, None), file(None, 8, None), false, false),
            (StorageId::Ram, StorageId::Ram, false, false),
        ] {
            assert_eq!((saved.is(&found), saved.is_or_was(&found)), (is, is_or_was), "{saved} and {found}");
        }
    }

    #[test]
    fn only_a_header_follows_its_data_to_another_place() {
        let plain = Identity {
            storage: file(Some(1), 7, None),
            offset_bytes: 0,
            format: Format::Plain,
            header: None,
        };
        assert!(plain.is_same_data(&plain));
        assert!(!plain.is_same_data(&Identity { offset_bytes: 4096, ..plain.clone() }));
        assert!(!plain.is_same_data(&Identity { format: Format::Xts { sector_size: 512 }, ..plain.clone() }));

        let gcm = Identity { format: Format::Gcm, header: Some(Uuid::from_u128(9)), ..plain };
        assert!(gcm.is_same_data(&Identity {
            storage: file(None, 8, None),
            offset_bytes: 4096,
            ..gcm.clone()
        }));
        assert!(!gcm.is_same_data(&Identity { header: Some(Uuid::from_u128(10)), ..gcm.clone() }));
    }
}
