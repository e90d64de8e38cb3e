//! The clients that are attached, or have been offered rings. Runs on Tokio.

mod link;
mod rpc;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use forebay_control::v1::AttachmentStatus;
use forebay_queue::Layout;
use forebay_rings::Attachment;
use forebay_volume::{Claim, Holdings, Tenant};
use uuid::Uuid;

pub(crate) use link::accept;
pub(crate) use rpc::server;

use crate::Error;
use crate::audit::Caller;

/// Each can pin 256 MiB of staging memory.
const MAX_PER_TENANT: usize = 64;
/// How long a client has to take up an offer.
const OFFER_TIME: Duration = Duration::from_secs(10);

type Token = [u8; 16];

#[derive(Clone)]
struct Client {
    id: u64,
    caller: Caller,
    tenant: Arc<Tenant>,
    layout: Layout,
    _claim: Arc<Claim>,
}

enum Stage {
    Offered { token: Token, expires: Instant },
    Claimed,
    Running(Arc<Attachment>),
}

#[derive(Default)]
struct Registry {
    last_id: u64,
    clients: BTreeMap<u64, (Client, Stage)>,
}

#[derive(Default)]
pub(crate) struct Attachments(Mutex<Registry>);

impl Attachments {
    fn registry(&self) -> MutexGuard<'_, Registry> {
        let mut registry = self.0.lock().expect("nothing panics here");
        let now = Instant::now();
        registry
            .clients
            .retain(|_, (_, stage)| !matches!(stage, Stage::Offered { expires, .. } if *expires <= now));
        registry
    }

    fn offer(&self, caller: Caller, tenant: Arc<Tenant>, layout: Layout) -> Result<(u64, Token), Error> {
        let mut registry = self.registry();
        if registry.clients.values().filter(|(other, _)| Arc::ptr_eq(&other.tenant, &tenant)).count()
            >= MAX_PER_TENANT
        {
            return Err(Error::TooManyAttachments(MAX_PER_TENANT));
        }
        let (queues, pinned_bytes) = (layout.queues().into(), layout.ring_bytes() + layout.staging_bytes());
        let _claim = Arc::new(tenant.ledger().claim(Holdings { connections: 1, queues, pinned_bytes })?);
        registry.last_id += 1;
        let (id, token) = (registry.last_id, Uuid::new_v4().into_bytes());
        let stage = Stage::Offered { token, expires: Instant::now() + OFFER_TIME };
        registry.clients.insert(id, (Client { id, caller, tenant, layout, _claim }, stage));
        Ok((id, token))
    }

    fn has_offer_for(&self, uid: u32) -> bool {
        let offered = |(client, stage): &(Client, Stage)| {
            client.caller.uid == uid && matches!(stage, Stage::Offered { .. })
        };
        self.registry().clients.values().any(offered)
    }

    /// Uses a token up.
    fn claim(&self, uid: u32, given: Token) -> Option<Client> {
        let mut registry = self.registry();
        let (client, stage) = registry.clients.values_mut().find(|(client, stage)| {
            client.caller.uid == uid && matches!(stage, Stage::Offered { token, .. } if *token == given)
        })?;
        *stage = Stage::Claimed;
        Some(client.clone())
    }

    fn set_running(&self, client: &Client, attachment: Arc<Attachment>) {
        self.registry().clients.insert(client.id, (client.clone(), Stage::Running(attachment)));
    }

    fn remove(&self, client: &Client) {
        self.registry().clients.remove(&client.id);
    }

    fn running(&self) -> Vec<(Client, Arc<Attachment>)> {
        let running = |(client, stage): &(Client, Stage)| match stage {
            Stage::Running(attachment) => Some((client.clone(), attachment.clone())),
            _ => None,
        };
        self.registry().clients.values().filter_map(running).collect()
    }

    pub fn report(&self) -> Vec<AttachmentStatus> {
        let report = |(client, attachment): (Client, Arc<Attachment>)| {
            let traffic = attachment.traffic();
            AttachmentStatus {
                id: client.id,
                tenant: client.tenant.name().into(),
                uid: client.caller.uid,
                pid: client.caller.pid.unwrap_or_default() as u32,
                link: "shared memory".into(),
                path: "staged".into(),
                queues: client.layout.queues(),
                depth: client.layout.depth(),
                commands: traffic.commands,
                direct_bytes: 0,
                staged_bytes: traffic.payload_bytes,
            }
        };
        self.running().into_iter().map(report).collect()
    }

    /// Aborts every client's calls, and waits for the commands that the volumes already have.
    pub async fn shut_down(&self) {
        let running = self.running();
        running.iter().for_each(|(_, attachment)| attachment.detach());
        for (_, attachment) in running {
            attachment.drained().await;
        }
    }
}
