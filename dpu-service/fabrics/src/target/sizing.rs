//! Keeps what a tenant's hosts may queue within what its limits drain in time, and within its caps.

use std::sync::Arc;
use std::time::Duration;

use forebay_volume::{Backlog, Claim, Holdings, MAX_TRANSFER_BYTES, OverCap};

use super::controller::Controller;
use super::registry::Registry;
use super::subsystem::Subsystem;
use super::{MAX_IO_QUEUES, MAX_QUEUE_ENTRIES, Shared};

const FULL: Backlog = Backlog {
    queues: MAX_IO_QUEUES as u32,
    depth: MAX_QUEUE_ENTRIES,
    transfer_bytes: MAX_TRANSFER_BYTES as u32,
};
/// How long the commands that pass on debt get to finish, before their controller ends.
const GRACE: Duration = Duration::from_secs(1);

/// What a controller got at Connect.
pub(super) struct Allowance {
    pub backlog: Backlog,
    _connection: Option<Claim>,
}

impl Allowance {
    pub const DISCOVERY: Self = Self { backlog: FULL, _connection: None };

    pub fn claim(registry: &Registry, subsystem: &Subsystem) -> Result<Self, OverCap> {
        let tenant = &subsystem.tenant;
        let connection = tenant.ledger().claim(Holdings { connections: 1, ..Holdings::default() })?;
        let controllers = expected(registry, subsystem, live(subsystem).len() + 1);
        let share = tenant.terms().caps.queues.map_or(u64::MAX, |cap| cap / u64::from(controllers));
        let queues = share.min(tenant.ledger().room().queues).clamp(1, FULL.queues.into()) as u32;
        let backlog = Backlog { queues, ..FULL }.fitted(&tenant.limits(), controllers);
        Ok(Self { backlog, _connection: Some(connection) })
    }

    /// How many commands an I/O queue of `entries` takes. Linux keeps the depth of its first connection
    /// when it reconnects, so a controller that has been made shallow must bear with more.
    pub fn slots(&self, entries: u32) -> u32 {
        if self.backlog.depth < FULL.depth && entries == self.backlog.depth { FULL.depth } else { entries }
    }
}

fn live(subsystem: &Subsystem) -> Vec<Arc<Controller>> {
    subsystem.controllers().into_iter().filter(|controller| !controller.has_ended()).collect()
}

/// Every listed host may connect through every listener. The first must leave room for the others.
fn expected(registry: &Registry, subsystem: &Subsystem, present: usize) -> u32 {
    (subsystem.host_count() * registry.ports.len()).max(present).max(1) as u32
}

/// Where limits have been lowered so far that a tenant's backlog no longer drains in time, lets it drain
/// on debt, and ends the controllers that are too large. Their hosts reconnect, and get smaller ones.
pub(super) fn review(shared: &Shared) {
    let registry = shared.registry.lock();
    for subsystem in registry.subsystems.values() {
        let (limits, mut controllers) = (subsystem.tenant.limits(), live(subsystem));
        // A host may have taken fewer queues than it was offered.
        let backlog =
            |it: &Controller| Backlog { queues: it.settings().io_queue_limit.into(), ..it.allowance.backlog };
        if controllers.iter().map(|it| backlog(it).drain_time(&limits)).sum::<Duration>() <= Backlog::DRAIN {
            continue;
        }
        let count = expected(&registry, subsystem, controllers.len());
        controllers.retain(|it| backlog(it).fitted(&limits, count) != backlog(it));
        if controllers.is_empty() {
            continue;
        }
        let tenant = subsystem.tenant.clone();
        tracing::warn!(tenant = tenant.name(), "its hosts must reconnect, with queues that fit its limits");
        drop(shared.reactors[0].call(move |reactor| async move {
            tenant.overdraw(reactor.now());
            reactor.sleep(GRACE).await;
            controllers.iter().for_each(|controller| controller.end());
        }));
    }
}
