//! Stream sockets for reactors, and the addresses that they connect to.
//!
//! NVMe/TCP reaches the network only through [`Network`]. [`Sockets`] is the real one, and tests put a
//! simulated one in its place.

pub mod address;
mod resolver;
mod route;
mod sockets;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::task::{Context, Poll};

use forebay_reactor::{Op, Reactor};

pub use route::{BadInterface, Interface, Route};
pub use sockets::Sockets;

pub type Connecting = Op<'static, io::Result<Box<dyn Stream>>>;

/// A machine's way to others. All reactors share it, and none of its methods blocks.
pub trait Network: Send + Sync {
    /// The addresses of a host name or an IP address, best first. There is at least one.
    fn resolve(&self, host: &str, port: u16) -> Op<'static, io::Result<Vec<SocketAddr>>>;

    fn listen(&self, reactor: &Reactor, address: SocketAddr) -> io::Result<Box<dyn Listener>>;

    /// May take for ever: the caller sets the deadline. A network without routes ignores `route`.
    fn connect(&self, reactor: &Reactor, address: SocketAddr, route: Route) -> Connecting;
}

pub trait Listener {
    fn local_address(&self) -> SocketAddr;

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Accepted>>>;
}

/// A new connection on its way to the reactor that will serve it.
pub trait Accepted: Send {
    /// Our address and the peer's.
    fn addresses(&self) -> (SocketAddr, SocketAddr);

    fn attach(self: Box<Self>, reactor: &Reactor) -> io::Result<Box<dyn Stream>>;
}

/// A connection on one reactor. One task may wait in each direction. Dropping it closes it.
pub trait Stream {
    /// Fills some of `bufs`, which are not all empty. Zero means that the peer has finished sending.
    fn poll_read(&self, cx: &mut Context<'_>, bufs: &mut [IoSliceMut<'_>]) -> Poll<io::Result<usize>>;

    /// Takes at least a byte of `bufs`, which are not all empty. If it is pending, the next call's bytes
    /// must start with these: TLS has encrypted them by then.
    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>>;

    /// Tells the peer that nothing follows what has been written.
    fn finish(&self);

    /// Closes at once: what has been written but has not left this machine never will.
    fn abort(self: Box<Self>);
}
