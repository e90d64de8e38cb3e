//! Remembers an attachment's writes until it flushes them, and tells it if they may have been lost. Runs on the
//! commands' reactor.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_volume::{FlushError, MetadataGrant};

use crate::bindings::Bound;
use crate::queues::Queues;
use crate::{Place, marks};

/// Call it right before completing a write without FUA, which began at this count of losses.
pub(crate) async fn note_write(queues: &Queues, volume: &Bound, losses: u64) -> Result<(), Status> {
    if !volume.is_write_recorded(losses, None) {
        Box::pin(volume.record_write(losses)).await?;
    }
    if volume.volume().has_record() && !marks::set(queues, volume.nsid, volume.volume(), losses) {
        return Box::pin(volume.make_durable(losses)).await;
    }
    volume.binding().unflushed.note(losses);
    Ok(())
}

/// A flush that has failed.
pub(crate) struct Failure {
    error: FlushError,
    /// The flushes whose writes the client learns of by it.
    flushes: RangeInclusive<u64>,
}

pub(crate) async fn flush(queues: &Queues, volume: &Bound, grant: MetadataGrant<'_>) -> Result<(), Failure> {
    let binding = volume.binding();
    let coverage = binding.unflushed.start_flush(binding.reported.load(Ordering::Relaxed));
    if let Err(error) = grant.flush(coverage.oldest).await {
        return Err(Failure { error, flushes: coverage.flushes });
    }
    queues.bindings.shared.clear(binding, coverage.flushes);
    marks::refresh(queues);
    Ok(())
}

/// Flushes each volume that has a mark. After a failure its mark stays, for the client's own flush to find.
pub(crate) async fn flush_marked(queues: &Queues) {
    for volume in marks::nsids(queues).into_iter().filter_map(|nsid| queues.namespace(nsid).ok()) {
        let _ = flush(queues, &volume, volume.admit_metadata().await).await;
    }
}

impl Failure {
    /// Has `complete` post the failure. The marks stay until it has reached the client's memory, so that the
    /// flush fails again if it is resumed.
    pub async fn report(self, queues: &Queues, volume: &Bound, complete: impl FnOnce(Status)) {
        if !self.error.is_final() {
            return complete(self.error.into());
        }
        volume.binding().reported.fetch_max(*self.flushes.end(), Ordering::Relaxed);
        complete(self.error.into());
        let progress = Place::Rings(queues.layout.progress(queues.queues[0].id));
        match queues.link.read(progress, &mut IoBuf::new(8)).await {
            Ok(()) => {
                queues.bindings.shared.clear(volume.binding(), self.flushes);
                marks::refresh(queues);
            }
            Err(down) => queues.end(down.into()),
        }
    }
}
