//! The clients that are attached, or have been offered rings. Runs on Tokio.

pub(crate) mod rdma;
mod resume;
mod rpc;
pub(crate) mod shared_memory;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use forebay_control::v1::watch_events_response::Event;
use forebay_control::v1::{AttachmentChanged, AttachmentStatus, LinkKind};
use forebay_document::Document;
use forebay_queue::Layout;
use forebay_reactor::Reactor;
use forebay_rings::rdma::{Connection, Regions};
use forebay_rings::{Attachment, End, Link, Resumption};
use forebay_volume::{Claim, Holdings, Tenant};
use serde_json::json;
use uuid::Uuid;

pub(crate) use rpc::{MAX_REQUEST_BYTES, server};

use self::resume::Ticket;
use crate::access::caller::{Caller, Role};
use crate::access::view::{Scope, covers};
use crate::telemetry::watch;
use crate::{Error, Service};

// limit: attach.per-tenant
const MAX_PER_TENANT: usize = 64;
/// How long a client has to take up an offer.
// limit: attach.offer-time
const OFFER_TIME: Duration = Duration::from_secs(60);
/// How often an attached client's certificate is checked.
const CERTIFICATE_INTERVAL: Duration = Duration::from_secs(1);
const NEEDS_DIRECT: Error = Error::CannotLink(
    "the tenant requires a direct path; `forebay check` says what this machine lacks for one",
);

type Secret = [u8; 16];

#[derive(Clone)]
struct Client {
    id: u64,
    caller: Caller,
    tenant: Arc<Tenant>,
    layout: Layout,
    link: LinkKind,
    staged: bool,
    /// Claims the link.
    token: Secret,
    /// Authorizes later calls.
    key: Secret,
    ticket: Ticket,
    resumes: bool,
    _claim: Arc<Claim>,
}

impl Client {
    fn status(&self, attachment: &Attachment) -> AttachmentStatus {
        let (uid, pid) = match self.caller {
            Caller::User { uid, pid } | Caller::Tenant { uid, pid, .. } => {
                (uid, pid.unwrap_or_default() as u32)
            }
            _ => (0, 0),
        };
        let traffic = attachment.traffic();
        AttachmentStatus {
            id: self.id,
            tenant: self.tenant.name().into(),
            uid,
            pid,
            link: if self.link == LinkKind::Rdma { "RDMA" } else { "shared memory" }.into(),
            path: if self.staged { "staged" } else { "direct" }.into(),
            queues: self.layout.queues(),
            depth: self.layout.depth(),
            commands: traffic.commands,
            direct_bytes: traffic.direct_bytes,
            staged_bytes: traffic.staged_bytes,
            client_names: self.caller.names().into(),
        }
    }
}

struct Entry {
    client: Client,
    /// How many more times the token may be used.
    claims_left: u32,
    /// On the RDMA link: the queue pairs until the start, and the regions of each for good.
    connections: Vec<Connection>,
    regions: Vec<Regions>,
    running: Option<Arc<Attachment>>,
}

#[derive(Default)]
struct Registry {
    last_id: u64,
    entries: BTreeMap<u64, Entry>,
    /// Where the RDMA link listens, while it does.
    rdma_address: Option<SocketAddr>,
    stopping: bool,
    ended_for_good: resume::Ended,
    /// The direct and the staged bytes of each tenant's attachments that have ended.
    ended_bytes: BTreeMap<String, [u64; 2]>,
}

impl Registry {
    /// Uses up one claim of a token that the caller may use.
    fn claim(&mut self, token: &[u8], may_claim: impl Fn(&Client) -> bool) -> Option<&mut Entry> {
        let mut open = self.entries.values_mut().filter(|entry| entry.claims_left > 0);
        let entry = open.find(|entry| same_secret(&entry.client.token, token) && may_claim(&entry.client))?;
        entry.claims_left -= 1;
        Some(entry)
    }

