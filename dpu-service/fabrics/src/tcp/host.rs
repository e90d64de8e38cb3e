//! The host's end of a connection. One task per connection moves its bytes.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;

use forebay_net::{Network, Stream};
use forebay_nvme::tcp::{
    ADMIN_IN_CAPSULE_BYTES, DataRange, Digests, Initialize, PduFlags, PduKind, Terminate,
};
use forebay_nvme::{Completion, Sgl, SglKind, Status, Transfer};
use forebay_reactor::Reactor;
use tokio::sync::Notify;

use super::receiver::{Pdu, Receiver};
use super::sender::Sender;
use super::{Fault, LINGER, digest, field, tls, while_sending};
use crate::initiator::slots::{Carrier, Slot, Slots, queue_pair};
use crate::initiator::{OpenError, Opened, QueueSetup};
use crate::security::psk::Psk;

/// How a command's data stands.
#[derive(Default)]
struct Progress {
    /// That of its buffer, which is out of the slot while the sender has it.
    len: usize,
    /// How much has arrived, or has been queued to go.
    moved: usize,
    damaged: bool,
}

struct Connection {
    setup: QueueSetup,
    sender: RefCell<Sender<usize>>,
    slots: Slots<Progress>,
    max_data_bytes: Cell<usize>,
    digests: Cell<Digests>,
    initialized: Notify,
}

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
    let connection = Rc::new(Connection {
        setup,
        sender: RefCell::new(Sender::new()),
        slots: Slots::new(setup.depth),
        max_data_bytes: Cell::new(0),
        digests: Cell::new(Digests::new()),
        initialized: Notify::new(),
    });
    let queue = queue_pair(reactor, connection.clone(), setup);
    reactor.spawn(connection.clone().run(reactor.clone(), stream));
    tokio::select! {
        biased;
        cause = connection.slots.closed() => Err(OpenError::Other(cause)),
        () = connection.initialized.notified() => {
            Ok(Opened { queue, cipher_suite, digests: connection.digests.get() })
        }
    }
}

impl Carrier for Connection {
    type Progress = Progress;

    fn slots(&self) -> &Slots<Progress> {
        &self.slots
    }

    /// A tenant could change shared bytes under the digest, and must not see damaged ones.
    fn fills_shared_buffers(&self) -> bool {
        !self.digests.get().data()
    }

    fn start(&self, index: usize, slot: &mut Slot<Progress>) {
        let (mut command, len) = (slot.command, slot.buf.len());
        let limit = if command.fabrics_kind().is_some() {
            ADMIN_IN_CAPSULE_BYTES
        } else {
            self.setup.in_capsule_bytes
        };
        let in_capsule = command.transfer() == Transfer::ToController && (1..=limit).contains(&len);
        command.sgl = Sgl::new(if in_capsule { SglKind::IN_CAPSULE } else { SglKind::TRANSPORT }, len as u32);
        (slot.was_sent, slot.progress.len) = (true, len);
        let mut sender = self.sender.borrow_mut();
        if in_capsule {
            (slot.in_use, slot.progress.moved) = (true, len);
            let buf = std::mem::take(&mut slot.buf);
            sender.push_data(PduKind::CAPSULE_CMD, (buf, index), 0..len, len, |_| (PduFlags::new(), command));
        } else {
            sender.push(PduKind::CAPSULE_CMD, &command);
        }
    }
}

impl Connection {
    async fn run(self: Rc<Self>, reactor: Reactor, stream: Box<dyn Stream>) {
        let mut receiver = Receiver::new(&reactor, &*stream);
        let mut sent = |buf, index| self.slots.update(index, |slot| (slot.buf, slot.in_use) = (buf, false));
        let work = while_sending(&*stream, &self.sender, &mut sent, self.receive(&mut receiver));
        let ending = self.slots.while_open(work).await;
        if let Some(Err(fault)) = &ending {
            self.slots.close(&fault.to_string());
        }
        // Only between PDUs, and with no command behind it that could still reach the controller.
        if let Some(Err(Fault::Protocol { status, information, .. })) = ending
            && self.sender.borrow().is_empty()
        {
            let mut last = Sender::<()>::new();
            last.push_termination(PduKind::H2C_TERM_REQ, status, information, receiver.header());
            let _ =
                reactor.timeout(LINGER, poll_fn(|cx| last.poll_flush(cx, &*stream, &mut |_, ()| {}))).await;
        }
        drop(receiver);
        match self.slots.has_unanswered() {
            true => stream.abort(),
            false => drop(stream),
        }
        self.sender.borrow_mut().abandon().into_iter().for_each(|(buf, index)| sent(buf, index));
        self.slots.release_all();
    }

