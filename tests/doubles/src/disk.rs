//! A seeded disk with a volatile cache. It outlives the services that use it, and fails apart from them.
//!
//! It is as unkind as the `Channel` contract allows. Operations take effect at any moment between their
//! start and their end. A failed write may have stored any of its blocks. A power cut leaves each block,
//! on its own, at any version since its last durable one. With [`Disk::tear_writes`] that holds
//! for each 512 bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Channel, Device, Geometry, IoBuf, IoError, IoOp, Report};
use forebay_reactor::{Op, Reactor};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;

const BLOCK: usize = 4096;
const SECTOR: usize = 512;
const EIO: IoError = IoError::Os(5);

/// `None` is a hole, which reads as zeros.
type Content = Option<Arc<[u8]>>;

/// What goes wrong. Chances are per operation, from 0 to 1.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Operations take up to about this long, and now and then twenty times as long.
    pub latency: Duration,
    pub read_error: f64,
    pub write_error: f64,
    /// A failed flush also loses the cache.
    pub flush_error: f64,
    /// The chance that the disk loses its cache while the service lives on.
    pub cache_loss: f64,
    /// Reads that touch these bytes fail as a bad sector does.
    pub unreadable: Range<u64>,
    /// Writes that start in these bytes always fail.
    pub unwritable: Range<u64>,
    /// Writes to holes fail once this much is stored.
    pub capacity_bytes: Option<u64>,
}

/// How many of each operation have started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub reads: u64,
    pub writes: u64,
    pub flushes: u64,
}

#[derive(Clone, Default)]
struct Block {
    durable: Content,
    /// Later versions, each with its serial number, oldest first.
    cached: Vec<(u64, Content)>,
}

struct State {
    random: SmallRng,
    faults: Faults,
    tears: bool,
    /// Where blocks start that have been torn.
    torn: BTreeSet<u64>,
    /// What a block holds before it is first written.
    virgin: Content,
    blocks: BTreeMap<u64, Block>,
    dirty: BTreeSet<u64>,
    serial: u64,
    losses: u64,
    counts: Counts,
}

impl State {
    fn current(&self, index: u64) -> &Content {
        let Some(block) = self.blocks.get(&index) else { return &self.virgin };
        block.cached.last().map_or(&block.durable, |(_, content)| content)
    }

    fn copy_out(&self, offset: u64, out: &mut [u8]) {
        for (out, index) in out.chunks_mut(BLOCK).zip(offset / BLOCK as u64..) {
            out.copy_from_slice(self.current(index).as_deref().unwrap_or(&[0; BLOCK]));
        }
    }

    fn put(&mut self, index: u64, content: Content) {
        self.serial += 1;
        let block = self
            .blocks
            .entry(index)
            .or_insert_with(|| Block { durable: self.virgin.clone(), cached: vec![] });
        block.cached.push((self.serial, content));
        self.dirty.insert(index);
    }

    fn has_room_for(&self, index: u64) -> bool {
        let stored = || self.blocks.keys().filter(|index| self.current(**index).is_some()).count() * BLOCK;
        self.faults
            .capacity_bytes
            .is_none_or(|capacity| self.current(index).is_some() || (stored() as u64) < capacity)
    }

    /// Makes the versions up to `serial` durable.
    fn persist(&mut self, blocks: Range<u64>, serial: u64) {
        for index in self.dirty.range(blocks).copied().collect::<Vec<_>>() {
            let block = self.blocks.get_mut(&index).expect("dirty");
            let covered = block.cached.partition_point(|(written, _)| *written <= serial);
            if let Some((_, content)) = block.cached.drain(..covered).next_back() {
                block.durable = content;
            }
            if block.cached.is_empty() {
                self.dirty.remove(&index);
            }
        }
    }

    fn lose_cache(&mut self) {
        self.losses += 1;
        for index in std::mem::take(&mut self.dirty) {
            let block = self.blocks.get_mut(&index).expect("dirty");
            let cached = std::mem::take(&mut block.cached).into_iter().map(|(_, content)| content);
            let versions: Vec<_> = std::iter::once(block.durable.clone()).chain(cached).collect();
            let survivor = self.any_of(index, &versions);
            self.blocks.get_mut(&index).expect("dirty").durable = survivor;
        }
    }

