//! The gRPC service that tenants' hosts call.

use std::sync::Arc;
use std::time::Duration;

use forebay_control::v1::attach_response::Link;
use forebay_control::v1::attach_service_server::{AttachService, AttachServiceServer};
use forebay_control::v1::*;
use forebay_queue::Layout;
use tonic::{Request, Response, Status};

use super::{Client, NEEDS_DIRECT, offer, rdma, resume};
use crate::access::caller::Caller;
use crate::api::server::{audited, caller};
use crate::{Error, Service};

/// Enough commands in flight to fill a PCIe 5 link from a dozen cores, in 2 MiB of staging for each.
// limit: rpc.default-queues-per-reactor
const DEFAULT_QUEUES_PER_REACTOR: u32 = 8;
// limit: rpc.default-depth
const DEFAULT_DEPTH: u32 = 64;
/// Room for a ticket that binds every NSID.
// limit: attach-rpc.request-bytes
pub(crate) const MAX_REQUEST_BYTES: usize = 80 << 10;
/// How long a new client waits for its tenant's volumes that are opening, and how often it looks.
// limit: rpc.opening-patience
const OPENING_PATIENCE: Duration = Duration::from_secs(10);
const OPENING_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Attach(Arc<Service>);

pub(crate) fn server(service: &Arc<Service>) -> AttachServiceServer<Attach> {
    AttachServiceServer::new(Attach(service.clone())).max_decoding_message_size(MAX_REQUEST_BYTES)
}

/// The most queues, up to `wanted`, that the tenant's caps leave room for, and at least one.
fn within_caps(tenant: &forebay_volume::Tenant, wanted: u32, depth: u32) -> u32 {
    let room = tenant.ledger().room();
    let fits = |layout: Layout| {
        u64::from(layout.queues()) <= room.queues
            && layout.ring_bytes() + layout.staging_bytes() <= room.pinned_bytes
    };
    (1..=wanted).rfind(|queues| Layout::new(*queues, depth).is_ok_and(fits)).unwrap_or(1)
}

/// Kernels learn the volumes' sizes when their client attaches.
async fn await_volumes(tenant: &forebay_volume::Tenant) {
    let opened = async {
        while tenant.exports().values().any(|export| export.volume.is_opening()) {
            tokio::time::sleep(OPENING_INTERVAL).await;
        }
    };
    let _ = tokio::time::timeout(OPENING_PATIENCE, opened).await;
}

fn namespaces(
    service: &Service,
    caller: &Caller,
    request: NamespacesRequest,
) -> Result<NamespacesResponse, Error> {
    let access = service.authorize(&request.tenant, caller)?;
    let exports = access.tenant.exports();
    let mut namespaces = Vec::new();
    let mut online = Vec::new();
    for volume in access.volumes {
        let Some(export) = exports.get(&volume.nsid).filter(|it| it.volume.name() == volume.name) else {
            continue;
        };
        let geometry = export.volume.geometry();
        online.extend(geometry.map(|_| (volume.nsid, export.volume.uuid())));
        namespaces.push(Namespace {
            volume: volume.name,
            nsid: volume.nsid,
            size_bytes: geometry.map_or(0, |geometry| geometry.size_bytes),
            block_size: geometry.map_or(0, |geometry| geometry.block_size),
            read_only: export.read_only || geometry.is_some_and(|geometry| geometry.read_only),
            scratch: volume.scratch,
        });
    }
    let resume_ticket = match request.resume_ticket.is_empty() {
        true => Vec::new(),
        false => resume::extend(service, &access.tenant, &request.resume_ticket, online)?,
    };
    Ok(NamespacesResponse { namespaces, resume_ticket })
}

