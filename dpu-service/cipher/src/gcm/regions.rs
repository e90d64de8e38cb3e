//! The map of regions whose metadata has been set up. All reactors share it.
//!
//! A region that is not on the map reads as zeros, whatever the back end holds there, so a new volume
//! needs no wipe. Bits are only ever set, so the map is the union of its two copies. [`super::survey`]
//! makes up for one that is stale.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Channel, IoBuf, IoError};
use tokio::sync::Mutex;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::insist::insist;
use super::keyring::SharedKeyring;
use super::layout::{
    BLOCK, BLOCK_BYTES, CHALLENGE, COPIES, REGION_BLOCKS, REGION_PAGES, page_offset, places_in,
};
use super::mirror::Mirror;
use super::seal::Slot;
use crate::aws_lc;

const WORDS: usize = 504;
const REGIONS_PER_PAGE: u64 = WORDS as u64 * 64;
const MAGIC: [u8; 16] = *b"forebay-map\0\0\0\0\0";
/// How many regions can be set up at once.
const STRIPES: usize = 32;
const _: () = assert!(pages_for(super::Gcm::MAX_BYTES) < CHALLENGE / BLOCK);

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
    keys: Arc<SharedKeyring>,
    /// Regions whose markers are durable.
    marked: Box<[AtomicU64]>,
    /// Those of them that are durable in both copies of the map, and so may be written to.
    ready: Box<[AtomicU64]>,
    /// Regions that had no data when they were surveyed.
    blank: Box<[AtomicU64]>,
    marking: [Mutex<()>; STRIPES],
    /// For each page of the map. Held while one is written.
    mirrors: Mutex<Vec<Mirror>>,
    lost: AtomicBool,
}

// Release when a bit is set and Acquire when it is tested: what was written for it comes first.
fn has(words: &[AtomicU64], region: u64) -> bool {
    words[region as usize / 64].load(Ordering::Acquire) >> (region % 64) & 1 == 1
}

/// Returns whether the bit is new.
fn set(words: &[AtomicU64], region: u64) -> bool {
    let bit = 1 << (region % 64);
    words[region as usize / 64].fetch_or(bit, Ordering::Release) & bit == 0
}

fn offset_of(index: u64) -> u64 {
    (1 + index) * BLOCK
}

