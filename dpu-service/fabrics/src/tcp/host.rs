//! The host's end of a connection. One task per connection moves its bytes.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Poll, Waker};

use forebay_block::IoBuf;
use forebay_net::{Network, Stream};
use forebay_nvme::tcp::{ADMIN_IN_CAPSULE_BYTES, DataRange, Initialize, PduFlags, PduKind, Terminate};
use forebay_nvme::{Command, Completion, Opcode, Sgl, SglKind, Status, Transfer};
use forebay_reactor::{Op, Reactor};
use tokio::sync::watch;

use super::receiver::{Pdu, Receiver};
use super::sender::Sender;
use super::{Fault, LINGER, digest, field, tls, while_sending};
use crate::initiator::{Lost, OpenError, Opened, QueuePair, QueueSetup};
use crate::permits::Permits;
use crate::security::psk::Psk;

/// A command times out after this many whole ticks of the connection's clock.
const TIMEOUT_TICKS: u32 = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Vacant,
    Awaited,
    /// Its caller has gone, but the controller still has the command.
    Abandoned,
}

#[derive(Default)]
struct Slot {
    phase: Phase,
    /// The slot's index in the low byte, and above it a count of its uses.
    cid: u16,
    reads: bool,
    /// Out while the sender has it.
    buf: IoBuf,
    sending: bool,
    len: usize,
    /// How much of the data has arrived, or has been queued to go.
    moved: usize,
    damaged: bool,
    /// The tick at which it started, unless it may take for ever.
    started: Option<u32>,
    completion: Option<Completion>,
    waker: Option<Waker>,
}

struct Connection {
    setup: QueueSetup,
    sender: RefCell<Sender<usize>>,
    slots: RefCell<Vec<Slot>>,
    vacant: RefCell<Vec<usize>>,
    /// A permit for each vacant slot, so that commands get them in order.
    permits: Permits,
    max_data_bytes: Cell<usize>,
    initialized: watch::Sender<bool>,
    tick: Cell<u32>,
    failure: watch::Sender<Option<String>>,
    /// Set once the socket is closed and every buffer is back in its slot.
    torn_down: Cell<bool>,
}

struct TcpQueue(Rc<Connection>);

/// Connects, and agrees on the connection's parameters. The caller sets the deadline.
pub(crate) async fn open(
    reactor: &Reactor,
    network: &dyn Network,
    address: SocketAddr,
    setup: QueueSetup,
    psk: Option<&Psk>,
) -> Result<Opened, OpenError> {
    let stream = network
        .connect_by(reactor, address, setup.route)
        .await
        .map_err(|error| OpenError::Other(format!("cannot connect: {error}")))?;
    let tls::Secured { stream, cipher_suite } = match psk {
        Some(psk) => tls::connect(reactor, stream, psk)
            .await
            .map_err(|error| OpenError::Handshake(error.to_string()))?,
        None => tls::Secured { stream, cipher_suite: String::new() },
    };
    let depth = usize::from(setup.depth);
    let queue = TcpQueue(Rc::new(Connection {
        setup,
        sender: RefCell::new(Sender::new()),
        slots: RefCell::new(
            (0..setup.depth).map(|index| Slot { cid: index.into(), ..Slot::default() }).collect(),
        ),
        vacant: RefCell::new((0..depth).rev().collect()),
        permits: Permits::new(depth),
        max_data_bytes: Cell::new(0),
        initialized: watch::Sender::new(false),
        tick: Cell::new(0),
        failure: watch::Sender::new(None),
        torn_down: Cell::new(false),
    }));
    reactor.spawn(queue.0.clone().run(reactor.clone(), stream));
    let mut initialized = queue.0.initialized.subscribe();
    tokio::select! {
        biased;
        cause = queue.0.failed() => return Err(OpenError::Other(cause)),
        _ = initialized.wait_for(|done| *done) => {}
    }
    Ok(Opened { queue: Box::new(queue), cipher_suite })
}

impl QueuePair for TcpQueue {
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>> {
        Op::new(self.0.submit(command, buf))
    }

    fn close(&self, cause: &str) {
        self.0.fail(cause);
    }

