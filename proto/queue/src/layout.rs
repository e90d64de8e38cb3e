//! Where each part of an attachment's rings lies.

use core::ops::Range;

const LINE: u64 = 64;
/// The largest page size of the machines that we run on.
const PAGE: u64 = 64 << 10;

/// A number or depth of queues that the layout cannot have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "cannot have {queues} queues of depth {depth}: take 1 to {} queues, a depth that is a power of two up to {}, and \
     at most {} slots in all",
    Layout::MAX_QUEUES,
    Layout::MAX_DEPTH,
    Layout::MAX_SLOTS
)]
pub struct ShapeError {
    queues: u32,
    depth: u32,
}

/// Offsets in bytes from the start of the ring memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    queues: u32,
    depth: u32,
}

impl Layout {
    // limit: layout.queues
    pub const MAX_QUEUES: u32 = 1024;
    // limit: layout.depth
    pub const MAX_DEPTH: u32 = 1024;
    // limit: layout.slots
    pub const MAX_SLOTS: u32 = 1 << 16;
    /// The staging memory that belongs to each slot of a staged attachment.
    // limit: layout.staging-per-slot
    pub const STAGING_PER_SLOT: u64 = 4096;

    /// A 64-bit word that either side sets when it ends the attachment for good.
    pub const ABORT: u64 = 0;

    pub fn new(queues: u32, depth: u32) -> Result<Self, ShapeError> {
        let fits =
            (1..=Self::MAX_QUEUES).contains(&queues) && depth.is_power_of_two() && depth <= Self::MAX_DEPTH;
        if fits && queues * depth <= Self::MAX_SLOTS {
            Ok(Self { queues, depth })
        } else {
            Err(ShapeError { queues, depth })
        }
    }

    pub fn queues(self) -> u32 {
        self.queues
    }

    pub fn depth(self) -> u32 {
        self.depth
    }

    fn index(self, queue: u32, slot: u32) -> u64 {
        u64::from(queue * self.depth + slot)
    }

    /// The low 32 bits of the number of commands that a queue has been given.
    pub fn doorbell(self, queue: u32) -> u64 {
        2 * LINE + 4 * u64::from(queue)
    }

    /// A 64-bit counter that the service advances while it works for a queue or throttles it.
    pub fn progress(self, queue: u32) -> u64 {
        self.doorbell(self.queues).next_multiple_of(LINE) + LINE * u64::from(queue)
    }

    /// One of a queue's [`crate::MARKS_PER_QUEUE`] places for a [`crate::Mark`].
    pub fn mark(self, queue: u32, index: u32) -> u64 {
        self.progress(queue) + 8 * u64::from(1 + index)
    }

    /// The bytes that hold all marks, for [`crate::Mark::places`].
    pub fn marks(self) -> Range<u64> {
        self.progress(0)..self.progress(self.queues)
    }

    /// A slot's completion word.
    pub fn completion(self, queue: u32, slot: u32) -> u64 {
        self.progress(self.queues).next_multiple_of(256) + 8 * self.index(queue, slot)
    }

    /// The entry at a ring position.
    pub fn entry(self, queue: u32, position: u64) -> u64 {
        let index = (position % u64::from(self.depth)) as u32;
        self.completion(self.queues, 0).next_multiple_of(256) + 64 * self.index(queue, index)
    }

    /// The copy of a slot's command that stays until it completes, however far the ring moves on.
    pub fn held(self, queue: u32, slot: u32) -> u64 {
        self.entry(self.queues, 0) + 64 * self.index(queue, slot)
    }

    /// The size of the ring memory. On the shared-memory link, staging follows it.
    pub fn ring_bytes(self) -> u64 {
        self.held(self.queues, 0).next_multiple_of(PAGE)
    }

    pub fn staging_bytes(self) -> u64 {
        (self.index(self.queues, 0) * Self::STAGING_PER_SLOT).next_multiple_of(PAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_offsets() {
        let layout = Layout::new(3, 4).unwrap();
        let offsets = [
            layout.doorbell(2),
            layout.progress(2),
            layout.completion(2, 3),
            layout.entry(2, 7),
            layout.held(2, 3),
        ];
        assert_eq!(offsets, [136, 320, 600, 1472, 2240]);
        assert_eq!((layout.ring_bytes(), layout.staging_bytes()), (65536, 65536));
    }

    #[test]
    fn shapes_past_the_limits_are_refused() {
        for (queues, depth) in
            [(0, 4), (1, 0), (1, 3), (1025, 1), (1, 2048), (128, 1024), (u32::MAX, 1 << 31)]
        {
            assert!(Layout::new(queues, depth).is_err(), "{queues} x {depth}");
        }
        assert!(Layout::new(64, 1024).is_ok());
    }
}
