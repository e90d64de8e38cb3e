//! Changes a volume's NVMe reservations. Each tenant has its own, which binds that tenant's hosts and rings. Any
//! thread may use it.

use std::sync::Arc;

use forebay_nvme::Status;

use super::shared::Volume;
use crate::record::archive::Archive;
use crate::record::reservation::Reservation;
use crate::record::saved::Saved;

impl Volume {
    pub fn reservation(&self, tenant: &str) -> Reservation {
        self.record.read(|saved| saved.reservations.get(tenant).cloned()).unwrap_or_default()
    }

    /// Applies `change`, which takes effect once it is durable. After a failure nothing has changed.
    pub async fn change_reservation<T>(
        &self,
        tenant: &str,
        change: impl FnOnce(&mut Reservation) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let record = self.record.lock().await;
        let mut next = record.draft();
        let outcome = change(next.reservations.entry(tenant.into()).or_default())?;
        if record.try_commit(next).await { Ok(outcome) } else { Err(Status::INTERNAL_ERROR.do_not_retry()) }
    }

    /// Ends the registrations and reservations of a volume that is dropped.
    pub async fn clear_reservations(&self, archive: &Arc<dyn Archive>) {
        let record = self.record.lock().await;
        // A record that cannot be loaded keeps the volume from opening, so it binds nobody.
        if record.load(archive).await.is_ok() && !record.draft().reservations.is_empty() {
            let next = Saved { reservations: Default::default(), ..record.draft() };
            record.commit(next).await;
        }
    }

    /// Waits for the changes that are at the device now.
    pub async fn settle_writes(&self) {
        self.writes.with(0..u64::MAX, true, async || ()).await;
    }
}
