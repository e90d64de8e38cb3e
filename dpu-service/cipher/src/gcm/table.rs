//! The metadata pages that are in use or not yet settled. All reactors share them.
//!
//! A [`Claim`] owns some of a page's blocks, which orders their writes on whichever reactor submitted
//! them. A page has one read or write in flight, and that write carries every claim's changes.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Waker};

use crossbeam::utils::CachePadded;
use forebay_block::{Channel, IoBuf, IoError};
use forebay_reactor::Op;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::Gcm;
use super::insist::insist;
use super::layout::{BLOCK_BYTES, page_offset};
use super::page::{Page, image_of};
use super::seal::Slot;

const SHARDS: usize = 32;
/// Beyond this many pages, writes wait for some to be settled.
// limit: table.pages
pub const MAX_PAGES: usize = 2048;

struct Waiter {
    ticket: u64,
    blocks: u64,
    waker: Option<Waker>,
}

struct Entry {
    page: Page,
    loaded: bool,
    /// In order of arrival. One is granted when no earlier one shares a block with it.
    claims: Vec<Waiter>,
    next_ticket: u64,
    in_flight: bool,
    await_io: Vec<Waker>,
}

#[derive(Default)]
struct Shard {
    entries: HashMap<u64, Box<Entry>>,
    spare: Vec<Box<Entry>>,
}

#[derive(Default)]
pub struct Table {
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    /// Only a measure of pressure, so its accesses are relaxed.
    len: CachePadded<AtomicUsize>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    /// Lists the pages that are `wanted`, in the order in which they lie on the back end.
    pub fn list(&self, wanted: impl Fn(&Page) -> bool, numbers: &mut Vec<u64>) {
        numbers.clear();
        for shard in &self.shards {
            let shard = shard.lock();
            let found = shard.entries.iter().filter(|(_, entry)| entry.loaded && wanted(&entry.page));
            numbers.extend(found.map(|(number, _)| number));
        }
        numbers.sort_unstable();
    }

    fn shard(&self, number: u64) -> MutexGuard<'_, Shard> {
        self.shards[number as usize % SHARDS].lock()
    }
}

pub struct Claim<'a> {
    volume: &'a Gcm,
    number: u64,
    blocks: u64,
    ticket: u64,
}