    /// One of the `versions` of a block or, on a disk that tears, perhaps one for each sector.
    fn any_of(&mut self, index: u64, versions: &[Content]) -> Content {
        if !(self.tears && self.random.random()) {
            return versions[self.random.random_range(0..versions.len())].clone();
        }
        let bytes_of = |version: usize| versions[version].as_deref().unwrap_or(&[0; BLOCK]);
        let mut mix = [0; BLOCK];
        for at in (0..BLOCK).step_by(SECTOR) {
            let version = bytes_of(self.random.random_range(0..versions.len()));
            mix[at..at + SECTOR].copy_from_slice(&version[at..at + SECTOR]);
        }
        if (0..versions.len()).all(|version| mix != bytes_of(version)) {
            self.torn.insert(index * BLOCK as u64);
        }
        Some(mix.into())
    }

    fn happens(&mut self, chance: impl FnOnce(&Faults) -> f64) -> bool {
        let chance = chance(&self.faults);
        chance > 0.0 && self.random.random_bool(chance)
    }
}

/// Sparse, so it can be of any size.
pub struct Disk {
    size_bytes: u64,
    state: Mutex<State>,
    queue: Semaphore,
}

impl Disk {
    /// A disk of zeros with no faults.
    pub fn new(seed: u64, size_bytes: u64) -> Arc<Self> {
        let state = State {
            random: SmallRng::seed_from_u64(seed),
            faults: Faults::default(),
            tears: false,
            torn: BTreeSet::new(),
            virgin: None,
            blocks: BTreeMap::new(),
            dirty: BTreeSet::new(),
            serial: 0,
            losses: 0,
            counts: Counts::default(),
        };
        Arc::new(Self { size_bytes, state: Mutex::new(state), queue: Semaphore::new(Semaphore::MAX_PERMITS) })
    }

    /// A disk that someone has used before.
    pub fn with_noise(seed: u64, size_bytes: u64) -> Arc<Self> {
        let disk = Self::new(seed, size_bytes);
        let mut noise = [0; BLOCK];
        SmallRng::seed_from_u64(seed).fill(&mut noise);
        disk.state.lock().virgin = Some(noise.into());
        disk
    }

    /// A copy of what this disk holds now, on a disk of `size_bytes` with no faults.
    pub fn image(&self, size_bytes: u64) -> Arc<Self> {
        let copy = Self::new(0, size_bytes);
        let ours = self.state.lock();
        let mut theirs = copy.state.lock();
        (theirs.virgin, theirs.blocks) = (ours.virgin.clone(), ours.blocks.clone());
        (theirs.dirty, theirs.serial) = (ours.dirty.clone(), ours.serial);
        theirs.persist(0..u64::MAX, u64::MAX);
        drop(theirs);
        copy
    }

    /// From now on it writes only 512 bytes atomically. Call it before the disk is used.
    pub fn tear_writes(&self) {
        self.state.lock().tears = true;
    }

    /// Whether the block at `offset` has ever been left as a mix of versions.
    pub fn has_torn(&self, offset: u64) -> bool {
        self.state.lock().torn.contains(&offset)
    }

    pub fn set_faults(&self, faults: Faults) {
        self.state.lock().faults = faults;
    }

    /// From now on it serves at most `depth` operations at a time. Call it while it is idle.
    pub fn limit_depth(&self, depth: usize) {
        self.queue.forget_permits(self.queue.available_permits().saturating_sub(depth));
    }

    /// Drops and reorders the writes that are not durable. Crash the service too, or leave it running.
    pub fn power_cut(&self) {
        self.state.lock().lose_cache();
    }

    pub fn counts(&self) -> Counts {
        self.state.lock().counts
    }

    /// What a read of the block at `offset` would give.
    pub fn peek(&self, offset: u64) -> Vec<u8> {
        let mut bytes = vec![0; BLOCK];
        self.state.lock().copy_out(offset, &mut bytes);
        bytes
    }

