//! Finds out whether unflushed writes survived the loss of a controller, by reading them back. Shared by
//! all reactors.
//!
//! Usually they have, and then the flush need not fail. They are not written again: a volume without a
//! header may have other writers, whose newer data that would destroy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Device, Geometry, IoBuf, IoError, IoOp, Report};
use forebay_reactor::{Op, Reactor};
use futures_util::future::try_join_all;
use parking_lot::Mutex;

/// With this many records, writes wait for a flush. From half as many, one of them starts it.
const MAX_RECORDS: usize = 1 << 16;
/// How often a flush starts over when controllers are lost under it.
const ATTEMPTS: usize = 4;
const READS_AT_ONCE: usize = 64;

/// One block of a write, or a whole range whose contents are not to be checked.
struct Record {
    /// The same for all records of one operation, and ascending.
    serial: u64,
    bytes: Range<u64>,
    checksum: Option<u32>,
    /// The device's loss count when it started.
    losses: u64,
    /// The first flush that covers it, once it has completed.
    flush: u64,
}

const IN_FLIGHT: u64 = u64::MAX;

#[derive(Default)]
struct Journal {
    records: Vec<Record>,
    last_serial: u64,
    flushes_started: u64,
    /// The error of a flush that nobody had asked for, which the next that is asked for gives.
    unreported: Option<IoError>,
}

/// Wraps a remote device for a user that cannot replay its own writes.
pub struct ReadBack {
    device: Arc<dyn Device>,
    journal: Mutex<Journal>,
    /// Flushes take turns.
    flushing: tokio::sync::Mutex<()>,
}

impl ReadBack {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self { device, journal: Mutex::default(), flushing: tokio::sync::Mutex::new(()) })
    }

    fn open(self: Arc<Self>, reactor: &Reactor) -> ReadBackChannel {
        let block_size = self.device.geometry().block_size as usize;
        ReadBackChannel { inner: self.device.clone().channel(reactor), shared: self, block_size }
    }
}

impl Device for ReadBack {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(self.open(reactor))
    }

    fn report(&self) -> Report {
        self.device.report()
    }

    fn loss_count(&self) -> u64 {
        self.device.loss_count()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let (channel, reactor) = (self.clone().open(reactor), reactor.clone());
        Op::new(async move { channel.flush().await.and(self.device.clone().close(&reactor).await) })
    }
}

/// An operation's records, which complete when this is dropped.
struct Entry<'a> {
    journal: &'a Mutex<Journal>,
    serial: u64,
    succeeded: bool,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let journal = &mut *self.journal.lock();
        let first = journal.records.partition_point(|record| record.serial < self.serial);
        for record in journal.records[first..].iter_mut().take_while(|record| record.serial == self.serial) {
            record.flush = journal.flushes_started + 1;
            record.checksum = record.checksum.filter(|_| self.succeeded);
        }
    }
}

struct ReadBackChannel {
    shared: Arc<ReadBack>,
    inner: Rc<dyn Channel>,
    block_size: usize,
}

impl ReadBackChannel {
    /// Also says how many records there are now.
    fn enter(&self, parts: impl Iterator<Item = (Range<u64>, Option<u32>)>) -> (Entry<'_>, usize) {
        let journal = &mut *self.shared.journal.lock();
        journal.last_serial += 1;
        let (serial, losses) = (journal.last_serial, self.shared.device.loss_count());
        journal.records.extend(parts.map(|(bytes, checksum)| Record {
            serial,
            bytes,
            checksum,
            losses,
            flush: IN_FLIGHT,
        }));
        (Entry { journal: &self.shared.journal, serial, succeeded: false }, journal.records.len())
    }

    async fn make_room(&self, records: usize) {
        let _turn = match self.shared.flushing.try_lock() {
            Ok(turn) => turn,
            Err(_) if records >= MAX_RECORDS => self.shared.flushing.lock().await,
            Err(_) => return,
        };
        let completed =
            self.shared.journal.lock().records.iter().filter(|record| record.flush != IN_FLIGHT).count();
        if completed >= MAX_RECORDS / 4
            && let Err(error) = self.flush_in_turn().await
        {
            let mut journal = self.shared.journal.lock();
            journal.records.retain(|record| record.flush == IN_FLIGHT);
            journal.unreported = Some(error);
        }
    }

