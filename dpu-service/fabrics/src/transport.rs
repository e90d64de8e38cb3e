//! The choice between NVMe/TCP and NVMe/RDMA. Everything here runs on a reactor.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use forebay_net::{Accepted, Network};
use forebay_nvme::log::TransportKind;
use forebay_nvme::tcp::Digests;
use forebay_reactor::{Reactor, Readiness};

use crate::initiator::{OpenError, Opened, QueueSetup};
use crate::security::psk::Psk;
use crate::target::Queue;
use crate::{Transport, rdma, tcp};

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
    address: SocketAddr,
    setup: QueueSetup,
    psk: Option<&Psk>,
) -> Result<Opened, OpenError> {
    match setup.transport {
        Transport::Tcp => tcp::host::open(reactor, network, address, setup, psk).await,
        Transport::Rdma if psk.is_some() => Err(OpenError::Other("NVMe/RDMA has no TLS".into())),
        Transport::Rdma => {
            let queue = rdma::host::open(reactor, address, setup).await.map_err(OpenError::Other)?;
            Ok(Opened { queue, cipher_suite: String::new(), digests: Digests::new() })
        }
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
    /// Ours and the host's.
    pub fn addresses(&self) -> Result<(SocketAddr, SocketAddr), String> {
        match self {
            Self::Tcp(accepted) => Ok((accepted.local_address(), accepted.peer_address())),
            Self::Rdma(request) => {
                let addresses = request.endpoint.local_addr().zip(request.endpoint.peer_addr());
                addresses.ok_or_else(|| "it has no IP address".into())
            }
        }
    }

    /// Tells the host that the target is full, where the transport has a way to.
    pub fn refuse(&self) {
        if let Self::Rdma(request) = self {
            rdma::target::refuse(request);
        }
    }

    pub async fn serve(self, reactor: &Reactor, queue: Rc<Queue>) {
        match self {
            Self::Tcp(accepted) => match accepted.attach(reactor) {
                Ok(stream) => tcp::target::serve(reactor, stream, queue).await,
                Err(error) => queue.log_fault(&error),
            },
            Self::Rdma(request) => rdma::target::serve(reactor, request, queue).await,
        }
    }
}
