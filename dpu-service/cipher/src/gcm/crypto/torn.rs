//! Blocks that a write has left partly old and partly new. Any reactor may run this.
//!
//! GCM encrypts each sector on its own, so either slot decrypts the sectors that were written under it.
//! If the two versions differ in at most one sector, some choice of a slot for each sector therefore gives
//! one of them whole, and its tag says which choice. A re-encryption changes no sector, and a
//! read-modify-write goes a sector at a time. So neither needs a journal.

use std::ops::Range;

use forebay_block::IoBuf;

use super::keyring::{Keyring, VolumeKeys};
use super::slot::TagSlot;
use crate::aws_lc::{self, GcmKey};
use crate::gcm::layout::{BLOCK_BYTES, set_bits};

/// What every back end writes atomically.
const SECTOR_BYTES: usize = 512;
pub const SECTORS: usize = BLOCK_BYTES / SECTOR_BYTES;

/// One version of a torn block, put together again.
pub struct Reassembled {
    pub block: u64,
    /// Which of the two slots it is under.
    pub side: usize,
    pub stored: IoBuf,
}

/// A torn block as it reads under one slot and one volume key.
struct Decryption {
    key: GcmKey,
    slot: TagSlot,
    aad: [u8; 24],
    plain: IoBuf,
}

pub fn sector(index: usize) -> Range<usize> {
    index * SECTOR_BYTES..(index + 1) * SECTOR_BYTES
}

impl Decryption {
    fn new(keys: &VolumeKeys, block: u64, slot: TagSlot, stored: &[u8]) -> Self {
        let key = GcmKey::new(&keys.subkey(&slot.salt));
        let aad = keys.associated_data(block);
        let mut plain = IoBuf::new(BLOCK_BYTES);
        // In counter mode, encrypting the ciphertext decrypts it.
        key.seal(&slot.nonce(), &aad, stored, &mut plain);
        Self { key, slot, aad, plain }
    }

    /// Our plaintext, with the sectors of the mask `theirs` taken from `other`.
    fn mixed(&self, other: &Self, theirs: u64) -> IoBuf {
        let mut plain = IoBuf::copy_of(&self.plain);
        set_bits(theirs).for_each(|at| plain[sector(at)].copy_from_slice(&other.plain[sector(at)]));
        plain
    }

    /// This uses a nonce again, so nothing of it may be stored or shown unless the tag is the slot's.
    fn seal(&self, plain: &[u8], stored: &mut [u8]) -> [u8; 16] {
        self.key.seal(&self.slot.nonce(), &self.aad, plain, stored)
    }

    /// Finds the plaintext of our slot, and leaves its ciphertext in `stored`.
    fn complete_from(&self, other: &Self, stored: &mut [u8]) -> Option<IoBuf> {
        // A tag is linear in the ciphertext, so nine of them give those of all 256 choices.
        let mut tag_of = |theirs| u128::from_ne_bytes(self.seal(&self.mixed(other, theirs), stored));
        let unmixed = tag_of(0);
        let effects: [u128; SECTORS] = std::array::from_fn(|at| tag_of(1 << at) ^ unmixed);
        let wanted = u128::from_ne_bytes(self.slot.tag);
        let fits = |theirs: &u64| set_bits(*theirs).fold(unmixed, |tag, at| tag ^ effects[at]) == wanted;
        let plain = self.mixed(other, (1..1 << SECTORS).find(fits)?);
        aws_lc::equal(&self.seal(&plain, stored), &self.slot.tag).then_some(plain)
    }
}

/// For a block that neither of its `slots` opens. Puts one of their versions in `out`, if it can.
#[cold]
pub fn reassemble(
    ring: &Keyring,
    block: u64,
    slots: &[TagSlot; 2],
    torn: &[u8],
    out: &mut [u8],
) -> Option<Reassembled> {
    if slots[0] == slots[1] || slots.iter().any(TagSlot::has_no_data) {
        return None;
    }
    let readings: [Vec<Decryption>; 2] =
        slots.map(|slot| ring.all().iter().map(|keys| Decryption::new(keys, block, slot, torn)).collect());
    let mut stored = IoBuf::new(BLOCK_BYTES);
    for side in [1, 0] {
        for ours in &readings[side] {
            let found = readings[1 - side].iter().find_map(|other| ours.complete_from(other, &mut stored));
            if let Some(plain) = found {
                out.copy_from_slice(&plain);
                return Some(Reassembled { block, side, stored });
            }
        }
    }
    None
}
