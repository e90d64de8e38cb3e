//! What an operator does to an open volume: rotate its key, scrub it, erase it. Any reactor may run
//! these, under I/O. Let each run to its end.

use std::ops::Range;
use std::sync::Arc;

use forebay_block::{IoBuf, IoError};
use forebay_reactor::Reactor;
use zerocopy::FromZeros;

use super::Gcm;
use super::header::{Header, KeySlot};
use super::health::Halt;
use super::lane::Lane;
use super::layout::{BLOCK, PAGE_BLOCKS, REGION_BLOCKS, Run, places_in};
use crate::{CipherError, Key, aws_lc};

/// What a scrub has found so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scrubbed {
    /// Where the scrub has got to. It has finished when this is the volume's size.
    pub position: u64,
    /// How much has been verified. Regions that were never written to are skipped.
    pub checked_bytes: u64,
    pub damaged_blocks: u64,
    /// The byte ranges of the damaged blocks, up to [`Self::MAX_RANGES`] of them.
    pub damaged: Vec<Range<u64>>,
    /// Copies of the header and pages of the map that were damaged and have been rewritten.
    pub mended_copies: u64,
}

impl Scrubbed {
    pub const MAX_RANGES: usize = 1000;

    fn add_damaged(&mut self, block: u64) {
        self.damaged_blocks += 1;
        if let Some(last) = self.damaged.last_mut().filter(|last| last.end == block * BLOCK) {
            last.end += BLOCK;
        } else if self.damaged.len() < Self::MAX_RANGES {
            self.damaged.push(block * BLOCK..(block + 1) * BLOCK);
        }
    }
}

impl Gcm {
    async fn change_header(
        self: &Arc<Self>,
        reactor: &Reactor,
        change: impl FnOnce(&mut Header),
    ) -> Result<u64, CipherError> {
        if self.read_only {
            return Err(CipherError::ReadOnly);
        }
        Ok(Lane::new(self.clone(), reactor).update_header(change).await?)
    }

    /// The first half of a rotation: `new` opens the volume, beside the present key. Record it as the
    /// volume's key, and then call [`Self::drop_old_key`]. After a crash in between, the writer's next
    /// open keeps whichever of the two it is given.
    pub async fn add_key(self: &Arc<Self>, reactor: &Reactor, new: &Key) -> Result<(), CipherError> {
        let add = |header: &mut Header| {
            header.key_slots[1] = KeySlot::wrap(new, &header.uuid, self.keys.volume_key());
        };
        self.change_header(reactor, add).await.map(drop)
    }

    /// The second half of a rotation: only the added key opens the volume.
    pub async fn drop_old_key(self: &Arc<Self>, reactor: &Reactor) -> Result<(), CipherError> {
        // In memory whatever happens next, so that another rotation cannot displace the recorded key.
        let mut header = self.tenure.header.lock().await;
        if header.key_slots[1] != KeySlot::new_zeroed() {
            header.keep_key(1);
        }
        drop(header);
        self.change_header(reactor, |_| {}).await.map(drop)
    }

    /// Overwrites both copies of the wrapped volume key, without which nothing can be decrypted. All
    /// I/O fails from then on; close the volume, which also wipes the keys in memory once it is dropped.
    pub async fn erase(self: &Arc<Self>, reactor: &Reactor) -> Result<(), CipherError> {
        let erase = |header: &mut Header| {
            header.key_slots.zero();
            header.set_writer("");
            header.tenure = *self.tenure.erased.get_or_init(aws_lc::random);
            self.halt(Halt::Erased);
        };
        self.change_header(reactor, erase).await.map(drop)
    }

    /// Verifies the next 8 MiB that hold data, from the back end. Call it, with any pause in between,
    /// until it returns false. A writer also settles what a crash left in doubt, and mends the copies
    /// of the header, the map and each block's slot.
    pub async fn scrub_step(
        self: &Arc<Self>,
        reactor: &Reactor,
        found: &mut Scrubbed,
    ) -> Result<bool, CipherError> {
        self.scheduled_scrub_step(reactor, found, async |len_bytes| ((), len_bytes)).await
    }

    /// As [`Self::scrub_step`], but asks `leave` before each read of up to so many bytes. It answers
    /// with a guard to keep meanwhile, and with how many bytes to read: one or more whole blocks.
    pub async fn scheduled_scrub_step<G>(
        self: &Arc<Self>,
        reactor: &Reactor,
        found: &mut Scrubbed,
        leave: impl AsyncFn(usize) -> (G, usize),
    ) -> Result<bool, CipherError> {
        self.running()?;
        let lane = Lane::new(self.clone(), reactor);
        let end = self.info.size_bytes / BLOCK;
        if found.position == 0 && self.read_only {
            self.regions.load(&*lane.disk, 0..super::regions::pages_for(self.info.size_bytes)).await?;
        } else if found.position == 0 {
            found.mended_copies += self.change_header(reactor, |_| {}).await?;
            found.mended_copies += self.regions.mend(&*lane.disk).await?;
        }
        let mut regions = (found.position / BLOCK).div_ceil(REGION_BLOCKS)..end.div_ceil(REGION_BLOCKS);
        let first = regions
            .find(|region| self.regions.is_ready(*region))
            .map_or(end, |region| region * REGION_BLOCKS);
        let blocks = first..(first + REGION_BLOCKS).min(end);
        let mut plain = IoBuf::new(PAGE_BLOCKS * BLOCK as usize);
        let mut next = first;
        while let Some(most) = Run::split(next..blocks.end).next() {
            let (_guard, len_bytes) = leave(most.len_bytes()).await;
            let run = Run::split(next..next + len_bytes as u64 / BLOCK).next().expect("at least a block");
            next = run.blocks().end;
            let mut damaged = 0;
            match lane.verify(run, &mut plain[..run.len_bytes()]).await {
                Ok(mask) => damaged = mask,
                // The medium fails somewhere in the run.
                Err(IoError::Corrupt | IoError::Os(_)) => {
                    for single in run.blocks().map(|first| Run { first, count: 1 }) {
                        damaged |= match lane.verify(single, &mut plain[..single.len_bytes()]).await {
                            Err(IoError::Corrupt | IoError::Os(_)) => single.mask(),
                            result => result?,
                        };
                    }
                }
                Err(error) => return Err(error.into()),
            }
            places_in(damaged)
                .for_each(|place| found.add_damaged(run.page() * PAGE_BLOCKS as u64 + place as u64));
            found.checked_bytes += run.len_bytes() as u64;
            reactor.yield_now().await;
        }
        if lane.cleaner_armed.get() {
            lane.checkpoint(|_| true).await?;
        }
        found.position = blocks.end * BLOCK;
        Ok(blocks.end < end)
    }
}
