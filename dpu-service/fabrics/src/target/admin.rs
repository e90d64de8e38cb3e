//! Fabrics and admin commands: their dispatch, the properties, and those that act on other queues. Runs
//! on the admin queue's reactor.

use std::rc::Rc;
use std::sync::Arc;

use forebay_nvme::admin::{Abort, Fence, GetLog, Identify};
use forebay_nvme::fabrics::{Capabilities, Configuration, ControllerStatus, FabricsKind, Property};
use forebay_nvme::{Opcode, Status, Transfer};
use forebay_reactor::Op;
use forebay_volume::MAX_TRANSFER_BYTES;

use super::controller::Controller;
use super::request::{Reply, Request};
use super::{Exchange, Queue, authentication, connect, features, identify, logs};

/// NVMe 2.0.
pub(super) const VERSION: u32 = 0x0002_0000;
pub(super) const INVALID_FIELD: Status = Status::INVALID_FIELD.do_not_retry();
const OUT_OF_SEQUENCE: Status = Status::COMMAND_SEQUENCE_ERROR.do_not_retry();
/// What a host should allow for a reset, which waits for the writes at the devices.
const READY_TIMEOUT_500MS: u8 = 60;

pub(super) async fn execute<E: Exchange>(mut request: Request<E>) {
    if request.command.fabrics_kind() == Some(FabricsKind::CONNECT) {
        return connect::execute(&mut request).await;
    }
    let queue = request.ticket.queue.clone();
    if let (Some(FabricsKind::AUTHENTICATION_SEND | FabricsKind::AUTHENTICATION_RECEIVE), Some(binding)) =
        (request.command.fabrics_kind(), queue.binding.get())
    {
        return Op::new(authentication::execute(&mut request, &queue, binding)).await;
    }
    let _turn = match request.command.transfer() {
        Transfer::ToHost => Some(queue.reply_turn.lock().await),
        _ => None,
    };
    let outcome = match queue.binding.get() {
        Some(_) if !queue.gate.is_open() => Err(Status::AUTHENTICATION_REQUIRED.do_not_retry()),
        Some(binding) if binding.qid == 0 => dispatch(&mut request, &queue, &binding.controller).await,
        Some(_) => Err(Status::INVALID_OPCODE.do_not_retry()),
        None => Err(OUT_OF_SEQUENCE),
    };
    request.finish(outcome).await;
}

async fn dispatch<E: Exchange>(
    request: &mut Request<E>,
    queue: &Rc<Queue>,
    controller: &Arc<Controller>,
) -> Result<Reply, Status> {
    let command = request.command;
    if controller.settings().keep_alive_ms == 0 {
        queue.heard_from_host();
    }
    match command.fabrics_kind() {
        Some(FabricsKind::PROPERTY_GET) => return get_property(controller, Property::parse(&command).0),
        Some(FabricsKind::PROPERTY_SET) => return set_property(queue, controller, Property::parse(&command)),
        Some(_) => return Err(Status::INVALID_OPCODE.do_not_retry()),
        None if command.is_fused() => return Err(INVALID_FIELD),
        None if command.opcode != Opcode::KEEP_ALIVE && !controller.settings().status.ready() => {
            return Err(OUT_OF_SEQUENCE);
        }
        None => {}
    }
    // Those that keep the association alive or get it out of trouble never wait for the quota.
    if let (
        Some(subsystem),
        Opcode::IDENTIFY | Opcode::GET_LOG_PAGE | Opcode::GET_FEATURES | Opcode::SET_FEATURES,
    ) = (controller.subsystem(), command.opcode)
    {
        let admitted = async {
            subsystem.tenant.host_io(&queue.reactor).admit_admin().await;
            Ok(())
        };
        request.ticket.interruptible(true, admitted).await?;
    }
    let shared = &queue.connection.shared;
    match command.opcode {
        Opcode::KEEP_ALIVE => {
            queue.heard_from_host();
            Ok(Reply::default())
        }
        Opcode::IDENTIFY => {
            request.expect_data(Identify::DATA_BYTES)?;
            identify::execute(&request.ticket, controller, &command).await
        }
        Opcode::GET_LOG_PAGE => {
            let get = GetLog::parse(&command);
            if get.len_bytes > MAX_TRANSFER_BYTES as u64 || !get.offset.is_multiple_of(4) {
                return Err(INVALID_FIELD);
            }
            request.expect_data(get.len_bytes as usize)?;
            logs::execute(shared, controller, get, command.nsid.get())
        }
        Opcode::GET_FEATURES => features::get(controller, request),
        Opcode::SET_FEATURES => features::set(queue, controller, &command).await,
        Opcode::ASYNC_EVENT_REQUEST => {
            let event = request.ticket.interruptible(true, controller.events.next()).await?;
            event.map(|event| Reply::result(event.into_bits())).ok_or(Status::QUEUE_DELETED)
        }
        Opcode::ABORT if controller.subsystem().is_some() => {
            let abort = Abort::from_bits(command.cdw10.get());
            let aborted = match controller.io_queue(abort.sq_id()) {
                Some(other) => other.abort(abort.cid()).await,
                None => abort.sq_id() == 0 && queue.abort(abort.cid()),
            };
            Ok(Reply::result(!aborted))
        }
        Opcode::FENCE if controller.subsystem().is_some() => {
            request.ticket.interruptible(true, fence(queue, controller, Fence::parse(&command))).await
        }
        _ => Err(Status::INVALID_OPCODE.do_not_retry()),
    }
}