    fn closed(&self) -> Op<'_, String> {
        Op::new(self.0.failed())
    }
}

impl Drop for TcpQueue {
    fn drop(&mut self) {
        self.0.fail("the queue was dropped");
    }
}

impl Connection {
    fn fail(&self, cause: &str) {
        self.permits.close();
        self.failure.send_modify(|failure| *failure = failure.take().or_else(|| Some(cause.into())));
    }

    async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    async fn submit(&self, command: Command, buf: &mut IoBuf) -> Result<Completion, Lost> {
        self.permits.take(1).await.map_err(|_| Lost { was_sent: false })?;
        // A tenant could change shared bytes under the digest, and must not see damaged ones.
        let bounces = buf.is_shared() && self.setup.digests.data();
        let lent = if bounces { IoBuf::new(buf.len()) } else { std::mem::take(buf) };
        let claim = Claim { connection: self, index: self.start(command, lent) };
        let (completion, returned) = poll_fn(|cx| {
            let slot = &mut self.slots.borrow_mut()[claim.index];
            if slot.is_finished() || self.torn_down.get() {
                return Poll::Ready((slot.completion, std::mem::take(&mut slot.buf)));
            }
            slot.waker = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
        if !bounces {
            *buf = returned;
        } else if completion.is_some_and(|completion| completion.status().is_success()) {
            buf.copy_from_slice(&returned);
        }
        completion.ok_or(Lost { was_sent: true })
    }

    /// Queues a command in a vacant slot, for which the caller has taken a permit.
    fn start(&self, mut command: Command, buf: IoBuf) -> usize {
        let index = self.vacant.borrow_mut().pop().expect("a permit stands for a vacant slot");
        let (slot, len) = (&mut self.slots.borrow_mut()[index], buf.len());
        let limit = if command.fabrics_kind().is_some() {
            ADMIN_IN_CAPSULE_BYTES
        } else {
            self.setup.in_capsule_bytes
        };
        let in_capsule = command.transfer() == Transfer::ToController && (1..=limit).contains(&len);
        let untimed =
            self.setup.is_admin && matches!(command.opcode, Opcode::ASYNC_EVENT_REQUEST | Opcode::FENCE);
        *slot = Slot {
            phase: Phase::Awaited,
            cid: (slot.cid + 0x100) & 0x7fff,
            reads: command.transfer() == Transfer::ToHost,
            len,
            started: (!untimed).then(|| self.tick.get()),
            ..Slot::default()
        };
        command.cid = slot.cid.into();
        command.sgl = Sgl::new(if in_capsule { SglKind::IN_CAPSULE } else { SglKind::TRANSPORT }, len as u32);
        let mut sender = self.sender.borrow_mut();
        if in_capsule && !self.torn_down.get() {
            (slot.sending, slot.moved) = (true, len);
            sender.push_data(PduKind::CAPSULE_CMD, (buf, index), 0..len, len, |_| (PduFlags::new(), command));
        } else {
            slot.buf = buf;
            sender.push(PduKind::CAPSULE_CMD, &command);
        }
        index
    }

    fn release(&self, index: usize, slot: &mut Slot) {
        *slot = Slot { cid: slot.cid, ..Slot::default() };
        self.vacant.borrow_mut().push(index);
        self.permits.give(1);
    }

    /// Changes a slot, and hands it to its caller if that finishes it.
    fn update(&self, index: usize, change: impl FnOnce(&mut Slot)) {
        let slot = &mut self.slots.borrow_mut()[index];
        change(slot);
        match slot.phase {
            Phase::Abandoned if slot.is_finished() => self.release(index, slot),
            _ if slot.is_finished() || self.torn_down.get() => {
                slot.waker.take().into_iter().for_each(Waker::wake)
            }
            _ => {}
        }
    }

    async fn run(self: Rc<Self>, reactor: Reactor, stream: Box<dyn Stream>) {
        let mut receiver = Receiver::new(&reactor, &*stream);
        let mut sent = |buf, index| self.update(index, |slot| (slot.buf, slot.sending) = (buf, false));
        let work = async {
            tokio::select! {
                biased;
                _ = self.failed() => Ok(()),
                Err(fault) = self.receive(&mut receiver) => Err(fault),
                fault = self.watch_for_timeouts(&reactor) => Err(fault),
            }
        };
        let ending = while_sending(&*stream, &self.sender, &mut sent, work).await;
        if let Err(fault) = &ending {
            self.fail(&fault.to_string());
        }
        // Only between PDUs, and with no command behind it that could still reach the controller.
        if let Err(Fault::Protocol { status, information, .. }) = ending
            && self.sender.borrow().is_empty()
        {
            let mut last = Sender::<()>::new();
            last.push_termination(PduKind::H2C_TERM_REQ, status, information, receiver.header());
            let _ =
                reactor.timeout(LINGER, poll_fn(|cx| last.poll_flush(cx, &*stream, &mut |_, ()| {}))).await;
        }
        drop(receiver);
        match self.slots.borrow().iter().any(|slot| slot.started.is_some() && slot.completion.is_none()) {
            true => stream.abort(),
            false => drop(stream),
        }
        self.sender.borrow_mut().abandon().into_iter().for_each(|(buf, index)| sent(buf, index));
        self.torn_down.set(true);
        (0..self.setup.depth.into()).for_each(|index| self.update(index, |_| {}));
    }

    async fn watch_for_timeouts(&self, reactor: &Reactor) -> Fault {
        loop {
            reactor.sleep(self.setup.timeout / TIMEOUT_TICKS).await;
            let now = self.tick.get().wrapping_add(1);
            self.tick.set(now);
            let is_late = |slot: &Slot| {
                !slot.is_finished() && slot.started.is_some_and(|at| now.wrapping_sub(at) > TIMEOUT_TICKS)
            };
            if self.slots.borrow().iter().any(is_late) {
                return std::io::Error::other(format!("a command took longer than {:?}", self.setup.timeout))
                    .into();
            }
        }
    }

    async fn receive(&self, receiver: &mut Receiver<'_>) -> Result<Infallible, Fault> {
        self.initialize(receiver).await?;
        loop {
            let pdu = receiver.next().await?;
            match pdu.kind {
                PduKind::C2H_DATA => self.receive_data(receiver, pdu).await?,
                PduKind::CAPSULE_RESP => {
                    let completion: Completion = receiver.fields();
                    self.update(self.find(completion.cid.get(), field::RESPONSE_CID)?, |slot| {
                        slot.complete(completion)
                    });
                }
                PduKind::R2T => self.send_data(receiver.fields())?,
                PduKind::IC_RESP => return Err(Fault::new(Terminate::SEQUENCE_ERROR, "a second ICResp")),
                _ => return Err(Fault::field(field::KIND, "a PDU that only hosts send")),
            }
        }
    }

    async fn initialize(&self, receiver: &mut Receiver<'_>) -> Result<(), Fault> {
        let digests = self.setup.digests;
        self.sender
            .borrow_mut()
            .push(PduKind::IC_REQ, &Initialize { digests: digests.into_bits(), ..Default::default() });
        if receiver.next().await?.kind != PduKind::IC_RESP {
            return Err(Fault::new(Terminate::SEQUENCE_ERROR, "another PDU before its ICResp"));
        }
        let response: Initialize = receiver.fields();
        if response.version.get() != 0 {
            return Err(Fault::unsupported(field::VERSION, "an unknown PDU format version"));
        }
        if response.alignment > Initialize::MAX_ALIGNMENT {
            return Err(Fault::field(field::ALIGNMENT, "an alignment that is too large"));
        }
        if response.digests != digests.into_bits() {
            return Err(Fault::unsupported(field::DIGESTS, "other digest settings than were asked for"));
        }
        if response.limit.get() < 4096 || !response.limit.get().is_multiple_of(4) {
            return Err(Fault::field(field::LIMIT, "an invalid limit on data PDUs"));
        }
        receiver.digests = digests;
        self.sender.borrow_mut().configure(digests, response.alignment);
        self.max_data_bytes.set(response.limit.get() as usize);
        self.initialized.send_replace(true);
        Ok(())
    }

    /// The slot of a command that the controller has and has not completed.
    fn find(&self, cid: u16, field: u32) -> Result<usize, Fault> {
        let (slots, index) = (self.slots.borrow(), usize::from(cid as u8));
        let slot = slots
            .get(index)
            .filter(|slot| slot.phase != Phase::Vacant && slot.cid == cid && slot.completion.is_none());
        slot.map(|_| index).ok_or_else(|| Fault::field(field, "a PDU for a command that it does not have"))
    }

    async fn receive_data(&self, receiver: &mut Receiver<'_>, pdu: Pdu) -> Result<(), Fault> {
        let header: DataRange = receiver.fields();
        let index = self.find(header.cid.get(), field::CID)?;
        if header.len_bytes.get() as usize != pdu.data_len {
            return Err(Fault::field(field::DATA_LEN, "data whose two lengths differ"));
        }
        if pdu.flags.success() && !pdu.flags.last() {
            return Err(Fault::field(field::FLAGS, "success before the last of its data"));
        }
        let range = self.slots.borrow()[index].next_range(&header, true)?;
        let mut filled = 0;
        poll_fn(|cx| {
            receiver.poll_data(cx, &mut self.slots.borrow_mut()[index].buf[range.clone()], &mut filled)
        })
        .await?;
        let intact = receiver.check_data(|| digest(&self.slots.borrow()[index].buf[range.clone()])).await?;
        self.update(index, |slot| {
            (slot.moved, slot.damaged) = (range.end, slot.damaged || !intact);
            if pdu.flags.success() {
                slot.complete(Completion::new(slot.cid, Status::SUCCESS, 0));
            }
        });
        Ok(())
    }

    fn send_data(&self, request: DataRange) -> Result<(), Fault> {
        let index = self.find(request.cid.get(), field::CID)?;
        let slot = &mut self.slots.borrow_mut()[index];
        if slot.sending {
            return Err(Fault::new(Terminate::SEQUENCE_ERROR, "an R2T while the last one is being served"));
        }
        let range = slot.next_range(&request, false)?;
        (slot.sending, slot.moved) = (true, range.end);
        let (buf, end) = (std::mem::take(&mut slot.buf), range.end);
        self.sender.borrow_mut().push_data(
            PduKind::H2C_DATA,
            (buf, index),
            range,
            self.max_data_bytes.get(),
            |piece| {
                let (offset, len_bytes) = ((piece.start as u32).into(), (piece.len() as u32).into());
                (
                    PduFlags::new().with_last(piece.end == end),
                    DataRange { offset, len_bytes, reserved: [0; 4], ..request },
                )
            },
        );
        Ok(())
    }
}

impl Slot {
    fn is_finished(&self) -> bool {
        self.completion.is_some() && !self.sending
    }

    /// The part of the buffer that a C2HData or an R2T names, if it is the part that comes next.
    fn next_range(&self, header: &DataRange, reads: bool) -> Result<std::ops::Range<usize>, Fault> {
        let (offset, len) = (header.offset.get() as usize, header.len_bytes.get() as usize);
        match self.reads == reads && offset == self.moved && (1..=self.len - self.moved).contains(&len) {
            true => Ok(offset..offset + len),
            false => {
                Err(Fault::new(Terminate::DATA_OUT_OF_RANGE, "a data range out of order or out of bounds"))
            }
        }
    }

    /// Does not believe a success without all the data: the buffer would pass on its old bytes.
    fn complete(&mut self, completion: Completion) {
        self.completion = Some(match completion.status().is_success() {
            true if self.damaged => Completion::new(self.cid, Status::TRANSIENT_TRANSPORT_ERROR, 0),
            true if self.moved < self.len => Completion::new(self.cid, Status::DATA_TRANSFER_ERROR, 0),
            _ => completion,
        });
    }
}

/// A caller's hold on a slot.
struct Claim<'a> {
    connection: &'a Connection,
    index: usize,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.connection.update(self.index, |slot| (slot.phase, slot.waker) = (Phase::Abandoned, None));
    }
}
