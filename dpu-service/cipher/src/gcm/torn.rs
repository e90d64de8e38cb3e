//! Blocks that a write has left partly old and partly new. Any reactor may run this.
//!
//! GCM encrypts each sector on its own, so either slot decrypts the sectors that were written under it.
//! If the two versions differ in at most one sector, some choice of a slot for each sector therefore gives
//! one of them whole, and its tag says which choice. A re-encryption changes no sector, and a write to
//! part of a block goes a sector at a time. So neither needs a journal.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use forebay_block::{IoBuf, IoError};

use super::keyring::{Keyring, VolumeKeys};
use super::lane::Lane;
use super::layout::{BLOCK, BLOCK_BYTES, REGION_BLOCKS, Run, place_of, places_in};
use super::seal::Slot;
use super::table::Claim;
use crate::aws_lc::{self, GcmKey};

/// What every back end writes atomically.
const SECTOR_BYTES: usize = 512;
const SECTORS: usize = BLOCK_BYTES / SECTOR_BYTES;

/// One version of a torn block, put together again.
pub struct Reassembled {
    block: u64,
    /// Which of the two slots it is under.
    side: usize,
    stored: IoBuf,
}

/// A torn block as it reads under one slot and one volume key.
struct Reading {
    key: GcmKey,
    slot: Slot,
    aad: [u8; 24],
    plain: IoBuf,
}

fn sector(index: usize) -> std::ops::Range<usize> {
    index * SECTOR_BYTES..(index + 1) * SECTOR_BYTES
}

impl Reading {
    fn new(keys: &VolumeKeys, block: u64, slot: Slot, stored: &[u8]) -> Self {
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
        places_in(theirs).for_each(|at| plain[sector(at)].copy_from_slice(&other.plain[sector(at)]));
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
        let fits = |theirs: &u64| places_in(*theirs).fold(unmixed, |tag, at| tag ^ effects[at]) == wanted;
        let plain = self.mixed(other, (1..1 << SECTORS).find(fits)?);
        aws_lc::equal(&self.seal(&plain, stored), &self.slot.tag).then_some(plain)
    }
}

/// For a block that neither of its `slots` opens. Puts one of their versions in `out`, if it can.
#[cold]
pub fn reassemble(
    ring: &Keyring,
    block: u64,
    slots: &[Slot; 2],
    torn: &[u8],
    out: &mut [u8],
) -> Option<Reassembled> {
    if slots[0] == slots[1] || slots.iter().any(Slot::has_no_data) {
        return None;
    }
    let readings: [Vec<Reading>; 2] =
        slots.map(|slot| ring.all().iter().map(|keys| Reading::new(keys, block, slot, torn)).collect());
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

impl Lane {
    /// Stores a torn block whole, which must come before it gives up either slot. The claim has its block,
    /// whose last write is durable. If this write is torn too, the block is still a mix of the same two.
    pub async fn heal(&self, claim: &Claim<'_>, mut whole: Reassembled) -> Result<(), IoError> {
        let run = Run { first: whole.block, count: 1 };
        let barrier = &self.volume.barrier;
        let result = self.disk.write(run.offset(), &mut whole.stored, true).await;
        claim.change(|page| match result {
            Ok(()) => page.resolve(place_of(whole.block), whole.side, barrier.durable()),
            Err(_) => page.data_issued(run, false, barrier.next()),
        });
        result
    }

    /// Writes the sectors in which `new` differs from `old` one by one, all but the last.
    pub async fn prepare_partial_write(
        self: &Rc<Self>,
        offset: u64,
        old: &[u8],
        new: &[u8],
    ) -> Result<(), IoError> {
        let block = offset / BLOCK;
        // Beside a marker, a torn write reads as the zeros that the block was.
        let is_empty = !self.volume.regions.is_ready(block / REGION_BLOCKS)
            || self.volume.cache.get(block).is_some_and(|seen| seen.slot.has_no_data());
        if is_empty {
            return Ok(());
        }
        let mut step = IoBuf::copy_of(old);
        if self.volume.faults.any_write_failed.load(Ordering::Relaxed) {
            // `old` may be what a failed write left in the back end's cache, and be lost by now.
            drop(self.claim_durable(Run { first: block, count: 1 }).await?);
            self.read(offset, &mut step).await?;
        }
        let changed = (0..SECTORS).filter(|at| step[sector(*at)] != new[sector(*at)]);
        let mut changed = places_in(changed.fold(0, |mask, at| mask | 1 << at)).peekable();
        while let Some(at) = changed.next().filter(|_| changed.peek().is_some()) {
            step[sector(at)].copy_from_slice(&new[sector(at)]);
            self.write(offset, &step, false).await?;
        }
        Ok(())
    }
}
