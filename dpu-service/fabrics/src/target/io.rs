//! I/O commands. Runs on the queue's reactor.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use forebay_block::{IoBuf, Lead};
use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange, EARLIER_LOSS};
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode, Status};
use forebay_reactor::{Op, Reactor};
use forebay_volume::{
    Clearing, Direction, FlushError, MAX_TRANSFER_BYTES, MetadataGrant, Namespace, TenantIo,
};
use zerocopy::FromBytes;

use super::admin::INVALID_FIELD;
use super::controller::Controller;
use super::loss_reports::Writer;
use super::queue::Ticket;
use super::request::{Reply, Request};
use super::subsystem::Subsystem;
use super::{Exchange, MAX_NSID, opening, reservation_commands};
use crate::holds::Holds;

/// What an I/O queue's commands share.
pub(super) struct IoContext {
    pub subsystem: Arc<Subsystem>,
    pub holds: Arc<Holds>,
    tenant: Rc<TenantIo>,
    /// The namespaces that have been found to be the ones that the host means.
    checked: RefCell<BTreeMap<u32, Rc<Checked>>>,
}

struct Checked {
    /// Any change of the tenant's volumes makes another.
    namespace: Weak<Namespace>,
    writer: Writer,
}

/// A namespace that is the one which the host means.
struct Bound {
    namespace: Rc<Namespace>,
    checked: Rc<Checked>,
}

impl Deref for Bound {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl IoContext {
    pub fn new(reactor: &Reactor, subsystem: &Arc<Subsystem>, holds: &Arc<Holds>) -> Self {
        let tenant = subsystem.tenant.host_io(reactor);
        Self { subsystem: subsystem.clone(), holds: holds.clone(), tenant, checked: RefCell::default() }
    }

    pub fn announce(&self, command: &Command) {
        if matches!(command.opcode, Opcode::READ | Opcode::WRITE)
            && let Ok(namespace) = self.tenant.namespace(command.nsid.get())
        {
            namespace.prefetch(Blocks::parse(command).lba, Lead::Next);
        }
    }
}

/// One command's surroundings.
#[derive(Clone, Copy)]
struct Scope<'a> {
    controller: &'a Controller,
    io: &'a IoContext,
    nsid: u32,
}

pub(super) async fn execute<E: Exchange>(mut request: Request<E>) {
    let queue = request.ticket.queue.clone();
    let binding = queue.binding.get().expect("only a connected queue has I/O commands");
    let io = binding.io.as_ref().expect("only an I/O queue has I/O commands");
    let scope = Scope { controller: &binding.controller, io, nsid: request.command.nsid.get() };
    if let Err(status) = scope.run(&mut request).await {
        // A path error, so that the host waits or takes another path while the volume is offline.
        request
            .finish(Err(if status == Status::NAMESPACE_NOT_READY {
                Status::ANA_INACCESSIBLE
            } else {
                status
            }))
            .await;
    }
}

