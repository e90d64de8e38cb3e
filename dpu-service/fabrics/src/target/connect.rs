//! The Connect command, which admits a host and makes a queue part of a controller.

use std::sync::Arc;

use forebay_nvme::Status;
use forebay_nvme::fabrics::{
    ANY_CONTROLLER, BadParameter, Connect, ConnectData, Connected, DISCOVERY_NQN, is_nqn,
};
use forebay_volume::{Claim, Holdings, OverCap};
use parking_lot::Mutex;
use zerocopy::FromBytes;

use super::controller::{Controller, Role};
use super::io::IoContext;
use super::protection::Protection;
use super::queue::Binding;
use super::request::{Reply, Request};
use super::sizing::{self, Allowance, OVER_CAP};
use super::subsystem::Subsystem;
use super::{Exchange, MAX_QUEUE_ENTRIES, Queue, discovery};

const UNLISTED: &str = "it is not in `hosts`";

struct Refusal {
    status: Status,
    parameter: BadParameter,
    cause: &'static str,
}

impl Refusal {
    fn new(status: Status, cause: &'static str) -> Self {
        Self { status, parameter: BadParameter::new(), cause }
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

impl From<OverCap> for Refusal {
    fn from(_: OverCap) -> Self {
        Self::new(Status::CONNECT_BUSY, OVER_CAP)
    }
}

pub(super) async fn execute<E: Exchange>(request: &mut Request<E>) {
    let data = match request.receive_parameters(size_of::<ConnectData>()).await {
        Ok(data) => ConnectData::read_from_bytes(&data).expect("its length was checked"),
        Err(status) => return request.finish(Err(status)).await,
    };
    let queue = &request.ticket.queue;
    match bind(queue, Connect::parse(&request.command), &data) {
        Ok(connected) => request.finish(Ok(Reply::result(connected.into_bits()))).await,
        Err(Refusal { status, parameter, cause }) => {
            queue.log_fault(&format_args!(
                "refused {:?} a connection to {:?}: {cause}",
                data.hostnqn, data.subnqn
            ));
            request.complete(status, Reply::result(parameter.into_bits())).await;
        }
    }
}

fn bind(queue: &Queue, connect: Connect, data: &ConnectData) -> Result<Connected, Refusal> {
    if queue.binding.get().is_some() {
        return Err(Refusal::new(Status::COMMAND_SEQUENCE_ERROR.do_not_retry(), "the queue is connected"));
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
    let (controller, _claim) = match connect.qid {
        0 => (create_controller(queue, connect, data, host_nqn)?, None),
        _ => join_controller(queue, connect, data, host_nqn).map(|(it, claim)| (it, Some(claim)))?,
    };
    let io = match &controller.role {
        Role::Io { subsystem, holds, .. } if connect.qid > 0 => {
            Some(IoContext::new(&queue.reactor, subsystem, holds))
        }
        _ => None,
    };
    let (id, Connect { qid, entries, no_flow_control, .. }) = (controller.id, connect);
    queue.binding.get_or_init(|| Binding {
        controller,
        qid,
        entries,
        flow_control: !no_flow_control,
        io,
        _claim,
    });
    queue.heard_from_host();
    Ok(Connected::new().with_cntlid(id).with_needs_authentication(!queue.gate.is_open()))
}

/// Checks that the host may use this connection, and says whether it must go on to authenticate.
fn admit(queue: &Queue, subsystem: &Subsystem, host_nqn: &str) -> Result<bool, Refusal> {
    let host = subsystem.host(host_nqn).ok_or(Refusal::host(UNLISTED))?;
    if host.credentials.is_none() {
        return Err(Refusal::new(Status::CONNECT_BUSY, "its secrets are unavailable"));
    }
    host.check_tls(queue.tls.get()).map_err(Refusal::host)?;
    Ok(host.must_authenticate())
}

fn take_place(queue: &Queue, subsystem_nqn: &str) -> Result<(), Refusal> {
    match queue.connection.take_place(subsystem_nqn) {
        true => Ok(()),
        false => {
            Err(Refusal::new(Status::CONNECT_BUSY, "its tenant has its share of the target's connections"))
        }
    }
}

/// A host that is to authenticate stays a stranger until it has.
fn welcome(queue: &Queue, authenticates: bool) {
    match authenticates {
        true => queue.gate.shut(queue.reactor.now()),
        false => queue.connection.recognise(),
    }
}

fn create_controller(
    queue: &Queue,
    connect: Connect,
    data: &ConnectData,
    host_nqn: &str,
) -> Result<Arc<Controller>, Refusal> {
    if data.cntlid.get() != ANY_CONTROLLER {
        return Err(Refusal::invalid(BadParameter::CNTLID, "controllers here are dynamic"));
    }
    let connection = &queue.connection;
    // Held to the end, so that a change of subsystems sees this controller or is seen by it.
    let mut registry = connection.shared.registry.lock();
    let mut protection = Protection { tls: queue.tls.get().cloned(), authenticates: false };
    let (role, is_listed) = match data.subnqn.as_str() {
        Some(DISCOVERY_NQN) => {
            let listings = discovery::listings(&registry, host_nqn, connection.local);
            let is_listed = !listings.is_empty();
            (Role::Discovery(Mutex::new(listings)), is_listed)
        }
        nqn => {
            let subsystem = nqn.and_then(|nqn| registry.subsystems.get(nqn)).cloned();
            let subsystem = subsystem.ok_or(Refusal::not_now(BadParameter::SUBNQN, "no such subsystem"))?;
            protection.authenticates = admit(queue, &subsystem, host_nqn)?;
            take_place(queue, &subsystem.nqn)?;
            (subsystem.role_for(host_nqn).ok_or(Refusal::host(UNLISTED))?, true)
        }
    };
    let allowance = match &role {
        Role::Io { subsystem, .. } => Allowance::claim(&registry, subsystem)
            .map_err(|cause| Refusal::new(Status::CONNECT_BUSY, cause))?,
        Role::Discovery(_) => Allowance::DISCOVERY,
    };
    let ids = registry.next_controller(data.subnqn.as_str().unwrap_or_default()).ok_or(Refusal::new(
        Status::CONNECT_BUSY,
        "no controller ID is free, or its subsystem has its share of them",
    ))?;
    let controller = Arc::new(Controller::new(
        ids,
        role,
        allowance,
        (host_nqn, data.host_id),
        connect.keep_alive_ms,
        connection,
        protection,
    ));
    registry.insert(&controller);
    sizing::make_room(&registry, &controller);
    drop(registry);
    if let Some(subsystem) = controller.subsystem() {
        subsystem.refresh();
        subsystem.add_controller(&controller);
    }
    match controller.role {
        Role::Io { .. } => welcome(queue, controller.protection.authenticates),
        Role::Discovery(_) if is_listed => connection.recognise_watcher(host_nqn),
        Role::Discovery(_) => {}
    }
    Ok(controller)
}

fn join_controller(
    queue: &Queue,
    Connect { qid, entries, .. }: Connect,
    data: &ConnectData,
    host_nqn: &str,
) -> Result<(Arc<Controller>, Claim), Refusal> {
    let connection = &queue.connection;
    let controller = connection.shared.registry.lock().controller(data.cntlid.get()).filter(|controller| {
        (controller.host_nqn.as_str(), controller.host_id) == (host_nqn, data.host_id)
            && data.subnqn.as_str() == Some(controller.subsystem_nqn())
            && Arc::ptr_eq(&controller.port, &connection.port)
    });
    let controller = controller.ok_or(Refusal::not_now(BadParameter::CNTLID, "it has no such controller"))?;
    let Some(subsystem) = controller.subsystem().filter(|_| qid <= controller.settings().io_queue_limit)
    else {
        return Err(Refusal::invalid(BadParameter::QID, "the queue's ID is out of range"));
    };
    if entries > controller.allowance.backlog.depth {
        return Err(Refusal::invalid(BadParameter::SQSIZE, "the queue is deeper than the controller allows"));
    }
    let authenticates = admit(queue, subsystem, host_nqn)?;
    if controller.protection.tls.is_some() && queue.tls.get().is_none() {
        return Err(Refusal::host("its controller has TLS, and this queue has not"));
    }
    take_place(queue, &subsystem.nqn)?;
    let claim = subsystem.tenant.ledger().claim(Holdings { queues: 1, ..Holdings::default() })?;
    let attached = controller.attach(qid, &connection.handle);
    attached.map_err(|status| Refusal::new(status, "the queue exists, or its controller is not running"))?;
    welcome(queue, authenticates);
    Ok((controller, claim))
}
