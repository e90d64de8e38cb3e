//! A ring between the real shared-memory link and lanes that run the real `forebay.cuh`, through `kernel.cpp`.
//!
//! loom sees the header's atomics, but not its plain accesses. So before each atomic step, which is where threads
//! can change, the model looks at the entries, the staging memory and the buffers, and charges the running thread with
//! whatever has changed.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::IoBuf;
use forebay_queue::{Command, DataPointer, Layout, Request, STAGING_REGION};
use futures_util::FutureExt;

use crate::check::{Plain, holds_and_needs, is_weakened, race};
use crate::link::interface::{Link, Place};
use crate::link::shared_memory::SharedMemory;
use crate::sync::{AtomicU32, Ordering, fence};

const HEADER: &str = "forebay.cuh";
const LANES: u32 = 2;

type Payload = [u8; 16];
const WRITTEN: Payload = [1; 16];
const ANSWER: Payload = [2; 16];

unsafe extern "C-unwind" {
    fn kernel_new(
        depth: u32,
        doorbell: *mut u8,
        completions: *mut u8,
        entries: *mut u8,
        held: *mut u8,
        staging: *mut u8,
    ) -> *mut c_void;
    fn kernel_free(kernel: *mut c_void);
    fn kernel_buffer(kernel: *mut c_void, lane: u32) -> *mut Payload;
    fn kernel_submit(kernel: *mut c_void, lane: u32, is_write: bool) -> bool;
    fn kernel_test(kernel: *mut c_void, lane: u32) -> bool;
}

#[repr(u32)]
enum Operation {
    Load,
    Store,
    Add,
    Or,
    And,
    Fence,
    Yield,
}

/// One atomic step of the header, at its `line`. The model's values fit 32 bits, so all words count as that size.
#[unsafe(no_mangle)]
extern "C-unwind" fn model_step(
    operation: Operation,
    order: u32,
    word: *mut u32,
    value: u64,
    line: u32,
) -> u64 {
    notice_changes();
    let order =
        match [Ordering::Relaxed, Ordering::Acquire, Ordering::Release, Ordering::AcqRel][order as usize] {
            order if order != Ordering::Relaxed && !is_weakened((HEADER, line)) => order,
            _ => Ordering::Relaxed,
        };
    // SAFETY: the header's words start as zeros, and it reaches them only through here.
    let word = || unsafe { AtomicU32::from_ptr(word) };
    match operation {
        Operation::Load => return word().load(order).into(),
        Operation::Add => return word().fetch_add(value as u32, order).into(),
        Operation::Or => return word().fetch_or(value as u32, order).into(),
        Operation::And => _ = word().fetch_and(value as u32, order),
        Operation::Store => word().store(value as u32, order),
        Operation::Fence => fence(order),
        Operation::Yield => loom::thread::yield_now(),
    }
    0
}

/// Plain memory whose change shows that a thread has made an access.
struct Watch {
    address: *const Payload,
    last: Cell<Payload>,
    access: fn(&Plain),
    witness: Rc<Plain>,
}

thread_local! {
    // All of a model's threads run on this one.
    static WATCHES: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
}

fn watch(address: *const Payload, witness: &Rc<Plain>, access: fn(&Plain)) {
    // SAFETY: the ring, which owns the memory, is alive.
    let last = Cell::new(unsafe { *address });
    WATCHES
        .with_borrow_mut(|watches| watches.push(Watch { address, last, access, witness: witness.clone() }));
}

fn notice_changes() {
    WATCHES.with_borrow(|watches| {
        for watch in watches {
            // SAFETY: each new ring drops the watches of the last.
            let now = unsafe { *watch.address };
            if watch.last.replace(now) != now {
                (watch.access)(&watch.witness);
            }
        }
    });
}

/// One queue, with a witness for each entry and for each slot's staging memory.
struct Ring {
    layout: Layout,
    memory: Arc<SharedMemory>,
    link: Rc<dyn Link>,
    kernel: *mut c_void,
    entries: Vec<Rc<Plain>>,
    staging: Vec<Rc<Plain>>,
    submitted: Cell<u32>,
}