/// Without a key: the regions on page `index` of either copy, or all of that page's if both are lost.
pub async fn perhaps_set_up(disk: &dyn Channel, index: u64) -> Result<impl Iterator<Item = u64>, IoError> {
    let mut union = None;
    for copy in COPIES {
        let mut block = IoBuf::new(BLOCK_BYTES);
        match insist(async || disk.read(copy + offset_of(index), &mut block).await).await {
            Err(IoError::Corrupt) => continue,
            result => result?,
        }
        let page = MapPage::ref_from_bytes(&block).expect("one block");
        if page.magic == MAGIC {
            let words = union.get_or_insert_with(|| vec![0; WORDS]);
            words.iter_mut().zip(&page.bits).for_each(|(word, bits)| *word |= bits.get());
        }
    }
    let words = union.unwrap_or_else(|| vec![u64::MAX; WORDS]);
    let firsts = (index * REGIONS_PER_PAGE..).step_by(64);
    Ok(words
        .into_iter()
        .zip(firsts)
        .flat_map(|(word, first)| places_in(word).map(move |bit| first + bit as u64)))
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
    pub fn new(keys: Arc<SharedKeyring>, size_bytes: u64) -> Self {
        let words = || (0..pages_for(size_bytes) as usize * WORDS).map(|_| AtomicU64::new(0)).collect();
        Self {
            keys,
            marked: words(),
            ready: words(),
            blank: words(),
            marking: std::array::from_fn(|_| Mutex::new(())),
            mirrors: Mutex::new(vec![Mirror::default(); pages_for(size_bytes) as usize]),
            lost: false.into(),
        }
    }

    pub fn is_ready(&self, region: u64) -> bool {
        has(&self.ready, region)
    }

    /// Whether it needs no survey.
    pub fn is_known(&self, region: u64) -> bool {
        self.is_ready(region) || has(&self.blank, region)
    }

    pub fn set_blank(&self, region: u64) {
        set(&self.blank, region);
    }

    /// Takes a region that has data to be set up, and returns whether that is news.
    pub fn adopt(&self, region: u64) -> bool {
        let is_news = set(&self.marked, region);
        set(&self.ready, region);
        is_news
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
        let Some(good) = macs.iter().rposition(Option::is_some) else { return Err(failure) };
        self.mirrors.lock().await[index as usize] = Mirror::relying_on(good);
        Ok(macs[0] == macs[1])
    }

    async fn read_copy(&self, disk: &dyn Channel, copy: u64, index: u64) -> Result<IoBuf, IoError> {
        let mut block = IoBuf::new(BLOCK_BYTES);
        // From before the read: the key of what it finds may be forgotten meanwhile.
        let keys = self.keys.get();
        insist(async || disk.read(copy + offset_of(index), &mut block).await).await?;
        let page = MapPage::ref_from_bytes(&block).expect("one block");
        let authentic =
            keys.all().iter().any(|keys| aws_lc::equal(&keys.mac(&block[..SIGNED_BYTES]), &page.mac));
        if authentic && page.magic == MAGIC && page.index == index {
            Ok(block)
        } else {
            Err(IoError::Corrupt)
        }
    }

    /// Writes a page of the map to both copies.
    pub async fn store(&self, disk: &dyn Channel, index: u64) -> Result<(), IoError> {
        self.store_through(&mut self.mirrors.lock().await[index as usize], disk, index).await
    }

    pub async fn store_page_of(&self, disk: &dyn Channel, region: u64) -> Result<(), IoError> {
        self.store(disk, region / REGIONS_PER_PAGE).await
    }

    /// Puts the whole map under the current key. Every region that has markers under another is then ready.
    pub async fn store_all(&self, disk: &dyn Channel) -> Result<(), IoError> {
        for marking in &self.marking {
            drop(marking.lock().await);
        }
        for index in 0..(self.ready.len() / WORDS) as u64 {
            self.store(disk, index).await?;
        }
        Ok(())
    }

    async fn store_through(
        &self,
        mirror: &mut Mirror,
        disk: &dyn Channel,
        index: u64,
    ) -> Result<(), IoError> {
        let mut words = page_of(&self.marked, index).iter();
        let bits =
            std::array::from_fn(|_| words.next().map_or(0, |word| word.load(Ordering::Acquire)).into());
        let page = MapPage { magic: MAGIC, index: index.into(), reserved: U64::ZERO, bits, mac: [0; 32] };
        let mut block = IoBuf::copy_of(page.as_bytes());
        let mac = self.keys.get().current().mac(&block[..SIGNED_BYTES]);
        block[SIGNED_BYTES..].copy_from_slice(&mac);
        mirror.store(disk, offset_of(index), &mut block).await?;
        merge(&self.ready, index, MapPage::ref_from_bytes(&block).expect("one block"));
        Ok(())
    }

    /// Rewrites the pages of which a copy is damaged or stale, while the volume is in use. Returns their number.
    pub async fn mend(&self, disk: &dyn Channel) -> Result<u64, IoError> {
        let mut mended = 0;
        for (mirror, index) in self.mirrors.lock().await.iter_mut().zip(0..) {
            let is_complete = |block: &IoBuf| {
                let stored = &MapPage::ref_from_bytes(block).expect("one block").bits;
                let mut words = page_of(&self.ready, index).iter().zip(stored);
                words.all(|(ours, stored)| ours.load(Ordering::Acquire) & !stored.get() == 0)
            };
            let first = self.read_copy(disk, COPIES[0], index).await;
            let second = self.read_copy(disk, COPIES[1], index).await;
            if first.is_ok() != second.is_ok() {
                *mirror = Mirror::relying_on(usize::from(second.is_ok()));
            }
            if ![first, second].iter().all(|copy| copy.as_ref().is_ok_and(is_complete)) {
                self.store_through(mirror, disk, index).await?;
                mended += 1;
            }
        }
        Ok(mended)
    }

    /// Fills the metadata of a region that has been surveyed with markers, and then puts it on the map.
    pub async fn set_up(&self, disk: &dyn Channel, region: u64) -> Result<(), IoError> {
        let marking = self.marking[region as usize % STRIPES].lock().await;
        if !has(&self.marked, region) {
            let mut pages = IoBuf::new(REGION_PAGES as usize * BLOCK_BYTES);
            let slots = <[[Slot; 2]]>::mut_from_bytes(&mut pages).expect("whole pages");
            let keys = self.keys.get();
            for (slots, block) in slots.iter_mut().zip(region * REGION_BLOCKS..) {
                *slots = [keys.current().marker(block); 2];
            }
            disk.write(page_offset(region * REGION_PAGES), &mut pages, true).await?;
            set(&self.marked, region);
        }
        drop(marking);
        let index = region / REGIONS_PER_PAGE;
        let mirror = &mut self.mirrors.lock().await[index as usize];
        if self.is_ready(region) { Ok(()) } else { self.store_through(mirror, disk, index).await }
    }
}
