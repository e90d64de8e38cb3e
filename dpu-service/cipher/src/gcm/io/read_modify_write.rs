//! The cipher's part in a read-modify-write of a block, on a back end that may tear it.
//!
//! A torn block can be reassembled only if its two versions differ in one sector. So the changed sectors are
//! written one at a time, and a crash cannot cost the bytes that the user did not write.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use forebay_block::{IoBuf, IoError};

use super::context::IoContext;
use crate::gcm::crypto::{SECTORS, sector};
use crate::gcm::layout::{BLOCK, REGION_BLOCKS, Run};

impl IoContext {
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
            drop(self.lock_durable(Run::single(block)).await?);
            self.read(offset, &mut step).await?;
        }
        let last = (0..SECTORS).rfind(|at| step[sector(*at)] != new[sector(*at)]).unwrap_or(0);
        for at in 0..last {
            if step[sector(at)] == new[sector(at)] {
                continue;
            }
            step[sector(at)].copy_from_slice(&new[sector(at)]);
            self.write(offset, &step, false).await?;
        }
        Ok(())
    }
}
