//! Flushes, trims and write-zeroes that have been admitted. Runs on one reactor.

use forebay_block::{Channel, IoError};
use forebay_nvme::Status;

use crate::Namespace;
use crate::lease::Lease;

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
            let body = async || {
                self.lease.check()?;
                clear(&*entered.channel, offset, len_bytes).await
            };
            result = namespace.volume().writes.with(offset..offset + len_bytes, false, body).await;
            if result.is_err() {
                break;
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
