//! A network in memory, for a `Simulation`. A seed decides how much each read and write moves and how
//! long bytes take to arrive; a test decides when routes break.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use forebay_net::{Accepted, Connecting, Listener, Network, Stream};
use forebay_reactor::{Instant, Op, Reactor, Sleep};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// What each direction of a connection holds before its writer must wait.
const WINDOW_BYTES: usize = 256 << 10;
const MAX_DELAY_MICROS: u64 = 100;
/// The shortest slice of a write that [`SimNetwork::damage`] takes for data rather than headers.
const DATA_BYTES: usize = 512;

/// The way to a listening address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    #[default]
    Open,
    /// New connections are refused.
    Refusing,
    /// Nothing arrives, not even a close, until the route opens again. Then all of it does.
    BlackHole,
    /// No machine has the address: it cannot be listened on.
    Absent,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Client,
    Server,
}

/// Bytes on their way to one end.
#[derive(Default)]
struct Pipe {
    chunks: VecDeque<(Instant, VecDeque<u8>)>,
    len: usize,
    /// The writer has finished.
    finished: bool,
    /// The reader learns of that no earlier.
    finished_from: Instant,
    /// The reader has gone.
    unread: bool,
    /// The reader's end has been reset.
    reset: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Pipe {
    fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }
}

struct Connection {
    server: SocketAddr,
    /// Indexed by the [`End`] that reads.
    pipes: [Pipe; 2],
}

#[derive(Default)]
struct Backlog {
    waiting: VecDeque<u64>,
    waker: Option<Waker>,
}

struct State {
    random: SmallRng,
    names: BTreeMap<String, Vec<IpAddr>>,
    routes: BTreeMap<SocketAddr, Route>,
    listeners: BTreeMap<SocketAddr, Backlog>,
    connections: BTreeMap<u64, Connection>,
    connecting: Vec<Waker>,
    damage: Option<End>,
    serial: u64,
    short_reads: u64,
}

impl State {
    fn route(&self, address: SocketAddr) -> Route {
        self.routes.get(&address).copied().unwrap_or_default()
    }

    /// All of `len` mostly, and sometimes only a part, down to a byte.
    fn shorten(&mut self, len: usize) -> usize {
        match self.random.random_range(0..8) {
            0 => self.random.random_range(1..=len.min(40)),
            1 => self.random.random_range(1..=len),
            _ => len,
        }
    }

    fn connection(&mut self, id: u64) -> &mut Connection {
        self.connections.get_mut(&id).expect("a connection stays while one of its ends does")
    }

    fn close(&mut self, id: u64, end: End) {
        let pipes = &mut self.connection(id).pipes;
        (pipes[end as usize].unread, pipes[1 - end as usize].finished) = (true, true);
        pipes.iter_mut().for_each(Pipe::wake);
        if pipes.iter().all(|pipe| pipe.unread) {
            self.connections.remove(&id);
        }
    }
}

/// Clones are the same network.
#[derive(Clone)]
pub struct SimNetwork(Arc<Mutex<State>>);