    /// Changes the block at `offset` durably, behind the service's back.
    pub fn tamper(&self, offset: u64, change: impl FnOnce(&mut [u8])) {
        let index = offset / BLOCK as u64;
        let mut bytes = self.peek(offset);
        change(&mut bytes);
        let mut state = self.state.lock();
        state.put(index, Some(bytes.into()));
        state.persist(index..index + 1, u64::MAX);
    }
}

impl Device for Disk {
    fn geometry(&self) -> Geometry {
        Geometry {
            size_bytes: self.size_bytes,
            block_size: BLOCK as u32,
            read_only: false,
            discard_zeroes: false,
            atomic_4k: !self.state.lock().tears,
        }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(DiskChannel { disk: self, reactor: reactor.clone() })
    }

    fn report(&self) -> Report {
        Report { engine: "simulated disk".into(), ..Report::default() }
    }

    fn loss_count(&self) -> u64 {
        self.state.lock().losses
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let channel = self.channel(reactor);
        Op::new(async move { channel.flush().await })
    }
}

/// A [`Disk`] as a service sees it that may only read.
pub struct ReadOnly(pub Arc<Disk>);

impl Device for ReadOnly {
    fn geometry(&self) -> Geometry {
        Geometry { read_only: true, ..self.0.geometry() }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        self.0.clone().channel(reactor)
    }

    fn report(&self) -> Report {
        self.0.report()
    }

    fn close(self: Arc<Self>, _: &Reactor) -> IoOp<'static> {
        Op::ready(Ok(()))
    }
}

struct DiskChannel {
    disk: Arc<Disk>,
    reactor: Reactor,
}

impl DiskChannel {
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.disk.state.lock())
    }

    fn blocks(&self, offset: u64, len_bytes: u64) -> Range<u64> {
        let block = BLOCK as u64;
        let aligned = offset.is_multiple_of(block) && len_bytes.is_multiple_of(block);
        assert!(
            aligned && len_bytes > 0 && offset + len_bytes <= self.disk.size_bytes,
            "{offset}+{len_bytes}"
        );
        offset / block..(offset + len_bytes) / block
    }

    /// Half of an operation's time.
    async fn pause(&self) {
        let span = self.with(|state| {
            if state.happens(|faults| faults.cache_loss / 2.0) {
                state.lose_cache();
            }
            let stretch = if state.random.random_ratio(1, 32) { 10.0 } else { 0.5 };
            state.faults.latency.mul_f64(state.random.random::<f64>() * stretch)
        });
        self.reactor.sleep(span).await;
    }

    /// Runs `start`, and then makes `durable` blocks so. If the cache is lost in between, the operation
    /// fails or is sent again, as over a connection that broke.
    async fn run(
        &self,
        durable: Option<Range<u64>>,
        start: impl Fn(&mut State) -> Result<(), IoError>,
    ) -> Result<(), IoError> {
        let _place = self.disk.queue.acquire().await.expect("never closed");
        loop {
            self.pause().await;
            let (result, serial, losses) = self.with(|state| (start(state), state.serial, state.losses));
            self.pause().await;
            let (Ok(()), Some(blocks)) = (result, durable.clone()) else { return result };
            let mut state = self.disk.state.lock();
            if state.losses == losses {
                state.persist(blocks, serial);
                return Ok(());
            } else if state.random.random() {
                return Err(IoError::Unreachable);
            }
        }
    }

    async fn store(
        &self,
        blocks: Range<u64>,
        fua: bool,
        content: impl Fn(usize) -> Content,
    ) -> Result<(), IoError> {
        self.with(|state| state.counts.writes += 1);
        let start = |state: &mut State| {
            let is_bad = state.faults.unwritable.contains(&(blocks.start * BLOCK as u64));
            let fails = is_bad || state.happens(|faults| faults.write_error);
            for (at, index) in blocks.clone().enumerate() {
                let content = content(at);
                if content.is_some() && !state.has_room_for(index) {
                    return Err(IoError::NoSpace);
                }
                let stored = match fails {
                    true => state.any_of(index, &[state.current(index).clone(), content]),
                    false => content,
                };
                if !fails || stored != *state.current(index) {
                    state.put(index, stored);
                }
            }
            if fails { Err(EIO) } else { Ok(()) }
        };
        self.run(fua.then(|| blocks.clone()), start).await
    }
}

