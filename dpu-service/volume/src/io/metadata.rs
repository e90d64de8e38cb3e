//! Admits and runs the commands that move no data: flushes, trims and write-zeroes. Runs on one reactor.

use std::time::Duration;

use forebay_block::{Channel, IoError};
use forebay_nvme::Status;
use forebay_qos::{Cost, Direction};
use forebay_reactor::Op;

use super::fence::FenceCheck;
use super::namespace::{FlushError, LocalTenant, Namespace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clearing {
    Zeroes,
    Trim,
}

impl Clearing {
    /// How much one operation of `metadata_ops` pays for. Hosts are asked to clear no more in one command.
    pub const fn bytes_per_op(self) -> u64 {
        match self {
            Self::Zeroes => 64 << 20,
            Self::Trim => 1 << 30,
        }
    }
}

/// While a higher class is present, the device gets ranges in steps of these sizes, each of which counts as a
/// chunk. Zeroes that keep their space may have to be written.
const KEEPING_STEP_BYTES: u64 = 1 << 20;
const FREEING_STEP_BYTES: u64 = 16 << 20;

impl LocalTenant {
    /// Waits for so many operations of the tenant's `metadata_ops`, and returns how long that took.
    pub async fn wait_for_ops(&self, ops: u64) -> Duration {
        let cost = Cost::Metadata(ops);
        if self.limiter.try_admit(cost) { Duration::ZERO } else { Op::new(self.limiter.admit(cost)).await }
    }
}

impl Namespace {
    /// Waits for the tenant's quota of commands that move no data.
    pub async fn admit_metadata(&self) -> MetadataGrant<'_> {
        self.admit_ops(1).await
    }

    /// The same for one that clears `len_bytes` in all.
    pub async fn admit_clearing(&self, kind: Clearing, len_bytes: u64) -> MetadataGrant<'_> {
        self.admit_ops(len_bytes.div_ceil(kind.bytes_per_op()).max(1)).await
    }

    async fn admit_ops(&self, ops: u64) -> MetadataGrant<'_> {
        self.count_wait(self.tenant.wait_for_ops(ops).await);
        AdminGrant(()).on(self)
    }
}

/// Permission to run one command that is for no single namespace.
pub struct AdminGrant(pub(crate) ());

impl AdminGrant {
    /// Permission for the command's part in one of them.
    pub fn on<'a>(&self, namespace: &'a Namespace) -> MetadataGrant<'a> {
        MetadataGrant { namespace, fence: FenceCheck::default() }
    }
}

/// Permission to run one command that moves no data.
pub struct MetadataGrant<'a> {
    pub(super) namespace: &'a Namespace,
    fence: FenceCheck<'a>,
}

impl<'a> MetadataGrant<'a> {
    /// Clears no further range once `is_allowed` says no, however long the command has waited.
    pub fn only_while(self, is_allowed: &'a dyn Fn() -> bool) -> Self {
        Self { fence: FenceCheck(Some(is_allowed)), ..self }
    }

    /// `oldest` is from the [`crate::Coverage`] of the caller's own writes.
    pub async fn flush(self, oldest: Option<u64>) -> Result<(), FlushError> {
        self.namespace.flush_since(oldest).await?;
        if self.namespace.volume().is_store() {
            Box::pin(self.namespace.flush_store()).await.map_err(FlushError::Failed)?;
        }
        self.namespace.count(|shard| shard.metadata_ops.add(1));
        Ok(())
    }

    /// Zeroes whole blocks.
    pub async fn write_zeroes(
        self,
        offset: u64,
        len_bytes: u64,
        deallocate: bool,
        fua: bool,
    ) -> Result<(), Status> {
        let namespace = self.namespace;
        let losses = namespace.volume().losses();
        let clear =
            async |channel: &dyn Channel, start, len| channel.write_zeroes(start, len, deallocate).await;
        let step_bytes = if deallocate { FREEING_STEP_BYTES } else { KEEPING_STEP_BYTES };
        self.clear(&[(offset, len_bytes)], step_bytes, clear).await?;
        if fua { namespace.make_durable(losses).await } else { Ok(()) }
    }

    /// Deallocates runs of whole blocks, each an offset and a length. All are checked before any goes.
    pub async fn discard(self, ranges: &[(u64, u64)]) -> Result<(), Status> {
        let clear = async |channel: &dyn Channel, offset, len| channel.discard(offset, len).await;
        self.clear(ranges, FREEING_STEP_BYTES, clear).await
    }

    async fn clear(
        self,
        ranges: &[(u64, u64)],
        step_bytes: u64,
        clear: impl AsyncFn(&dyn Channel, u64, u64) -> Result<(), IoError>,
    ) -> Result<(), Status> {
        let namespace = self.namespace;
        namespace.check_writable()?;
        namespace.check_raw_write()?;
        for &(offset, len_bytes) in ranges {
            if namespace.blocks_around(offset, len_bytes)? != (offset..offset + len_bytes) {
                return Err(Status::INVALID_FIELD.do_not_retry());
            }
        }
        let flow = &namespace.flow;
        for &(offset, len_bytes) in ranges {
            let end = offset + len_bytes;
            let mut start = offset;
            while start < end {
                let guard = namespace.enter().await?;
                flow.expire_presence(namespace.tenant.reactor.now());
                let stop =
                    if flow.must_yield() { end.min((start / step_bytes + 1) * step_bytes) } else { end };
                let body = async || {
                    let _permit = flow.clearing_step(stop - start).await;
                    namespace.check_raw_write()?;
                    Ok::<_, Status>(match self.fence.check() {
                        Ok(()) => clear(&*guard.channel, start, stop - start).await,
                        fenced => fenced,
                    })
                };
                let result = namespace.volume().writes.with(start..stop, false, body).await?;
                if self.fence.has_fenced(result) {
                    return Err(Status::INTERNAL_PATH_ERROR);
                }
                result.map_err(|error| namespace.status_of(error, Direction::Write))?;
                start = stop;
            }
        }
        self.namespace.count(|shard| shard.metadata_ops.add(1));
        Ok(())
    }
}