async fn fence(queue: &Queue, caller: &Controller, fence: Fence) -> Result<Reply, Status> {
    let shared = &queue.connection.shared;
    if fence.target_token != shared.options.token || fence.controller_token == caller.token {
        return Err(INVALID_FIELD);
    }
    let old = shared.registry.lock().controllers().find(|old| {
        old.token == fence.controller_token
            && (&old.host_nqn, old.host_id) == (&caller.host_nqn, caller.host_id)
    });
    // A controller that is not there has drained.
    if let Some(old) = old {
        // What the caller has proved holds for its own subsystem alone.
        let is_protected = old.protection.tls.is_some() || old.protection.authenticates;
        if is_protected && old.subsystem_nqn() != caller.subsystem_nqn() {
            return Err(INVALID_FIELD);
        }
        old.end();
        old.drained().await;
    }
    Ok(Reply::default())
}

fn get_property(controller: &Controller, property: Property) -> Result<Reply, Status> {
    Ok(match property {
        Property::CAPABILITIES => {
            let capabilities = Capabilities::new()
                .with_mqes(controller.allowance.backlog.depth as u16 - 1)
                .with_contiguous_queues(true)
                .with_timeout_500ms(READY_TIMEOUT_500MS)
                .with_nvm_command_set(true)
                .with_ready_with_media(true);
            Reply::result(capabilities.into_bits())
        }
        Property::VERSION => Reply::result(VERSION),
        Property::CONFIGURATION => Reply::result(controller.settings().configuration.into_bits()),
        Property::STATUS => Reply::result(controller.settings().status.into_bits()),
        Property::READY_TIMEOUTS => Reply::result(READY_TIMEOUT_500MS),
        _ => return Err(INVALID_FIELD),
    })
}

fn set_property(
    queue: &Queue,
    controller: &Arc<Controller>,
    (property, value): (Property, u64),
) -> Result<Reply, Status> {
    if property != Property::CONFIGURATION {
        return Err(INVALID_FIELD);
    }
    let new = Configuration::from_bits(value as u32);
    let mut settings = controller.settings();
    let old = settings.configuration;
    // A reset or shutdown in progress must end first, which also bounds their tasks.
    if settings.status.shutting_down() || (settings.status.ready() && !old.enable()) {
        return if new.enable() && !old.enable() {
            Err(Status::COMMAND_SEQUENCE_ERROR)
        } else {
            Ok(Reply::default())
        };
    }
    settings.configuration = new;
    if new.enable() && !old.enable() {
        let supported = new.page_size() == 0 && new.arbitration() == 0 && new.command_set() == 0;
        settings.status = ControllerStatus::new().with_ready(supported).with_fatal(!supported);
    } else if old.enable() && !new.enable() {
        queue.reactor.spawn(reset(controller.clone()));
    } else if new.shutdown() != 0 && old.shutdown() == 0 {
        settings.status.set_shutting_down(true);
        let (reactor, controller) = (queue.reactor.clone(), controller.clone());
        queue.reactor.spawn(async move { shut_down(&reactor, &controller).await });
    }
    Ok(Reply::default())
}

async fn reset(controller: Arc<Controller>) {
    controller.stop_io_queues();
    controller.drained().await;
    controller.events.reset();
    controller.set_write_cache(true);
    let mut settings = controller.settings();
    settings.features.clear();
    settings.status = ControllerStatus::new();
}

async fn shut_down(reactor: &forebay_reactor::Reactor, controller: &Controller) {
    controller.stop_io_queues();
    controller.drained().await;
    controller.loss_reports.note_shutdown();
    let mut durable = true;
    if let Some(subsystem) = controller.subsystem().filter(|_| controller.has_written()) {
        let tenant = subsystem.tenant.host_io(reactor);
        let grant = tenant.admit_admin().await;
        for namespace in subsystem.namespaces().keys().filter_map(|nsid| tenant.namespace(*nsid).ok()) {
            // Hosts ignore a failure here, so their next flush reports it too.
            let writes = subsystem.writes_of(&controller.host_nqn, namespace.volume());
            let coverage = writes.unflushed.start_flush(0);
            match grant.on(&namespace).flush(coverage.oldest).await {
                Ok(()) => writes.unflushed.clear(coverage.flushes),
                Err(_) => durable = false,
            }
        }
    }
    let status = &mut controller.settings().status;
    *status = status.with_shutting_down(false).with_shut_down(durable).with_fatal(!durable);
}
