//! The lost writes that one controller has reported to its host. Shared by all reactors.
//!
//! NVMe has no acknowledgement of a completion. A host that never got one sends the flush again through
//! another controller, where it must fail too. So the writes are forgotten only once the host must have
//! heard.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::{Instant, Reactor};
use forebay_volume::{FlushError, HostWrites, MetadataGrant, Unflushed};
use parking_lot::Mutex;

use super::handle::QueueHandle;

/// A host that still had no answer after this long would have given the queue up. Linux does after 30 s.
const HEARD_AFTER: Duration = Duration::from_secs(120);

/// A controller's host, as the writer of one volume.
pub(crate) struct HostWriter {
    pub host: Arc<HostWrites>,
    /// Of the controllers that have the same host identifier.
    pub own: Arc<Unflushed>,
}

impl HostWriter {
    pub fn note(&self, losses: u64) {
        self.host.unflushed.note(losses);
        self.own.note(losses);
    }
}

struct Report {
    writes: Arc<HostWrites>,
    flush: u64,
    queue: QueueHandle,
    sent: Instant,
}

impl Report {
    fn forget_writes(&self) {
        self.writes.unflushed.clear(1..=self.flush);
    }
}

/// The latest for each NSID.
#[derive(Default)]
pub(crate) struct LossReports(Mutex<BTreeMap<u32, Report>>);

impl LossReports {
    /// The last flush of `writes` whose failure is on its way through a queue that lives, or 0.
    fn reported(&self, nsid: u32, writes: &Arc<HostWrites>) -> u64 {
        let reports = self.0.lock();
        let report =
            reports.get(&nsid).filter(|it| Arc::ptr_eq(&it.writes, writes) && !it.queue.has_drained());
        report.map_or(0, |report| report.flush)
    }

    /// Flushes for the host, and fails if writes of it may be lost that this controller has not reported.
    pub async fn flush(
        &self,
        reactor: &Reactor,
        queue: &QueueHandle,
        nsid: u32,
        HostWriter { host: writes, own }: &HostWriter,
        grant: MetadataGrant<'_>,
    ) -> Result<(), FlushError> {
        let coverage = writes.unflushed.start_flush(self.reported(nsid, writes));
        let own_coverage = own.start_flush(0);
        let result = grant.flush(coverage.oldest.into_iter().chain(own_coverage.oldest).min()).await;
        if result.err().is_none_or(FlushError::is_final) {
            own.clear(own_coverage.flushes);
        }
        let flush = *coverage.flushes.end();
        match result {
            Ok(()) => writes.unflushed.clear(coverage.flushes),
            Err(error) if !error.is_final() || self.reported(nsid, writes) > flush => {}
            Err(_) => {
                let report =
                    Report { writes: writes.clone(), flush, queue: queue.clone(), sent: reactor.now() };
                self.0.lock().insert(nsid, report);
            }
        }
        result
    }

    /// Forgets the writes of which the host must have heard by `now`.
    pub fn review(&self, now: Instant) {
        let is_heard = |report: &Report| now - report.sent >= HEARD_AFTER && !report.queue.has_drained();
        for (_, report) in self.0.lock().extract_if(.., |_, report| is_heard(report)) {
            report.forget_writes();
        }
    }

    /// A host that shuts the controller down waits for no more answers from it.
    pub fn note_shutdown(&self) {
        std::mem::take(&mut *self.0.lock()).values().for_each(Report::forget_writes);
    }
}
