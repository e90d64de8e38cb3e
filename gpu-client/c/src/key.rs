//! `forebay_key`.

use forebay_catalogue::Key;

use crate::arguments::items;
use crate::failure::{Failure, invalid};

#[repr(C)]
pub struct RawKey {
    bytes: [u8; Key::MAX_BYTES],
    len: u32,
}

impl From<Key> for RawKey {
    fn from(key: Key) -> Self {
        Self { bytes: key.padded(), len: key.as_bytes().len() as u32 }
    }
}

impl RawKey {
    pub(crate) fn read(&self) -> Result<Key, Failure> {
        let key = self.bytes.get(..self.len as usize).and_then(Key::new);
        key.ok_or_else(|| invalid(format!("a key has 1 to 16 bytes, not {}", self.len)))
    }

    /// # Safety
    /// As for [`items`].
    pub(crate) unsafe fn read_all(keys: *const Self, count: usize) -> Result<Vec<Key>, Failure> {
        // SAFETY: the caller's promise.
        unsafe { items("keys", keys, count)? }.iter().map(Self::read).collect()
    }
}
