//! The commands of the NVM command set, for every front end. Runs on one reactor.
//!
//! Offsets and lengths are in bytes and come from the tenant: they are checked here. A future may be
//! dropped while it waits for admission; once the device has a write, let it finish.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Geometry, IoBuf, IoError};
use forebay_nvme::Status;
use forebay_qos::{Cost, Direction};
use forebay_reactor::Op;
use tokio::sync::SemaphorePermit;

use crate::stats::Shard;
use crate::tenant::Admission;
use crate::volume::{Entered, Port};
use crate::{Export, MAX_TRANSFER_BYTES, Volume};

pub struct Namespace {
    export: Export,
    port: Rc<Port>,
    admission: Rc<Admission>,
    stats: Arc<Shard>,
}

impl Namespace {
    pub(crate) fn open(export: Export, admission: Rc<Admission>) -> Option<Self> {
        let port = export.volume.port(&admission.reactor)?;
        let stats = export.volume.stats.of_reactor(admission.reactor.index());
        Some(Self { export, port, admission, stats })
    }

    pub(crate) fn is_online(&self) -> bool {
        self.port.is_open()
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.export.volume
    }

    /// The device's geometry, read-only also if just this tenant may not write.
    pub fn geometry(&self) -> Geometry {
        Geometry { read_only: self.port.geometry.read_only || self.export.read_only, ..self.port.geometry }
    }

    /// The byte offset and length of a run of blocks, if it lies within the namespace.
    pub fn locate(&self, lba: u64, blocks: u64) -> Result<(u64, u64), Status> {
        let block_size = u64::from(self.port.geometry.block_size);
        let (offset, len_bytes) = (lba.saturating_mul(block_size), blocks.saturating_mul(block_size));
        self.blocks_around(offset, len_bytes).map(|_| (offset, len_bytes))
    }

    /// A hint that a read at `offset` is about to be admitted.
    pub fn prefetch(&self, offset: u64) {
        if let Some(entered) = self.port.enter().filter(|_| offset < self.port.geometry.size_bytes) {
            entered.channel.prefetch(offset & !(u64::from(self.port.geometry.block_size) - 1));
        }
    }

