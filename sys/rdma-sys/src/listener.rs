//! Waiting for connections.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::SocketAddrAny;

use crate::bindings::*;
use crate::endpoint::not_ours;
use crate::error::check;
use crate::event::Id;
use crate::{Endpoint, Error, library};

/// The most requests that wait to be taken.
const BACKLOG: i32 = 256;

/// A peer that wants to connect. Dropping it rejects the peer.
pub struct Request {
    pub endpoint: Endpoint,
    pub private_data: Vec<u8>,
}

/// Its descriptor is non-blocking, and readable when there may be a request.
pub struct Listener {
    id: Id,
    address: SocketAddr,
}

impl Listener {
    /// An unspecified address listens on every device, and port 0 picks a free port.
    pub fn bind(address: SocketAddr) -> Result<Self, Error> {
        let id = Id::new()?;
        let library = library::loaded();
        // Connections that an earlier listener accepted must not keep the port from its successor.
        id.set_option("reuse an RDMA port", RDMA_OPTION_ID_REUSEADDR, 1i32)?;
        if address.is_ipv6() {
            id.set_option("listen on IPv6 alone", RDMA_OPTION_ID_AFONLY, 1i32)?;
        }
        let mut raw = SocketAddrAny::from(address);
        // SAFETY: the address is complete, and is copied by the call.
        check("bind an RDMA port", unsafe { library.rdma_bind_addr(*id.lock(), raw.as_mut_ptr().cast()) })
            .map_err(|error| not_ours(&error, address).unwrap_or(error))?;
        // SAFETY: the identifier is alive.
        check("listen for RDMA connections", unsafe { library.rdma_listen(*id.lock(), BACKLOG) })?;
        Ok(Self { address: id.addresses()[0].unwrap_or(address), id })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// `None` once the descriptor is empty. After [`Error::NoDeviceAt`] no more requests come; any other
    /// error concerns one request.
    pub fn try_request(&self) -> Result<Option<Request>, Error> {
        let request = self.id.next_event(|event| match event.kind {
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: the event made the identifier for us, and we run under the listener's lock.
                let endpoint = unsafe { Id::adopt(event.id) }.map(|id| Endpoint { id: Arc::new(id) });
                Some(endpoint.map(|endpoint| Request { endpoint, private_data: event.private_data }))
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL | RDMA_CM_EVENT_ADDR_CHANGE => {
                Some(Err(Error::NoDeviceAt(self.address.ip())))
            }
            _ => None,
        });
        request?.transpose()
    }

    /// Blocks the thread. `None` if the time passes.
    pub fn wait_request(&self, timeout: Duration) -> Result<Option<Request>, Error> {
        self.id.wait(timeout, || self.try_request())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}