impl Scope<'_> {
    /// Runs the command, and completes it if it succeeds.
    async fn run<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        if request.command.is_fused() {
            return Err(INVALID_FIELD);
        }
        let reply = match request.command.opcode {
            Opcode::READ => return self.read(request).await,
            Opcode::WRITE => self.write(request).await.map(|()| Reply::default()),
            Opcode::FLUSH => return Op::new(self.flush(request)).await,
            _ => Op::new(self.other(request)).await,
        }?;
        request.complete(Status::SUCCESS, reply).await;
        Ok(())
    }

    async fn namespace(self, ticket: &Ticket) -> Result<Bound, Status> {
        if self.nsid > MAX_NSID {
            return Err(Status::INVALID_NAMESPACE.do_not_retry());
        }
        if !self.controller.port.ana_state().is_accessible() {
            return Err(Status::ANA_INACCESSIBLE);
        }
        if let Ok(namespace) = self.io.tenant.namespace(self.nsid)
            && let Some(checked) = self.io.checked.borrow().get(&self.nsid)
            && checked.namespace.as_ptr() == Rc::as_ptr(&namespace)
        {
            return Ok(Bound { namespace, checked: checked.clone() });
        }
        Op::new(self.bind(ticket)).await
    }

    async fn bind(self, ticket: &Ticket) -> Result<Bound, Status> {
        opening::wait(ticket, &self.io.tenant, self.nsid).await?;
        let namespace = self.io.tenant.namespace(self.nsid)?;
        let bindings = self.controller.bindings().expect("only an I/O controller has I/O queues");
        if !bindings.means(self.nsid, namespace.volume()).await {
            return Err(Status::INVALID_NAMESPACE.do_not_retry());
        }
        let host = self.io.subsystem.writes_of(&self.controller.host_nqn, namespace.volume());
        let writer = Writer { own: host.under(self.controller.registrant()), host };
        let checked = Rc::new(Checked { namespace: Rc::downgrade(&namespace), writer });
        self.io.checked.borrow_mut().insert(self.nsid, checked.clone());
        Ok(Bound { namespace, checked })
    }

    fn check_reservation(self, namespace: &Namespace, direction: Direction) -> Result<(), Status> {
        namespace.check_reservation(Some(self.controller.registrant()), direction)
    }

    /// The offset and length of a Read or Write.
    fn locate<E: Exchange>(request: &Request<E>, namespace: &Namespace) -> Result<(u64, usize), Status> {
        let blocks = Blocks::parse(&request.command);
        if u64::from(blocks.count) * u64::from(namespace.geometry().block_size) > MAX_TRANSFER_BYTES as u64 {
            return Err(INVALID_FIELD);
        }
        let (offset, len_bytes) = namespace.locate(blocks.lba, blocks.count.into())?;
        request.expect_data(len_bytes as usize)?;
        Ok((offset, len_bytes as usize))
    }

    async fn read<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace(&request.ticket).await?;
        let (offset, len_bytes) = Self::locate(request, &namespace)?;
        let grant =
            request.ticket.interruptible(true, namespace.admit(Direction::Read, offset, len_bytes)).await?;
        self.check_reservation(&namespace, Direction::Read)?;
        let mut data = IoBuf::new(len_bytes);
        grant.read(&mut data).await?;
        request.complete(Status::SUCCESS, Reply { result: 0, data }).await;
        Ok(())
    }

    async fn write<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace(&request.ticket).await?;
        let (offset, len_bytes) = Self::locate(request, &namespace)?;
        let Request { ticket, command, exchange } = request;
        let grant = ticket.interruptible(true, namespace.admit(Direction::Write, offset, len_bytes)).await?;
        let mut data = ticket.interruptible(false, exchange.receive()).await?;
        let is_wanted = || self.is_wanted(ticket);
        let grant = grant.only_while(&is_wanted);
        let fua = self.is_forced(Blocks::parse(command));
        self.store(ticket, &namespace, fua, grant.write(&mut data, fua)).await
    }

    fn is_forced(self, blocks: Blocks) -> bool {
        blocks.fua || !self.controller.write_cache()
    }

    /// Whether the host still waits for the command. If not, it may have sent it again by another path.
    fn is_wanted(self, ticket: &Ticket) -> bool {
        // After a freeze of this process, the admin queue's reactor may be the last to notice the time.
        if self.controller.has_expired(ticket.queue.reactor.now()) {
            self.controller.end();
            return false;
        }
        !ticket.queue.has_stopped()
    }

    /// Changes data, if and when the host may.
    async fn store(
        self,
        ticket: &Ticket,
        namespace: &Bound,
        is_durable: bool,
        change: impl Future<Output = Result<(), Status>>,
    ) -> Result<(), Status> {
        if !self.io.holds.is_clear() {
            let cleared = async {
                self.io.holds.cleared().await;
                Ok(())
            };
            Op::new(ticket.interruptible(true, cleared)).await?;
        }
        // Nothing waits between this check and the store, so a preemption finds one or the other.
        self.check_reservation(namespace, Direction::Write)?;
        self.controller.note_write();
        let losses = namespace.volume().losses();
        let result = ticket.storing(change).await;
        result.map_err(|status| if self.is_wanted(ticket) { status } else { Status::QUEUE_DELETED })?;
        if is_durable {
            return Ok(());
        }
        let writer = &namespace.checked.writer;
        writer.note(losses);
        if !namespace.is_write_recorded(losses, Some(&writer.host)) {
            Op::new(namespace.record_write(losses)).await?;
            // A flush that has failed meanwhile does not speak for a write that is acknowledged after it.
            writer.note(losses);
        }
        Ok(())
    }

    async fn other<E: Exchange>(self, request: &mut Request<E>) -> Result<Reply, Status> {
        match request.command.opcode {
            Opcode::WRITE_ZEROES => {
                self.write_zeroes(&request.ticket, Blocks::parse(&request.command)).await?
            }
            Opcode::DATASET_MANAGEMENT => self.discard(request).await?,
            Opcode::RESERVATION_REGISTER
            | Opcode::RESERVATION_REPORT
            | Opcode::RESERVATION_ACQUIRE
            | Opcode::RESERVATION_RELEASE
            | Opcode::EVICT => {
                Self::admit(&request.ticket, self.io.tenant.admit_admin()).await?;
                let namespace = self.namespace(&request.ticket).await?;
                return reservation_commands::execute(request, self.controller, self.io, &namespace).await;
            }
            _ => return Err(Status::INVALID_OPCODE.do_not_retry()),
        }
        Ok(Reply::default())
    }

    async fn admit<G>(ticket: &Ticket, admission: impl Future<Output = G>) -> Result<G, Status> {
        ticket.interruptible(true, async { Ok(admission.await) }).await
    }

    async fn flush<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let ticket = &request.ticket;
        let mut flushed = Ok(());
        if self.nsid == ALL_NAMESPACES {
            let grant = Self::admit(ticket, self.io.tenant.admit_admin()).await?;
            for &nsid in self.io.subsystem.namespaces().keys() {
                let scope = Self { nsid, ..self };
                let namespace = scope.namespace(ticket).await?;
                flushed = scope.flush_namespace(ticket, &namespace, grant.on(&namespace)).await;
                if flushed.is_err() {
                    break;
                }
            }
        } else {
            let namespace = self.namespace(ticket).await?;
            let grant = Self::admit(ticket, namespace.admit_metadata()).await?;
            flushed = self.flush_namespace(ticket, &namespace, grant).await;
        }
        match flushed {
            Ok(()) => request.complete(Status::SUCCESS, Reply::default()).await,
            Err(FlushError::EarlierLoss(status)) => {
                request.complete(status, Reply::result(EARLIER_LOSS)).await
            }
            Err(FlushError::Failed(status)) => return Err(status),
        }
        Ok(())
    }

    async fn flush_namespace(
        self,
        ticket: &Ticket,
        namespace: &Bound,
        grant: MetadataGrant<'_>,
    ) -> Result<(), FlushError> {
        self.check_reservation(namespace, Direction::Write).map_err(FlushError::Failed)?;
        self.controller.loss_reports.flush(&ticket.queue, self.nsid, &namespace.checked.writer, grant).await
    }

    async fn write_zeroes(self, ticket: &Ticket, blocks: Blocks) -> Result<(), Status> {
        let namespace = self.namespace(ticket).await?;
        let (offset, len_bytes) = namespace.locate(blocks.lba, blocks.count.into())?;
        let is_wanted = || self.is_wanted(ticket);
        let grant = Self::admit(ticket, namespace.admit_clearing(Clearing::Zeroes, len_bytes))
            .await?
            .only_while(&is_wanted);
        let fua = self.is_forced(blocks);
        self.store(ticket, &namespace, fua, grant.write_zeroes(offset, len_bytes, blocks.deallocate, fua))
            .await
    }

    async fn discard<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace(&request.ticket).await?;
        let DatasetManagement { ranges, deallocate } = DatasetManagement::parse(&request.command);
        let data = request.receive_parameters(ranges * size_of::<DatasetRange>()).await?;
        let mut ranges = heapless::Vec::<_, { DatasetManagement::MAX_RANGES }>::new();
        for range in <[DatasetRange]>::ref_from_bytes(&data).expect("a whole number of ranges") {
            ranges.extend([namespace.locate(range.lba.get(), range.blocks.get().into())?]);
        }
        let len_bytes = ranges.iter().filter(|_| deallocate).map(|range| range.1).sum();
        let grant = Self::admit(&request.ticket, namespace.admit_clearing(Clearing::Trim, len_bytes)).await?;
        // The other attributes are hints, which may be ignored.
        if !deallocate {
            return Ok(());
        }
        let is_wanted = || self.is_wanted(&request.ticket);
        self.store(&request.ticket, &namespace, false, grant.only_while(&is_wanted).discard(&ranges)).await
    }
}
