//! Counts and bounds the target's connections. Shared by all reactors.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;
use super::handle::QueueHandle;
use super::listener::Port;

/// For the connections of listed hosts.
// limit: connections.places
const PLACES: usize = 4096;
/// For the discovery controllers of listed hosts. Anyone can claim a host's NQN to discovery, so they count
/// against no tenant, and those beyond either limit stay strangers.
// limit: connections.watchers
const MAX_WATCHERS: usize = 1024;
// limit: connections.watchers-per-host-and-listener
const WATCHERS_PER_HOST_AND_LISTENER: usize = 4;
/// Connections that have not yet connected as a listed host. One more ends the oldest, so a flood of
/// them keeps nobody out for good.
// limit: connections.strangers
const MAX_STRANGERS: usize = 512;
const MAX_CONNECTIONS: usize = PLACES + MAX_WATCHERS + MAX_STRANGERS;

/// A tenant gets one more while it holds fewer than seven for each that is free. So one alone can have seven
/// eighths of all, the next seven eighths of the rest, and so on.
pub(super) fn is_within_share(held: usize, free: usize) -> bool {
    held / 7 < free
}

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, (Arc<Port>, QueueHandle)>,
    strangers: BTreeSet<u64>,
    /// The subsystem that each connection has a place for, and how many each of those has.
    places: BTreeMap<u64, Arc<str>>,
    held: BTreeMap<Arc<str>, usize>,
    /// The listener and the host of each discovery controller that is no stranger.
    watchers: BTreeMap<u64, (u16, String)>,
    last_serial: u64,
}

impl Table {
    fn give_up_place(&mut self, serial: u64) {
        if let Some(Entry::Occupied(mut held)) = self.places.remove(&serial).map(|nqn| self.held.entry(nqn)) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Connections {
    table: Mutex<Table>,
    emptied: Notify,
}

/// A connection's place in the table, which it has until its last command has finished.
pub(super) struct Connection {
    pub shared: Arc<Shared>,
    pub port: Arc<Port>,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub handle: QueueHandle,
    pub serial: u64,
}

impl Connections {
    /// Enters a new connection and gives it a serial number, unless there are too many.
    pub fn enter(&self, port: &Arc<Port>, handle: &QueueHandle) -> Result<u64, String> {
        let mut table = self.table.lock();
        if table.open.len() >= MAX_CONNECTIONS {
            return Err(format!("the target already has its limit of {MAX_CONNECTIONS} connections"));
        }
        if table.strangers.len() >= MAX_STRANGERS
            && let Some(oldest) = table.strangers.pop_first()
        {
            table.open[&oldest].1.stop();
        }
        table.last_serial += 1;
        let serial = table.last_serial;
        table.strangers.insert(serial);
        table.open.insert(serial, (port.clone(), handle.clone()));
        // Under the lock, so either this or `stop_those_of` sees the other.
        if port.is_closed() {
            handle.stop();
        }
        Ok(serial)
    }

    pub fn stop_those_of(&self, port: &Port) {
        let table = self.table.lock();
        table
            .open
            .values()
            .filter(|(via, _)| std::ptr::eq(&**via, port))
            .for_each(|(_, handle)| handle.stop());
    }

    pub fn count(&self) -> usize {
        self.table.lock().open.len()
    }

    pub async fn all_closed(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.count() == 0 {
                return;
            }
            emptied.await;
        }
    }
}

impl Connection {
    /// Counts the connection against a subsystem, unless that has its share already.
    pub fn take_place(&self, nqn: &str) -> bool {
        let table = &mut *self.shared.connections.table.lock();
        // An earlier Connect on it may have been refused after this step.
        table.give_up_place(self.serial);
        let has_room = is_within_share(*table.held.get(nqn).unwrap_or(&0), PLACES - table.places.len());
        if has_room {
            let nqn = Arc::<str>::from(nqn);
            *table.held.entry(nqn.clone()).or_default() += 1;
            table.places.insert(self.serial, nqn);
        }
        has_room
    }

    /// Records that the connection belongs to a listed host.
    pub fn recognise(&self) {
        self.shared.connections.table.lock().strangers.remove(&self.serial);
    }

    /// The same for a discovery controller, unless its host has enough of those on this listener.
    pub fn recognise_watcher(&self, host_nqn: &str) {
        let table = &mut *self.shared.connections.table.lock();
        table.give_up_place(self.serial);
        let watcher = (self.port.id, host_nqn.to_owned());
        let alike = table.watchers.values().filter(|other| **other == watcher).count();
        if alike < WATCHERS_PER_HOST_AND_LISTENER && table.watchers.len() < MAX_WATCHERS {
            table.watchers.insert(self.serial, watcher);
            table.strangers.remove(&self.serial);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let connections = &self.shared.connections;
        let mut table = connections.table.lock();
        table.strangers.remove(&self.serial);
        table.give_up_place(self.serial);
        table.watchers.remove(&self.serial);
        table.open.remove(&self.serial);
        if table.open.is_empty() {
            connections.emptied.notify_waiters();
        }
    }
}