impl<'a> Claim<'a> {
    /// Waits for the `blocks` of a page, a bit for each. With none, it only keeps the page in the table.
    pub async fn take(volume: &'a Gcm, number: u64, blocks: u64) -> Self {
        let claim = Self::join(volume, number, blocks);
        poll_fn(|cx| {
            let mut entry = claim.entry();
            let place = claim.place_in(&entry);
            let blocked = entry.claims[..place].iter().any(|earlier| earlier.blocks & blocks != 0);
            entry.claims[place].waker = blocked.then(|| cx.waker().clone());
            if blocked { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        claim
    }

    fn join(volume: &'a Gcm, number: u64, blocks: u64) -> Self {
        let Shard { entries, spare } = &mut *volume.table.shard(number);
        let entry = entries.entry(number).or_insert_with(|| {
            volume.table.len.fetch_add(1, Ordering::Relaxed);
            spare.pop().unwrap_or_else(|| {
                let (claims, await_io) = (Vec::new(), Vec::new());
                Box::new(Entry {
                    page: Page::BLANK,
                    loaded: false,
                    claims,
                    next_ticket: 0,
                    in_flight: false,
                    await_io,
                })
            })
        });
        entry.next_ticket += 1;
        entry.claims.push(Waiter { ticket: entry.next_ticket, blocks, waker: None });
        Self { volume, number, blocks, ticket: entry.next_ticket }
    }

    fn entry(&self) -> MappedMutexGuard<'a, Entry> {
        let shard = self.volume.table.shard(self.number);
        MutexGuard::map(shard, |shard| &mut **shard.entries.get_mut(&self.number).expect("claimed"))
    }

    fn place_in(&self, entry: &Entry) -> usize {
        entry.claims.iter().position(|claim| claim.ticket == self.ticket).expect("claimed")
    }

    /// For work on the page that leaves every block's current slot as it is.
    pub fn with<T>(&self, work: impl FnOnce(&mut Page) -> T) -> T {
        work(&mut self.entry().page)
    }

    /// Changes the claimed blocks, and shows readers the outcome.
    pub fn change<T>(&self, change: impl FnOnce(&mut Page) -> T) -> T {
        let page = &mut self.entry().page;
        let outcome = change(page);
        self.volume.cache.update(self.number, self.blocks, |place| page.current(place).unwrap_or(Slot::NONE));
        outcome
    }

    pub fn is_loaded(&self) -> bool {
        self.entry().loaded
    }

    /// Reads the page, unless it is here already.
    pub async fn load(&self, disk: &dyn Channel) -> Result<(), IoError> {
        let Some(_turn) = self.turn_unless(|entry| entry.loaded).await else { return Ok(()) };
        let mut block = IoBuf::new(BLOCK_BYTES);
        self.volume.counters.metadata_reads.fetch_add(1, Ordering::Relaxed);
        let mut read = async || disk.read(page_offset(self.number), &mut block).await;
        match read().await {
            // With all its blocks claimed, an unreadable page can be replaced at no loss to others.
            Err(IoError::Corrupt) if self.blocks == u64::MAX => match Op::new(insist(read)).await {
                Err(IoError::Corrupt) => block.fill(0),
                result => result?,
            },
            result => result?,
        }
        let mut entry = self.entry();
        entry.page.load(image_of(&block));
        entry.loaded = true;
        Ok(())
    }

    /// Makes the changes so far durable.
    pub async fn store(&self, disk: &dyn Channel) -> Result<(), IoError> {
        let needed = self.with(|page| page.changes());
        let Some(_turn) = self.turn_unless(|entry| entry.page.is_stored(needed)).await else { return Ok(()) };
        let (mut block, changes) = self.with(|page| (IoBuf::copy_of(page.bytes()), page.changes()));
        self.volume.counters.metadata_writes.fetch_add(1, Ordering::Relaxed);
        disk.write(page_offset(self.number), &mut block, true).await?;
        self.with(|page| page.set_stored(changes));
        Ok(())
    }

    /// Waits for the right to do I/O on the page, unless someone else's has `done` the job.
    async fn turn_unless(&self, done: impl Fn(&Entry) -> bool) -> Option<Turn<'_>> {
        poll_fn(|cx| {
            let mut entry = self.entry();
            if done(&entry) {
                return Poll::Ready(None);
            }
            if entry.in_flight {
                if !entry.await_io.iter().any(|waker| waker.will_wake(cx.waker())) {
                    entry.await_io.push(cx.waker().clone());
                }
                return Poll::Pending;
            }
            entry.in_flight = true;
            Poll::Ready(Some(Turn(self)))
        })
        .await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let Shard { entries, spare } = &mut *self.volume.table.shard(self.number);
        let entry = entries.get_mut(&self.number).expect("claimed");
        let place = self.place_in(entry);
        entry.claims.remove(place);
        let freed = entry.claims[place..].iter_mut().filter(|later| later.blocks & self.blocks != 0);
        freed.filter_map(|later| later.waker.take()).for_each(Waker::wake);
        if entry.claims.is_empty() && entry.page.is_idle(self.volume.barrier.durable()) {
            let mut entry = entries.remove(&self.number).expect("claimed");
            self.volume.table.len.fetch_sub(1, Ordering::Relaxed);
            if spare.len() < 2 * MAX_PAGES / SHARDS {
                entry.loaded = false;
                spare.push(entry);
            }
        }
    }
}

struct Turn<'a>(&'a Claim<'a>);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut entry = self.0.entry();
        entry.in_flight = false;
        entry.await_io.drain(..).for_each(Waker::wake);
    }
}
