//! The map of regions whose metadata has been set up. All reactors share it.
//!
//! A region that is not on the map reads as zeros, whatever the back end holds there, so a new volume
//! needs no wipe. Bits are only ever set, so the map is the union of its two copies. Probing
//! (`io/probe.rs`) makes up for one that is stale.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::{Channel, IoBuf, IoError};
use tokio::sync::Mutex;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::aws_lc;
use crate::gcm::crypto::{SharedKeyring, TagSlot};
use crate::gcm::layout::{
    BLOCK, BLOCK_BYTES, CHALLENGE, COPIES, MAX_VOLUME_BYTES, REGION_BLOCKS, REGION_BYTES,
    REGION_METADATA_BYTES, REGION_PAGES, page_offset, set_bits,
};
use crate::gcm::mirror::Mirror;
use crate::gcm::retry::read_if_readable;

const WORDS: usize = 504;
const REGIONS_PER_PAGE: u64 = WORDS as u64 * 64;
const MAGIC: [u8; 16] = *b"forebay-map\0\0\0\0\0";
/// How many regions can be set up at once.
const STRIPES: usize = 32;
const _: () = assert!(map_pages(MAX_VOLUME_BYTES) < CHALLENGE / BLOCK);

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

impl MapPage {
    /// Gives `None` for a block that is unreadable or is no page of a map. Nothing has been authenticated.
    async fn read(disk: &dyn Channel, copy: u64, index: u64) -> Result<Option<Box<Self>>, IoError> {
        let block = read_if_readable(disk, copy + offset_of(index), BLOCK_BYTES).await?;
        let page = block.map(|block| Box::new(Self::read_from_bytes(&block).expect("one block")));
        Ok(page.filter(|page| page.magic == MAGIC))
    }

    fn signed(&self) -> &[u8] {
        &self.as_bytes()[..std::mem::offset_of!(Self, mac)]
    }
}

/// How many pages the map of a volume has.
pub const fn map_pages(size_bytes: u64) -> u64 {
    size_bytes.div_ceil(REGIONS_PER_PAGE * REGION_BYTES)
}

pub struct RegionMap {
    keys: Arc<SharedKeyring>,
    /// Regions whose markers are durable.
    marked: Box<[AtomicU64]>,
    /// Those of them that are durable in both copies of the map, and so may be written to.
    ready: Box<[AtomicU64]>,
    /// Regions that had no data when they were probed.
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
pub async fn listed_regions(disk: &dyn Channel, index: u64) -> Result<impl Iterator<Item = u64>, IoError> {
    let mut union = None;
    for copy in COPIES {
        if let Some(page) = MapPage::read(disk, copy, index).await? {
            let words = union.get_or_insert_with(|| vec![0; WORDS]);
            words.iter_mut().zip(&page.bits).for_each(|(word, bits)| *word |= bits.get());
        }
    }
    let words = union.unwrap_or_else(|| vec![u64::MAX; WORDS]);
    let firsts = (index * REGIONS_PER_PAGE..).step_by(64);
    let regions_in = |(word, first): (u64, u64)| set_bits(word).map(move |bit| first + bit as u64);
    Ok(words.into_iter().zip(firsts).flat_map(regions_in))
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

impl RegionMap {
    /// An empty map, in memory only.
    pub fn new(keys: Arc<SharedKeyring>, size_bytes: u64) -> Self {
        let words = || (0..map_pages(size_bytes) as usize * WORDS).map(|_| AtomicU64::new(0)).collect();
        Self {
            keys,
            marked: words(),
            ready: words(),
            blank: words(),
            marking: std::array::from_fn(|_| Mutex::new(())),
            mirrors: Mutex::new(vec![Mirror::default(); map_pages(size_bytes) as usize]),
            lost: false.into(),
        }
    }

    pub fn is_ready(&self, region: u64) -> bool {
        has(&self.ready, region)
    }

    /// Whether it needs no probe.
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
        let mut macs = [None; 2];
        let mut failure = IoError::Corrupt;
        for (copy, mac) in COPIES.into_iter().zip(&mut macs) {
            match self.read_copy(disk, copy, index).await {
                Ok(page) => {
                    merge(&self.marked, index, &page);
                    merge(&self.ready, index, &page);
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

    async fn read_copy(&self, disk: &dyn Channel, copy: u64, index: u64) -> Result<Box<MapPage>, IoError> {
        // From before the read: the key of what it finds may be forgotten meanwhile.
        let keys = self.keys.get();
        let page = MapPage::read(disk, copy, index).await?.ok_or(IoError::Corrupt)?;
        let is_authentic = keys.all().iter().any(|keys| aws_lc::equal(&keys.mac(page.signed()), &page.mac));
        if is_authentic && page.index == index { Ok(page) } else { Err(IoError::Corrupt) }
    }

    /// Writes a page of the map to both copies.
    pub async fn store(&self, disk: &dyn Channel, index: u64) -> Result<(), IoError> {
        self.store_via(&mut self.mirrors.lock().await[index as usize], disk, index).await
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

    async fn store_via(&self, mirror: &mut Mirror, disk: &dyn Channel, index: u64) -> Result<(), IoError> {
        let mut block = IoBuf::zeroed(BLOCK_BYTES);
        let page = MapPage::mut_from_bytes(&mut block).expect("one block");
        page.magic = MAGIC;
        page.index.set(index);
        for (bits, word) in page.bits.iter_mut().zip(page_of(&self.marked, index)) {
            bits.set(word.load(Ordering::Acquire));
        }
        page.mac = self.keys.get().current().mac(page.signed());
        mirror.store(disk, offset_of(index), &mut block).await?;
        merge(&self.ready, index, MapPage::ref_from_bytes(&block).expect("one block"));
        Ok(())
    }

    /// Rewrites the pages of which a copy is damaged or stale, while the volume is in use. Returns their number.
    pub async fn repair(&self, disk: &dyn Channel) -> Result<u64, IoError> {
        let mut repaired = 0;
        for (mirror, index) in self.mirrors.lock().await.iter_mut().zip(0..) {
            let is_complete = |page: &MapPage| {
                let mut words = page_of(&self.ready, index).iter().zip(&page.bits);
                words.all(|(ours, stored)| ours.load(Ordering::Acquire) & !stored.get() == 0)
            };
            let first = self.read_copy(disk, COPIES[0], index).await;
            let second = self.read_copy(disk, COPIES[1], index).await;
            if first.is_ok() != second.is_ok() {
                *mirror = Mirror::relying_on(usize::from(second.is_ok()));
            }
            if ![first, second].iter().all(|copy| copy.as_deref().is_ok_and(is_complete)) {
                self.store_via(mirror, disk, index).await?;
                repaired += 1;
            }
        }
        Ok(repaired)
    }

    /// Fills the metadata of a region that has been probed with markers, and then puts it on the map.
    pub async fn set_up(&self, disk: &dyn Channel, region: u64) -> Result<(), IoError> {
        let marking = self.marking[region as usize % STRIPES].lock().await;
        if !has(&self.marked, region) {
            let mut pages = IoBuf::new(REGION_METADATA_BYTES);
            let slots = <[[TagSlot; 2]]>::mut_from_bytes(&mut pages).expect("whole pages");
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
        if self.is_ready(region) { Ok(()) } else { self.store_via(mirror, disk, index).await }
    }
}
