//! Key wrapping, as in LUKS: the volume key is stored encrypted under the operator's key, so that an erasure has
//! little to overwrite.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::aws_lc::{self, GcmKey, Secret};

/// A volume key under another key. Unused, it is all zeros.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct KeySlot {
    salt: [u8; 32],
    wrapped: [u8; 32],
    tag: [u8; 16],
}

impl KeySlot {
    pub fn wrap(key: &[u8], uuid: &[u8; 16], volume_key: &[u8; 32]) -> Self {
        let salt = aws_lc::random();
        let mut wrapped = [0; 32];
        let tag = Self::cipher(key, &salt).seal(&[0; 12], uuid, volume_key, &mut wrapped);
        Self { salt, wrapped, tag }
    }

    pub fn unwrap(&self, key: &[u8], uuid: &[u8; 16]) -> Option<Secret> {
        let mut volume_key = Secret::default();
        let cipher = Self::cipher(key, &self.salt);
        let is_authentic = cipher.open(&[0; 12], uuid, self.wrapped[..].into(), &self.tag, &mut *volume_key);
        is_authentic.then_some(volume_key)
    }

    pub fn is_used(&self) -> bool {
        *self != Self::new_zeroed()
    }

    /// Each salt gives a key that is used once, so the nonce can be zero.
    fn cipher(key: &[u8], salt: &[u8; 32]) -> GcmKey {
        GcmKey::new(&aws_lc::hmac_sha256(key, &[&b"forebay wrap"[..], salt].concat()))
    }
}
