//! The map of regions whose metadata has been set up. All reactors share it.
//!
//! A region that is not on the map reads as zeros, whatever the back end holds there, so a new volume
//! needs no wipe. Bits are only ever set, so the truth is the union of the map's two copies.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Channel, IoBuf, IoError};
use tokio::sync::Mutex;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::insist::insist;
use super::layout::{BLOCK, BLOCK_BYTES, COPIES, REGION_BLOCKS, REGION_PAGES, page_offset};
use super::seal::{Slot, VolumeKeys};
use crate::aws_lc;

const WORDS: usize = 504;
const REGIONS_PER_PAGE: u64 = WORDS as u64 * 64;
const MAGIC: [u8; 16] = *b"forebay-map\0\0\0\0\0";
/// How many regions can be set up at once.
const STRIPES: usize = 32;
const _: () = assert!(pages_for(super::Gcm::MAX_BYTES) < COPIES[1] / BLOCK);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct MapPage {
    magic: [u8; 16],
    index: U64,
    reserved: U64,
    bits: [U64; WORDS],
    mac: [u8; 32],
}
const _: () = assert!(size_of::<MapPage>() == BLOCK_BYTES);
const SIGNED_BYTES: usize = std::mem::offset_of!(MapPage, mac);

pub const fn pages_for(size_bytes: u64) -> u64 {
    size_bytes.div_ceil(REGIONS_PER_PAGE * REGION_BLOCKS * BLOCK)
}

pub struct Regions {
    keys: Arc<VolumeKeys>,
    /// Regions whose markers are durable.
    marked: Box<[AtomicU64]>,
    /// Those of them that are durable in both copies of the map, and so may be written to.
    ready: Box<[AtomicU64]>,
    marking: [Mutex<()>; STRIPES],
    storing: Mutex<()>,
    lost: AtomicBool,
}

// Release when a bit is set and Acquire when it is tested: what was written for it comes first.
fn has(words: &[AtomicU64], region: u64) -> bool {
    words[region as usize / 64].load(Ordering::Acquire) >> (region % 64) & 1 == 1
}

fn page_of(words: &[AtomicU64], index: u64) -> &[AtomicU64] {
    &words[index as usize * WORDS..][..WORDS]
}

fn merge(words: &[AtomicU64], index: u64, page: &MapPage) {
    for (word, bits) in page_of(words, index).iter().zip(&page.bits) {
        if bits.get() & !word.load(Ordering::Relaxed) != 0 {
            word.fetch_or(bits.get(), Ordering::Release);
        }
    }
}

impl Regions {
    /// An empty map, in memory only.
    pub fn new(keys: Arc<VolumeKeys>, size_bytes: u64) -> Self {
        let words = || (0..pages_for(size_bytes) as usize * WORDS).map(|_| AtomicU64::new(0)).collect();
        let (marking, storing) = (std::array::from_fn(|_| Mutex::new(())), Mutex::new(()));
        Self { keys, marked: words(), ready: words(), marking, storing, lost: false.into() }
    }

    pub fn is_ready(&self, region: u64) -> bool {
        has(&self.ready, region)
    }

    /// Whether both copies of a page of the map have been found damaged.
    pub fn is_lost(&self) -> bool {
        self.lost.load(Ordering::Relaxed)
    }

