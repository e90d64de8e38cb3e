//! Counts what a tenant holds of the service for as long as it is connected, against its caps. Any thread may use it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::terms::Caps;

/// Room for fifteen attachments of the largest size.
const DEFAULT_PINNED_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// Attachments and NVMe-oF controllers.
    pub connections: u64,
    /// Rings and NVMe-oF I/O queues.
    pub queues: u64,
    /// The rings and staging memory of attachments.
    pub pinned_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the tenant's cap on {what} is {cap}; it has {held}, and this takes {wanted} more")]
pub struct OverCap {
    what: &'static str,
    cap: u64,
    held: u64,
    wanted: u64,
}

#[derive(Default)]
pub struct Ledger(Mutex<(Caps, Holdings)>);

impl Ledger {
    /// A lower cap takes nothing away. It refuses claims until enough has been given up.
    pub fn set_caps(&self, caps: Caps) {
        self.0.lock().0 = caps;
    }

    pub fn held(&self) -> Holdings {
        self.0.lock().1
    }

    /// How much more could be claimed now.
    pub fn room(&self) -> Holdings {
        let (caps, held) = *self.0.lock();
        let room = |cap: Option<u64>, held| cap.map_or(u64::MAX, |cap| cap.saturating_sub(held));
        Holdings {
            connections: room(caps.connections, held.connections),
            queues: room(caps.queues, held.queues),
            pinned_bytes: room(caps.pinned_bytes.or(Some(DEFAULT_PINNED_BYTES)), held.pinned_bytes),
        }
    }

    pub fn claim(self: &Arc<Self>, wanted: Holdings) -> Result<CapPermit, OverCap> {
        let (caps, held) = &mut *self.0.lock();
        let sum = |what, cap: Option<u64>, held: u64, wanted: u64| match cap {
            Some(cap) if wanted > cap.saturating_sub(held) => Err(OverCap { what, cap, held, wanted }),
            _ => Ok(held + wanted),
        };
        let pinned_cap = caps.pinned_bytes.or(Some(DEFAULT_PINNED_BYTES));
        *held = Holdings {
            connections: sum("connections", caps.connections, held.connections, wanted.connections)?,
            queues: sum("queues", caps.queues, held.queues, wanted.queues)?,
            pinned_bytes: sum("pinned bytes", pinned_cap, held.pinned_bytes, wanted.pinned_bytes)?,
        };
        Ok(CapPermit { ledger: self.clone(), holdings: wanted })
    }
}

#[must_use = "dropping it gives up what was claimed"]
pub struct CapPermit {
    ledger: Arc<Ledger>,
    holdings: Holdings,
}

impl Drop for CapPermit {
    fn drop(&mut self) {
        let held = &mut self.ledger.0.lock().1;
        held.connections -= self.holdings.connections;
        held.queues -= self.holdings.queues;
        held.pinned_bytes -= self.holdings.pinned_bytes;
    }
}
