//! The kernel's TCP sockets. Each is used by one reactor at a time.

use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use forebay_reactor::{Op, Reactor, Readiness};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags,
    SocketType, sockopt,
};

use crate::{Accepted, Connecting, Listener, Network, Route, Stream, resolver};

const BACKLOG: i32 = 1024;
/// When the kernel starts to probe a silent peer, for connections with no keep-alive of their own.
const PROBE_AFTER: Duration = Duration::from_secs(60);

/// The real network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sockets;

fn socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?)
}

fn tune(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    Ok(sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?)
}

impl Network for Sockets {
    fn resolve(&self, host: &str, port: u16) -> Op<'static, io::Result<Vec<SocketAddr>>> {
        Op::new(resolver::resolve(host.to_owned(), port))
    }

    fn listen(&self, reactor: &Reactor, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let socket = socket(address)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            // Otherwise `[::]` and `0.0.0.0` could not both be listened on.
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        let socket = TcpListener::from(socket);
        Ok(Box::new(SocketListener { local: socket.local_addr()?, socket: Readiness::new(reactor, socket)? }))
    }

    fn connect(&self, reactor: &Reactor, address: SocketAddr, route: Route) -> Connecting {
        let reactor = reactor.clone();
        Op::new(async move {
            let socket = TcpStream::from(socket(address)?);
            tune(&socket)?;
            route.apply(socket.as_fd(), address)?;
            let socket = Readiness::new(&reactor, socket)?;
            // Repeating the call reports how the first one ended.
            let attempt = |socket: &TcpStream| match net::connect(socket, &address) {
                Err(Errno::INPROGRESS | Errno::ALREADY) => Err(io::ErrorKind::WouldBlock.into()),
                Ok(()) | Err(Errno::ISCONN) => Ok(()),
                Err(error) => Err(error.into()),
            };
            poll_fn(|cx| socket.poll_write(cx, attempt)).await?;
            Ok(Box::new(SocketStream(socket)) as Box<dyn Stream>)
        })
    }
}

struct SocketListener {
    socket: Readiness<TcpListener>,
    local: SocketAddr,
}

impl Listener for SocketListener {
    fn local_address(&self) -> SocketAddr {
        self.local
    }

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Accepted>>> {
        let (socket, peer) = ready!(self.socket.poll_read(cx, TcpListener::accept))?;
        Poll::Ready(Ok(Box::new(AcceptedSocket { local: socket.local_addr()?, socket, peer })))
    }
}

struct AcceptedSocket {
    socket: TcpStream,
    local: SocketAddr,
    peer: SocketAddr,
}

impl Accepted for AcceptedSocket {
    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.local, self.peer)
    }

    fn attach(self: Box<Self>, reactor: &Reactor) -> io::Result<Box<dyn Stream>> {
        self.socket.set_nonblocking(true)?;
        tune(&self.socket)?;
        Ok(Box::new(SocketStream(Readiness::new(reactor, self.socket)?)))
    }
}

struct SocketStream(Readiness<TcpStream>);

impl Stream for SocketStream {
    fn poll_read(&self, cx: &mut Context<'_>, bufs: &mut [IoSliceMut<'_>]) -> Poll<io::Result<usize>> {
        let room: usize = bufs.iter().map(|buf| buf.len()).sum();
        let receive = |socket: &TcpStream| match &mut *bufs {
            [only] => Ok(net::recv(socket, &mut **only, RecvFlags::empty())?.0),
            many => {
                Ok(net::recvmsg(socket, many, &mut RecvAncillaryBuffer::default(), RecvFlags::empty())?.bytes)
            }
        };
        let len = ready!(self.0.poll_read(cx, receive))?;
        if (1..room).contains(&len) {
            self.0.drained();
        }
        Poll::Ready(Ok(len))
    }

    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.0.poll_write(cx, |socket| match bufs {
            [only] => Ok(net::send(socket, only, SendFlags::NOSIGNAL)?),
            many => Ok(net::sendmsg(socket, many, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?),
        })
    }

    fn finish(&self) {
        // It fails only if the connection is gone already.
        let _ = self.0.get_ref().shutdown(Shutdown::Write);
    }

    fn abort(self: Box<Self>) {
        let _ = sockopt::set_socket_linger(self.0.get_ref(), Some(Duration::ZERO));
    }
}
