//! The write-back cache of metadata pages: those that are in use or not yet settled. All reactors share it.
//!
//! Each page has a queue of range locks, with a bit for each of its blocks. They order the writes to a block
//! on whichever reactor submitted them, so a write needs no hop between reactors.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crossbeam::utils::CachePadded;
use forebay_block::CoarseCount;
use parking_lot::Mutex;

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

/// A place in a page's queue, which keeps the page in the table until [`PageTable::release`].
pub struct Ticket {
    pub entry: Arc<Mutex<Entry>>,
    pub number: u64,
}

/// Its lock comes before an entry's.
#[derive(Default)]
struct Shard {
    entries: HashMap<u64, Arc<Mutex<Entry>>, foldhash::fast::RandomState>,
    spare: Vec<Arc<Mutex<Entry>>>,
}

#[derive(Default)]
pub struct PageTable {
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
    len: CoarseCount<4>,
}

impl PageTable {
    /// It may be a hundred too low.
    pub fn len(&self) -> usize {
        self.len.get()
    }

    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| shard.lock().entries.is_empty())
    }

    /// Lists the pages that are `wanted`, in the order in which they lie on the back end.
    pub fn list(&self, wanted: impl Fn(&Page) -> bool, numbers: &mut Vec<u64>) {
        numbers.clear();
        let is_wanted = |entry: &Entry| entry.page.is_loaded() && wanted(&entry.page);
        for shard in &self.shards {
            let shard = shard.lock();
            let found = shard.entries.iter().filter(|(_, entry)| is_wanted(&entry.lock()));
            numbers.extend(found.map(|(number, _)| number));
        }
        numbers.sort_unstable();
    }

    /// Queues for the `blocks` of a page.
    pub fn enqueue(&self, page: u64, blocks: u64) -> Ticket {
        let Shard { entries, spare } = &mut *self.shard(page).lock();
        let before = entries.len();
        let entry = entries.entry(page).or_insert_with(|| spare.pop().unwrap_or_default()).clone();
        self.len.note(before, entries.len());
        let mut queue = entry.lock();
        queue.next_ticket += 1;
        let number = queue.next_ticket;
        queue.locks.push(Waiter { ticket: number, blocks, waker: None });
        drop(queue);
        Ticket { entry, number }
    }

    /// Gives a ticket back, and evicts the page if that leaves it unused and clean.
    pub fn release(&self, page: u64, ticket: &Ticket, replay: &ReplayBuffer) {
        let Shard { entries, spare } = &mut *self.shard(page).lock();
        let entry = &mut *ticket.entry.lock();
        let place = entry.place_of_ticket(ticket.number);
        let blocks = entry.locks.remove(place).blocks;
        let freed = entry.locks[place..].iter_mut().filter(|later| later.blocks & blocks != 0);
        freed.filter_map(|later| later.waker.take()).for_each(Waker::wake);
        if entry.locks.is_empty() && entry.page.is_idle(replay.durable()) {
            entry.page.unload();
            let evicted = entries.remove(&page).expect("it had a ticket");
            self.len.note(entries.len() + 1, entries.len());
            if spare.len() < 2 * MAX_PAGES / SHARDS {
                spare.push(evicted);
            }
        }
    }

    fn shard(&self, page: u64) -> &Mutex<Shard> {
        &self.shards[page as usize % SHARDS]
    }
}