impl Channel for DiskChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.blocks(offset, buf.len() as u64);
        self.with(|state| state.counts.reads += 1);
        Op::new(async move {
            let _place = self.disk.queue.acquire().await.expect("never closed");
            self.pause().await;
            let result = self.with(|state| {
                let Range { start, end } = state.faults.unreadable;
                if start.max(offset) < end.min(offset + buf.len() as u64) {
                    return Err(IoError::Corrupt);
                }
                state.copy_out(offset, buf);
                if state.happens(|faults| faults.read_error) { Err(EIO) } else { Ok(()) }
            });
            self.pause().await;
            result
        })
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        let blocks = self.blocks(offset, buf.len() as u64);
        let buf = &*buf;
        Op::new(self.store(blocks, fua, move |at| Some(buf[at * BLOCK..][..BLOCK].into())))
    }

    fn flush(&self) -> IoOp<'_> {
        self.with(|state| state.counts.flushes += 1);
        Op::new(self.run(Some(0..u64::MAX), |state| {
            if state.happens(|faults| faults.flush_error) {
                state.lose_cache();
                return Err(EIO);
            }
            Ok(())
        }))
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, _deallocate: bool) -> IoOp<'_> {
        Op::new(self.store(self.blocks(offset, len_bytes), false, |_| None))
    }

    /// Leaves the data where it is, as it may.
    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.blocks(offset, len_bytes);
        Op::new(self.run(None, |_| Ok(())))
    }
}

#[cfg(test)]
mod tests {
    use forebay_reactor::Simulation;

    use super::*;

    #[test]
    fn a_power_cut_keeps_what_is_durable_and_any_mix_of_the_rest() {
        let mut outcomes = BTreeSet::new();
        for seed in 0..100 {
            let simulation = Simulation::new(seed);
            let disk = Disk::new(seed, 1 << 20);
            let reactor = simulation.add_service(1).remove(0);
            let channel = disk.clone().channel(&reactor);
            simulation.block_on(&reactor, async move {
                let write = async |block: u64, byte, fua| {
                    channel.write(block * 4096, &mut IoBuf::copy_of(&[byte; BLOCK]), fua).await.unwrap();
                };
                write(0, 1, false).await;
                channel.flush().await.unwrap();
                write(0, 2, false).await;
                write(0, 3, false).await;
                write(1, 4, false).await;
                write(2, 5, true).await;
            });
            disk.power_cut();
            outcomes.insert([0, 4096, 8192].map(|offset| disk.peek(offset)[0]));
        }
        let possible = [[1, 0, 5], [1, 4, 5], [2, 0, 5], [2, 4, 5], [3, 0, 5], [3, 4, 5]];
        assert_eq!(outcomes, possible.into());
    }

    #[test]
    fn a_disk_that_tears_keeps_each_sector_whole_and_says_which_blocks_it_tore() {
        let mut outcomes = BTreeSet::new();
        for seed in 0..40 {
            let simulation = Simulation::new(seed);
            let disk = Disk::new(seed, 1 << 20);
            let fails = seed % 2 == 1;
            disk.tear_writes();
            disk.set_faults(Faults { write_error: f64::from(u8::from(fails)), ..Faults::default() });
            let reactor = simulation.add_service(1).remove(0);
            let channel = disk.clone().channel(&reactor);
            let write = async move { channel.write(0, &mut IoBuf::copy_of(&[1; BLOCK]), false).await };
            if simulation.block_on(&reactor, write).is_ok() {
                disk.power_cut();
            }
            let block = disk.peek(0);
            assert!(block.chunks(SECTOR).all(|sector| sector == [0; SECTOR] || sector == [1; SECTOR]));
            assert_eq!(disk.has_torn(0), block.contains(&0) && block.contains(&1));
            outcomes.insert((fails, disk.has_torn(0)));
        }
        assert_eq!(outcomes.len(), 4);
    }
}