impl Ring {
    fn new(depth: u32) -> Self {
        let layout = Layout::new(1, depth).unwrap();
        let (memory, _) = SharedMemory::create(layout).unwrap();
        let link = memory.link();
        let at = |offset| memory.address(offset, 0).as_ptr();
        let staging_of =
            |slot| at(layout.ring_bytes()).wrapping_add(slot * Layout::STAGING_PER_SLOT as usize);
        let [doorbell, completions, entries, held] =
            [layout.doorbell(0), layout.completion(0, 0), layout.entry(0, 0), layout.held(0, 0)].map(at);
        // SAFETY: the ring keeps the mapping for as long as the kernel.
        let kernel = unsafe { kernel_new(depth, doorbell, completions, entries, held, staging_of(0)) };
        let witnesses = || (0..depth).map(|_| Rc::default()).collect::<Vec<_>>();
        let entries = witnesses();
        let staging = witnesses();
        WATCHES.take();
        for index in 0..depth as usize {
            watch(at(layout.entry(0, index as u64)).cast(), &entries[index], |entry| entry.write(0));
            watch(staging_of(index).cast(), &staging[index], |staged| staged.write(0));
        }
        let ring = Self { layout, memory, link, kernel, entries, staging, submitted: Cell::new(0) };
        for lane in 0..LANES {
            // SAFETY: the lane's buffer, before any thread has started.
            unsafe { *ring.buffer(lane) = WRITTEN };
        }
        // Only the first lane reads, through the first slot.
        watch(ring.buffer(0), &ring.staging[0], |staged| _ = staged.read());
        ring
    }

    fn buffer(&self, lane: u32) -> *mut Payload {
        // SAFETY: the kernel is alive, and has this lane.
        unsafe { kernel_buffer(self.kernel, lane) }
    }

    /// It may find no free slot.
    fn submit(&self, lane: u32, is_write: bool) {
        // SAFETY: as in `buffer`.
        let has_started = unsafe { kernel_submit(self.kernel, lane, is_write) };
        notice_changes();
        self.submitted.update(|count| count + u32::from(has_started));
    }

    fn test_read(&self) {
        // SAFETY: as in `buffer`.
        let has_finished = unsafe { kernel_test(self.kernel, 0) };
        notice_changes();
        // SAFETY: as in `buffer`.
        assert!(!has_finished || unsafe { *self.buffer(0) } == ANSWER);
    }

    fn doorbell(&self) -> u32 {
        let mut doorbell = IoBuf::new(4);
        self.link.read(Place::Rings(self.layout.doorbell(0)), &mut doorbell).now_or_never().unwrap().unwrap();
        u32::from_le_bytes(doorbell.as_chunks().0[0])
    }

    /// One turn of the front end.
    fn serve(&self) {
        for position in 0..u64::from(self.doorbell()) {
            self.entries[position as usize].read();
            // SAFETY: an entry is plain bytes of the mapping.
            let command: Command =
                unsafe { self.memory.address(self.layout.entry(0, position), 64).cast().read() };
            assert_eq!(command.sequence.get(), position + 1);
            let slot = command.slot.get();
            let data = DataPointer { region: STAGING_REGION, offset: command.data_offset.get() };
            self.link.mapped().unwrap().lend(data, ANSWER.len(), |staged| match command.request().unwrap() {
                Request::Read(_) => staged.copy_from_slice(&ANSWER),
                _ => assert_eq!(staged, WRITTEN),
            });
            self.staging[usize::from(slot)].read();
            notice_changes();
            self.link.post(self.layout.completion(0, slot.into()), (position + 1) << 16);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `new` made it, and no lane runs any more.
        unsafe { kernel_free(self.kernel) };
    }
}

#[test]
fn a_doorbell_covers_only_whole_entries_and_never_moves_back() {
    holds_and_needs(&["shared_memory.rs", HEADER, HEADER], || {
        let ring =
            race(Ring::new(2), [|ring| ring.submit(0, true), |ring| ring.submit(1, true), Ring::serve]);
        assert!(ring.submitted.get() > 0 && ring.doorbell() == ring.submitted.get());
    });
}

#[test]
fn a_completion_follows_its_payload_and_a_slot_changes_hands_only_when_that_is_read() {
    holds_and_needs(&["shared_memory.rs", HEADER, HEADER, HEADER], || {
        let ring = Ring::new(1);
        ring.submit(0, false);
        race(ring, [Ring::serve, Ring::test_read, |ring| ring.submit(1, true)]);
    });
}
