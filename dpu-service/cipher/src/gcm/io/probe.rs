//! Checking that a region which is not on the map has no data, before it is read as zeros, skipped or set
//! up. Any reactor may run this.
//!
//! Both copies of the map can be authentic and stale, as after a restore of the first 2 MiB. So each such
//! region is looked at once for each open, which takes one block's read if it has never been used.

use std::ops::Range;
use std::sync::atomic::Ordering;

use forebay_block::{IoBuf, IoError};
use forebay_reactor::Op;
use zerocopy::FromBytes;

use super::context::IoContext;
use crate::gcm::crypto::TagSlot;
use crate::gcm::layout::{
    BLOCK, BLOCK_BYTES, REGION_BLOCKS, REGION_BYTES, REGION_METADATA_BYTES, REGION_PAGES, data_offset,
    page_offset,
};
use crate::gcm::retry::read_if_readable;
use crate::join;

/// How many blocks must fail before a region's slots pass for noise, or for another volume's.
const SAMPLES: usize = 3;
/// How many regions are probed at a time.
const DEPTH: usize = 16;
/// How many regions one step of bulk work skips.
const STEP_REGIONS: u64 = 2048;

fn pairs(pages: &[u8], region: u64) -> impl Iterator<Item = (u64, &[TagSlot; 2])> {
    (region * REGION_BLOCKS..).zip(<[[TagSlot; 2]]>::ref_from_bytes(pages).expect("whole pages"))
}

impl IoContext {
    /// Puts the region on the map if it turns out to have data.
    pub async fn probe(&self, region: u64) -> Result<(), IoError> {
        let regions = &self.volume.regions;
        if regions.is_known(region) {
            return Ok(());
        }
        if !Op::new(self.has_data(region)).await? {
            regions.set_blank(region);
        } else if regions.adopt(region) && !self.volume.read_only {
            self.volume.counters.stale_regions.fetch_add(1, Ordering::Relaxed);
            tracing::warn!(uuid = %self.volume.info.uuid, region, "the region map was stale: it left out data");
            // After a failure, the next open finds the region in the same way.
            let _ = Op::new(regions.store_page_of(&*self.disk, region)).await;
        }
        Ok(())
    }

    /// Asks `throttle` before each region that takes a read.
    pub async fn probe_all<G>(
        &self,
        regions: Range<u64>,
        throttle: impl AsyncFn() -> G,
    ) -> Result<(), IoError> {
        let probe = async |region| {
            let _guard = throttle().await;
            self.probe(region).await
        };
        let unknown = regions.filter(|region| !self.volume.regions.is_known(*region));
        join::all::<DEPTH>(unknown.map(|region| Op::new(probe(region)))).await
    }

    /// One step of a walk over the volume. Returns the next region from `position` on that is set up, if
    /// there is one near, and the position after the step.
    pub async fn next_region<G>(
        &self,
        position: u64,
        throttle: impl AsyncFn() -> G,
    ) -> Result<(Option<u64>, u64), IoError> {
        let size_bytes = self.volume.info.size_bytes;
        let first = position.div_ceil(REGION_BYTES);
        let end = size_bytes.div_ceil(REGION_BYTES).min(first + STEP_REGIONS);
        let find = || (first..end).find(|region| self.volume.regions.is_ready(*region));
        self.probe_all(first..find().unwrap_or(end), throttle).await?;
        let found = find();
        Ok((found, size_bytes.min(found.map_or(end, |region| region + 1) * REGION_BYTES)))
    }

    /// Markers alone prove nothing: a crash may have cut the setting up of the region short.
    async fn has_data(&self, region: u64) -> Result<bool, IoError> {
        let offset = page_offset(region * REGION_PAGES);
        let first = self.read_or_zeros(offset, BLOCK_BYTES).await?;
        let keys = self.volume.keys.get();
        let is_marked = |(block, slots): (u64, &[TagSlot; 2])| {
            slots[0] != TagSlot::NONE && keys.is_marker(block, &slots[0])
        };
        if !pairs(&first, region).any(is_marked) {
            return self.any_opens(&first, region).await;
        }
        let all = self.read_or_zeros(offset, REGION_METADATA_BYTES).await?;
        self.any_opens(&all, region).await
    }

    /// Flushed data never has a marker beside it.
    async fn any_opens(&self, pages: &[u8], region: u64) -> Result<bool, IoError> {
        let end = self.volume.info.size_bytes / BLOCK;
        let flushed = pairs(pages, region)
            .filter(|(block, slots)| *block < end && !slots.iter().any(TagSlot::has_no_data));
        for (block, slots) in flushed.take(SAMPLES) {
            let stored = self.read_or_zeros(data_offset(block), BLOCK_BYTES).await?;
            let mut plain = IoBuf::new(BLOCK_BYTES);
            let mut sealer = self.sealer.borrow_mut();
            if sealer.open_either(block, slots, Some(stored[..].into()), &mut plain).is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A bad sector in space that was never used must not keep it from being written.
    async fn read_or_zeros(&self, offset: u64, len_bytes: usize) -> Result<IoBuf, IoError> {
        let bytes = read_if_readable(&*self.disk, offset, len_bytes).await?;
        Ok(bytes.unwrap_or_else(|| IoBuf::zeroed(len_bytes)))
    }
}
