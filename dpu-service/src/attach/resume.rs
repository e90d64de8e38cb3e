//! Lets a client bring its rings back after its link has ended, to this process or a later one.

use std::sync::Arc;

use forebay_volume::Tenant;
use uuid::Uuid;

use super::Attachments;
use super::ticket::Ticket;
use crate::error::Error;

impl Attachments {
    /// Binds the NSIDs of `volumes` in a ticket, and in the attachment that it is for. Gives the new ticket.
    pub(super) fn extend(
        &self,
        tenant: &Arc<Tenant>,
        ticket: &[u8],
        volumes: Vec<(u32, Uuid)>,
    ) -> Result<Vec<u8>, Error> {
        let mut ticket = self.issuer.parse(ticket)?;
        ticket.bind(volumes);
        let mut registry = self.registry.lock();
        for entry in registry.entries.values_mut().filter(|it| it.client.has_rings_of(tenant, &ticket)) {
            entry.client.ticket.bindings = ticket.bindings.clone();
            entry.running.iter().for_each(|attachment| attachment.bind(&ticket.bindings));
        }
        Ok(ticket.to_bytes())
    }

    /// Checks a ticket, and waits until no earlier attachment serves its rings.
    pub(super) async fn redeem(&self, tenant: &Arc<Tenant>, ticket: &[u8]) -> Result<Ticket, Error> {
        let snapshot = self.live.snapshot();
        let mut ticket = self.issuer.parse(ticket)?;
        let earlier: Vec<_> = {
            let mut registry = self.registry.lock();
            if registry.aborted.contains(&ticket.rings) {
                return Err(Error::CannotLink("the attachment has been aborted; attach again"));
            }
            registry.entries.retain(|_, it| !it.client.has_rings_of(tenant, &ticket) || it.running.is_some());
            let running = registry.running().filter(|(client, _)| client.has_rings_of(tenant, &ticket));
            running.map(|(_, attachment)| attachment.clone()).collect()
        };
        for attachment in earlier {
            attachment.suspend();
            attachment.drained().await;
        }
        if ticket.run != self.issuer.run {
            let emptied = self.issuer.emptied.iter().filter_map(|it| snapshot.state.document.volumes.get(it));
            let lost = emptied
                .filter(|it| it.backend.is_volatile() && it.tenants().any(|name| name == tenant.name()));
            // A client need not have sent its ticket when it learnt of them. No volume has the nil UUID.
            ticket.bind(lost.filter_map(|volume| Some((volume.nsid?, Uuid::nil()))));
        }
        Ok(ticket)
    }
}
