//! Flushes, trims and write-zeroes that have been admitted. Runs on one reactor.

use forebay_block::{Channel, IoError};
use forebay_nvme::Status;

use crate::Namespace;
use crate::lease::Lease;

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
/// slice. Zeroes that keep their space may have to be written.
const KEEPING_STEP_BYTES: u64 = 1 << 20;
const FREEING_STEP_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushError {
    Failed(Status),
    /// The device has flushed, but writes of the caller may have been lost before that.
    EarlierLoss(Status),
}

impl FlushError {
    /// Whether it tells the caller that its writes may be lost. If not, the next flush answers for them.
    pub fn is_final(self) -> bool {
        !Status::from(self).is_retryable()
    }
}

impl From<FlushError> for Status {
    fn from(error: FlushError) -> Self {
        let (FlushError::Failed(status) | FlushError::EarlierLoss(status)) = error;
        status
    }
}

/// Leave to run one command that is for no single namespace.
pub struct AdminGrant(pub(crate) ());

impl AdminGrant {
    /// Leave for the command's part in one of them.
    pub fn on<'a>(&self, namespace: &'a Namespace) -> MetadataGrant<'a> {
        MetadataGrant { namespace, lease: Lease::default() }
    }
}

/// Leave to run one command that moves no data.
pub struct MetadataGrant<'a> {
    pub(crate) namespace: &'a Namespace,
    pub(crate) lease: Lease<'a>,
}

impl<'a> MetadataGrant<'a> {
    /// Clears no further range once `holds` says no, however long the command has waited.
    pub fn only_while(self, holds: &'a dyn Fn() -> bool) -> Self {
        Self { lease: Lease(Some(holds)), ..self }
    }

    /// `oldest` is from the [`crate::Coverage`] of the caller's own writes.
    pub async fn flush(self, oldest: Option<u64>) -> Result<(), FlushError> {
        self.namespace.flush_since(oldest).await?;
        self.account(Ok(())).map_err(FlushError::Failed)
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
        for &(offset, len_bytes) in ranges {
            if namespace.blocks_around(offset, len_bytes)? != (offset..offset + len_bytes) {
                return Err(Status::INVALID_FIELD.do_not_retry());
            }
        }
        let (flow, mut result) = (&namespace.flow, Ok(()));
        for &(offset, len_bytes) in ranges {
            let (mut start, end) = (offset, offset + len_bytes);
            while start < end && result.is_ok() {
                let entered = namespace.enter().await?;
                flow.look_around(namespace.admission.reactor.now());
                let stop =
                    if flow.must_yield() { end.min((start / step_bytes + 1) * step_bytes) } else { end };
                let body = async || {
                    let _room = flow.clearing_step(stop - start).await;
                    self.lease.check()?;
                    clear(&*entered.channel, start, stop - start).await
                };
                result = namespace.volume().writes.with(start..stop, false, body).await;
                start = stop;
            }
        }
        if self.lease.stopped(&result) {
            return Err(Status::INTERNAL_PATH_ERROR);
        }
        self.account(result)
    }

    fn account(&self, result: Result<(), IoError>) -> Result<(), Status> {
        self.namespace.account(result, Status::WRITE_FAULT, |shard| shard.metadata_ops.add(1))
    }
}
