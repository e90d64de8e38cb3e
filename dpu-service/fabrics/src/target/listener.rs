//! Listeners: binding, trying again, and handing connections to the reactors in turn. Their tasks run
//! on the first reactor.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use forebay_net::address::Endpoint;
use forebay_nvme::admin::AsyncEvent;
use forebay_reactor::Reactor;
use futures_util::future::{join_all, select_all};
use tokio::sync::oneshot;

use super::config::ListenerConfig;
use super::queue::Queue;
use super::state::{Port, QueueHandle, Shared};
use crate::transport::{self, Incoming, Listener};

const BIND_RETRY: Duration = Duration::from_secs(1);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed accept, which mostly means that the process is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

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
                let port = Arc::new(Port::new((1..u16::MAX).find(is_free).unwrap_or(0), endpoint));
                added.push(port.clone());
                port
            });
            if port.set_ana_state(ana_state) {
                let affected =
                    registry.live_controllers().filter(|controller| Arc::ptr_eq(&controller.port, &port));
                affected.for_each(|controller| controller.events.raise(AsyncEvent::ANA_CHANGED));
            }
            registry.ports.push(port);
        }
        registry.discovery_changed();
        previous
    };
    removed.iter().for_each(|port| shared.connections.close_port(port));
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
    let owned = shared.clone();
    let mut closed = port.closed.subscribe();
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
    let mut listeners = Vec::<Listener>::new();
    let mut failure = None;
    for mut address in transport::resolve(reactor, &*shared.network, endpoint, RESOLVE_TIMEOUT).await? {
        address.set_port(listeners.first().map_or(endpoint.port, |first| first.local_address().port()));
        match Listener::bind(reactor, &*shared.network, endpoint.transport, address) {
            Ok(listener) => listeners.push(listener),
            Err(error) => failure = Some(error),
        }
    }
    match failure {
        Some(error) if listeners.is_empty() => Err(error),
        _ => Ok(listeners),
    }
}

/// Returns only if the listener has lost its device.
async fn accept(reactor: &Reactor, shared: &Arc<Shared>, port: &Arc<Port>, listener: &Listener) -> io::Error {
    loop {
        let refusal = match listener.accept().await {
            Ok(accepted) => hand_over(shared, port, accepted).err(),
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return error,
            Err(error) => {
                reactor.sleep(ACCEPT_RETRY).await;
                Some(error)
            }
        };
        if let Some(cause) = refusal
            && shared.peer_log.allows(reactor.now())
        {
            tracing::warn!("cannot take a connection on {}: {cause}", port.endpoint);
        }
        reactor.yield_now().await;
    }
}

fn hand_over(shared: &Arc<Shared>, port: &Arc<Port>, accepted: Incoming) -> io::Result<()> {
    let (handle, messages) = QueueHandle::new();
    let (local, peer) = accepted.addresses()?;
    let connection =
        shared.connections.enter(port, local, peer, handle).inspect_err(|_| accepted.refuse())?;
    let reactor = &shared.reactors[connection.serial as usize % shared.reactors.len()];
    let shared = shared.clone();
    drop(reactor.call(move |reactor| async move {
        accepted.serve(&reactor, Queue::new(&reactor, shared, connection, messages)).await;
    }));
    Ok(())
}
