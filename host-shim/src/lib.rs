//! Attaches to a service and sets up its rings; takes no part in I/O.
//!
//! An attachment needs no heartbeat: the service notices the end of the process by its socket or its queue
//! pairs closing. The [`Keeper`] acts only when the link ends.

mod control;
mod error;
mod keeper;
mod mapping;
pub mod nic;
mod rdma;
mod route;
mod shared_memory;
mod ticket;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use forebay_control::Address;
use forebay_control::v1::{AttachRequest, AttachResponse, LinkKind, attach_response};
use forebay_queue::Layout;

pub use error::Error;
pub use forebay_control::TlsFiles;
pub use forebay_control::v1::Namespace;
pub use keeper::Keeper;
pub use mapping::Mapping;
pub use shared_memory::SharedMemory;

use crate::control::{Control, patiently};
use crate::keeper::{Plan, Resumable};
use crate::ticket::Ticket;

/// How long any step of attaching or detaching may take.
// limit: host-shim.patience
const PATIENCE: Duration = Duration::from_secs(20);

/// What a client asks for.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// `unix:PATH`, a path, or `HOST:PORT`.
    pub control: &'a str,
    /// For `HOST:PORT`. The files are read anew for each call, so they may be renewed under an attachment.
    pub tls: Option<&'a TlsFiles>,
    pub tenant: &'a str,
    /// Zero leaves either to the service.
    pub queues: u32,
    pub depth: u32,
    /// The links that will do. RDMA is preferred.
    pub rdma: bool,
    pub shared_memory: bool,
    /// The RDMA device to use, or else the PCI address of a GPU that it should be near.
    pub nic: Option<&'a str>,
    pub near: Option<&'a str>,
}

/// One client's rings in a service. Dropping it detaches.
pub struct Attachment {
    /// First, so that its thread ends before the link does.
    pub keeper: Keeper,
    pub tenant: String,
    pub layout: Layout,
    pub link: Link,
    /// Asks the service which volumes the tenant has now. Their NSIDs then mean these volumes for good.
    pub namespaces: Box<dyn Fn() -> Result<Vec<Namespace>, Error> + Send + Sync>,
}

pub enum Link {
    /// The service has made the rings and the staging memory.
    Shared {
        memory: SharedMemory,
        /// Why it is not RDMA, if that was wanted.
        fallback: Option<String>,
    },
    /// The client makes its rings, and registers them and its buffers.
    OneSided(Arc<dyn OneSided>),
}

/// Memory for the service to reach.
pub struct Memory {
    pub address: u64,
    pub len_bytes: usize,
    /// For GPU memory that can be exported: the dma-buf, and the offset of `address` in it.
    pub dma_buf: Option<(OwnedFd, u64)>,
}

/// A link over which the service reads and writes the client's memory by itself.
pub trait OneSided: Send + Sync {
    /// Such as "RDMA on mlx5_0".
    fn name(&self) -> String;

    /// # Safety
    /// The memory must stay allocated, and open to change, until it is released or the link dropped.
    unsafe fn register(&self, region: u32, memory: Memory) -> Result<(), Error>;

    /// Once this returns the service cannot touch the region, whatever state it is in.
    fn release(&self, region: u32);

    /// Call it once the zeroed rings, and any staging memory, are registered.
    fn start(&self, orders_writes: bool) -> Result<(), Error>;

    /// Ends the service's access to everything, and with it the attachment.
    fn sever(&self);
}

impl Attachment {
    pub fn open(request: &Request) -> Result<Self, Error> {
        let control = Control(request.control.parse::<Address>()?.with_tls(request.tls.cloned()));
        let no_rdma = request.rdma.then(nic::check_any).and_then(Result::err);
        let wanted = [
            (request.rdma && no_rdma.is_none(), LinkKind::Rdma),
            (request.shared_memory, LinkKind::SharedMemory),
        ];
        let fallback = match no_rdma {
            Some(error) if !request.shared_memory => return Err(error),
            Some(error) => Some(error.to_string()),
            None => request.rdma.then(|| "the service offers no RDMA link".into()),
        };
        let asked = AttachRequest {
            tenant: request.tenant.into(),
            ring_versions: vec![forebay_queue::VERSION],
            queues: request.queues,
            depth: request.depth,
            links: wanted.into_iter().filter_map(|(wanted, kind)| wanted.then_some(kind.into())).collect(),
            resume_ticket: Vec::new(),
        };
        let AttachResponse { id, ring_version, queues, depth, link, resume_ticket } =
            control.attach(asked.clone())?;
        let layout = Layout::new(queues, depth)
            .ok()
            .filter(|_| ring_version == forebay_queue::VERSION)
            .ok_or_else(Error::unusable)?;
        let (kind, resumable, link): (_, Arc<dyn Resumable>, _) = match link.ok_or_else(Error::unusable)? {
            attach_response::Link::SharedMemory(link) => {
                let path = control.0.path().map_or(link.socket.into(), forebay_control::link_path);
                let memory = SharedMemory::receive(&path, &link.token, layout)?;
                (LinkKind::SharedMemory, memory.socket.clone(), Link::Shared { memory, fallback })
            }
            attach_response::Link::Rdma(link) => {
                let rdma = Arc::new(rdma::Rdma::connect(&control, id, link, request)?);
                (LinkKind::Rdma, rdma.clone(), Link::OneSided(rdma))
            }
        };
        let again = AttachRequest { queues, depth, links: vec![kind.into()], ..asked };
        let ticket = Arc::new(Ticket::new(resume_ticket));
        let tenant = request.tenant.to_owned();
        Ok(Self {
            keeper: Keeper::new(
                id,
                Plan { control: control.clone(), request: again, ticket: ticket.clone(), link: resumable },
            ),
            tenant: tenant.clone(),
            layout,
            link,
            namespaces: Box::new(move || patiently(|| ticket.namespaces(&control, &tenant))),
        })
    }
}
