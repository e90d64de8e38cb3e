//! I/O commands. Runs on the queue's reactor.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{IoBuf, Lead};
use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange};
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode, Status};
use forebay_reactor::{Op, Reactor};
use forebay_volume::{Clearing, Direction, MAX_TRANSFER_BYTES, MetadataGrant, Namespace, TenantIo};
use zerocopy::FromBytes;

use super::admin::INVALID_FIELD;
use super::controller::Controller;
use super::queue::Ticket;
use super::request::{Reply, Request};
use super::reservation::Restrictions;
use super::subsystem::Subsystem;
use super::{Exchange, MAX_NSID, reservation_commands};
use crate::holds::Holds;

/// What an I/O queue's commands share.
pub(super) struct IoContext {
    pub subsystem: Arc<Subsystem>,
    pub holds: Arc<Holds>,
    tenant: Rc<TenantIo>,
    restrictions: Restrictions,
}

impl IoContext {
    pub fn new(reactor: &Reactor, subsystem: &Arc<Subsystem>, holds: &Arc<Holds>) -> Self {
        let tenant = subsystem.tenant.host_io(reactor);
        Self {
            subsystem: subsystem.clone(),
            holds: holds.clone(),
            tenant,
            restrictions: Restrictions::default(),
        }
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
            _ => Op::new(self.other(request)).await,
        }?;
        request.complete(Status::SUCCESS, reply).await;
        Ok(())
    }

    fn namespace(self) -> Result<Rc<Namespace>, Status> {
        if self.nsid > MAX_NSID {
            return Err(Status::INVALID_NAMESPACE.do_not_retry());
        }
        if !self.controller.port.ana_state().is_accessible() {
            return Err(Status::ANA_INACCESSIBLE);
        }
        self.io.tenant.namespace(self.nsid)
    }

    fn check_reservation(self, direction: Direction) -> Result<(), Status> {
        self.io.restrictions.check(
            &self.io.subsystem.reservations,
            self.controller.host_id,
            self.nsid,
            direction,
        )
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
        let namespace = self.namespace()?;
        let (offset, len_bytes) = Self::locate(request, &namespace)?;
        let grant =
            request.ticket.interruptible(true, namespace.admit(Direction::Read, offset, len_bytes)).await?;
        self.check_reservation(Direction::Read)?;
        let mut data = IoBuf::new(len_bytes);
        grant.read(&mut data).await?;
        request.complete(Status::SUCCESS, Reply { result: 0, data }).await;
        Ok(())
    }

    async fn write<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace()?;
        let (offset, len_bytes) = Self::locate(request, &namespace)?;
        let Request { ticket, command, exchange } = request;
        let grant = ticket.interruptible(true, namespace.admit(Direction::Write, offset, len_bytes)).await?;
        let mut data = ticket.interruptible(false, exchange.receive()).await?;
        let is_wanted = || self.is_wanted(ticket);
        let grant = grant.only_while(&is_wanted);
        self.store(ticket, grant.write(&mut data, self.is_forced(Blocks::parse(command)))).await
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
        self.check_reservation(Direction::Write)?;
        self.controller.note_write();
        let result = ticket.storing(change).await;
        result.map_err(|status| if self.is_wanted(ticket) { status } else { Status::QUEUE_DELETED })
    }

    async fn other<E: Exchange>(self, request: &mut Request<E>) -> Result<Reply, Status> {
        match request.command.opcode {
            Opcode::FLUSH if self.nsid == ALL_NAMESPACES => {
                let grant = Self::admit(&request.ticket, self.io.tenant.admit_admin()).await?;
                for &nsid in self.io.subsystem.namespaces().keys() {
                    let scope = Self { nsid, ..self };
                    scope.flush(grant.on(&*scope.namespace()?)).await?;
                }
            }
            Opcode::FLUSH => {
                let namespace = self.namespace()?;
                self.flush(Self::admit(&request.ticket, namespace.admit_metadata()).await?).await?;
            }
            Opcode::WRITE_ZEROES => {
                self.write_zeroes(&request.ticket, Blocks::parse(&request.command)).await?
            }
            Opcode::DATASET_MANAGEMENT => self.discard(request).await?,
            Opcode::RESERVATION_REGISTER
            | Opcode::RESERVATION_REPORT
            | Opcode::RESERVATION_ACQUIRE
            | Opcode::RESERVATION_RELEASE => {
                Self::admit(&request.ticket, self.io.tenant.admit_admin()).await?;
                let uuid = self.namespace()?.volume().uuid();
                return reservation_commands::execute(request, self.controller, self.io, uuid).await;
            }
            _ => return Err(Status::INVALID_OPCODE.do_not_retry()),
        }
        Ok(Reply::default())
    }

    async fn admit<G>(ticket: &Ticket, admission: impl Future<Output = G>) -> Result<G, Status> {
        ticket.interruptible(true, async { Ok(admission.await) }).await
    }

    async fn flush(self, grant: MetadataGrant<'_>) -> Result<(), Status> {
        self.check_reservation(Direction::Write)?;
        grant.flush().await
    }

    async fn write_zeroes(self, ticket: &Ticket, blocks: Blocks) -> Result<(), Status> {
        let namespace = self.namespace()?;
        let (offset, len_bytes) = namespace.locate(blocks.lba, blocks.count.into())?;
        let is_wanted = || self.is_wanted(ticket);
        let grant = Self::admit(ticket, namespace.admit_clearing(Clearing::Zeroes, len_bytes))
            .await?
            .only_while(&is_wanted);
        self.store(ticket, grant.write_zeroes(offset, len_bytes, blocks.deallocate, self.is_forced(blocks)))
            .await
    }

    async fn discard<E: Exchange>(self, request: &mut Request<E>) -> Result<(), Status> {
        let namespace = self.namespace()?;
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
        self.store(&request.ticket, grant.only_while(&is_wanted).discard(&ranges)).await
    }
}