    async fn receive(&self, receiver: &mut Receiver<'_>) -> Result<Infallible, Fault> {
        self.initialize(receiver).await?;
        loop {
            let pdu = receiver.next().await?;
            match pdu.kind {
                PduKind::C2H_DATA => self.receive_data(receiver, pdu).await?,
                PduKind::CAPSULE_RESP => {
                    let completion: Completion = receiver.fields();
                    self.slots.update(self.find(completion.cid.get(), field::RESPONSE_CID)?, |slot| {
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
        let request = self.setup.digests;
        self.sender
            .borrow_mut()
            .push(PduKind::IC_REQ, &Initialize { digests: request.wanted.into_bits(), ..Default::default() });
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
        if !request.accepts(response.digests) {
            return Err(Fault::unsupported(field::DIGESTS, "other digest settings than were asked for"));
        }
        if response.limit.get() < 4096 || !response.limit.get().is_multiple_of(4) {
            return Err(Fault::field(field::LIMIT, "an invalid limit on data PDUs"));
        }
        let digests = Digests::from_bits(response.digests);
        self.digests.set(digests);
        receiver.digests = digests;
        self.sender.borrow_mut().configure(digests, response.alignment);
        self.max_data_bytes.set(response.limit.get() as usize);
        self.initialized.notify_one();
        Ok(())
    }

    fn find(&self, cid: u16, field: u32) -> Result<usize, Fault> {
        self.slots.find(cid).ok_or_else(|| Fault::field(field, "a PDU for a command that it does not have"))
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
        let range = self.slots.all.borrow()[index].next_range(&header, true)?;
        let mut filled = 0;
        poll_fn(|cx| {
            receiver.poll_data(cx, &mut self.slots.all.borrow_mut()[index].buf[range.clone()], &mut filled)
        })
        .await?;
        let intact =
            receiver.check_data(|| digest(&self.slots.all.borrow()[index].buf[range.clone()])).await?;
        self.slots.update(index, |slot| {
            slot.progress.moved = range.end;
            slot.progress.damaged |= !intact;
            if pdu.flags.success() {
                slot.complete(Completion::new(header.cid.get(), Status::SUCCESS, 0));
            }
        });
        Ok(())
    }

    fn send_data(&self, request: DataRange) -> Result<(), Fault> {
        let index = self.find(request.cid.get(), field::CID)?;
        let slot = &mut self.slots.all.borrow_mut()[index];
        if slot.in_use {
            return Err(Fault::new(Terminate::SEQUENCE_ERROR, "an R2T while the last one is being served"));
        }
        let range = slot.next_range(&request, false)?;
        (slot.in_use, slot.progress.moved) = (true, range.end);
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

impl Slot<Progress> {
    /// The part of the buffer that a C2HData or an R2T names, if it is the part that comes next.
    fn next_range(&self, header: &DataRange, reads: bool) -> Result<std::ops::Range<usize>, Fault> {
        let (offset, len) = (header.offset.get() as usize, header.len_bytes.get() as usize);
        let (total, moved, is_read) =
            (self.progress.len, self.progress.moved, self.command.transfer() == Transfer::ToHost);
        match is_read == reads && offset == moved && (1..=total - moved).contains(&len) {
            true => Ok(offset..offset + len),
            false => {
                Err(Fault::new(Terminate::DATA_OUT_OF_RANGE, "a data range out of order or out of bounds"))
            }
        }
    }

    /// Does not believe a success without all the data: the buffer would pass on its old bytes.
    fn complete(&mut self, completion: Completion) {
        let (Progress { len, moved, damaged }, cid) = (&self.progress, completion.cid.get());
        self.completion = Some(match completion.status().is_success() {
            true if *damaged => Completion::new(cid, Status::TRANSIENT_TRANSPORT_ERROR, 0),
            true if moved < len => Completion::new(cid, Status::DATA_TRANSFER_ERROR, 0),
            _ => completion,
        });
    }
}
