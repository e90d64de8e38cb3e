//! A volume's reservations as its front ends use them. Each tenant has its own, which binds that tenant's hosts
//! and rings. A namespace keeps a copy on its reactor.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use forebay_nvme::Status;
use forebay_qos::Direction;

use crate::record::{IfUnsaved, Saved};
use crate::{Archive, HostId, Namespace, Reservation, Volume};

#[derive(Default)]
pub(crate) struct HeldReservation {
    version: Cell<u64>,
    copy: RefCell<Option<Reservation>>,
}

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
        let turn = self.record.turn().await;
        let mut next = turn.draft();
        let outcome = change(next.reservations.entry(tenant.into()).or_default())?;
        let result = turn.commit(next, IfUnsaved::Undo).await;
        self.note_save(&result);
        result.map(|()| outcome).map_err(|_| Status::INTERNAL_ERROR.do_not_retry())
    }

    /// Ends the registrations and reservations of a volume that is dropped.
    pub async fn clear_reservations(&self, archive: &Arc<dyn Archive>) {
        let turn = self.record.turn().await;
        // A record that cannot be loaded keeps the volume from opening, so it binds nobody.
        if turn.load(archive).await.is_ok() && !turn.draft().reservations.is_empty() {
            let next = Saved { reservations: Default::default(), ..turn.draft() };
            self.note_save(&turn.commit(next, IfUnsaved::Keep).await);
        }
    }

    /// Waits for the changes that are at the device now.
    pub async fn settle_writes(&self) {
        self.writes.with(0..u64::MAX, true, async || ()).await;
    }
}

impl Namespace {
    /// Whether the tenant's reservation lets `host` do this now. A ring client is no host, and never registered.
    #[inline]
    pub fn check_reservation(&self, host: Option<HostId>, direction: Direction) -> Result<(), Status> {
        let version = self.volume().record.reservations_version();
        if self.reservation.version.replace(version) != version {
            self.copy_reservation();
        }
        match &*self.reservation.copy.borrow() {
            Some(held) if !held.allows(host, direction) => Err(Status::RESERVATION_CONFLICT.do_not_retry()),
            _ => Ok(()),
        }
    }

    #[cold]
    fn copy_reservation(&self) {
        let reservation = self.volume().reservation(&self.admission.tenant);
        self.reservation.copy.replace(reservation.held.is_some().then_some(reservation));
    }
}
