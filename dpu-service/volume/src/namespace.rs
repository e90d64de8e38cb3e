//! A volume as one tenant's front ends see it: checks commands, admits them and counts them. Runs
//! on one reactor.
//!
//! Offsets and lengths are in bytes and come from the tenant: they are checked here. A future may be
//! dropped while it waits for admission; once the device has a write, let it finish.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Geometry, IoError, Lead};
use forebay_nvme::Status;
use forebay_qos::{Allowance, Cost, Direction, Flow, Member};

use crate::latency::{Sample, Totals};
use crate::lease::Lease;
use crate::reserved::HeldReservation;
use crate::stats::Shard;
use crate::tenant::Admission;
use crate::volume::{Entered, Port};
use crate::{Clearing, Export, FlushError, Grant, HostWrites, MAX_TRANSFER_BYTES, MetadataGrant, Volume};

pub struct Namespace {
    export: Export,
    port: Rc<Port>,
    pub(crate) admission: Rc<Admission>,
    memory: Allowance,
    pub(crate) flow: Flow,
    pub(crate) is_encrypted: bool,
    /// Of the volume's setting from which the two fields above were made.
    setting_version: u64,
    stats: Arc<Shard>,
    pub(crate) latencies: Arc<Totals>,
    pub(crate) reservation: HeldReservation,
}

impl Namespace {
    pub(crate) fn open(nsid: u32, export: Export, admission: Rc<Admission>, member: Member) -> Option<Self> {
        let port = export.volume.port(&admission.reactor)?;
        let stats = export.volume.stats.of_reactor(admission.reactor.index());
        let latencies = export.volume.latencies.of_reactor(admission.reactor.index());
        let (setting_version, setting) = (export.volume.setting_version(), export.volume.setting());
        let flow = Flow::new(&admission.gate, setting.pool, member);
        Some(Self {
            export,
            port,
            memory: admission.memory.allowance(nsid, admission.front_end),
            admission,
            flow,
            is_encrypted: setting.is_encrypted,
            setting_version,
            stats,
            latencies,
            reservation: HeldReservation::default(),
        })
    }

    pub(crate) fn is_current(&self) -> bool {
        self.port.is_open() && self.setting_version == self.export.volume.setting_version()
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.export.volume
    }

    /// The device's geometry, read-only also if just this tenant may not write.
    #[inline]
    pub fn geometry(&self) -> Geometry {
        Geometry { read_only: self.port.geometry.read_only || self.export.read_only, ..self.port.geometry }
    }

    /// The byte offset and length of a run of blocks, if it lies within the namespace.
    pub fn locate(&self, lba: u64, blocks: u64) -> Result<(u64, u64), Status> {
        let block_size = u64::from(self.port.geometry.block_size);
        let (offset, len_bytes) = (lba.saturating_mul(block_size), blocks.saturating_mul(block_size));
        self.blocks_around(offset, len_bytes).map(|_| (offset, len_bytes))
    }

    /// A hint that a read at `lba`, which may be anything, is about to be admitted.
    pub fn prefetch(&self, lba: u64, lead: Lead) {
        let offset = lba.saturating_mul(self.port.geometry.block_size.into());
        if let Some(channel) =
            self.port.channel.borrow().as_ref().filter(|_| offset < self.port.geometry.size_bytes)
        {
            channel.prefetch(offset, lead);
        }
    }

