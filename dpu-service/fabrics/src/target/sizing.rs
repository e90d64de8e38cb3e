//! Keeps what a tenant's hosts may queue within what its limits drain in time, and within its caps.

use std::sync::Arc;
use std::time::Duration;

use forebay_volume::{Backlog, Claim, Holdings, MAX_TRANSFER_BYTES, Tenant};

use super::controller::Controller;
use super::registry::Registry;
use super::subsystem::Subsystem;
use super::{MAX_IO_QUEUES, MAX_NSID, MAX_QUEUE_ENTRIES, Shared};

const FULL: Backlog = Backlog {
    queues: MAX_IO_QUEUES as u32,
    depth: MAX_QUEUE_ENTRIES,
    transfer_bytes: MAX_TRANSFER_BYTES as u32,
};
/// How long the commands that pass on debt get to finish, before their controller ends.
const GRACE: Duration = Duration::from_secs(1);

pub(super) const OVER_CAP: &str = "its tenant has all the connections or queues that `caps` allows";
const OVER_LIMIT: &str = "its tenant's limits are too low for one more controller";

/// What a controller got at Connect.
pub(super) struct Allowance {
    pub backlog: Backlog,
    /// The most that it says it can have.
    pub namespaces: u32,
    _connection: Option<Claim>,
}

impl Allowance {
    pub const DISCOVERY: Self = Self { backlog: FULL, namespaces: MAX_NSID, _connection: None };

    /// Sizes a new controller, or says why there is no room for one. [`make_room`] must follow.
    pub fn claim(registry: &Registry, subsystem: &Arc<Subsystem>) -> Result<Self, &'static str> {
        let (tenant, limits) = (&subsystem.tenant, subsystem.tenant.limits());
        let connection = tenant.ledger().claim(Holdings { connections: 1, ..Holdings::default() });
        let connection = connection.map_err(|_| OVER_CAP)?;
        let others = proved_controllers(registry, subsystem);
        let (expected, present) = (expected(registry, subsystem), others.len() as u32 + 1);
        if present > expected && !bears(tenant, present) {
            return Err(OVER_LIMIT);
        }
        let count = expected.max(present);
        let share = tenant.terms().caps.queues.map_or(u64::MAX, |cap| cap / u64::from(count));
        let queues = share.min(tenant.ledger().room().queues).clamp(1, FULL.queues.into()) as u32;
        let fit = |time| Backlog { queues, ..FULL }.fitted(&limits, time);

        let (even, left) =
            (Backlog::DRAIN / count, Backlog::DRAIN.saturating_sub(drain_time(tenant, &others)));
        // One that was not expected leaves room for more of its kind.
        let mut backlog = fit(even.min(if present > expected { left / 2 } else { left }));
        if backlog.drain_time(&limits) > left {
            backlog = fit(even);
        }
        // Linux gives up ANA unless one transfer holds the longest log: a header, and a group for each namespace.
        let namespaces = ((backlog.transfer_bytes - 16) / (32 + 4)).min(MAX_NSID);
        let namespaces = if count_namespaces(tenant) <= namespaces { namespaces } else { MAX_NSID };
        Ok(Self { backlog, namespaces, _connection: Some(connection) })
    }

    /// How many commands an I/O queue of `entries` takes. Linux keeps the depth of its first connection
    /// when it reconnects, so a controller that has been made shallow must bear with more.
    pub fn slots(&self, entries: u32) -> u32 {
        if self.backlog.depth < FULL.depth && entries == self.backlog.depth { FULL.depth } else { entries }
    }
}

/// Only these count: one whose host has yet to prove itself can queue nothing, and may be anybody's.
fn proved_controllers(registry: &Registry, subsystem: &Arc<Subsystem>) -> Vec<Arc<Controller>> {
    let is_ours = |it: &Arc<Controller>| it.subsystem().is_some_and(|it| Arc::ptr_eq(it, subsystem));
    registry.live_controllers().filter(|it| is_ours(it) && !it.is_unproved()).collect()
}