    /// Starts serving a client whose offer still stands.
    fn start(
        &mut self,
        service: &Service,
        id: u64,
        link: impl Fn(&Reactor) -> Rc<dyn Link> + Send + Sync + 'static,
    ) -> Result<Arc<Attachment>, Error> {
        if self.stopping {
            return Err(Error::Stopping);
        }
        let Entry { client, running, .. } = self.entries.get_mut(&id).ok_or(Error::NoAttachment)?;
        let bindings = &*client.ticket.bindings;
        let resumption = client.resumes.then(|| Resumption { bindings: bindings.clone() });
        let attachment =
            Attachment::resume(service.reactors(), &client.tenant, client.layout, resumption, link);
        attachment.bind(bindings);
        Ok(running.insert(Arc::new(attachment)).clone())
    }
}

fn note_bad_token(service: &Service, caller: &Caller) {
    service.audit.turned_away(caller, "link", &Error::Denied("the token is unknown or has expired".into()));
}

/// Takes the same time wherever they differ.
fn same_secret(ours: &Secret, given: &[u8]) -> bool {
    Secret::try_from(given).is_ok_and(|given| u128::from_ne_bytes(given) ^ u128::from_ne_bytes(*ours) == 0)
}

pub(crate) struct Attachments {
    registry: Mutex<Registry>,
    run: resume::Run,
}

impl Attachments {
    pub fn new(saved: &Document) -> Self {
        Self { registry: Mutex::default(), run: resume::Run::new(saved) }
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().expect("nothing panics here")
    }

    fn running(&self) -> Vec<(Client, Arc<Attachment>)> {
        self.registry()
            .entries
            .values()
            .filter_map(|entry| Some((entry.client.clone(), entry.running.clone()?)))
            .collect()
    }

    /// A tenant does not learn who an admin is that has attached as it.
    pub fn report(&self, document: &Document, scope: Scope<'_>) -> Vec<AttachmentStatus> {
        let status = |Entry { client, running, .. }: &Entry| {
            let status = client.status(running.as_ref().filter(|_| covers(scope, client.tenant.name()))?);
            Some(match scope.is_none() || matches!(client.caller.role(document), Ok(Role::Tenants(_))) {
                true => status,
                false => AttachmentStatus { uid: 0, pid: 0, client_names: Vec::new(), ..status },
            })
        };
        self.registry().entries.values().filter_map(status).collect()
    }

    /// Direct and staged, since the start. Any thread may ask.
    pub fn bytes_by_tenant(&self) -> BTreeMap<String, [u64; 2]> {
        let registry = self.registry();
        let mut bytes = registry.ended_bytes.clone();
        for Entry { client, running, .. } in registry.entries.values() {
            let Some(traffic) = running.as_ref().map(|attachment| attachment.traffic()) else { continue };
            let [direct, staged] = bytes.entry(client.tenant.name().into()).or_default();
            (*direct, *staged) = (*direct + traffic.direct_bytes, *staged + traffic.staged_bytes);
        }
        bytes
    }

    /// Waits for the commands that the volumes already have, and leaves the rest to the next process.
    pub async fn shut_down(&self) {
        self.registry().stopping = true;
        let running = self.running();
        running.iter().for_each(|(_, attachment)| attachment.flush_and_suspend());
        for (_, attachment) in running {
            attachment.drained().await;
        }
    }
}

/// Lists a client, until its time to take the offer up has passed.
fn offer(
    service: &Arc<Service>,
    caller: Caller,
    tenant: Arc<Tenant>,
    layout: Layout,
    link: LinkKind,
    resumed: Option<Ticket>,
) -> Result<(Client, u32), Error> {
    let mut registry = service.attachments.registry();
    if registry.entries.values().filter(|entry| Arc::ptr_eq(&entry.client.tenant, &tenant)).count()
        >= MAX_PER_TENANT
    {
        return Err(Error::TooManyAttachments(MAX_PER_TENANT));
    }
    // On the RDMA link the rings and the staging memory are the client's own.
    let (claims_left, pinned_bytes) = match link {
        LinkKind::Rdma => (Attachment::shares(service.reactors().len(), layout), 0),
        _ => (1, layout.ring_bytes() + layout.staging_bytes()),
    };
    let _claim = Arc::new(tenant.ledger().claim(Holdings {
        connections: 1,
        queues: layout.queues().into(),
        pinned_bytes,
    })?);
    registry.last_id += 1;
    let (id, [token, key]) = (registry.last_id, [(); 2].map(|()| Uuid::new_v4().into_bytes()));
    let resumes = resumed.is_some();
    let ticket = resumed.unwrap_or_else(|| Ticket::new(service, &tenant));
    let client =
        Client { id, caller, tenant, layout, link, staged: true, token, key, ticket, resumes, _claim };
    let entry = Entry {
        client: client.clone(),
        claims_left,
        connections: Vec::new(),
        regions: Vec::new(),
        running: None,
    };
    registry.entries.insert(id, entry);
    let service = service.clone();
    tokio::spawn(async move {
        tokio::time::sleep(OFFER_TIME).await;
        service.attachments.registry().entries.retain(|other, entry| *other != id || entry.running.is_some());
    });
    Ok((client, claims_left))
}

