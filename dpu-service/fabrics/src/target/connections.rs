//! Counts and bounds the target's connections. Shared by all reactors.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Shared;
use super::listener::Port;
use super::queue::QueueHandle;

const MAX_CONNECTIONS: usize = 4096;
/// Connections that have not yet connected as a listed host. One more ends the oldest, so a flood of
/// them keeps nobody out for good.
const MAX_STRANGERS: usize = 512;

#[derive(Default)]
struct Table {
    open: BTreeMap<u64, (Arc<Port>, QueueHandle)>,
    strangers: BTreeSet<u64>,
    last_serial: u64,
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
    /// Records that the connection belongs to a listed host.
    pub fn recognise(&self) {
        self.shared.connections.table.lock().strangers.remove(&self.serial);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let connections = &self.shared.connections;
        let mut table = connections.table.lock();
        table.strangers.remove(&self.serial);
        table.open.remove(&self.serial);
        if table.open.is_empty() {
            connections.emptied.notify_waiters();
        }
    }
}
