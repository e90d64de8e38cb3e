//! A ring's words between the real shared-memory link and a mirror of the lanes of `forebay.cuh`.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::IoBuf;
use forebay_queue::Layout;
use futures_util::FutureExt;

use crate::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};
use crate::check::{Plain, holds_and_needs, race};
use crate::{Link, Place};
use shared_memory::SharedMemory;

service_file!(
    shared_memory,
    impl SharedMemory {
        pub fn word<T>(&self, offset: u64) -> &T {
            // SAFETY: the model asks only for atomics, at the layout's offsets.
            unsafe { self.address(Place::Rings(offset), size_of::<T>()).cast().as_ref() }
        }
    }
);

/// One queue of two slots. Entries and payloads stand beside the mapping, where loom can watch them.
struct Ring {
    layout: Layout,
    memory: Arc<SharedMemory>,
    link: Rc<dyn Link>,
    /// Each holds its command's slot.
    entries: [Plain; 2],
    staging: [Plain; 2],
    /// `detail::Queue`.
    busy: AtomicU32,
    claimed: AtomicU64,
    published: AtomicU64,
}

impl Ring {
    fn new() -> Self {
        let layout = Layout::new(1, 2).unwrap();
        let (memory, _) = SharedMemory::create(layout).unwrap();
        let (entries, staging, busy, claimed, published) = Default::default();
        Self { layout, link: memory.link(), memory, entries, staging, busy, claimed, published }
    }

    /// `take_slots`.
    fn take(&self, slot: u32) -> bool {
        self.busy.fetch_or(1 << slot, Acquire) >> slot & 1 == 0
    }

    /// `take_off`. Gives the sequence number.
    fn take_off(&self, slot: u32) -> u64 {
        self.staging[slot as usize].write(REQUEST);
        let position = self.claimed.fetch_add(1, Relaxed);
        self.entries[position as usize].write(slot.into());
        while self.published.load(Acquire) != position {
            loom::thread::yield_now();
        }
        fence(AcqRel);
        self.doorbell().store(position as u32 + 1, Relaxed);
        self.published.store(position + 1, Release);
        position + 1
    }

    /// `land`.
    fn land(&self, slot: u32, sequence: u64) {
        if self.memory.word::<AtomicU64>(self.layout.completion(0, slot)).load(Acquire) >> 16 == sequence {
            assert_eq!(self.staging[slot as usize].read(), ANSWER);
            self.busy.fetch_and(!(1 << slot), Release);
        }
    }

    fn doorbell(&self) -> &AtomicU32 {
        self.memory.word(self.layout.doorbell(0))
    }

    /// One turn of the front end.
    fn serve(&self) {
        let mut doorbell = IoBuf::new(4);
        self.link.read(Place::Rings(self.layout.doorbell(0)), &mut doorbell).now_or_never().unwrap().unwrap();
        for position in 0..u32::from_le_bytes(doorbell.as_chunks().0[0]) {
            let slot = self.entries[position as usize].read();
            assert_eq!(self.staging[slot as usize].read(), REQUEST);
            self.staging[slot as usize].write(ANSWER);
            self.link.post(self.layout.completion(0, slot as u32), u64::from(position + 1) << 16);
        }
    }
}

const REQUEST: u64 = 1;
const ANSWER: u64 = 2;

#[test]
fn a_doorbell_covers_only_whole_entries_and_never_moves_back() {
    holds_and_needs(&["shared_memory.rs", "ring.rs", "ring.rs", "ring.rs"], || {
        let ring = race(Ring::new(), [|ring| _ = ring.take_off(0), |ring| _ = ring.take_off(1), Ring::serve]);
        assert_eq!(ring.doorbell().load(Relaxed), 2);
    });
}

#[test]
fn a_completion_follows_its_payload_and_a_slot_changes_hands_only_when_that_is_read() {
    holds_and_needs(&["shared_memory.rs", "ring.rs", "ring.rs", "ring.rs"], || {
        let ring = Ring::new();
        assert!(ring.take(0));
        ring.take_off(0);
        let next_user = |ring: &Ring| {
            if ring.take(0) {
                ring.staging[0].write(REQUEST);
            }
        };
        race(ring, [Ring::serve, |ring| ring.land(0, 1), next_user]);
    });
}