    /// Checks a transfer of any alignment, and waits for the tenant's quota and share of memory. Take
    /// the command's buffer only after this, and keep the grant for as long as the buffer.
    pub async fn admit(
        &self,
        direction: Direction,
        offset: u64,
        len_bytes: usize,
    ) -> Result<Grant<'_>, Status> {
        if !(1..=MAX_TRANSFER_BYTES).contains(&len_bytes) {
            return Err(Status::INVALID_FIELD.do_not_retry());
        }
        if direction == Direction::Write {
            self.check_writable()?;
        }
        let blocks = self.blocks_around(offset, len_bytes as u64)?;
        let charged = blocks.end - blocks.start;
        self.pass_gate(Cost::Transfer { direction, len_bytes: charged }).await;
        let memory = match self.admission.memory.try_acquire_many(charged as u32) {
            Ok(permit) => permit,
            Err(_) => {
                Op::new(self.admission.memory.acquire_many(charged as u32)).await.expect("never closed")
            }
        };
        let skip = (offset - blocks.start) as usize;
        Ok(Grant { namespace: self, direction, blocks, bytes: skip..skip + len_bytes, _memory: memory })
    }

    /// Waits for the tenant's quota of commands that move no data.
    pub async fn admit_metadata(&self) -> MetadataGrant<'_> {
        self.pass_gate(Cost::Metadata).await;
        MetadataGrant { namespace: self }
    }

    pub async fn flush(&self) -> Result<(), Status> {
        self.admit_metadata().await.flush().await
    }

    pub async fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> Result<(), Status> {
        self.admit_metadata().await.write_zeroes(offset, len_bytes, deallocate, false).await
    }

    pub async fn discard(&self, ranges: &[(u64, u64)]) -> Result<(), Status> {
        self.admit_metadata().await.discard(ranges).await
    }

    fn check_writable(&self) -> Result<(), Status> {
        if self.geometry().read_only { Err(Status::NAMESPACE_WRITE_PROTECTED.do_not_retry()) } else { Ok(()) }
    }

    /// The whole blocks that hold a run of bytes.
    fn blocks_around(&self, offset: u64, len_bytes: u64) -> Result<Range<u64>, Status> {
        let mask = u64::from(self.port.geometry.block_size) - 1;
        match offset.checked_add(len_bytes) {
            Some(end) if end <= self.port.geometry.size_bytes => Ok(offset & !mask..(end + mask) & !mask),
            _ => Err(Status::LBA_OUT_OF_RANGE.do_not_retry()),
        }
    }

    async fn pass_gate(&self, cost: Cost) {
        let waited = self.admission.gate.admit(cost).await;
        if !waited.is_zero() {
            self.count(|shard| {
                shard.throttled.add(1);
                shard.throttled_nanos.add(waited.as_nanos() as u64);
            });
        }
    }

    async fn enter(&self) -> Result<Entered, Status> {
        if let Some(entered) = self.port.enter() {
            return Ok(entered);
        }
        let reentering = self.export.volume.reenter(&self.admission.reactor, &self.port);
        Box::pin(reentering).await.ok_or(Status::NAMESPACE_NOT_READY)
    }

    fn count(&self, count: impl Fn(&Shard)) {
        count(&self.stats);
        count(&self.admission.stats);
    }

    /// Counts a device's result and turns it into a status; `fault` stands for errors of its medium.
    fn account(
        &self,
        result: Result<(), IoError>,
        fault: Status,
        success: impl Fn(&Shard),
    ) -> Result<(), Status> {
        let Err(error) = result else {
            self.count(success);
            return Ok(());
        };
        self.count(|shard| {
            shard.errors.add(1);
            shard.media_errors.add(u64::from(error == IoError::Corrupt));
        });
        if self.export.volume.error_log.allows(self.admission.reactor.now()) {
            tracing::warn!(volume = ?self.export.volume.name(), "I/O failed: {error}");
        }
        Err(match error {
            IoError::Corrupt => Status::UNRECOVERED_READ_ERROR.do_not_retry(),
            IoError::NoSpace => Status::CAPACITY_EXCEEDED.do_not_retry(),
            IoError::ReadOnly => Status::NAMESPACE_WRITE_PROTECTED.do_not_retry(),
            IoError::Fenced => Status::RESERVATION_CONFLICT.do_not_retry(),
            // Retryable, so that a host with another path to the data takes it.
            IoError::Unreachable => Status::INTERNAL_PATH_ERROR,
            // A second flush might succeed, and would hide the loss.
            IoError::LostWrites => Status::WRITE_FAULT.do_not_retry(),
            IoError::Os(_) | IoError::Remote(_) => fault.do_not_retry(),
        })
    }
}

/// Leave to run one transfer, and a share of the tenant's memory for its buffer.
pub struct Grant<'a> {
    namespace: &'a Namespace,
    direction: Direction,
    blocks: Range<u64>,
    /// The bytes that the command moves, counted from the start of `blocks`.
    bytes: Range<usize>,
    _memory: SemaphorePermit<'a>,
}