    /// A shortcut past [`Self::admit`], for a read of whole blocks that has nothing to wait for, from a
    /// device that has them in memory. If it says no, nothing has been charged or counted. `buf` may be
    /// shared, and is the caller's: no memory is granted for it.
    pub fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        let (len_bytes, Admission { gate, sampler, .. }) = (buf.len() as u64, &*self.admission);
        let is_whole = self.blocks_around(offset, len_bytes).is_ok_and(|it| it.end - it.start == len_bytes);
        let cost = Cost::Transfer { direction: Direction::Read, len_bytes };
        let done = is_whole
            && len_bytes > 0
            && self.flow.is_free()
            && sampler.run_untimed(buf.len(), || {
                gate.run_now(cost, || {
                    self.port.channel.borrow().as_ref().is_some_and(|it| it.read_now(offset, buf))
                })
            });
        if done {
            self.count(|shard| shard.count_read(len_bytes));
        }
        done
    }

    /// Checks a transfer of any alignment, and waits for the tenant's limits, the pool and its memory.
    /// Take the command's buffer only after this, and keep the grant for as long as the buffer.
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
        let Admission { reactor, gate, sampler, .. } = &*self.admission;
        let sampled = sampler.take(reactor, &self.flow, len_bytes);
        let mut waited = gate.admit(Cost::Transfer { direction, len_bytes: charged }).await;
        waited += self.flow.admit(charged).await;
        // Last, so that commands which wait for one pool keep no memory from those for another.
        let memory = self.memory.take(charged).await;
        self.count_wait(waited);
        let sample = sampled.map(|(arrived, weight)| Sample { weight, waited: reactor.now() - arrived });
        let skip = (offset - blocks.start) as usize;
        Ok(Grant {
            namespace: self,
            direction,
            blocks,
            bytes: skip..skip + len_bytes,
            sample,
            lease: Lease::default(),
            _memory: memory,
        })
    }

    /// Waits for the tenant's quota of commands that move no data.
    pub async fn admit_metadata(&self) -> MetadataGrant<'_> {
        self.admit_ops(1).await
    }

    /// The same for one that clears `len_bytes` in all.
    pub async fn admit_clearing(&self, kind: Clearing, len_bytes: u64) -> MetadataGrant<'_> {
        self.admit_ops(len_bytes.div_ceil(kind.bytes_per_op()).max(1)).await
    }

    async fn admit_ops(&self, ops: u64) -> MetadataGrant<'_> {
        self.count_wait(self.admission.gate.admit(Cost::Metadata { ops }).await);
        MetadataGrant { namespace: self, lease: Lease::default() }
    }

    /// Whether the volume's record tells of a write that began at this count of losses, and for a host that
    /// it is the host's. If not, [`Self::record_write`] must come before the write's acknowledgement.
    #[inline]
    pub fn is_write_recorded(&self, losses: u64, host: Option<&HostWrites>) -> bool {
        let record = &self.export.volume.record;
        !record.is_archived() || (record.expects_writes() && host.is_none_or(|host| host.is_saved(losses)))
    }

    /// Saves the record, with the writes that hosts have noted. If it cannot, the write is made durable.
    pub async fn record_write(&self, losses: u64) -> Result<(), Status> {
        match self.export.volume.record_writes().await {
            true => Ok(()),
            false => self.make_durable(losses).await,
        }
    }

    /// Flushes for a write that began at this count of losses, and of which no memory can be kept.
    pub async fn make_durable(&self, losses: u64) -> Result<(), Status> {
        Ok(self.flush_since(Some(losses)).await?)
    }

    pub(crate) async fn flush_since(&self, oldest: Option<u64>) -> Result<(), FlushError> {
        if self.geometry().read_only && oldest.is_none() {
            return Ok(());
        }
        let account = |result| self.account(result, Status::WRITE_FAULT, |_| {});
        let entered = self.enter().await.map_err(FlushError::Failed)?;
        if !entered.is_read_only() {
            account(self.export.volume.flush(&entered).await).map_err(FlushError::Failed)?;
        }
        let may_be_lost = oldest.is_some_and(|losses| losses != self.export.volume.losses());
        account(if may_be_lost { Err(IoError::LostWrites) } else { Ok(()) }).map_err(FlushError::EarlierLoss)
    }

    pub(crate) fn check_writable(&self) -> Result<(), Status> {
        if self.geometry().read_only { Err(Status::NAMESPACE_WRITE_PROTECTED.do_not_retry()) } else { Ok(()) }
    }

    /// The whole blocks that hold a run of bytes.
    pub(crate) fn blocks_around(&self, offset: u64, len_bytes: u64) -> Result<Range<u64>, Status> {
        let mask = u64::from(self.port.geometry.block_size) - 1;
        match offset.checked_add(len_bytes) {
            Some(end) if end <= self.port.geometry.size_bytes => Ok(offset & !mask..(end + mask) & !mask),
            _ => Err(Status::LBA_OUT_OF_RANGE.do_not_retry()),
        }
    }

    fn count_wait(&self, waited: Duration) {
        if !waited.is_zero() {
            self.count(|shard| {
                shard.throttled.add(1);
                shard.throttled_nanos.add(waited.as_nanos() as u64);
            });
        }
    }

    pub(crate) async fn enter(&self) -> Result<Entered, Status> {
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
    pub(crate) fn account(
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
            IoError::SharedBlock => Status::SHARED_BLOCK.do_not_retry(),
            IoError::Fenced => Status::RESERVATION_CONFLICT.do_not_retry(),
            // Retryable, so that a host with another path to the data takes it.
            IoError::Unreachable => Status::INTERNAL_PATH_ERROR,
            // A second flush might succeed, and would hide the loss.
            IoError::LostWrites => Status::WRITE_FAULT.do_not_retry(),
            IoError::Os(_) | IoError::Remote(_) => fault.do_not_retry(),
        })
    }
}
