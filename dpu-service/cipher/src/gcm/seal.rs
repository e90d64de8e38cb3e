//! A block's cryptography: slots, zero markers and subkeys.

use std::sync::Arc;

use uuid::Uuid;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use crate::aws_lc::{self, Aes, GcmKey, Secret, Source};

/// How many subkeys a reactor keeps ready. Deriving one again costs less than a block does.
const SUBKEYS: usize = 64;

type Salt = [u8; 12];

/// What is needed to decrypt one version of a block. With a counter of zero it is a marker instead,
/// which says that the block reads as zeros.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Slot {
    salt: Salt,
    counter: U32,
    tag: [u8; 16],
}
const _: () = assert!(size_of::<Slot>() == 32);

impl Slot {
    /// Opens nothing: not even a valid marker.
    pub const NONE: Self = Self { salt: [0; 12], counter: U32::ZERO, tag: [0; 16] };

    /// Whether it claims to be a marker. [`VolumeKeys::is_marker`] checks the claim.
    pub fn has_no_data(&self) -> bool {
        self.counter == U32::ZERO
    }

    fn nonce(&self) -> [u8; 12] {
        let mut nonce = [0; 12];
        nonce[8..].copy_from_slice(self.counter.as_bytes());
        nonce
    }
}

/// The volume key, and the keys that derive from it.
pub struct VolumeKeys {
    uuid: Uuid,
    volume: Secret,
    data: Aes,
    /// CMAC's first subkey under `data`.
    k1: Zeroizing<u128>,
    marker: Aes,
    mac: Secret,
}

impl VolumeKeys {
    pub fn new(volume: Secret, uuid: Uuid) -> Arc<Self> {
        let derive = |label: &[u8]| aws_lc::hmac_sha256(&*volume, &[label, uuid.as_bytes()].concat());
        let data = Aes::new(&derive(b"forebay data"));
        let (marker, mac) = (Aes::new(&derive(b"forebay marker")), derive(b"forebay mac"));
        let l = Zeroizing::new(u128::from_be_bytes(data.encrypt([0; 16])));
        let k1 = Zeroizing::new((*l << 1) ^ ((*l >> 127) * 0x87));
        Arc::new(Self { uuid, volume, data, k1, marker, mac })
    }

    pub fn volume_key(&self) -> &Secret {
        &self.volume
    }

    /// Authenticates a header or a page of the map.
    pub fn mac(&self, bytes: &[u8]) -> [u8; 32] {
        *aws_lc::hmac_sha256(&*self.mac, bytes)
    }

    pub fn marker(&self, block: u64) -> Slot {
        Slot { tag: self.marker.encrypt(u128::from(block).to_le_bytes()), ..Slot::new_zeroed() }
    }

    pub fn is_marker(&self, block: u64, slot: &Slot) -> bool {
        slot.has_no_data() && aws_lc::equal(slot.as_bytes(), self.marker(block).as_bytes())
    }

    /// The key derivation of XAES-256-GCM (c2sp.org/XAES-256-GCM); the salt is its nonce's first half.
    fn subkey(&self, salt: &Salt) -> Secret {
        let mut key = Secret::default();
        for (half, number) in key.chunks_exact_mut(16).zip(1..) {
            let mut message = [0, number, b'X', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            message[4..].copy_from_slice(salt);
            half.copy_from_slice(&self.data.encrypt((u128::from_be_bytes(message) ^ *self.k1).to_be_bytes()));
        }
        key
    }

    fn associated_data(&self, block: u64) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(self.uuid.as_bytes());
        bytes[16..].copy_from_slice(&block.to_le_bytes());
        bytes
    }
}

/// One reactor's salt and subkeys.
pub struct Sealer {
    keys: Arc<VolumeKeys>,
    salt: Salt,
    /// The last counter used with `salt`. It starts used up, so the first write draws a salt.
    counter: u32,
    subkeys: Vec<(Salt, GcmKey)>,
    next_victim: usize,
}

impl Sealer {
    pub fn new(keys: Arc<VolumeKeys>) -> Self {
        Self { keys, salt: [0; 12], counter: u32::MAX, subkeys: Vec::new(), next_victim: 0 }
    }

    pub fn seal(&mut self, block: u64, plain: &[u8], out: &mut [u8]) -> Slot {
        if self.counter == u32::MAX {
            (self.salt, self.counter) = (aws_lc::random(), 0);
        }
        self.counter += 1;
        let slot = Slot { salt: self.salt, counter: self.counter.into(), tag: [0; 16] };
        let aad = self.keys.associated_data(block);
        Slot { tag: self.subkey(&slot.salt).seal(&slot.nonce(), &aad, plain, out), ..slot }
    }

    /// Puts the version of `block` that `slot` stands for in `out`, if both are authentic. Otherwise
    /// `out` keeps nothing of the attempt. A marker needs no `stored` bytes.
    #[must_use]
    pub fn open(&mut self, block: u64, slot: &Slot, stored: Option<Source<'_>>, out: &mut [u8]) -> bool {
        if slot.has_no_data() {
            return self.keys.is_marker(block, slot).then(|| out.fill(0)).is_some();
        }
        let aad = self.keys.associated_data(block);
        stored.is_some_and(|stored| self.subkey(&slot.salt).open(&slot.nonce(), &aad, stored, &slot.tag, out))
    }

    /// Opens a block that is in doubt, and says which slot won. A marker wins only if no tag verifies.
    pub fn open_either(
        &mut self,
        block: u64,
        slots: &[Slot; 2],
        stored: Option<Source<'_>>,
        out: &mut [u8],
    ) -> Option<usize> {
        let order = if slots[0].has_no_data() { [1, 0] } else { [0, 1] };
        let distinct = if slots[0] == slots[1] { 1 } else { 2 };
        order.into_iter().take(distinct).find(|&side| self.open(block, &slots[side], stored, out))
    }

    fn subkey(&mut self, salt: &Salt) -> &GcmKey {
        let index =
            self.subkeys.iter().position(|(known, _)| known == salt).unwrap_or_else(|| self.derive(salt));
        &self.subkeys[index].1
    }

    #[cold]
    fn derive(&mut self, salt: &Salt) -> usize {
        let (key, index) = (self.keys.subkey(salt), self.next_victim);
        self.next_victim = (index + 1) % SUBKEYS;
        match self.subkeys.get_mut(index) {
            Some(victim) => {
                victim.0 = *salt;
                victim.1.replace(&key);
            }
            None => self.subkeys.push((*salt, GcmKey::new(&key))),
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_salt_is_drawn_before_the_counter_wraps_and_old_salts_still_open() {
        let mut sealer = Sealer::new(VolumeKeys::new(Secret::default(), Uuid::nil()));
        let mut sealed: Vec<(Slot, [u8; 64])> = Vec::new();
        for _ in 0..2 * SUBKEYS {
            for counter in [1, u32::MAX] {
                let mut stored = [0; 64];
                let slot = sealer.seal(5, &[7; 64], &mut stored);
                assert_eq!(slot.counter, counter);
                assert!(sealed.iter().all(|(old, _)| (old.salt, old.counter) != (slot.salt, slot.counter)));
                sealed.push((slot, stored));
                sealer.counter = sealer.counter.max(u32::MAX - 1);
            }
        }
        for (slot, stored) in sealed {
            let mut out = [1; 64];
            assert!(!sealer.open(6, &slot, Some(stored[..].into()), &mut out) && out == [0; 64]);
            assert!(sealer.open(5, &slot, Some(stored[..].into()), &mut out) && out == [7; 64]);
        }
    }
}
