//! The write-back cache of metadata pages: those that are in use or not yet settled. All reactors share it.
//!
//! Each page has a queue of range locks, with a bit for each of its blocks. They order the writes to a block
//! on whichever reactor submitted them, so a write needs no hop between reactors.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use crossbeam::utils::CachePadded;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::page::Page;
use super::replay::ReplayBuffer;

const SHARDS: usize = 32;
/// Beyond this many pages, writes wait for some to be settled.
// limit: table.pages
pub const MAX_PAGES: usize = 2048;

struct Waiter {
    ticket: u64,
    blocks: u64,
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Entry {
    pub page: Page,
    pub loaded: bool,
    /// In order of arrival. One is granted when no earlier one shares a block with it.
    locks: Vec<Waiter>,
    next_ticket: u64,
    /// Whether the page is being read or written, and who waits for that.
    pub in_flight: bool,
    pub await_io: Vec<Waker>,
}

impl Entry {
    fn place_of_ticket(&self, ticket: u64) -> usize {
        self.locks
            .iter()
            .position(|lock| lock.ticket == ticket)
            .expect("a ticket is queued until its release")
    }

    /// Ready once the lock with this ticket is granted.
    pub fn poll_lock(&mut self, ticket: u64, cx: &Context<'_>) -> Poll<()> {
        let place = self.place_of_ticket(ticket);
        let blocks = self.locks[place].blocks;
        let is_blocked = self.locks[..place].iter().any(|earlier| earlier.blocks & blocks != 0);
        self.locks[place].waker = is_blocked.then(|| cx.waker().clone());
        if is_blocked { Poll::Pending } else { Poll::Ready(()) }
    }
}

#[derive(Default)]
struct Shard {
    entries: HashMap<u64, Box<Entry>>,
    spare: Vec<Box<Entry>>,
}

#[derive(Default)]
pub struct PageTable {
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    /// Only a measure of pressure, so its accesses are relaxed.
    len: CachePadded<AtomicUsize>,
}

impl PageTable {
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

    /// Queues for the `blocks` of a page, and returns a ticket that keeps the page in the table.
    pub fn enqueue(&self, number: u64, blocks: u64) -> u64 {
        let Shard { entries, spare } = &mut *self.shard(number);
        let entry = entries.entry(number).or_insert_with(|| {
            self.len.fetch_add(1, Ordering::Relaxed);
            spare.pop().unwrap_or_default()
        });
        entry.next_ticket += 1;
        entry.locks.push(Waiter { ticket: entry.next_ticket, blocks, waker: None });
        entry.next_ticket
    }

    /// The caller has a ticket for the page.
    pub fn entry(&self, number: u64) -> MappedMutexGuard<'_, Entry> {
        MutexGuard::map(self.shard(number), |shard| {
            &mut **shard.entries.get_mut(&number).expect("it has a ticket")
        })
    }

    /// Gives a ticket back, and evicts the page if that leaves it unused and clean.
    pub fn release(&self, number: u64, ticket: u64, replay: &ReplayBuffer) {
        let Shard { entries, spare } = &mut *self.shard(number);
        let entry = entries.get_mut(&number).expect("it has a ticket");
        let place = entry.place_of_ticket(ticket);
        let blocks = entry.locks.remove(place).blocks;
        let freed = entry.locks[place..].iter_mut().filter(|later| later.blocks & blocks != 0);
        freed.filter_map(|later| later.waker.take()).for_each(Waker::wake);
        if entry.locks.is_empty() && entry.page.is_idle(replay.durable()) {
            let mut entry = entries.remove(&number).expect("it had a ticket");
            self.len.fetch_sub(1, Ordering::Relaxed);
            if spare.len() < 2 * MAX_PAGES / SHARDS {
                entry.loaded = false;
                spare.push(entry);
            }
        }
    }

    fn shard(&self, number: u64) -> MutexGuard<'_, Shard> {
        self.shards[number as usize % SHARDS].lock()
    }
}
