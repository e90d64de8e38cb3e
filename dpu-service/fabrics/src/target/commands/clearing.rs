//! Write Zeroes and Dataset Management. Runs on the queue's reactor.

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange};
use forebay_volume::{Clearing, Direction};
use zerocopy::FromBytes;

use super::io::Scope;
use crate::target::queue::{CommandHandle, HostNamespace, Request};
use crate::transport::Exchange;

/// An offset and a length, in bytes.
type Extent = (u64, u64);

impl Scope<'_> {
    pub async fn write_zeroes(self, handle: &CommandHandle, blocks: Blocks) -> Result<(), Status> {
        let namespace = self.namespace(handle).await?;
        let extent = namespace.locate(blocks.lba, blocks.count.into())?;
        let fua = self.is_forced(blocks);
        let (offset, len_bytes) = self.zero_ends(handle, &namespace, extent, fua).await?;
        let is_wanted = || self.is_wanted(handle);
        let grant = handle.abortable(namespace.admit_clearing(Clearing::Zeroes, len_bytes)).await?;
        let zeroing = grant.only_while(&is_wanted).write_zeroes(offset, len_bytes, blocks.deallocate, fua);
        self.store(handle, &namespace, fua, zeroing).await
    }

    pub async fn discard<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace(&request.handle).await?;
        let DatasetManagement { ranges, deallocate } = DatasetManagement::parse(&request.command);
        let data = request.receive_parameters(ranges * size_of::<DatasetRange>()).await?;
        let mut extents = heapless::Vec::<_, { DatasetManagement::MAX_RANGES }>::new();
        for range in <[DatasetRange]>::ref_from_bytes(&data).expect("a whole number of ranges") {
            extents.extend([namespace.locate(range.lba.get(), range.blocks.get().into())?]);
        }
        let len_bytes = if deallocate { extents.iter().map(|extent| extent.1).sum() } else { 0 };
        let grant = request.handle.abortable(namespace.admit_clearing(Clearing::Trim, len_bytes)).await?;
        // The other attributes are hints, which may be ignored.
        if !deallocate {
            return Ok(());
        }
        for extent in &mut extents {
            // The host may have been told that deallocated blocks read as zeros.
            *extent = self.zero_ends(&request.handle, &namespace, *extent, false).await?;
        }
        let is_wanted = || self.is_wanted(&request.handle);
        self.store(&request.handle, &namespace, false, grant.only_while(&is_wanted).discard(&extents)).await
    }

    /// A host's blocks may be smaller than the device's. This writes zeros where the extent covers only part of one
    /// of those, and gives the whole ones that are left.
    async fn zero_ends(
        self,
        handle: &CommandHandle,
        namespace: &HostNamespace,
        (offset, len_bytes): Extent,
        fua: bool,
    ) -> Result<Extent, Status> {
        let block_size = u64::from(namespace.geometry().block_size);
        let end = offset + len_bytes;
        let whole_start = offset.next_multiple_of(block_size);
        let whole_end = (end / block_size * block_size).max(whole_start);
        let is_wanted = || self.is_wanted(handle);
        for part in [offset..whole_start.min(end), whole_end..end].into_iter().filter(|part| !part.is_empty())
        {
            let len_bytes = (part.end - part.start) as usize;
            let grant =
                handle.interruptible(true, namespace.admit(Direction::Write, part.start, len_bytes)).await?;
            let mut zeros = IoBuf::zeroed(len_bytes);
            self.store(handle, namespace, fua, grant.only_while(&is_wanted).write(&mut zeros, fua)).await?;
        }
        Ok((whole_start, whole_end - whole_start))
    }
}
