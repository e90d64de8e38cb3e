//! Which versions of a block a read may return. Time is a count of events.

use std::collections::BTreeMap;
use std::ops::Range;

const NEVER: u64 = u64::MAX;

struct Write {
    version: u32,
    start: u64,
    end: u64,
    /// From when it hides earlier writes from its own service. One that failed never does.
    acknowledged: u64,
    /// From when it hides them from everyone, and for good.
    durable: u64,
}

#[derive(Default)]
pub struct Model {
    now: u64,
    writes: Vec<Write>,
    by_block: BTreeMap<u64, Vec<usize>>,
}

impl Model {
    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn written_blocks(&self) -> Vec<u64> {
        self.by_block.keys().copied().collect()
    }

    pub fn start_write(&mut self, blocks: Range<u64>, version: u32) -> usize {
        let start = self.tick();
        blocks.for_each(|block| self.by_block.entry(block).or_default().push(self.writes.len()));
        self.writes.push(Write { version, start, end: NEVER, acknowledged: NEVER, durable: NEVER });
        self.writes.len() - 1
    }

    pub fn end_write(&mut self, id: usize, succeeded: bool, fua: bool) {
        let now = self.tick();
        let write = &mut self.writes[id];
        write.end = now;
        write.acknowledged = if succeeded { now } else { NEVER };
        write.durable = if succeeded && fua { now } else { NEVER };
    }

    pub fn flushed(&mut self, flush_start: u64) {
        let now = self.tick();
        for write in self.writes.iter_mut().filter(|write| write.acknowledged < flush_start) {
            write.durable = write.durable.min(now);
        }
    }

    pub fn crash(&mut self) {
        let now = self.tick();
        for write in &mut self.writes {
            (write.end, write.acknowledged) = (write.end.min(now), write.durable);
        }
    }

    /// For a read that began at `start`, and has just ended.
    pub fn permits(&self, block: u64, version: u32, start: u64, by_the_writer: bool) -> bool {
        let writes = || self.by_block.get(&block).into_iter().flatten().map(|id| &self.writes[*id]);
        let hides = |write: &&Write| (if by_the_writer { write.acknowledged } else { write.durable }) < start;
        match writes().filter(hides).map(|write| write.start).max() {
            None if version == 0 => true,
            horizon => writes().any(|write| write.version == version && write.end >= horizon.unwrap_or(0)),
        }
    }
}