    async fn flush_in_turn(&self) -> Result<(), IoError> {
        let ReadBack { device, journal, .. } = &*self.shared;
        let ours = {
            let mut journal = journal.lock();
            journal.flushes_started += 1;
            journal.flushes_started
        };
        for _ in 0..ATTEMPTS {
            let losses = device.loss_count();
            let intact = self.check(ours, losses).await?;
            let result = match self.inner.flush().await {
                _ if !intact => Err(IoError::LostWrites),
                Err(IoError::LostWrites) => continue,
                Ok(()) if device.loss_count() != losses => continue,
                Err(IoError::Unreachable) => return Err(IoError::Unreachable),
                result => result,
            };
            journal.lock().records.retain(|record| record.flush > ours);
            return result;
        }
        Err(IoError::LostWrites)
    }

    /// Whether each block that `flush` covers, and that a loss has put in doubt, holds what its last
    /// write put there, or what a later one does.
    async fn check(&self, flush: u64, losses: u64) -> Result<bool, IoError> {
        let mut newest = BTreeMap::new();
        for record in self.shared.journal.lock().records.iter().filter(|record| record.flush <= flush) {
            match record.checksum.filter(|_| record.losses != losses) {
                Some(checksum) => drop(newest.insert(record.bytes.start, (record.serial, checksum))),
                None if newest.is_empty() => {}
                None => newest.extract_if(record.bytes.clone(), |_, _| true).for_each(drop),
            }
        }
        let check_block = async |&(offset, (serial, expected)): &(u64, (u64, u32))| {
            let mut block = IoBuf::new(self.block_size);
            self.inner.read(offset, &mut block).await?;
            let found = crc_fast::crc32_iscsi(&block);
            let explains = |later: &Record| {
                later.serial > serial
                    && later.bytes.contains(&offset)
                    && later.checksum.is_none_or(|checksum| checksum == found)
            };
            Ok::<_, IoError>(found == expected || self.shared.journal.lock().records.iter().any(explains))
        };
        for batch in Vec::from_iter(newest).chunks(READS_AT_ONCE) {
            if try_join_all(batch.iter().map(check_block)).await?.contains(&false) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A cleared range may be too long to read back, so it is durable before it completes.
    async fn clear<'a>(
        &'a self,
        offset: u64,
        len_bytes: u64,
        clear: impl Fn() -> IoOp<'a>,
    ) -> Result<(), IoError> {
        let (entry, records) = self.enter([(offset..offset + len_bytes, None)].into_iter());
        let mut result = Err(IoError::LostWrites);
        for _ in 0..ATTEMPTS {
            let losses = self.shared.device.loss_count();
            clear().await?;
            match self.inner.flush().await {
                Ok(()) if self.shared.device.loss_count() == losses => result = Ok(()),
                Ok(()) | Err(IoError::LostWrites) => continue,
                Err(error) => (result, self.shared.journal.lock().unreported) = (Err(error), Some(error)),
            }
            break;
        }
        drop(entry);
        if records >= MAX_RECORDS / 2 {
            self.make_room(records).await;
        }
        result
    }
}

impl Channel for ReadBackChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.inner.read(offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        Op::new(async move {
            let (mut entry, records) = {
                // Summed before the lock is taken.
                let checksums: heapless::Vec<u32, { forebay_block::MAX_IO_BYTES / 512 }> =
                    buf.chunks(self.block_size).map(crc_fast::crc32_iscsi).collect();
                let starts = (offset..).step_by(self.block_size);
                self.enter(
                    starts
                        .zip(&checksums)
                        .map(|(start, checksum)| (start..start + self.block_size as u64, Some(*checksum))),
                )
            };
            self.inner.write(offset, buf, fua).await?;
            entry.succeeded = true;
            drop(entry);
            if records >= MAX_RECORDS / 2 {
                Op::new(self.make_room(records)).await;
            }
            Ok(())
        })
    }

    fn flush(&self) -> IoOp<'_> {
        Op::new(async move {
            let _turn = self.shared.flushing.lock().await;
            let earlier = self.shared.journal.lock().unreported.take();
            self.flush_in_turn().await.and(earlier.map_or(Ok(()), Err))
        })
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        Op::new(self.clear(offset, len_bytes, move || self.inner.write_zeroes(offset, len_bytes, deallocate)))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        Op::new(self.clear(offset, len_bytes, move || self.inner.discard(offset, len_bytes)))
    }
}
