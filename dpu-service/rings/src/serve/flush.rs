//! Remembers an attachment's writes until it flushes them, and tells it if they may have been lost. Runs on the
//! commands' reactor.

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use forebay_nvme::Status;
use forebay_volume::{FlushError, MetadataGrant};

use crate::state::bindings::Bound;
use crate::state::completions::Origin;
use crate::state::group::{Moved, QueueGroup};

/// Call it right before completing a write without FUA, which began at this count of losses.
pub(super) async fn note_write(group: &QueueGroup, volume: &Bound, losses: u64) -> Result<(), Status> {
    if !volume.is_write_recorded(losses, None) {
        Box::pin(volume.record_write(losses)).await?;
    }
    if volume.volume().has_record() && !group.marks.set(volume.nsid, volume.volume(), losses) {
        return Box::pin(volume.make_durable(losses)).await;
    }
    volume.binding().unflushed.note(losses);
    Ok(())
}

/// A flush that has failed.
struct Failure {
    error: FlushError,
    /// The flushes whose writes the client learns of by it.
    flushes: RangeInclusive<u64>,
}

async fn flush(group: &QueueGroup, volume: &Bound, grant: MetadataGrant<'_>) -> Result<(), Failure> {
    let binding = volume.binding();
    let coverage = binding.unflushed.start_flush(binding.reported.load(Ordering::Relaxed));
    if let Err(error) = grant.flush(coverage.oldest).await {
        return Err(Failure { error, flushes: coverage.flushes });
    }
    group.shared.bindings.clear(binding, coverage.flushes);
    group.marks.refresh();
    Ok(())
}

/// Flushes each volume that has a mark. After a failure its mark stays, for the client's own flush to find.
pub(super) async fn flush_marked(group: &QueueGroup) {
    for volume in group.marks.nsids().into_iter().filter_map(|nsid| group.namespace(nsid).ok()) {
        let _ = flush(group, &volume, volume.admit_metadata().await).await;
    }
}

/// Runs a client's Flush. If it fails for good, the marks stay until that has reached the client's memory, so that
/// the flush fails again if it is resumed.
pub(super) async fn run(group: Rc<QueueGroup>, origin: Origin, volume: Bound) {
    let grant = match group.unless_ended(origin.queue, volume.admit_metadata()).await {
        Ok(grant) => grant,
        Err(status) => return group.finish(origin, Err(status)),
    };
    let Failure { error, flushes } = match flush(&group, &volume, grant).await {
        Ok(()) => return group.complete(origin, Ok(Moved::default())),
        Err(_) if group.is_left_to_resume() => return,
        Err(failure) => failure,
    };
    if !error.is_final() {
        return group.complete(origin, Err(error.into()));
    }
    volume.binding().reported.fetch_max(*flushes.end(), Ordering::Relaxed);
    group.complete(origin, Err(error.into()));
    match group.read_rings(group.layout.progress(group.queues[0].id), 8).await {
        Ok(_) => {
            group.shared.bindings.clear(volume.binding(), flushes);
            group.marks.refresh();
        }
        Err(down) => group.end(down.into()),
    }
}
