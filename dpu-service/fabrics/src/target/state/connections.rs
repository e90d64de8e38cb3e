//! Counts and bounds the target's connections. Shared by all reactors.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::handle::QueueHandle;
use super::port::Port;

/// For the connections of listed hosts.
// limit: connections.places
const MAX_IO_CONNECTIONS: usize = 4096;
/// For the discovery controllers of listed hosts. Anyone can claim a host's NQN to discovery, so they count
/// against no tenant, and those beyond either limit stay unidentified.
// limit: connections.watchers
const MAX_DISCOVERY: usize = 1024;
// limit: connections.watchers-per-host-and-listener
const DISCOVERY_PER_HOST_AND_PORT: usize = 4;
/// Connections that have not yet connected as a listed host. One more ends the oldest, so a flood of
/// them keeps nobody out for good.
// limit: connections.strangers
const MAX_UNIDENTIFIED: usize = 512;
const MAX_CONNECTIONS: usize = MAX_IO_CONNECTIONS + MAX_DISCOVERY + MAX_UNIDENTIFIED;

/// Whether a tenant may take one more of a resource that all share. One tenant alone can have seven eighths
/// of it, the next seven eighths of the rest, and so on.
pub(crate) fn is_within_share(held: usize, free: usize) -> bool {
    held / 7 < free
}

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, (Arc<Port>, QueueHandle)>,
    unidentified: BTreeSet<u64>,
    /// The subsystem that each connection counts against.
    subsystems: BTreeMap<u64, String>,
    /// The listener and the host of each discovery controller that counts as identified.
    discovery: BTreeMap<u64, (u16, String)>,
    last_serial: u64,
}

#[derive(Default)]
pub(crate) struct Connections {
    table: Mutex<Table>,
    /// Each connection holds a receiver.
    alive: watch::Sender<()>,
}

/// A connection's entry in the table, which it has until its last command has finished.
pub(crate) struct Connection {
    connections: Arc<Connections>,
    pub port: Arc<Port>,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub handle: QueueHandle,
    pub serial: u64,
    _alive: watch::Receiver<()>,
}

impl Connections {
    /// Enters a new connection and gives it a serial number, unless there are too many.
    pub fn enter(
        self: &Arc<Self>,
        port: &Arc<Port>,
        local: SocketAddr,
        peer: SocketAddr,
        handle: QueueHandle,
    ) -> io::Result<Connection> {
        let mut table = self.table.lock();
        if table.open.len() >= MAX_CONNECTIONS {
            let cause = format!("the target already has its limit of {MAX_CONNECTIONS} connections");
            return Err(io::Error::other(cause));
        }
        if table.unidentified.len() >= MAX_UNIDENTIFIED
            && let Some(oldest) = table.unidentified.pop_first()
        {
            table.open[&oldest].1.stop();
        }
        table.last_serial += 1;
        let serial = table.last_serial;
        table.unidentified.insert(serial);
        table.open.insert(serial, (port.clone(), handle.clone()));
        // Under the lock, so either this or `close_port` sees the other.
        if *port.closed.borrow() {
            handle.stop();
        }
        let _alive = self.alive.subscribe();
        Ok(Connection { connections: self.clone(), port: port.clone(), local, peer, handle, serial, _alive })
    }

    /// Ends a listener's task, and the connections that came through it.
    pub fn close_port(&self, port: &Arc<Port>) {
        port.closed.send_replace(true);
        for (_, handle) in self.table.lock().open.values().filter(|(via, _)| Arc::ptr_eq(via, port)) {
            handle.stop();
        }
    }

    pub fn count(&self) -> usize {
        self.table.lock().open.len()
    }

    pub async fn all_closed(&self) {
        self.alive.closed().await;
    }
}

impl Connection {
    /// Counts the connection against a subsystem, unless that has its share already.
    pub fn charge_to(&self, nqn: &str) -> bool {
        let table = &mut *self.connections.table.lock();
        // An earlier Connect on it may have been refused after this step.
        table.subsystems.remove(&self.serial);
        let held = table.subsystems.values().filter(|other| *other == nqn).count();
        let has_room = is_within_share(held, MAX_IO_CONNECTIONS - table.subsystems.len());
        if has_room {
            table.subsystems.insert(self.serial, nqn.into());
        }
        has_room
    }

    /// Records that the connection belongs to a listed host.
    pub fn identify(&self) {
        self.connections.table.lock().unidentified.remove(&self.serial);
    }

    /// The same for a discovery controller, unless its host has enough of those on this listener.
    pub fn identify_as_discovery(&self, host_nqn: &str) {
        let table = &mut *self.connections.table.lock();
        table.subsystems.remove(&self.serial);
        let origin = (self.port.id, host_nqn.to_owned());
        let alike = table.discovery.values().filter(|other| **other == origin).count();
        if alike < DISCOVERY_PER_HOST_AND_PORT && table.discovery.len() < MAX_DISCOVERY {
            table.discovery.insert(self.serial, origin);
            table.unidentified.remove(&self.serial);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut table = self.connections.table.lock();
        table.unidentified.remove(&self.serial);
        table.subsystems.remove(&self.serial);
        table.discovery.remove(&self.serial);
        table.open.remove(&self.serial);
    }
}