impl SimNetwork {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            random: SmallRng::seed_from_u64(seed),
            names: BTreeMap::new(),
            routes: BTreeMap::new(),
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            connecting: Vec::new(),
            damage: None,
            serial: 0,
            short_reads: 0,
        })))
    }

    pub fn add_name(&self, name: &str, addresses: &[IpAddr]) {
        self.0.lock().names.insert(name.into(), addresses.into());
    }

    pub fn set_route(&self, server: SocketAddr, route: Route) {
        let mut state = self.0.lock();
        state.routes.insert(server, route);
        state.connecting.drain(..).for_each(Waker::wake);
        state.connections.values_mut().flat_map(|connection| &mut connection.pipes).for_each(Pipe::wake);
    }

    /// Resets the connections to `server`. In a black hole only the clients notice: what they have sent
    /// is still on its way.
    pub fn cut(&self, server: SocketAddr) {
        let mut state = self.0.lock();
        let both_ends = state.route(server) != Route::BlackHole;
        for connection in state.connections.values_mut().filter(|connection| connection.server == server) {
            connection.pipes[End::Client as usize].reset = true;
            connection.pipes[End::Server as usize].reset |= both_ends;
            connection.pipes.iter_mut().for_each(Pipe::wake);
        }
    }

    /// Opens a black hole for the bytes that are in it, but for the clients' closes only after `lag`.
    pub fn open_with_late_closes(&self, server: SocketAddr, now: Instant, lag: Duration) {
        for connection in self.0.lock().connections.values_mut().filter(|it| it.server == server) {
            let pipe = &mut connection.pipes[End::Server as usize];
            pipe.finished_from = if pipe.finished { now + lag } else { pipe.finished_from };
        }
        self.set_route(server, Route::Open);
    }

    /// Flips a bit in the next payload that travels towards a client or a server.
    pub fn damage(&self, towards: End) {
        self.0.lock().damage = Some(towards);
    }

    /// The connections of which at least one end is open.
    pub fn connections(&self) -> usize {
        self.0.lock().connections.len()
    }

    /// How many reads have been cut short, with bytes left over and room for them.
    pub fn short_reads(&self) -> u64 {
        self.0.lock().short_reads
    }

    fn poll_connect(&self, cx: &mut Context<'_>, server: SocketAddr) -> Poll<io::Result<Socket>> {
        let state = &mut *self.0.lock();
        let route = state.route(server);
        if route == Route::BlackHole {
            state.connecting.push(cx.waker().clone());
            return Poll::Pending;
        }
        let serves = |bound: &SocketAddr| {
            *bound == server
                || (bound.ip().is_unspecified()
                    && (bound.port(), bound.is_ipv4()) == (server.port(), server.is_ipv4()))
        };
        let listener = state.listeners.iter_mut().find(|(bound, _)| route == Route::Open && serves(bound));
        let (_, backlog) = listener.ok_or(ErrorKind::ConnectionRefused)?;
        state.serial += 1;
        state.connections.insert(state.serial, Connection { server, pipes: Default::default() });
        backlog.waiting.push_back(state.serial);
        backlog.waker.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(Socket { network: self.clone(), id: state.serial, end: End::Client, server }))
    }
}

impl Network for SimNetwork {
    fn resolve(&self, host: &str, port: u16) -> Op<'static, io::Result<Vec<SocketAddr>>> {
        let ips = host.parse().ok().map(|ip| vec![ip]).or_else(|| self.0.lock().names.get(host).cloned());
        let addresses = ips.map(|ips| ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect());
        Op::ready(addresses.ok_or_else(|| io::Error::other(format!("cannot resolve {host:?}"))))
    }

    fn listen(&self, _: &Reactor, mut address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let mut state = self.0.lock();
        if address.port() == 0 {
            state.serial += 1;
            address.set_port(32_768 | state.serial as u16);
        }
        if state.route(address) == Route::Absent {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        if state.listeners.contains_key(&address) {
            return Err(ErrorKind::AddrInUse.into());
        }
        state.listeners.insert(address, Backlog::default());
        Ok(Box::new(SimListener { network: self.clone(), address }))
    }

    fn connect(&self, reactor: &Reactor, address: SocketAddr, _: forebay_net::Route) -> Connecting {
        let network = self.clone();
        let reactor = reactor.clone();
        Op::new(
            async move { Box::new(poll_fn(|cx| network.poll_connect(cx, address)).await?).attach(&reactor) },
        )
    }
}

struct SimListener {
    network: SimNetwork,
    address: SocketAddr,
}

impl Listener for SimListener {
    fn local_address(&self) -> SocketAddr {
        self.address
    }

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Accepted>>> {
        let mut state = self.network.0.lock();
        let backlog = state.listeners.get_mut(&self.address).expect("the listener is alive");
        let Some(id) = backlog.waiting.pop_front() else {
            backlog.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let server = state.connection(id).server;
        Poll::Ready(Ok(Box::new(Socket { network: self.network.clone(), id, end: End::Server, server })))
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        let mut state = self.network.0.lock();
        for id in state.listeners.remove(&self.address).into_iter().flat_map(|backlog| backlog.waiting) {
            state.close(id, End::Server);
        }
    }
}

struct Socket {
    network: SimNetwork,
    id: u64,
    end: End,
    server: SocketAddr,
}

impl Accepted for Socket {
    fn addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.server, SocketAddr::new(Ipv4Addr::LOCALHOST.into(), self.id as u16))
    }

    fn attach(self: Box<Self>, reactor: &Reactor) -> io::Result<Box<dyn Stream>> {
        let arrival = RefCell::new(reactor.sleep_until(Instant::NEVER));
        Ok(Box::new(SimStream { socket: *self, reactor: reactor.clone(), arrival }))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.0.lock().close(self.id, self.end);
    }
}