impl Grant<'_> {
    fn blocks_len(&self) -> usize {
        (self.blocks.end - self.blocks.start) as usize
    }

    /// Fills `buf`, which is as long as the admitted read. After an error it holds nothing of use.
    pub async fn read(&self, buf: &mut IoBuf) -> Result<(), Status> {
        assert!(self.direction == Direction::Read && buf.len() == self.bytes.len());
        let entered = self.namespace.enter().await?;
        let result = if buf.len() == self.blocks_len() {
            entered.channel.read(self.blocks.start, buf).await
        } else {
            let mut whole = IoBuf::new(self.blocks_len());
            let result = entered.channel.read(self.blocks.start, &mut whole).await;
            result.map(|()| buf.copy_from_slice(&whole[self.bytes.clone()]))
        };
        self.namespace.account(result, Status::UNRECOVERED_READ_ERROR, |shard| {
            shard.reads.add(1);
            shard.read_bytes.add(self.bytes.len() as u64);
        })
    }

    /// Stores `buf`, which is private to the service and as long as the admitted write.
    pub async fn write(&self, buf: &mut IoBuf, fua: bool) -> Result<(), Status> {
        assert!(self.direction == Direction::Write && buf.len() == self.bytes.len() && !buf.is_shared());
        let entered = self.namespace.enter().await?;
        let partial = buf.len() != self.blocks_len();
        let body = async || match partial {
            true => Op::new(self.patch(&*entered.channel, buf, fua)).await,
            false => entered.channel.write(self.blocks.start, buf, fua).await,
        };
        let result = self.namespace.export.volume.writes.with(self.blocks.clone(), partial, body).await;
        self.namespace.account(result, Status::WRITE_FAULT, |shard| {
            shard.writes.add(1);
            shard.written_bytes.add(self.bytes.len() as u64);
        })
    }

    /// Writes `bytes` together with the rest of the blocks at their two ends.
    async fn patch(&self, channel: &dyn Channel, bytes: &[u8], fua: bool) -> Result<(), IoError> {
        let block_size = self.namespace.port.geometry.block_size as usize;
        let mut whole = IoBuf::new(self.blocks_len());
        let last = whole.len() - block_size;
        let needs_first = self.bytes.start > 0;
        let needs_last = self.bytes.end < whole.len() && !(needs_first && last == 0);
        let mut edge = IoBuf::new(block_size);
        for at in [needs_first.then_some(0), needs_last.then_some(last)].into_iter().flatten() {
            channel.read(self.blocks.start + at as u64, &mut edge).await?;
            whole[at..at + block_size].copy_from_slice(&edge);
        }
        whole[self.bytes.clone()].copy_from_slice(bytes);
        channel.write(self.blocks.start, &mut whole, fua).await
    }
}

/// Leave to run one command that moves no data.
pub struct MetadataGrant<'a> {
    namespace: &'a Namespace,
}

impl MetadataGrant<'_> {
    pub async fn flush(self) -> Result<(), Status> {
        let read_only = self.namespace.geometry().read_only;
        let result = if read_only { Ok(()) } else { self.namespace.enter().await?.channel.flush().await };
        self.account(result)
    }

    /// Zeroes whole blocks.
    pub async fn write_zeroes(
        self,
        offset: u64,
        len_bytes: u64,
        deallocate: bool,
        fua: bool,
    ) -> Result<(), Status> {
        let clear = async |channel: &dyn Channel, offset, len_bytes| {
            channel.write_zeroes(offset, len_bytes, deallocate).await?;
            if fua { channel.flush().await } else { Ok(()) }
        };
        self.clear(&[(offset, len_bytes)], clear).await
    }

    /// Deallocates runs of whole blocks, each an offset and a length. All are checked before any goes.
    pub async fn discard(self, ranges: &[(u64, u64)]) -> Result<(), Status> {
        self.clear(ranges, async |channel: &dyn Channel, offset, len| channel.discard(offset, len).await)
            .await
    }

    async fn clear(
        self,
        ranges: &[(u64, u64)],
        clear: impl AsyncFn(&dyn Channel, u64, u64) -> Result<(), IoError>,
    ) -> Result<(), Status> {
        let namespace = self.namespace;
        namespace.check_writable()?;
        for &(offset, len_bytes) in ranges {
            if namespace.blocks_around(offset, len_bytes)? != (offset..offset + len_bytes) {
                return Err(Status::INVALID_FIELD.do_not_retry());
            }
        }
        let entered = namespace.enter().await?;
        let mut result = Ok(());
        for &(offset, len_bytes) in ranges.iter().filter(|range| range.1 > 0) {
            let body = async || clear(&*entered.channel, offset, len_bytes).await;
            result = namespace.export.volume.writes.with(offset..offset + len_bytes, false, body).await;
            if result.is_err() {
                break;
            }
        }
        self.account(result)
    }

    fn account(&self, result: Result<(), IoError>) -> Result<(), Status> {
        self.namespace.account(result, Status::WRITE_FAULT, |shard| shard.metadata_ops.add(1))
    }
}
