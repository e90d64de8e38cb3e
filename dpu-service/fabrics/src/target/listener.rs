//! Listeners: binding, trying again, and handing connections to the reactors in turn. Their tasks run
//! on the first reactor.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use forebay_nvme::log::AnaState;
use forebay_reactor::Reactor;
use futures_util::future::{join_all, select_all};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::connections::Connection;
use super::events::Event;
use super::handle::QueueHandle;
use super::{ListenerConfig, ListenerReport, Queue, Shared};
use crate::Endpoint;
use crate::transport::{Incoming, Listener};

const BIND_RETRY: Duration = Duration::from_secs(1);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed accept, which mostly means that the process is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// A listener as controllers and the discovery log see it.
pub(super) struct Port {
    pub id: u16,
    pub endpoint: Endpoint,
    ana_state: AtomicU8,
    bound: Mutex<Result<Vec<SocketAddr>, Arc<io::Error>>>,
    /// The listener's task holds the only receiver.
    closed: watch::Sender<bool>,
}

impl Port {
    pub fn ana_state(&self) -> AnaState {
        // Relaxed: a command that races with a change may see either state.
        AnaState(self.ana_state.load(Ordering::Relaxed))
    }

    /// Says whether that is a change.
    fn set_ana_state(&self, state: AnaState) -> bool {
        self.ana_state.swap(state.0, Ordering::Relaxed) != state.0
    }

    pub fn report(&self) -> ListenerReport {
        ListenerReport { endpoint: self.endpoint.clone(), bound: self.bound.lock().clone() }
    }

    pub fn is_closed(&self) -> bool {
        *self.closed.borrow()
    }

    pub fn close(&self, shared: &Shared) {
        self.closed.send_replace(true);
        shared.connections.stop_those_of(self);
    }
}

pub(super) async fn replace(shared: &Arc<Shared>, configs: Vec<ListenerConfig>) {
    let mut added = Vec::new();
    let removed = {
        let mut registry = shared.registry.lock();
        let mut previous = std::mem::take(&mut registry.ports);
        for ListenerConfig { endpoint, ana_state } in configs {
            let kept =
                previous.iter().position(|port| port.endpoint == endpoint).map(|at| previous.remove(at));
            let port = kept.unwrap_or_else(|| {
                let is_free = |id: &u16| previous.iter().chain(&registry.ports).all(|port| port.id != *id);
                let port = Arc::new(Port {
                    id: (1..u16::MAX).find(is_free).unwrap_or(0),
                    endpoint,
                    ana_state: AtomicU8::new(0),
                    bound: Mutex::new(Err(io::Error::other("starting").into())),
                    closed: watch::Sender::new(false),
                });
                added.push(port.clone());
                port
            });
            if port.set_ana_state(ana_state) {
                let affected =
                    registry.live_controllers().filter(|controller| Arc::ptr_eq(&controller.port, &port));
                affected.for_each(|controller| controller.events.raise(Event::Ana));
            }
            registry.ports.push(port);
        }
        registry.discovery_changed();
        previous
    };
    removed.iter().for_each(|port| port.close(shared));
    // One reactor runs all listeners in order, so a new one finds free the address that an old one had.
    let first_attempts: Vec<_> = added.into_iter().map(|port| start(shared, port)).collect();
    for port in removed {
        port.closed.closed().await;
    }
    join_all(first_attempts).await;
}

/// Starts a listener's task. The result resolves once it has tried to bind.
fn start(shared: &Arc<Shared>, port: Arc<Port>) -> oneshot::Receiver<()> {
    let (tried, first_attempt) = oneshot::channel();
    let (owned, mut closed) = (shared.clone(), port.closed.subscribe());
    drop(shared.reactors[0].call(move |reactor| async move {
        reactor.yield_now().await;
        tokio::select! {
            biased;
            _ = closed.wait_for(|closed| *closed) => {}
            () = listen(&reactor, &owned, &port, tried) => {}
        }
    }));
    first_attempt
}

async fn listen(reactor: &Reactor, shared: &Arc<Shared>, port: &Arc<Port>, tried: oneshot::Sender<()>) {
    let mut tried = Some(tried);
    loop {
        let (error, was_bound) = match bind(reactor, shared, &port.endpoint).await {
            Ok(listeners) => {
                *port.bound.lock() = Ok(listeners.iter().map(Listener::local_address).collect());
                shared.registry.lock().discovery_changed();
                tried = None;
                let accepting =
                    listeners.iter().map(|listener| Box::pin(accept(reactor, shared, port, listener)));
                (select_all(accepting).await.0, true)
            }
            Err(error) => (error, false),
        };
        let error = Arc::new(error);
        *port.bound.lock() = Err(error.clone());
        if was_bound {
            shared.registry.lock().discovery_changed();
        }
        if tried.take().is_some() || was_bound {
            tracing::warn!("cannot listen on {} yet: {error}", port.endpoint);
        }
        reactor.sleep(BIND_RETRY).await;
    }
}

/// Listens on each of the endpoint's addresses that this machine has, all on one port.
async fn bind(reactor: &Reactor, shared: &Shared, endpoint: &Endpoint) -> io::Result<Vec<Listener>> {
    let addresses =
        reactor.timeout(RESOLVE_TIMEOUT, shared.network.resolve(&endpoint.host, endpoint.port)).await;
    let (mut listeners, mut failure) = (Vec::<Listener>::new(), None);
    for mut address in addresses.map_err(|_| io::Error::other("the name server does not answer"))?? {
        address.set_port(listeners.first().map_or(endpoint.port, |first| first.local_address().port()));
        match Listener::bind(reactor, &*shared.network, endpoint.transport, address) {
            Ok(listener) => listeners.push(listener),
            Err(error) => failure = Some(error),
        }
    }
    failure.filter(|_| listeners.is_empty()).map_or(Ok(listeners), Err)
}

/// Returns only if the listener has lost its device.
async fn accept(reactor: &Reactor, shared: &Arc<Shared>, port: &Arc<Port>, listener: &Listener) -> io::Error {
    loop {
        let refusal = match listener.accept().await {
            Ok(accepted) => hand_over(shared, port, accepted).err(),
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return error,
            Err(error) => {
                reactor.sleep(ACCEPT_RETRY).await;
                Some(error.to_string())
            }
        };
        if let Some(cause) = refusal.filter(|_| shared.peer_log.allows(reactor.now())) {
            tracing::warn!("cannot take a connection on {}: {cause}", port.endpoint);
        }
        reactor.yield_now().await;
    }
}

fn hand_over(shared: &Arc<Shared>, port: &Arc<Port>, accepted: Incoming) -> Result<(), String> {
    let (handle, orders) = QueueHandle::new();
    let (local, peer) = accepted.addresses()?;
    let serial = shared.connections.enter(port, &handle).inspect_err(|_| accepted.refuse())?;
    let connection = Connection { shared: shared.clone(), port: port.clone(), local, peer, handle, serial };
    let reactor = &shared.reactors[serial as usize % shared.reactors.len()];
    drop(reactor.call(move |reactor| async move {
        accepted.serve(&reactor, Queue::new(&reactor, connection, orders)).await;
    }));
    Ok(())
}
