//! Which versions of a block a read may return. Time is a count of events.

use std::collections::BTreeMap;
use std::ops::Range;

const NEVER: u64 = u64::MAX;

/// What may have become of a write that is not durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Kept,
    /// It may be lost, and then its writer's flush must fail.
    Doubted,
    /// It may be lost, and no flush answers for it.
    Forfeited,
}

#[derive(Debug)]
struct Write {
    version: u32,
    start: u64,
    end: u64,
    /// From when it hides earlier writes from its own service. One that failed never does.
    acknowledged: u64,
    /// From when it hides them from everyone, and for good.
    durable: u64,
    fate: Fate,
    writer: usize,
    /// Whether its writer has been told that it may be lost.
    is_excused: bool,
}

impl Write {
    /// Whether a read that began at `start` must see it, or a later one.
    fn is_certain(&self, start: u64, by_the_writer: bool) -> bool {
        self.durable < start || (by_the_writer && self.fate == Fate::Kept && self.acknowledged < start)
    }
}

#[derive(Default)]
pub struct Model {
    now: u64,
    writes: Vec<Write>,
    by_block: BTreeMap<u64, Vec<usize>>,
}

impl Model {
    /// The version of a write that leaves its blocks undefined.
    pub const ANY: u32 = u32::MAX;

    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn written_blocks(&self) -> Vec<u64> {
        self.by_block.keys().copied().collect()
    }

    pub fn start_write(&mut self, blocks: Range<u64>, version: u32) -> usize {
        self.start_write_by(0, blocks, version)
    }

    pub fn start_write_by(&mut self, writer: usize, blocks: Range<u64>, version: u32) -> usize {
        let start = self.tick();
        blocks.for_each(|block| self.by_block.entry(block).or_default().push(self.writes.len()));
        self.writes.push(Write {
            version,
            start,
            end: NEVER,
            acknowledged: NEVER,
            durable: NEVER,
            fate: Fate::Kept,
            writer,
            is_excused: false,
        });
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
        self.flushed_by(Some(0), flush_start);
    }

    /// A flush covers everybody's writes, but says of its `writer`'s alone that they had not been lost.
    pub fn flushed_by(&mut self, writer: Option<usize>, flush_start: u64) {
        let now = self.tick();
        let is_there = |write: &Write| match write.fate {
            Fate::Kept => true,
            Fate::Doubted => Some(write.writer) == writer && !write.is_excused,
            Fate::Forfeited => false,
        };
        let is_covered = |write: &&mut Write| write.acknowledged < flush_start && is_there(write);
        for write in self.writes.iter_mut().filter(is_covered) {
            write.durable = write.durable.min(now);
        }
    }

    /// The writes so far that are not durable may be lost. A flush that succeeds says that they are not.
    pub fn doubt(&mut self) {
        self.writes.iter_mut().for_each(|write| write.fate = write.fate.max(Fate::Doubted));
    }

    /// The same, whatever flushes say.
    pub fn forfeit(&mut self) {
        self.writes.iter_mut().for_each(|write| write.fate = Fate::Forfeited);
    }

    /// A writer has been told that its writes so far may be lost, so later flushes do not answer for that.
    pub fn excuse(&mut self, writer: usize) {
        let own = self.writes.iter_mut().filter(|write| write.writer == writer);
        own.for_each(|write| write.is_excused = true);
    }

    /// No write that has started can take effect any more.
    pub fn end_all(&mut self) {
        let now = self.tick();
        self.writes.iter_mut().for_each(|write| write.end = write.end.min(now));
    }

    pub fn crash(&mut self) {
        self.end_all();
        self.forfeit();
    }

    /// For a read that began at `start`, and has just ended.
    pub fn permits(&self, block: u64, version: u32, start: u64, by_the_writer: bool) -> bool {
        self.is_visible(block, version, |write| write.is_certain(start, by_the_writer))
    }

    /// Whether such a read may meet a write of data to all of `blocks` that has not been stored whole.
    pub fn may_be_torn(&self, blocks: Range<u64>, start: u64, by_the_writer: bool) -> bool {
        let ids = |block| self.by_block.get(&block).map_or(&[][..], Vec::as_slice);
        let covering = ids(blocks.start).iter().filter(|id| ids(blocks.end - 1).contains(id));
        let mut writes = covering.map(|id| &self.writes[*id]);
        let is_certain = |write: &&Write| write.is_certain(start, by_the_writer);
        let horizon = writes.clone().filter(is_certain).map(|write| write.start).max().unwrap_or(0);
        writes.any(|write| write.version != 0 && write.end >= horizon && !is_certain(&write))
    }

    /// Whether such a read would be permitted if no write had been lost.
    pub fn is_current(&self, block: u64, version: u32, start: u64) -> bool {
        self.is_visible(block, version, |write| write.acknowledged < start)
    }

    /// The block's writes, for the report of a failure.
    pub fn describe(&self, block: u64) -> String {
        let ids = self.by_block.get(&block).into_iter().flatten();
        ids.map(|id| format!("{:?}\n", self.writes[*id]).replace(&NEVER.to_string(), "never")).collect()
    }

    fn is_visible(&self, block: u64, version: u32, hides: impl Fn(&&Write) -> bool) -> bool {
        let writes = || self.by_block.get(&block).into_iter().flatten().map(|id| &self.writes[*id]);
        match writes().filter(hides).map(|write| write.start).max() {
            None if version == 0 => true,
            horizon => writes().any(|write| {
                [version, Self::ANY].contains(&write.version) && write.end >= horizon.unwrap_or(0)
            }),
        }
    }
}
