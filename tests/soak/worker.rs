//! A thread that writes, flushes and reads its half of a volume, and judges each block that it reads.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use forebay_block::IoError;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::front_end::{FrontEnd, MAX_BYTES};
use crate::harness::eventually;

const BLOCK: usize = 4096;
/// No multiple of 64, so that the two workers of a GCM volume share a metadata page.
const BLOCKS: usize = 160;
const LONGEST: usize = MAX_BYTES / BLOCK;
pub const HALF_BYTES: usize = BLOCKS * BLOCK;

/// A block's versions count up from zero, which is zeros. It may hold any from `flushed` to `issued`.
#[derive(Clone, Copy, Debug, Default)]
struct Versions {
    flushed: u64,
    acknowledged: u64,
    issued: u64,
}

struct Half {
    front_end: FrontEnd,
    first: usize,
    /// Sets this half's blocks apart from all others.
    mark: u64,
    blocks: [Versions; BLOCKS],
    verified: u64,
    failures: BTreeMap<String, u64>,
}

impl Half {
    fn contents(&self, block: usize, version: u64) -> Vec<u8> {
        let name = if version == 0 { 0 } else { self.mark + block as u64 };
        [version.to_le_bytes(), name.to_le_bytes()].concat().repeat(BLOCK / 16)
    }

    fn offset(&self, blocks: &Range<usize>) -> u64 {
        ((self.first + blocks.start) * BLOCK) as u64
    }

    fn note<T>(&mut self, what: &str, result: Result<T, IoError>) -> Option<T> {
        assert!(!matches!(result, Err(IoError::Corrupt)), "a {what} met a damaged block");
        result.map_err(|error| *self.failures.entry(format!("{what}: {error}")).or_default() += 1).ok()
    }

    fn write(&mut self, blocks: Range<usize>) {
        self.blocks[blocks.clone()].iter_mut().for_each(|versions| versions.issued += 1);
        let bytes: Vec<_> =
            blocks.clone().map(|block| self.contents(block, self.blocks[block].issued)).collect();
        let result = self.front_end.write(self.offset(&blocks), &bytes.concat());
        if self.note("write", result).is_some() {
            self.blocks[blocks].iter_mut().for_each(|versions| versions.acknowledged = versions.issued);
        }
    }

    /// One that fails may be reporting a loss, which no later one would report again.
    fn flush(&mut self) -> bool {
        let has_flushed = self.note("flush", self.front_end.flush()).is_some();
        for versions in &mut self.blocks {
            let safe = if has_flushed { versions.acknowledged } else { versions.flushed };
            (versions.flushed, versions.acknowledged) = (safe, safe);
        }
        has_flushed
    }

    fn verify(&mut self, blocks: Range<usize>) -> Option<()> {
        let result = self.front_end.read(self.offset(&blocks), blocks.len() * BLOCK);
        for (block, bytes) in blocks.zip(self.note("read", result)?.chunks(BLOCK)) {
            let found = u64::from_le_bytes(*bytes.first_chunk().unwrap());
            let versions = self.blocks[block];
            assert!(bytes == self.contents(block, found), "block {block} is torn, or another's");
            assert!(
                (versions.flushed..=versions.issued).contains(&found),
                "block {block} has {found}: {versions:?}"
            );
            self.verified += 1;
        }
        Some(())
    }
}

pub struct Worker {
    name: String,
    /// Neither of these two guards other memory.
    flushes: AtomicU64,
    stops: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub fn start(volume: &str, front_end: FrontEnd, half: usize) -> Arc<Self> {
        static WORKERS: AtomicU64 = AtomicU64::new(1);
        let name = format!("{volume} through {}", front_end.name());
        let mark = WORKERS.fetch_add(1, Relaxed) << 32;
        let blocks = [Versions::default(); BLOCKS];
        let verified = 0;
        let failures = BTreeMap::new();
        let half = Half { front_end, first: half * BLOCKS, mark, blocks, verified, failures };
        let this = Arc::new(Self {
            name: name.clone(),
            flushes: 0.into(),
            stops: false.into(),
            thread: None.into(),
        });
        let worker = this.clone();
        *this.thread.lock().unwrap() =
            Some(std::thread::Builder::new().name(name).spawn(move || worker.run(half)).unwrap());
        this
    }

    fn run(&self, mut half: Half) {
        let mut random = SmallRng::seed_from_u64(half.mark);
        while !self.stops.load(Relaxed) {
            let start = random.random_range(0..BLOCKS);
            let blocks = start..BLOCKS.min(start + random.random_range(1..=LONGEST));
            match random.random_range(0..5) {
                0 => _ = self.flushes.fetch_add(half.flush().into(), Relaxed),
                1 | 2 => half.write(blocks),
                _ => _ = half.verify(blocks),
            }
        }
        for start in (0..BLOCKS).step_by(LONGEST) {
            eventually("all blocks can be read", || half.verify(start..start + LONGEST));
        }
        assert!(half.blocks.iter().any(|versions| versions.flushed > 0), "no write was ever flushed");
        println!(
            "{self}: {} blocks verified, {} flushes, failed {:?}",
            half.verified,
            self.flushes.load(Relaxed),
            half.failures
        );
    }

    /// How many have succeeded. It panics if the worker has.
    pub fn flushes(&self) -> u64 {
        assert!(!self.thread.lock().unwrap().as_ref().unwrap().is_finished(), "{self} has failed");
        self.flushes.load(Relaxed)
    }

    /// Ends the work with a read of every block.
    pub fn finish(&self) {
        self.stops.store(true, Relaxed);
        self.thread.lock().unwrap().take().unwrap().join().unwrap();
    }
}

impl fmt::Display for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