/// Has the controllers reconnect that are too large beside a new one, once its host has proved itself.
pub(super) fn make_room(registry: &Registry, newcomer: &Controller) {
    let Some(subsystem) = newcomer.subsystem().filter(|_| !newcomer.is_unproved()) else { return };
    let (tenant, all) = (&subsystem.tenant, proved_controllers(registry, subsystem));
    let (expected, present) = (expected(registry, subsystem), all.len() as u32);
    if present > expected && !bears(tenant, present) {
        // Others took the room while it authenticated.
        newcomer.end();
    } else if drain_time(tenant, &all) > Backlog::DRAIN {
        let even = Backlog::DRAIN / expected.max(present);
        all.iter().filter(|it| can_shrink(tenant, it, even)).for_each(|controller| controller.end());
    }
}

/// Every listed host may connect through every listener. The first must leave room for the others.
fn expected(registry: &Registry, subsystem: &Subsystem) -> u32 {
    let cap = subsystem.tenant.terms().caps.connections.unwrap_or(u64::MAX);
    ((subsystem.host_count() * registry.ports.len()) as u64).min(cap).max(1) as u32
}

fn count_namespaces(tenant: &Tenant) -> u32 {
    tenant.exports().range(1..=MAX_NSID).count() as u32
}

/// Whether `count` controllers of the least size drain in time. The document's rules see to it for those
/// that are expected.
fn bears(tenant: &Tenant, count: u32) -> bool {
    let limits = tenant.limits();
    FULL.fitted(&limits, Duration::ZERO).drain_time(&limits) <= Backlog::DRAIN / count
}

/// A host may have taken fewer queues than it was offered.
fn backlog_of(controller: &Controller) -> Backlog {
    Backlog { queues: controller.settings().io_queue_limit.into(), ..controller.allowance.backlog }
}

fn drain_time(tenant: &Tenant, controllers: &[Arc<Controller>]) -> Duration {
    let limits = tenant.limits();
    controllers.iter().map(|controller| backlog_of(controller).drain_time(&limits)).sum()
}

/// Whether the controller takes longer than `time` to drain, and a smaller one would be quicker.
fn can_shrink(tenant: &Tenant, controller: &Controller, time: Duration) -> bool {
    let backlog = backlog_of(controller);
    backlog.fitted(&tenant.limits(), time) != backlog
}

/// Where limits have been lowered so far that a tenant's backlog no longer drains in time, lets it drain
/// on debt, and ends the controllers that are too large or too many. Their hosts reconnect, and get
/// smaller ones. So do those that have come to have more namespaces than they can describe.
pub(super) fn review(shared: &Shared) {
    let registry = shared.registry.lock();
    for subsystem in registry.subsystems.values() {
        let (tenant, mut controllers) = (subsystem.tenant.clone(), subsystem.controllers());
        let namespaces = count_namespaces(&tenant);
        controllers.iter().filter(|it| namespaces > it.allowance.namespaces).for_each(|it| it.end());
        controllers.retain(|controller| !controller.has_ended() && !controller.is_unproved());
        if drain_time(&tenant, &controllers) <= Backlog::DRAIN {
            continue;
        }
        let (expected, present) = (expected(&registry, subsystem), controllers.len() as u32);
        let count = (expected..=present).rfind(|count| bears(&tenant, *count)).unwrap_or(expected);
        let mut ending = controllers.split_off(count.min(present) as usize);
        ending.extend(controllers.into_iter().filter(|it| can_shrink(&tenant, it, Backlog::DRAIN / count)));
        if ending.is_empty() {
            continue;
        }
        tracing::warn!(tenant = tenant.name(), "its hosts must reconnect, with queues that fit its limits");
        drop(shared.reactors[0].call(move |reactor| async move {
            tenant.overdraw(reactor.now());
            reactor.sleep(GRACE).await;
            ending.iter().for_each(|controller| controller.end());
        }));
    }
}
