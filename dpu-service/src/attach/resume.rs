//! Lets a client bring its rings back after its link has ended, to this process or a later one.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use forebay_document::{Backend, Document};
use forebay_rings::Resumption;
use forebay_volume::Tenant;
use uuid::Uuid;

use super::{Secret, same_secret};
use crate::{Error, Service};

const TICKET_VERSION: u8 = 1;
const REMEMBERED_ENDS: usize = 1024;

/// One process of the service.
pub(super) struct Run {
    id: Uuid,
    /// The `ram:` volumes of the saved state, whose contents went with the process before.
    emptied: BTreeSet<String>,
}

impl Run {
    pub fn new(saved: &Document) -> Self {
        let in_ram = saved.volumes.iter().filter(|(_, volume)| volume.backend == Backend::Ram);
        Self { id: Uuid::new_v4(), emptied: in_ram.map(|(name, _)| name.clone()).collect() }
    }
}

/// What a client keeps in order to resume. It grants nothing: the caller is authorized afresh, and one who
/// forges a ticket changes only how its own rings are served.
#[derive(Clone)]
pub(super) struct Ticket {
    service: Uuid,
    /// The process that first served the rings.
    run: Uuid,
    /// The same in each attachment that serves them.
    rings: Secret,
}

impl Ticket {
    pub fn new(service: &Service) -> Self {
        let (run, rings) = (service.attachments.run.id, Uuid::new_v4().into_bytes());
        Self { service: service.live().state.service_id, run, rings }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&[TICKET_VERSION][..], self.service.as_bytes(), self.run.as_bytes(), &self.rings].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        match bytes.strip_prefix(&[TICKET_VERSION])?.as_chunks() {
            (&[service, run, rings], []) => {
                Some(Self { service: Uuid::from_bytes(service), run: Uuid::from_bytes(run), rings })
            }
            _ => None,
        }
    }
}

/// The latest rings whose abort word is set. Their clients are told so, rather than left to try for ever.
#[derive(Default)]
pub(super) struct Ended(VecDeque<Secret>);

impl Ended {
    pub fn add(&mut self, ticket: &Ticket) {
        self.0.truncate(REMEMBERED_ENDS - 1);
        self.0.push_front(ticket.rings);
    }
}

/// Checks a ticket, and waits until no earlier attachment serves its rings.
pub(super) async fn redeem(
    service: &Service,
    tenant: &Arc<Tenant>,
    ticket: &[u8],
) -> Result<(Ticket, Resumption), Error> {
    let live = service.live();
    // Another service's NSIDs may name other data.
    let ticket = Ticket::from_bytes(ticket).filter(|ticket| ticket.service == live.state.service_id);
    let ticket =
        ticket.ok_or(Error::CannotLink("these rings were served by another service; attach again"))?;
    let earlier = {
        let mut registry = service.attachments.registry();
        if registry.ended_for_good.0.contains(&ticket.rings) {
            return Err(Error::CannotLink("the attachment has been aborted; attach again"));
        }
        let is_earlier = |client: &super::Client| {
            Arc::ptr_eq(&client.tenant, tenant) && same_secret(&client.ticket.rings, &ticket.rings)
        };
        registry.entries.retain(|_, entry| !is_earlier(&entry.client) || entry.running.is_some());
        let running = registry.entries.values().filter(|entry| is_earlier(&entry.client));
        running.filter_map(|entry| entry.running.clone()).collect::<Vec<_>>()
    };
    for attachment in earlier {
        attachment.suspend();
        attachment.drained().await;
    }
    let run = &service.attachments.run;
    let volumes = run.emptied.iter().filter_map(|name| live.state.document.volumes.get(name));
    let lost = volumes.filter(|volume| {
        ticket.run != run.id
            && volume.backend == Backend::Ram
            && volume.tenants().any(|name| name == tenant.name())
    });
    let resumption = Resumption { lost_nsids: lost.filter_map(|volume| volume.nsid).collect() };
    Ok((ticket, resumption))
}
