//! The client's end of the rings: keeps a queue full, and times what completes. Runs on client threads.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forebay_queue::{Command, DataPointer, Layout, STAGING_REGION};
use forebay_volume::Direction;
use rustix::mm::{MapFlags, ProtFlags};

const BLOCK: u64 = 4096;
/// How long the service gets to finish the last commands.
const PATIENCE: Duration = Duration::from_secs(20);

/// Random I/O of one size, at `depth` on each of `queues`.
#[derive(Clone, Copy)]
pub struct Load {
    pub direction: Direction,
    pub len_bytes: u64,
    pub queues: u32,
    pub depth: u32,
}

impl Load {
    pub const fn reads(len_bytes: u64, queues: u32, depth: u32) -> Self {
        Self { direction: Direction::Read, len_bytes, queues, depth }
    }

    /// Rings are made deeper than the load where its transfers need their staging memory.
    pub fn layout(self) -> Result<Layout> {
        let slots = (u64::from(self.depth) * self.len_bytes / Layout::STAGING_PER_SLOT) as u32;
        Ok(Layout::new(self.queues, slots.next_power_of_two().min(Layout::MAX_DEPTH))?)
    }
}

/// The rings of one attachment.
pub struct Mapping {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the memory is reached only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(fd: &OwnedFd, layout: Layout) -> Result<Self> {
        let (len, protection) = (layout.ring_bytes() as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address that the kernel picks.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, fd, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap gives no null address"), layout })
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        assert!(offset < self.layout.ring_bytes() && offset.is_multiple_of(8));
        // SAFETY: aligned and within the mapping, as just checked.
        unsafe { AtomicU64::from_ptr(self.start.add(offset as usize).cast().as_ptr()) }
    }

    fn doorbell(&self, queue: u32) -> &AtomicU32 {
        assert!(queue < self.layout.queues());
        // SAFETY: the layout has an aligned doorbell for each of its queues.
        unsafe { AtomicU32::from_ptr(self.start.add(self.layout.doorbell(queue) as usize).cast().as_ptr()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: all references to the memory borrow `self`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.layout.ring_bytes() as usize) };
    }
}

pub struct Queue {
    rings: Arc<Mapping>,
    id: u32,
    load: Load,
    volume_bytes: u64,
    /// For each slot that is in use, its command's sequence number and when that was submitted.
    slots: Vec<Option<(u64, Instant)>>,
    tail: u64,
    random: u64,
    /// Completions within the measured span.
    pub counted: u64,
    /// Their latencies, at depth 1 only.
    pub latencies: Vec<Duration>,
}

impl Queue {
    pub fn new(rings: Arc<Mapping>, id: u32, load: Load, volume_bytes: u64, seed: u64) -> Self {
        let slots = vec![None; load.depth as usize];
        let latencies = Vec::with_capacity(if load.depth == 1 { 1 << 20 } else { 0 });
        Self { rings, id, load, volume_bytes, slots, tail: 0, random: seed, counted: 0, latencies }
    }

    pub fn submitted(&self) -> u64 {
        self.tail
    }

    fn submit(&mut self, slot: u32) -> u64 {
        let (Load { direction, len_bytes, .. }, layout) = (self.load, self.rings.layout);
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let lba = (self.random >> 33) % (self.volume_bytes / len_bytes) * len_bytes / BLOCK;
        // Commands share buffers where the queue's staging is too small for all.
        let staging = u64::from(layout.depth()) * Layout::STAGING_PER_SLOT;
        let offset = u64::from(self.id) * staging + u64::from(slot) * len_bytes % staging;
        let build = if direction == Direction::Read { Command::read } else { Command::write };
        let command =
            build(1, lba, (len_bytes / BLOCK) as u32, DataPointer { region: STAGING_REGION, offset });
        let command = Command { slot: (slot as u16).into(), sequence: (self.tail + 1).into(), ..command };
        let words: [u64; 8] = zerocopy::transmute!(command);
        for (offset, word) in (layout.entry(self.id, self.tail)..).step_by(8).zip(words) {
            self.rings.word(offset).store(word, Ordering::Relaxed);
        }
        self.tail += 1;
        self.tail
    }

    /// Collects completions, and refills their slots until `span` is over. Says whether any is in use.
    fn poll(&mut self, span: &Range<Instant>) -> Result<bool> {
        let (old_tail, mut clock) = (self.tail, None);
        let mut now = || *clock.get_or_insert_with(Instant::now);
        for slot in 0..self.load.depth {
            if let Some((sequence, submitted)) = self.slots[slot as usize] {
                // Pairs with the release in the service's `post`.
                let word =
                    self.rings.word(self.rings.layout.completion(self.id, slot)).load(Ordering::Acquire);
                if word >> 16 != sequence {
                    continue;
                }
                ensure!(word as u16 == 0, "a command failed with NVMe status {:#x}", word as u16);
                if span.contains(&now()) {
                    self.counted += 1;
                    self.latencies.extend((self.load.depth == 1).then(|| now() - submitted));
                }
            }
            self.slots[slot as usize] = (now() < span.end).then(|| (self.submit(slot), now()));
        }
        if self.tail != old_tail {
            // Pairs with the fence after the service's read of the doorbells.
            self.rings.doorbell(self.id).store(self.tail as u32, Ordering::Release);
        }
        Ok(self.slots.iter().any(Option::is_some))
    }
}

/// Drives `queues` until `span` is over and they are empty.
pub fn drive(queues: &mut [&mut Queue], span: &Range<Instant>, shares_its_core: bool) -> Result<()> {
    for round in 1u64.. {
        if !queues.iter_mut().try_fold(false, |busy, queue| anyhow::Ok(queue.poll(span)? || busy))? {
            break;
        }
        ensure!(
            !round.is_multiple_of(1024) || Instant::now() < span.end + PATIENCE,
            "commands never completed"
        );
        if shares_its_core { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
    Ok(())
}