    /// Reads `pages` of the map, and returns those whose copies are not both intact and equal.
    pub async fn load(&self, disk: &dyn Channel, pages: Range<u64>) -> Result<Vec<u64>, IoError> {
        let mut unsound = Vec::new();
        for index in pages {
            match self.load_page(disk, index).await {
                Ok(true) => {}
                Ok(false) => unsound.push(index),
                // Take every region to be set up. Those that are read as before, and the others fail
                // instead of passing for zeros.
                Err(IoError::Corrupt) => {
                    self.lost.store(true, Ordering::Relaxed);
                    let words = page_of(&self.marked, index).iter().chain(page_of(&self.ready, index));
                    words.for_each(|word| word.store(u64::MAX, Ordering::Release));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(unsound)
    }

    /// Learns whether another service has set `region` up meanwhile.
    pub async fn reload(&self, disk: &dyn Channel, region: u64) -> Result<(), IoError> {
        self.load_page(disk, region / REGIONS_PER_PAGE).await.map(drop)
    }

    /// Adds the bits of both copies to ours, and says whether the two agree.
    async fn load_page(&self, disk: &dyn Channel, index: u64) -> Result<bool, IoError> {
        let (mut macs, mut failure) = ([None; 2], IoError::Corrupt);
        for (copy, mac) in COPIES.into_iter().zip(&mut macs) {
            match self.read_copy(disk, copy, index).await {
                Ok(block) => {
                    let page = MapPage::ref_from_bytes(&block).expect("one block");
                    merge(&self.marked, index, page);
                    merge(&self.ready, index, page);
                    *mac = Some(page.mac);
                }
                Err(IoError::Corrupt) => {}
                Err(error) => failure = error,
            }
        }
        if macs == [None; 2] { Err(failure) } else { Ok(macs[0] == macs[1]) }
    }

    async fn read_copy(&self, disk: &dyn Channel, copy: u64, index: u64) -> Result<IoBuf, IoError> {
        let mut block = IoBuf::new(BLOCK_BYTES);
        insist(async || disk.read(copy + (1 + index) * BLOCK, &mut block).await).await?;
        let page = MapPage::ref_from_bytes(&block).expect("one block");
        let authentic = aws_lc::equal(&self.keys.mac(&block[..SIGNED_BYTES]), &page.mac);
        if authentic && page.magic == MAGIC && page.index == index {
            Ok(block)
        } else {
            Err(IoError::Corrupt)
        }
    }

    /// Writes a page of the map to both copies, one after the other.
    pub async fn store(&self, disk: &dyn Channel, index: u64) -> Result<(), IoError> {
        let mut words = page_of(&self.marked, index).iter();
        let bits =
            std::array::from_fn(|_| words.next().map_or(0, |word| word.load(Ordering::Acquire)).into());
        let page = MapPage { magic: MAGIC, index: index.into(), reserved: U64::ZERO, bits, mac: [0; 32] };
        let mut block = IoBuf::copy_of(page.as_bytes());
        let mac = self.keys.mac(&block[..SIGNED_BYTES]);
        block[SIGNED_BYTES..].copy_from_slice(&mac);
        for copy in COPIES {
            disk.write(copy + (1 + index) * BLOCK, &mut block, true).await?;
        }
        merge(&self.ready, index, MapPage::ref_from_bytes(&block).expect("one block"));
        Ok(())
    }

    /// Rewrites the pages of which a copy is damaged, while the volume is in use. Returns their number.
    pub async fn mend(&self, disk: &dyn Channel) -> Result<u64, IoError> {
        let _turn = self.storing.lock().await;
        let mut mended = 0;
        for index in 0..(self.ready.len() / WORDS) as u64 {
            let first = self.read_copy(disk, COPIES[0], index).await;
            let second = self.read_copy(disk, COPIES[1], index).await;
            if first.is_err() || second.is_err() {
                self.store(disk, index).await?;
                mended += 1;
            }
        }
        Ok(mended)
    }

    /// Fills the region's metadata with markers, and then puts it on the map.
    pub async fn set_up(&self, disk: &dyn Channel, region: u64) -> Result<(), IoError> {
        let marking = self.marking[region as usize % STRIPES].lock().await;
        if !has(&self.marked, region) {
            let mut pages = IoBuf::new(REGION_PAGES as usize * BLOCK_BYTES);
            let slots = <[[Slot; 2]]>::mut_from_bytes(&mut pages).expect("whole pages");
            for (slots, block) in slots.iter_mut().zip(region * REGION_BLOCKS..) {
                *slots = [self.keys.marker(block); 2];
            }
            disk.write(page_offset(region * REGION_PAGES), &mut pages, true).await?;
            self.marked[region as usize / 64].fetch_or(1 << (region % 64), Ordering::Release);
        }
        drop(marking);
        let _turn = self.storing.lock().await;
        if self.is_ready(region) { Ok(()) } else { self.store(disk, region / REGIONS_PER_PAGE).await }
    }
}
