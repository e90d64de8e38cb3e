//! Has a host's command wait for a volume that is opening. Runs on the queue's reactor.

use std::time::Duration;

use forebay_nvme::Status;
use forebay_volume::TenantIo;

use super::queue::Ticket;

/// Well within hosts' time-outs. After it they get a status that they retry.
// limit: opening.patience
const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// Returns at once unless the volume is opening. It need not be online afterwards.
pub(super) async fn wait(ticket: &Ticket, tenant: &TenantIo, nsid: u32) -> Result<(), Status> {
    let opened = async {
        while tenant.is_opening(nsid, PATIENCE) {
            ticket.queue.reactor.sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    };
    ticket.interruptible(true, opened).await
}
