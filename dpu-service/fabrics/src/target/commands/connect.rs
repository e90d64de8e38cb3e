//! The Connect command, which admits a host and makes a queue part of a controller.

use std::sync::Arc;

use forebay_nvme::Status;
use forebay_nvme::fabrics::{
    ANY_CONTROLLER, BadParameter, Connect, ConnectData, Connected, DISCOVERY_NQN, is_nqn,
};
use forebay_volume::{CapPermit, Holdings, HostId};
use parking_lot::Mutex;
use zerocopy::FromBytes;

use super::OUT_OF_SEQUENCE;
use crate::target::queue::{IoContext, Membership, Queue, Reply, Request};
use crate::target::state::{Controller, ControllerLimits, Kind, OVER_CAP, Protection, Subsystem, sizing};
use crate::transport::{Exchange, MAX_QUEUE_ENTRIES};

const UNLISTED: &str = "it is not in `hosts`";

/// A queue's controller, that one's subsystem, and what an I/O queue takes of its tenant's cap.
type Joined = (Arc<Controller>, Option<Arc<Subsystem>>, Option<CapPermit>);

struct Refusal {
    status: Status,
    parameter: BadParameter,
    cause: &'static str,
}

impl Refusal {
    fn new(status: Status, cause: &'static str) -> Self {
        Self { status, parameter: BadParameter::new(), cause }
    }

    fn busy(cause: &'static str) -> Self {
        Self::new(Status::CONNECT_BUSY, cause)
    }

    fn host(cause: &'static str) -> Self {
        Self::new(Status::CONNECT_INVALID_HOST.do_not_retry(), cause)
    }

    fn invalid(parameter: BadParameter, cause: &'static str) -> Self {
        Self { status: Status::CONNECT_INVALID_PARAMETERS.do_not_retry(), parameter, cause }
    }

    /// For what may be right a moment later: Linux gives up its device for good on Do Not Retry.
    fn not_now(parameter: BadParameter, cause: &'static str) -> Self {
        Self { status: Status::CONNECT_INVALID_PARAMETERS, parameter, cause }
    }
}

pub(super) async fn execute<E: Exchange>(request: &mut Request<E>) {
    let data = match request.receive_parameters(size_of::<ConnectData>()).await {
        Ok(data) => ConnectData::read_from_bytes(&data).expect("its length was checked"),
        Err(status) => return request.finish(Err(status)).await,
    };
    let queue = &request.handle.queue;
    match bind(queue, Connect::parse(&request.command), &data) {
        Ok(connected) => request.finish(Ok(Reply::result(connected.into_bits()))).await,
        Err(Refusal { status, parameter, cause }) => {
            let ConnectData { hostnqn, subnqn, .. } = &data;
            queue.warn(&format_args!("refused {hostnqn:?} a connection to {subnqn:?}: {cause}"));
            request.complete(status, Reply::result(parameter.into_bits())).await;
        }
    }
}

fn bind(queue: &Queue, connect: Connect, data: &ConnectData) -> Result<Connected, Refusal> {
    if queue.member.get().is_some() {
        return Err(Refusal::new(OUT_OF_SEQUENCE, "the queue is connected"));
    }
    if connect.format != 0 {
        return Err(Refusal::new(Status::CONNECT_INCOMPATIBLE_FORMAT.do_not_retry(), "unknown format"));
    }
    if !(2..=MAX_QUEUE_ENTRIES).contains(&connect.entries) {
        return Err(Refusal::invalid(BadParameter::SQSIZE, "the queue's size is out of range"));
    }
    let host_nqn = data.hostnqn.as_str().filter(|nqn| is_nqn(nqn));
    let host_nqn = host_nqn.ok_or(Refusal::invalid(BadParameter::HOSTNQN, "malformed host NQN"))?;
    if queue.tls.get().is_some_and(|tls| !tls.names(host_nqn, data.subnqn.as_str())) {
        return Err(Refusal::host("its TLS key is for another host or subsystem"));
    }
    let Connect { qid, entries, no_flow_control, .. } = connect;
    let (controller, subsystem, _permit) = match qid {
        0 => create_controller(queue, connect, data, host_nqn)?,
        _ => join_controller(queue, connect, data, host_nqn)?,
    };
    let io = match (&controller.kind, &subsystem) {
        (Kind::Io { barrier, .. }, Some(subsystem)) if qid > 0 => {
            let tenant = subsystem.tenant.host_io(&queue.reactor);
            let checked = Default::default();
            let calls = Default::default();
            Some(IoContext { subsystem: subsystem.clone(), barrier: barrier.clone(), tenant, checked, calls })
        }
        _ => None,
    };
    let id = controller.id;
    let flow_control = !no_flow_control;
    let member = Membership { controller, subsystem, qid, entries, flow_control, io, _permit };
    queue.member.get_or_init(|| member);
    queue.heard_from_host();
    Ok(Connected::new().with_cntlid(id).with_needs_authentication(!queue.auth.is_done()))
}

