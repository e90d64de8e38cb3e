//! Reads of a volume that another service may be writing to.
//!
//! A cached slot proves itself, since the writer destroys the data that it opens. A marker does not,
//! so none is cached, and both it and a bad tag are believed only from freshly read metadata.

use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::{IoBuf, IoError};

use super::lane::Lane;
use super::layout::{BLOCK_BYTES, PAGE_BLOCKS, Run, page_offset, places_in};
use super::page::image_of;
use super::read::stored_block;
use super::seal::Slot;
use super::torn;

/// A read that overlaps a write can be torn, so a block is damaged only after failing this often under
/// unchanged slots.
const STEADY_FAILURES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(1);
/// For a block that is rewritten faster than we can read it.
const ATTEMPTS: u32 = 256;

impl Lane {
    /// Returns a mask of the page's blocks that are damaged.
    pub async fn follow(&self, run: Run, out: &mut [u8]) -> Result<u64, IoError> {
        let result = self.read_afresh(run, out).await;
        if matches!(result, Ok(1..) | Err(IoError::Corrupt)) {
            // It is no damage if the volume has been erased, or has another key.
            self.volume.follow_header(&*self.disk).await?;
        }
        result
    }

    async fn read_afresh(&self, run: Run, out: &mut [u8]) -> Result<u64, IoError> {
        let regions = &self.volume.regions;
        self.survey(run.region()).await?;
        if !regions.is_ready(run.region()) {
            regions.reload(&*self.disk, run.region()).await?;
            if !regions.is_ready(run.region()) {
                out.fill(0);
                return Ok(0);
            }
        }
        let mut page = self.read_page(run).await?;
        let (mut missing, mut steady) = (run.mask(), 0);
        for _ in 0..ATTEMPTS {
            let has_data = |place: usize| !image_of(&page)[place].iter().all(Slot::has_no_data);
            let stored = self.fetch(run, places_in(missing).any(has_data)).await?;
            missing = self.open_missing(run, missing, &page, &stored, true, out);
            if missing == 0 {
                return Ok(0);
            }
            let newer = self.read_page(run).await?;
            // Not its markers: it is not this page that the data was read under.
            missing = self.open_missing(run, missing, &newer, &stored, false, out);
            let unchanged = places_in(missing).all(|place| image_of(&page)[place] == image_of(&newer)[place]);
            steady = if unchanged { steady + 1 } else { 0 };
            if missing == 0 || steady == STEADY_FAILURES {
                return Ok(stored.map_or(missing, |stored| self.open_torn(run, missing, &page, &stored, out)));
            }
            if unchanged {
                self.reactor.sleep(PAUSE * steady).await;
            }
            page = newer;
        }
        // Nothing is known to be damaged, and this error invites a retry.
        Err(IoError::Unreachable)
    }

    /// Returns those of the `missing` blocks that cannot be put together again.
    fn open_torn(&self, run: Run, mut missing: u64, page: &[u8], stored: &[u8], out: &mut [u8]) -> u64 {
        for place in places_in(missing) {
            let index = place - run.places().start;
            let bytes = index * BLOCK_BYTES..(index + 1) * BLOCK_BYTES;
            let block = run.first + index as u64;
            let slots = &image_of(page)[place];
            let keys = self.volume.keys.get();
            if torn::reassemble(&keys, block, slots, &stored[bytes.clone()], &mut out[bytes]).is_some() {
                self.volume.counters.torn_blocks.fetch_add(1, Ordering::Relaxed);
                missing &= !(1 << place);
            }
        }
        missing
    }

    async fn read_page(&self, run: Run) -> Result<IoBuf, IoError> {
        let mut page = IoBuf::new(BLOCK_BYTES);
        self.volume.counters.metadata_reads.fetch_add(1, Ordering::Relaxed);
        self.disk.read(page_offset(run.page()), &mut page).await?;
        Ok(page)
    }

    /// Opens what it can of the `missing` blocks, caches the page's slots, and returns those still missing.
    fn open_missing(
        &self,
        run: Run,
        mut missing: u64,
        page: &[u8],
        stored: &Option<IoBuf>,
        trust_markers: bool,
        out: &mut [u8],
    ) -> u64 {
        let image = image_of(page);
        // For a block in doubt, a guess: the writer stages new slots second.
        let mut sides = [1; PAGE_BLOCKS];
        let mut sealer = self.sealer.borrow_mut();
        for place in places_in(missing) {
            let index = place - run.places().start;
            let out = &mut out[index * BLOCK_BYTES..][..BLOCK_BYTES];
            let side =
                sealer.open_either(run.first + index as u64, &image[place], stored_block(stored, index), out);
            if let Some(side) = side.filter(|side| trust_markers || !image[place][*side].has_no_data()) {
                sides[place] = side;
                missing &= !(1 << place);
            }
        }
        let cached = |place: usize| Some(image[place][sides[place]]).filter(|slot| !slot.has_no_data());
        self.volume.cache.update(run.page(), u64::MAX, |place| cached(place).unwrap_or(Slot::NONE));
        missing
    }
}