/// Whether the document of the moment still lets the client attach as it has.
fn check_right(service: &Service, client: &Client) -> Result<(), Error> {
    let access = service.authorize(client.tenant.name(), &client.caller)?;
    if !Arc::ptr_eq(&access.tenant, &client.tenant) {
        return Err(Error::NoAttachment);
    }
    if access.requires_direct && client.staged { Err(NEEDS_DIRECT) } else { Ok(()) }
}

/// Waits until the caller's certificate, if it has one, has expired or is no longer trusted.
async fn await_lapse(service: &Service, caller: &Caller) -> Error {
    let (Caller::Certificate(holder), Some(tls)) = (caller, service.tls.get()) else {
        return std::future::pending().await;
    };
    loop {
        tokio::time::sleep(CERTIFICATE_INTERVAL).await;
        if let Err(lapse) = tls.verify(holder) {
            return lapse;
        }
    }
}

/// Keeps a running attachment until it ends, its client has `left`, or it loses its right.
async fn supervise(service: &Service, client: &Client, attachment: &Attachment, left: impl Future) {
    let (id, tenant, mut applied) = (client.id, client.tenant.name(), service.applied());
    let revoked = async { while check_right(service, client).is_ok() && applied.changed().await.is_ok() {} };
    match client.resumes {
        true => tracing::info!(id, ?tenant, "resumed an attachment"),
        false => tracing::debug!(id, ?tenant, caller = %client.caller, "attached"),
    }
    note(service, client, attachment, false);
    tokio::select! {
        // It has stopped its kernels itself, or will be back.
        _ = left => attachment.suspend(),
        _ = attachment.drained() => {}
        () = revoked => {
            tracing::info!(id, ?tenant, "detaching a client that the document no longer allows");
            attachment.detach();
        }
        // Its shim comes back if it has a renewed certificate, and otherwise tells the application.
        lapse = await_lapse(service, &client.caller) => {
            tracing::info!(id, ?tenant, "suspending an attachment: {lapse}");
            attachment.suspend();
        }
    }
    let end = attachment.drained().await;
    match end {
        // On the RDMA link, disconnecting is how a client detaches. The link logs its own faults.
        End::Detached | End::Suspended | End::LinkDown => tracing::debug!(id, "detached"),
        end => tracing::warn!(id, ?tenant, "an attachment has ended: {end}"),
    }
    note(service, client, attachment, true);
    let (mut registry, traffic, live) =
        (service.attachments.registry(), attachment.traffic(), service.live());
    registry.entries.remove(&id);
    if !end.is_resumable() {
        registry.ended_for_good.add(&client.ticket);
    }
    let [direct, staged] = registry.ended_bytes.entry(tenant.into()).or_default();
    (*direct, *staged) = (*direct + traffic.direct_bytes, *staged + traffic.staged_bytes);
    registry.ended_bytes.retain(|tenant, _| live.tenants.contains_key(tenant));
}

/// Tells the audit log and the watchers that an attachment has started or ended.
fn note(service: &Service, client: &Client, attachment: &Attachment, ended: bool) {
    let status = client.status(attachment);
    let details =
        json!({ "id": status.id, "tenant": status.tenant, "link": status.link, "path": status.path });
    service.audit.noted(&client.caller, if ended { "detach" } else { "attach" }, details);
    watch::announce(service, || Event::Attachment(AttachmentChanged { attachment: Some(status), ended }));
}