struct SimStream {
    socket: Socket,
    reactor: Reactor,
    arrival: RefCell<Sleep>,
}

impl Stream for SimStream {
    fn poll_read(&self, cx: &mut Context<'_>, bufs: &mut [IoSliceMut<'_>]) -> Poll<io::Result<usize>> {
        let Socket { ref network, id, end, server } = self.socket;
        let mut state = network.0.lock();
        let room = bufs.iter().map(|buf| buf.len()).sum();
        let is_holed = state.route(server) == Route::BlackHole;
        let limit = state.shorten(room);
        let pipe = &mut state.connection(id).pipes[end as usize];
        if pipe.reset {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        pipe.reader = Some(cx.waker().clone());
        match pipe.chunks.front() {
            _ if is_holed => return Poll::Pending,
            None if !pipe.finished => return Poll::Pending,
            None => {
                let mut arrival = self.arrival.borrow_mut();
                arrival.reset(pipe.finished_from);
                return Pin::new(&mut *arrival).poll(cx).map(|()| Ok(0));
            }
            Some((due, _)) => {
                let mut arrival = self.arrival.borrow_mut();
                arrival.reset(*due);
                ready!(Pin::new(&mut *arrival).poll(cx));
            }
        }
        let mut done = 0;
        for buf in bufs {
            let len = buf.len().min(limit - done);
            let mut rest = &mut buf[..len];
            while let Some((_, chunk)) =
                pipe.chunks.front_mut().filter(|(due, _)| !rest.is_empty() && *due <= self.reactor.now())
            {
                let len = io::Read::read(chunk, rest)?;
                (rest, done) = (&mut rest[len..], done + len);
                pipe.chunks.pop_front_if(|(_, chunk)| chunk.is_empty());
            }
        }
        pipe.len -= done;
        pipe.writer.take().into_iter().for_each(Waker::wake);
        state.short_reads += u64::from(done == limit && limit < room && pipe.len > 0);
        Poll::Ready(Ok(done))
    }

    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let Socket { ref network, id, end, server } = self.socket;
        let state = &mut *network.0.lock();
        let is_holed = state.route(server) == Route::BlackHole;
        let limit = state.shorten(bufs.iter().map(|buf| buf.len()).sum());
        let due = self.reactor.now() + Duration::from_micros(state.random.random_range(0..=MAX_DELAY_MICROS));
        let pipes = &mut state.connections.get_mut(&id).expect("our end is open").pipes;
        if pipes[end as usize].reset {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        let pipe = &mut pipes[1 - end as usize];
        if pipe.len == WINDOW_BYTES {
            pipe.writer = Some(cx.waker().clone());
            return if pipe.unread && !is_holed {
                Poll::Ready(Err(ErrorKind::BrokenPipe.into()))
            } else {
                Poll::Pending
            };
        }
        let limit = limit.min(WINDOW_BYTES - pipe.len);
        let mut chunk = Vec::new();
        for buf in bufs {
            let taken = &buf[..buf.len().min(limit - chunk.len())];
            chunk.extend_from_slice(taken);
            if taken.len() >= DATA_BYTES && state.damage.take_if(|towards| *towards != end).is_some() {
                *chunk.last_mut().expect("it has just grown") ^= 1;
            }
        }
        pipe.len += limit;
        pipe.chunks.push_back((due, chunk.into()));
        pipe.reader.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(limit))
    }

    fn finish(&self) {
        let mut state = self.socket.network.0.lock();
        let pipe = &mut state.connection(self.socket.id).pipes[1 - self.socket.end as usize];
        pipe.finished = true;
        pipe.wake();
    }

    /// The worst case: everything written has left already.
    fn abort(self: Box<Self>) {}
}
