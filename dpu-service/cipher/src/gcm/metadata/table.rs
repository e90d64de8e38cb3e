//! The write-back cache of metadata pages: those that are in use or not yet settled. All reactors share it.
//!
//! Each page has a queue of range locks, with a bit for each of its blocks. They order the writes to a block
//! on whichever reactor submitted them, so a write needs no hop between reactors.
//!
//! When the table fills, a page that has only a few blocks left to settle is *parked*: just its winners are kept. Its
//! next write then settles those blocks for free.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crossbeam::utils::CachePadded;
use forebay_block::CoarseCount;
use parking_lot::Mutex;

use super::page::{Page, Winners};
use super::replay::{FlushNumber, ReplayBuffer};
use crate::gcm::per_thread::{Home, PerThread};

const SHARDS: usize = 32;
/// Beyond this many pages, writes wait for some to be settled.
// limit: table.pages
pub const MAX_PAGES: usize = 4096;
// limit: table.parked-pages
const MAX_PARKED_PAGES: usize = 57_344;

struct Waiter {
    ticket: u64,
    blocks: u64,
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Entry {
    pub page: Page,
    /// In order of arrival. One is granted when no earlier one shares a block with it.
    locks: Vec<Waiter>,
    next_ticket: u64,
    /// Whether the page is being read or written, and who waits for that.
    pub in_flight: bool,
    pub await_io: Vec<Waker>,
    home: Home,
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

/// A place in a page's queue, which keeps the page in the table until [`PageTable::release`].
pub struct Ticket {
    pub entry: Arc<Mutex<Entry>>,
    pub number: u64,
}

/// Its lock comes before an entry's.
#[derive(Default)]
struct Shard {
    entries: HashMap<u64, Arc<Mutex<Entry>>, foldhash::fast::RandomState>,
    /// None of them is among the entries.
    parked: HashMap<u64, Winners, foldhash::fast::RandomState>,
}

/// Which pages to list.
#[derive(Clone, Copy, PartialEq)]
pub enum Pages {
    DelayingFlush,
    Loaded,
    Parked,
    All,
}

impl Pages {
    fn include(self, page: &Page) -> bool {
        match self {
            Self::DelayingFlush => page.is_loaded() && page.delays_flush(),
            Self::Loaded => page.is_loaded(),
            Self::Parked => page.parked.is_some(),
            Self::All => page.is_loaded() || page.parked.is_some(),
        }
    }
}

#[derive(Default)]
pub struct PageTable {
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    len: CoarseCount<4>,
    /// Entries to reuse, with the thread that used each last. Their locks come last.
    spare: PerThread<Mutex<Vec<Arc<Mutex<Entry>>>>>,
}

impl PageTable {
    /// It may be a hundred too low, and leaves parked pages out.
    pub fn len(&self) -> usize {
        self.len.get()
    }

    pub fn is_empty(&self) -> bool {
        self.shards
            .iter()
            .map(|shard| shard.lock())
            .all(|shard| shard.entries.is_empty() && shard.parked.is_empty())
    }

    /// Lists pages in the order in which they lie on the back end.
    pub fn list(&self, wanted: Pages, numbers: &mut Vec<u64>) {
        numbers.clear();
        for shard in &self.shards {
            let shard = shard.lock();
            let found = shard.entries.iter().filter(|(_, entry)| wanted.include(&entry.lock().page));
            numbers.extend(found.map(|(number, _)| number));
            if matches!(wanted, Pages::Parked | Pages::All) {
                numbers.extend(shard.parked.keys());
            }
        }
        numbers.sort_unstable();
    }

    /// Parks the unused pages that allow it, as far as there is room.
    pub fn park(&self, durable: FlushNumber) {
        for shard in &self.shards {
            let Shard { entries, parked } = &mut *shard.lock();
            let before = entries.len();
            let park = |number: &u64, entry: &mut Arc<Mutex<Entry>>| {
                let Entry { page, locks, .. } = &mut *entry.lock();
                let can_go = locks.is_empty() && parked.len() < MAX_PARKED_PAGES / SHARDS;
                let Some(winners) = page.winners_to_park(durable).filter(|_| can_go) else { return false };
                parked.insert(*number, winners);
                page.unload();
                true
            };
            for (_, evicted) in entries.extract_if(park) {
                let home = evicted.lock().home;
                self.keep_spare(home, evicted);
            }
            self.len.note(before, entries.len());
        }
    }

    /// Queues for the `blocks` of a page.
    pub fn enqueue(&self, page: u64, blocks: u64) -> Ticket {
        let Shard { entries, parked } = &mut *self.shard(page).lock();
        let before = entries.len();
        let entry = entries.entry(page).or_insert_with(|| self.take_spare()).clone();
        self.len.note(before, entries.len());
        let mut queue = entry.lock();
        if let Some(winners) = parked.remove(&page) {
            queue.page.parked = Some(winners);
        }
        queue.home = Home::of_thread();
        queue.next_ticket += 1;
        let number = queue.next_ticket;
        queue.locks.push(Waiter { ticket: number, blocks, waker: None });
        drop(queue);
        Ticket { entry, number }
    }

    /// Gives a ticket back, and evicts the page if that leaves it unused and clean.
    pub fn release(&self, page: u64, ticket: &Ticket, replay: &ReplayBuffer) {
        let Shard { entries, parked } = &mut *self.shard(page).lock();
        let entry = &mut *ticket.entry.lock();
        let place = entry.place_of_ticket(ticket.number);
        let blocks = entry.locks.remove(place).blocks;
        let freed = entry.locks[place..].iter_mut().filter(|later| later.blocks & blocks != 0);
        freed.filter_map(|later| later.waker.take()).for_each(Waker::wake);
        if entry.locks.is_empty() && entry.page.is_idle(replay.durable()) {
            entry.page.unload();
            parked.extend(entry.page.parked.take().map(|winners| (page, winners)));
            let evicted = entries.remove(&page).expect("it had a ticket");
            self.len.note(entries.len() + 1, entries.len());
            self.keep_spare(entry.home, evicted);
        }
    }

    fn take_spare(&self) -> Arc<Mutex<Entry>> {
        let own = self.spare.own().lock().pop();
        own.or_else(|| self.spare.iter().find_map(|spare| spare.lock().pop())).unwrap_or_default()
    }

    fn keep_spare(&self, home: Home, evicted: Arc<Mutex<Entry>>) {
        let mut spare = self.spare.at(home).lock();
        if spare.len() < 2 * MAX_PAGES {
            spare.push(evicted);
        }
    }

    fn shard(&self, page: u64) -> &Mutex<Shard> {
        &self.shards[page as usize % SHARDS]
    }
}