async fn attach(
    service: &Arc<Service>,
    caller: &Caller,
    request: AttachRequest,
) -> Result<AttachResponse, Error> {
    let access = service.authorize(&request.tenant, caller)?;
    if !request.ring_versions.contains(&forebay_queue::VERSION) {
        return Err(Error::RingVersion);
    }
    let depth = if request.depth == 0 { DEFAULT_DEPTH } else { request.depth };
    let fitting = (Layout::MAX_SLOTS / depth).clamp(1, Layout::MAX_QUEUES);
    let default_queues = (DEFAULT_QUEUES_PER_REACTOR * service.reactors().len() as u32).min(fitting);
    let queues =
        if request.queues == 0 { within_caps(&access.tenant, default_queues, depth) } else { request.queues };
    let layout = Layout::new(queues, depth)?;
    let rdma_address = service.attachments.registry().rdma_address;
    let resumes = !request.resume_ticket.is_empty();
    if resumes && rdma_address.is_none() && request.links().eq([LinkKind::Rdma]) {
        return Err(Error::NoRdmaLink);
    }
    let kind = choose_link(&request, caller, rdma_address.is_some(), access.requires_direct)?;
    let resumed = match resumes {
        true => Some(resume::redeem(service, &access.tenant, &request.resume_ticket).await?),
        false => {
            await_volumes(&access.tenant).await;
            None
        }
    };
    let (Client { id, token, key, ticket, .. }, connections) =
        offer(service, caller.clone(), access.tenant, layout, kind, resumed)?;
    let link = Some(match rdma_address.filter(|_| kind == LinkKind::Rdma) {
        Some(address) => Link::Rdma(RdmaLink {
            address: address.to_string(),
            token: token.into(),
            connections,
            key: key.into(),
        }),
        None => {
            Link::SharedMemory(SharedMemoryLink { token: token.into(), socket: link_socket(service, caller) })
        }
    });
    let (ring_version, resume_ticket) = (forebay_queue::VERSION, ticket.to_bytes());
    Ok(AttachResponse { id, ring_version, queues, depth, link, resume_ticket })
}

/// For a client that has no control socket to find it by.
fn link_socket(service: &Service, caller: &Caller) -> String {
    let path = std::path::absolute(forebay_control::link_path(service.control_path()));
    path.ok().filter(|_| matches!(caller, Caller::Certificate(_))).unwrap_or_default().display().to_string()
}

#[tonic::async_trait]
impl AttachService for Attach {
    async fn attach(&self, request: Request<AttachRequest>) -> Result<Response<AttachResponse>, Status> {
        let (caller, request) = (caller(&request)?, request.into_inner());
        Ok(Response::new(audited(&self.0, &caller, "attach", attach(&self.0, &caller, request).await)?))
    }

    async fn set_region(
        &self,
        request: Request<SetRegionRequest>,
    ) -> Result<Response<SetRegionResponse>, Status> {
        let caller = &caller(&request)?;
        audited(&self.0, caller, "set region", rdma::set_region(&self.0, caller, request.into_inner()))?;
        Ok(Response::new(SetRegionResponse {}))
    }

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<StartResponse>, Status> {
        let caller = &caller(&request)?;
        audited(&self.0, caller, "start", rdma::start(&self.0, caller, request.into_inner()))?;
        Ok(Response::new(StartResponse {}))
    }

    async fn withdraw(
        &self,
        request: Request<WithdrawRequest>,
    ) -> Result<Response<WithdrawResponse>, Status> {
        let caller = &caller(&request)?;
        audited(&self.0, caller, "withdraw", rdma::withdraw(&self.0, caller, request.into_inner()))?;
        Ok(Response::new(WithdrawResponse {}))
    }

    async fn probe(&self, request: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
        let caller = &caller(&request)?;
        audited(&self.0, caller, "probe", rdma::probe(&self.0, caller, request.into_inner()))?;
        Ok(Response::new(ProbeResponse {}))
    }

    async fn namespaces(
        &self,
        request: Request<NamespacesRequest>,
    ) -> Result<Response<NamespacesResponse>, Status> {
        let caller = &caller(&request)?;
        let listed = namespaces(&self.0, caller, request.into_inner());
        Ok(Response::new(audited(&self.0, caller, "namespaces", listed)?))
    }
}

/// The first of the client's links that the service has and the tenant allows.
fn choose_link(
    request: &AttachRequest,
    caller: &Caller,
    has_rdma: bool,
    requires_direct: bool,
) -> Result<LinkKind, Error> {
    let is_remote = matches!(caller, Caller::Certificate(holder) if !holder.is_local);
    let unstated = request.links.is_empty().then_some(LinkKind::SharedMemory);
    let mut refusal = Error::CannotLink("the service has none of the links that the client can use");
    for kind in request.links().chain(unstated) {
        refusal = match kind {
            LinkKind::Rdma if !has_rdma => {
                Error::CannotLink("the service offers no RDMA link; start it with --rdma-link")
            }
            LinkKind::SharedMemory if is_remote => Error::CannotLink(match has_rdma {
                true => {
                    "shared memory does not reach another machine, and the client cannot use the RDMA link; `forebay check` there says why"
                }
                false => "shared memory does not reach another machine; start the service with --rdma-link",
            }),
            LinkKind::SharedMemory if requires_direct => NEEDS_DIRECT,
            LinkKind::Unspecified => refusal,
            _ => return Ok(kind),
        };
    }
    Err(refusal)
}
