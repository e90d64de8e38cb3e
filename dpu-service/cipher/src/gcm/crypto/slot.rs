//! The 32 bytes of metadata that open one version of a block.
//!
//! Each block has two slots, so that a write can record its new version while the old one is still readable.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::aws_lc;
use crate::gcm::layout::PAGE_BLOCKS;

pub type Salt = [u8; 12];

/// What is needed to decrypt one version of a block. With a counter of zero it is a marker instead,
/// which says that the block reads as zeros.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct TagSlot {
    pub salt: Salt,
    pub(super) counter: U32,
    pub tag: [u8; 16],
}
const _: () = assert!(size_of::<TagSlot>() == 32);

impl TagSlot {
    /// Opens nothing: not even a valid marker.
    pub const NONE: Self = Self::marker([0; 16]);

    pub const fn marker(tag: [u8; 16]) -> Self {
        Self { salt: [0; 12], counter: U32::ZERO, tag }
    }

    /// Whether it claims to be a marker. [`Keyring::is_marker`] checks the claim.
    pub fn has_no_data(&self) -> bool {
        self.counter == U32::ZERO
    }

    /// Compares in constant time.
    pub fn matches(&self, other: &Self) -> bool {
        aws_lc::equal(self.as_bytes(), other.as_bytes())
    }

    pub fn nonce(&self) -> [u8; 12] {
        let mut nonce = [0; 12];
        nonce[8..].copy_from_slice(self.counter.as_bytes());
        nonce
    }
}

/// A metadata page as it is stored.
pub type PageImage = [[TagSlot; 2]; PAGE_BLOCKS];

pub fn image_of(bytes: &[u8]) -> &PageImage {
    PageImage::ref_from_bytes(bytes).expect("one block")
}
