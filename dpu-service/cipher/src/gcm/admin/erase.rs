//! Erasing a volume: first its keys, and then its slots, so that an old header opens nothing either. Any
//! reactor may run this. Let it run to its end.

use std::sync::Arc;

use forebay_block::{Device, IoBuf, IoError};
use forebay_reactor::{Op, Reactor};
use uuid::Uuid;
use zerocopy::FromZeros;

use crate::gcm::header::{Header, IntactCopy, UnlockedHeader, Writer};
use crate::gcm::health::Halt;
use crate::gcm::io::IoContext;
use crate::gcm::layout::{
    REGION_BLOCKS, REGION_BYTES, REGION_METADATA_BYTES, REGION_PAGES, data_offset, page_offset,
};
use crate::gcm::metadata::{listed_regions, map_pages};
use crate::gcm::volume::Gcm;
use crate::{CipherError, aws_lc, join};

/// How many regions are wiped at a time.
const DEPTH: usize = 8;

impl Gcm {
    /// Overwrites both copies of the wrapped keys, and then the slots: without its slot's random salt, no
    /// key decrypts a block. The caller has no I/O in flight, and all fails from then on. Close the volume,
    /// which also wipes the keys in memory once it is dropped.
    pub async fn erase(self: &Arc<Self>, reactor: &Reactor) -> Result<(), CipherError> {
        let erase = |UnlockedHeader { header, .. }: &mut UnlockedHeader| {
            header.key_slots.zero();
            header.retired.zero();
            header.epoch = *self.epoch.erased.get_or_init(aws_lc::random);
            self.faults.halt(Halt::Erased);
        };
        let io = IoContext::for_writer(self, reactor)?;
        // The wipe goes by the map, which may be stale. The keys go whether or not that can be repaired.
        let regions = 0..self.info.size_bytes.div_ceil(REGION_BYTES);
        let probed = io.probe_all(regions, async || ()).await;
        io.update_header(erase).await?;
        // No page of slots may be on its way any more.
        io.close().await?;
        Self::finish_erasing(reactor, &self.device, None).await?;
        Ok(probed?)
    }

    /// Goes on with an unfinished erasure, if there is one. It takes no key. With an `eraser`, it does so only if
    /// that is the service which holds the volume.
    pub async fn finish_erasing(
        reactor: &Reactor,
        device: &Arc<dyn Device>,
        eraser: Option<Uuid>,
    ) -> Result<(), CipherError> {
        let disk = &*device.clone().channel(reactor);
        let backend_bytes = device.geometry().size_bytes;
        let IntactCopy { mut header, mut mirror } = match Header::load(disk, backend_bytes).await {
            Ok(mut copies) => copies.remove(0),
            Err(error @ CipherError::Io(_)) => return Err(error),
            Err(_) => return Ok(()),
        };
        let info = header.info();
        let is_ours = |writer: Writer| eraser.is_none_or(|id| id == writer.service_id);
        if !header.is_erased() || !info.writer.is_some_and(is_ours) {
            return Ok(());
        }
        // A crash may have left the keys in the other copy.
        mirror.store(disk, 0, &mut header.next_generation(None)).await?;
        // Nothing here is authentic any more.
        let size_bytes = info.size_bytes.min(Self::volume_bytes(backend_bytes)?);
        let end = size_bytes.div_ceil(REGION_BYTES);
        for index in 0..map_pages(size_bytes) {
            let wipe = async |region| -> Result<(), IoError> {
                let mut zeros = IoBuf::zeroed(REGION_METADATA_BYTES);
                disk.write(page_offset(region * REGION_PAGES), &mut zeros, true).await?;
                let len_bytes = REGION_BYTES.min(size_bytes - region * REGION_BYTES);
                // Nothing can decrypt the data any more, so this only gives its space back.
                let _ = disk.discard(data_offset(region * REGION_BLOCKS), len_bytes).await;
                Ok(())
            };
            let listed = listed_regions(disk, index).await?.take_while(|region| *region < end);
            join::all::<DEPTH>(listed.map(|region| Op::new(wipe(region)))).await?;
        }
        header.release();
        Ok(mirror.store(disk, 0, &mut header.next_generation(None)).await?)
    }
}