/// Checks that the host may use this connection, and says whether it must go on to authenticate.
fn check_host(queue: &Queue, subsystem: &Subsystem, host_nqn: &str) -> Result<bool, Refusal> {
    let host = subsystem.host(host_nqn).ok_or(Refusal::host(UNLISTED))?;
    if host.credentials.is_none() {
        return Err(Refusal::busy("its secrets are unavailable"));
    }
    host.check_tls(queue.tls.get()).map_err(Refusal::host)?;
    Ok(host.must_authenticate())
}

fn charge_to(queue: &Queue, subsystem_nqn: &str) -> Result<(), Refusal> {
    let has_room = queue.connection.charge_to(subsystem_nqn);
    has_room.then_some(()).ok_or(Refusal::busy("its tenant has its share of the target's connections"))
}

/// A host that is to authenticate stays unidentified until it has.
fn note_host(queue: &Queue, authenticates: bool) {
    match authenticates {
        true => queue.auth.require(queue.reactor.now()),
        false => queue.connection.identify(),
    }
}

fn create_controller(
    queue: &Queue,
    connect: Connect,
    data: &ConnectData,
    host_nqn: &str,
) -> Result<Joined, Refusal> {
    if data.cntlid.get() != ANY_CONTROLLER {
        return Err(Refusal::invalid(BadParameter::CNTLID, "controllers here are dynamic"));
    }
    let connection = &queue.connection;
    // Held to the end, so that a change of subsystems sees this controller or is seen by it.
    let mut registry = queue.shared.registry.lock();
    let mut protection = Protection { tls: queue.tls.get().cloned(), authenticates: false };
    let mut is_listed = true;
    let (kind, limits, subsystem) = match data.subnqn.as_str() {
        Some(DISCOVERY_NQN) => {
            let listings = registry.listings(host_nqn, connection.local);
            is_listed = !listings.is_empty();
            (Kind::Discovery(Mutex::new(listings)), ControllerLimits::DISCOVERY, None)
        }
        nqn => {
            let subsystem = nqn.and_then(|nqn| registry.subsystems.get(nqn)).cloned();
            let subsystem = subsystem.ok_or(Refusal::not_now(BadParameter::SUBNQN, "no such subsystem"))?;
            protection.authenticates = check_host(queue, &subsystem, host_nqn)?;
            charge_to(queue, &subsystem.nqn)?;
            let kind = subsystem.kind_for(host_nqn).ok_or(Refusal::host(UNLISTED))?;
            (kind, sizing::limits_for(&registry, &subsystem).map_err(Refusal::busy)?, Some(subsystem))
        }
    };
    let ids = registry.next_controller(data.subnqn.as_str().unwrap_or_default());
    let ids = ids.ok_or(Refusal::busy("no controller ID is free, or its subsystem has its share of them"))?;
    let host = (host_nqn, HostId::from_bytes(data.host_id));
    let controller = Controller::new(ids, kind, limits, host, connect.keep_alive_ms, connection, protection);
    let controller = Arc::new(controller);
    registry.insert(&controller, subsystem.as_ref());
    if let Some(subsystem) = &subsystem {
        sizing::make_room(&registry, subsystem, &controller);
        drop(registry);
        subsystem.refresh();
        subsystem.add_controller(&controller);
        note_host(queue, controller.protection.authenticates);
    } else if is_listed {
        connection.identify_as_discovery(host_nqn);
    }
    Ok((controller, subsystem, None))
}

fn join_controller(
    queue: &Queue,
    Connect { qid, entries, .. }: Connect,
    data: &ConnectData,
    host_nqn: &str,
) -> Result<Joined, Refusal> {
    let connection = &queue.connection;
    let found = queue.shared.registry.lock().controller(data.cntlid.get()).filter(|(controller, _)| {
        (controller.host_nqn.as_str(), controller.host_id) == (host_nqn, HostId::from_bytes(data.host_id))
            && data.subnqn.as_str() == Some(controller.subsystem_nqn())
            && Arc::ptr_eq(&controller.port, &connection.port)
    });
    let unknown = Refusal::not_now(BadParameter::CNTLID, "it has no such controller");
    let (controller, subsystem) = found.ok_or(unknown)?;
    let subsystem = match subsystem {
        Some(subsystem) if qid <= controller.settings().io_queue_limit => subsystem,
        _ => return Err(Refusal::invalid(BadParameter::QID, "the queue's ID is out of range")),
    };
    if entries > controller.limits.backlog.depth {
        return Err(Refusal::invalid(BadParameter::SQSIZE, "the queue is deeper than the controller allows"));
    }
    let authenticates = check_host(queue, &subsystem, host_nqn)?;
    if controller.protection.tls.is_some() && queue.tls.get().is_none() {
        return Err(Refusal::host("its controller has TLS, and this queue has not"));
    }
    charge_to(queue, &subsystem.nqn)?;
    let permit = subsystem.tenant.ledger().claim(Holdings { queues: 1, ..Holdings::default() });
    let permit = permit.map_err(|_| Refusal::busy(OVER_CAP))?;
    let attached = controller.attach(qid, &connection.handle);
    attached.map_err(|status| Refusal::new(status, "the queue exists, or its controller is not running"))?;
    note_host(queue, authenticates);
    Ok((controller, Some(subsystem), Some(permit)))
}
