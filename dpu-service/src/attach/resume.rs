//! Lets a client bring its rings back after its link has ended, to this process or a later one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use forebay_document::{Backend, Document};
use forebay_volume::Tenant;
use uuid::Uuid;

use super::{Secret, same_secret};
use crate::{Error, Service};

const TICKET_VERSION: u8 = 1;
/// An NSID of 16 bits, and a UUID.
const BINDING_BYTES: usize = 18;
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
    /// The volume that the client was first told of under each NSID.
    pub bindings: Arc<BTreeMap<u32, Uuid>>,
}

impl Ticket {
    pub fn new(service: &Service, tenant: &Tenant) -> Self {
        let mut ticket = Self {
            service: service.live().state.service_id,
            run: service.attachments.run.id,
            rings: Uuid::new_v4().into_bytes(),
            bindings: Arc::default(),
        };
        let exports = tenant.exports();
        let online = exports.iter().filter(|(_, export)| export.volume.geometry().is_some());
        ticket.bind(online.map(|(nsid, export)| (*nsid, export.volume.uuid())));
        ticket
    }

    /// An NSID that is bound already stays as it is.
    fn bind(&mut self, volumes: impl IntoIterator<Item = (u32, Uuid)>) {
        let bindings = Arc::make_mut(&mut self.bindings);
        for (nsid, uuid) in volumes {
            bindings.entry(nsid).or_insert(uuid);
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            [&[TICKET_VERSION][..], self.service.as_bytes(), self.run.as_bytes(), &self.rings].concat();
        for (nsid, uuid) in self.bindings.iter() {
            bytes.extend((*nsid as u16).to_le_bytes());
            bytes.extend(uuid.as_bytes());
        }
        bytes
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (head, tail) = bytes.strip_prefix(&[TICKET_VERSION])?.split_at_checked(3 * 16)?;
        let (&[service, run, rings], []) = head.as_chunks() else { return None };
        let (bindings, []) = tail.as_chunks::<BINDING_BYTES>() else { return None };
        let binding = |&[low, high, uuid @ ..]: &[u8; BINDING_BYTES]| {
            (u16::from_le_bytes([low, high]).into(), Uuid::from_bytes(uuid))
        };
        Some(Self {
            service: Uuid::from_bytes(service),
            run: Uuid::from_bytes(run),
            rings,
            bindings: Arc::new(bindings.iter().map(binding).collect()),
        })
    }

    /// Reads a ticket of this service: another's NSIDs may name other data.
    fn parse(service: &Service, bytes: &[u8]) -> Result<Self, Error> {
        let ticket =
            Self::from_bytes(bytes).filter(|ticket| ticket.service == service.live().state.service_id);
        ticket.ok_or(Error::CannotLink("these rings were served by another service; attach again"))
    }

    fn is_for(&self, tenant: &Arc<Tenant>, client: &super::Client) -> bool {
        Arc::ptr_eq(&client.tenant, tenant) && same_secret(&client.ticket.rings, &self.rings)
    }
}

/// Binds the NSIDs of `volumes` in a ticket, and in the attachment that it is for. Gives the new ticket.
pub(super) fn extend(
    service: &Service,
    tenant: &Arc<Tenant>,
    ticket: &[u8],
    volumes: Vec<(u32, Uuid)>,
) -> Result<Vec<u8>, Error> {
    let mut ticket = Ticket::parse(service, ticket)?;
    ticket.bind(volumes);
    let mut registry = service.attachments.registry();
    for entry in registry.entries.values_mut().filter(|entry| ticket.is_for(tenant, &entry.client)) {
        entry.client.ticket.bindings = ticket.bindings.clone();
        entry.running.iter().for_each(|attachment| attachment.bind(&ticket.bindings));
    }
    Ok(ticket.to_bytes())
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
pub(super) async fn redeem(service: &Service, tenant: &Arc<Tenant>, ticket: &[u8]) -> Result<Ticket, Error> {
    let live = service.live();
    let mut ticket = Ticket::parse(service, ticket)?;
    let earlier = {
        let mut registry = service.attachments.registry();
        if registry.ended_for_good.0.contains(&ticket.rings) {
            return Err(Error::CannotLink("the attachment has been aborted; attach again"));
        }
        let is_earlier = |client: &super::Client| ticket.is_for(tenant, client);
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
    // A client need not have sent its ticket when it learnt of them. No volume has the nil UUID.
    let lost: Vec<_> = lost.filter_map(|volume| Some((volume.nsid?, Uuid::nil()))).collect();
    ticket.bind(lost);
    Ok(ticket)
}
