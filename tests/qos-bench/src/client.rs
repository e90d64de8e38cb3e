//! The client's end of the rings: keeps a queue full, and times what completes. Runs on client threads.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use forebay_host_shim::{Attachment, Link, Namespace, Request};
use forebay_queue::{Command, DataPointer, Layout, STAGING_REGION};

const BLOCK: u64 = 4096;
/// How long the service gets to finish the last commands.
const PATIENCE: Duration = Duration::from_secs(20);

/// Random I/O of one size, at `depth` on each of `queues`.
#[derive(Clone, Copy)]
pub struct Load {
    pub is_write: bool,
    pub len_bytes: u64,
    pub queues: u32,
    pub depth: u32,
}

impl Load {
    pub const fn reads(len_bytes: u64, queues: u32, depth: u32) -> Self {
        Self { is_write: false, len_bytes, queues, depth }
    }

    pub const fn writes(len_bytes: u64, queues: u32, depth: u32) -> Self {
        Self { is_write: true, len_bytes, queues, depth }
    }

    /// Rings are made deeper than the load where its transfers need their staging memory.
    fn layout(self) -> Result<Layout> {
        let slots = (u64::from(self.depth) * self.len_bytes / Layout::STAGING_PER_SLOT) as u32;
        Ok(Layout::new(self.queues, slots.next_power_of_two().min(Layout::MAX_DEPTH))?)
    }
}

/// The rings of one attachment, and the volume that they are for.
pub struct Rings {
    start: NonNull<u8>,
    layout: Layout,
    volume: Namespace,
    /// Owns the memory.
    _attachment: Attachment,
}

// SAFETY: once attached, the memory is reached only through atomics.
unsafe impl Send for Rings {}
// SAFETY: as above.
unsafe impl Sync for Rings {}

impl Rings {
    /// Attaches through the host shim, for `load` on the first volume that the tenant has.
    pub fn attach(control: &str, tenant: &str, load: Load) -> Result<Self> {
        let (queues, depth) = load.layout().map(|layout| (layout.queues(), layout.depth()))?;
        let request = Request {
            tls: None,
            control,
            tenant,
            queues,
            depth,
            rdma: false,
            shared_memory: true,
            nic: None,
            near: None,
        };
        let attachment = Attachment::open(&request)?;
        let Link::Shared { memory, .. } = &attachment.link else { bail!("the link is not shared memory") };
        let (start, layout) = (memory.mapping().memory().cast::<u8>(), attachment.layout);
        // SAFETY: staging follows the rings in the mapping, and no command refers to it yet.
        unsafe { start.add(layout.ring_bytes() as usize).write_bytes(0xa5, layout.staging_bytes() as usize) };
        let volume = (attachment.namespaces)()?.into_iter().next().context("the tenant has no volume")?;
        Ok(Self { start, layout, volume, _attachment: attachment })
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

pub struct Queue {
    rings: Arc<Rings>,
    id: u32,
    load: Load,
    /// For each slot that is in use, its command's sequence number and when that was submitted.
    slots: Vec<Option<(u64, Instant)>>,
    tail: u64,
    random: u64,
    /// Whether it goes through the volume in order, once.
    is_filling: bool,
    /// Completions within the measured span.
    pub counted: u64,
    /// Their latencies, at depth 1 only.
    pub latencies: Vec<Duration>,
}

impl Queue {
    pub fn new(rings: Arc<Rings>, id: u32, load: Load, seed: u64) -> Self {
        let slots = vec![None; load.depth as usize];
        let latencies = Vec::with_capacity(if load.depth == 1 { 1 << 20 } else { 0 });
        Self { rings, id, load, slots, tail: 0, random: seed, is_filling: false, counted: 0, latencies }
    }

    /// Writes all of the volume, with the first queue of `rings`.
    pub fn fill(rings: Arc<Rings>, load: Load) -> Result<()> {
        let (mut queue, now) = (Self { is_filling: true, ..Self::new(rings, 0, load, 0) }, Instant::now());
        drive(&mut [&mut queue], &(now..now + 10 * PATIENCE), true)
    }

    pub fn submitted(&self) -> u64 {
        self.tail
    }

    fn submit(&mut self, slot: u32) -> u64 {
        let (Load { is_write, len_bytes, .. }, layout) = (self.load, self.rings.layout);
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let place = if self.is_filling { self.tail } else { self.random >> 33 };
        let lba = place % (self.rings.volume.size_bytes / len_bytes) * len_bytes / BLOCK;
        // Commands share buffers where the queue's staging is too small for all.
        let staging = u64::from(layout.depth()) * Layout::STAGING_PER_SLOT;
        let offset = u64::from(self.id) * staging + u64::from(slot) * len_bytes % staging;
        let build = if is_write { Command::write } else { Command::read };
        let command = build(
            self.rings.volume.nsid,
            lba,
            (len_bytes / BLOCK) as u32,
            DataPointer { region: STAGING_REGION, offset },
        );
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
            let is_full = self.is_filling && self.tail * self.load.len_bytes >= self.rings.volume.size_bytes;
            self.slots[slot as usize] = (now() < span.end && !is_full).then(|| (self.submit(slot), now()));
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
