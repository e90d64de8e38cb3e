//! The transports, NVMe/TCP and NVMe/RDMA, and the choice between them.
//!
//! A connection carries one queue and belongs to one reactor. The transports know nothing of controllers or
//! namespaces: they give the initiator a [`QueuePair`], and feed a [`TargetQueue`].

mod error;
mod host_queue;
mod queue_setup;
pub(crate) mod rdma;
mod target_queue;
mod tcp;

pub(crate) use error::Error;
pub(crate) use host_queue::{Lost, QueuePair, Response, Room, Submission};
pub(crate) use queue_setup::{DigestRequest, QueueSetup};
pub(crate) use target_queue::{Exchange, MAX_QUEUE_ENTRIES, TargetQueue};
use target_queue::{LINGER, stalled};

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_net::address::{Endpoint, Transport};
use forebay_net::{Accepted, Network};
use forebay_nvme::log::TransportKind;
use forebay_reactor::{Reactor, Readiness};

use crate::security::psk::Psk;

pub(crate) async fn resolve(
    reactor: &Reactor,
    network: &dyn Network,
    endpoint: &Endpoint,
    limit: Duration,
) -> io::Result<Vec<SocketAddr>> {
    let answer = reactor.timeout(limit, network.resolve(&endpoint.host, endpoint.port)).await;
    answer.map_err(|_| io::Error::other("the name server does not answer"))?
}

pub(crate) fn kind(transport: Transport) -> TransportKind {
    match transport {
        Transport::Tcp => TransportKind::TCP,
        Transport::Rdma => TransportKind::RDMA,
    }
}

/// Connects a host's queue. The caller sets the deadline.
pub(crate) async fn open(
    reactor: &Reactor,
    network: &dyn Network,
    setup: QueueSetup,
    psk: Option<&Psk>,
) -> Result<QueuePair, Arc<Error>> {
    match setup.transport {
        Transport::Tcp => tcp::host::open(reactor, network, setup, psk).await,
        Transport::Rdma if psk.is_some() => Err(Error::NoTls.into()),
        Transport::Rdma => Ok(rdma::host::open(reactor, setup).await?),
    }
}

pub(crate) enum Listener {
    Tcp(Box<dyn forebay_net::Listener>),
    Rdma(Readiness<forebay_rdma_sys::Listener>),
}

impl Listener {
    pub fn bind(
        reactor: &Reactor,
        network: &dyn Network,
        transport: Transport,
        address: SocketAddr,
    ) -> io::Result<Self> {
        Ok(match transport {
            Transport::Tcp => Self::Tcp(network.listen(reactor, address)?),
            Transport::Rdma => {
                Self::Rdma(Readiness::new(reactor, forebay_rdma_sys::Listener::bind(address)?)?)
            }
        })
    }

    pub fn local_address(&self) -> SocketAddr {
        match self {
            Self::Tcp(listener) => listener.local_address(),
            Self::Rdma(listener) => listener.get_ref().local_addr(),
        }
    }

    /// After an error of kind `AddrNotAvailable`, no more connections come.
    pub async fn accept(&self) -> io::Result<Incoming> {
        match self {
            Self::Tcp(listener) => poll_fn(|cx| listener.poll_accept(cx)).await.map(Incoming::Tcp),
            Self::Rdma(listener) => forebay_rdma::next_request(listener).await.map(Incoming::Rdma),
        }
    }
}

/// A new connection on its way to the reactor that will serve it.
pub(crate) enum Incoming {
    Tcp(Box<dyn Accepted>),
    Rdma(forebay_rdma_sys::Request),
}

impl Incoming {
    /// Our address and the host's.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        match self {
            Self::Tcp(accepted) => Ok(accepted.addresses()),
            Self::Rdma(request) => {
                let addresses = request.endpoint.local_addr().zip(request.endpoint.peer_addr());
                addresses.ok_or_else(|| io::Error::other("it has no IP address"))
            }
        }
    }

    /// Tells the host that the target is full, where the transport has a way to.
    pub fn refuse(&self) {
        if let Self::Rdma(request) = self {
            rdma::target::refuse(request);
        }
    }

    pub async fn serve(self, reactor: &Reactor, queue: Rc<impl TargetQueue>) {
        match self {
            Self::Tcp(accepted) => match accepted.attach(reactor) {
                Ok(stream) => tcp::target::serve(reactor, stream, queue).await,
                Err(error) => queue.log_fault(&error),
            },
            Self::Rdma(request) => rdma::target::serve(reactor, request, queue).await,
        }
    }
}
