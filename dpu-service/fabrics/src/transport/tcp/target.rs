//! The controller's end of a connection: feeds a [`TargetQueue`] and moves its commands' data.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use forebay_block::{InFlight, IoBuf, Permits};
use forebay_net::Stream;
use forebay_nvme::tcp::{
    ADMIN_IN_CAPSULE_BYTES, DataRange, Digests, Initialize, PduFlags, PduKind, Terminate,
};
use forebay_nvme::{Command, Completion, Sgl, SglKind, Status, Transfer};
use forebay_reactor::Reactor;
use forebay_volume::MAX_TRANSFER_BYTES;
use futures_util::FutureExt;

use super::pdu::{Pdu, check_parameters, field};
use super::receiver::Receiver;
use super::sender::{Sender, while_sending};
use super::tls;
use crate::transport::{Error, Exchange, LINGER, TargetQueue, stalled};

/// Short, so that a flood of connections that are closing cannot fill the target's table.
const UNTRUSTED_LINGER: Duration = Duration::from_millis(50);
/// More unsent headers than a host that keeps to its queue's size can cause.
const MAX_UNSENT_FRAMING_BYTES: usize = 256 << 10;

/// The data that an R2T asked for. Its slot is the transfer tag.
struct Solicited {
    cid: u16,
    /// Out while a PDU is being received into it.
    buf: IoBuf,
    /// Where the buffer starts in the command's data.
    start: usize,
    received: usize,
    len: usize,
    intact: bool,
}

/// What a connection's task shares with its commands.
struct Connection {
    sender: RefCell<Sender<()>>,
    /// Bounds the read data that waits for the socket. Commands beyond it keep their grants.
    room: Permits,
    solicited: InFlight<Solicited>,
    solicited_total: Cell<u64>,
}

/// Serves a connection to its end.
pub(crate) async fn serve(reactor: &Reactor, stream: Box<dyn Stream>, queue: Rc<impl TargetQueue>) {
    let detected = tokio::select! {
        biased;
        () = queue.supervise() => None,
        detected = detect_tls(reactor, stream, &*queue) => detected,
    };
    let Some(Detected { stream, first_byte, key_use }) = detected else { return queue.stop() };
    let connection = Rc::new(Connection {
        sender: RefCell::default(),
        room: Permits::new(MAX_TRANSFER_BYTES),
        solicited: InFlight::default(),
        solicited_total: Cell::new(0),
    });
    let mut receiver = Receiver::new(&*stream);
    first_byte.into_iter().for_each(|byte| receiver.preload(byte));
    let sent = |buf: IoBuf, ()| connection.room.give(buf.len());
    let work = async {
        tokio::select! {
            biased;
            () = queue.supervise() => Ok(()),
            ending = connection.receive(&mut receiver, &queue, &key_use) => ending,
            error = connection.watch_for_stall(reactor) => Err(error),
        }
    };
    let ending = while_sending(&*stream, &connection.sender, sent, work).await;
    queue.stop();
    match &ending {
        Ok(()) => {
            let answer_the_rest = while_sending(&*stream, &connection.sender, sent, queue.idle().map(Ok));
            let _ = reactor.timeout(LINGER, answer_the_rest).await;
        }
        Err(Error::Closed) => {}
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::ConnectionReset => {}
        Err(error) => queue.log_fault(error),
    }
    connection.room.close();
    let mut sender = connection.sender.take();
    match ending {
        Ok(()) => {}
        Err(Error::Pdu { status, information, .. }) => {
            sender.push_termination(PduKind::C2H_TERM_REQ, status, information, receiver.header());
        }
        Err(_) => return,
    }
    let closing = async {
        if sender.flush(&*stream).await.is_ok() {
            stream.finish();
            receiver.discard_rest().await;
        }
    };
    let _ = reactor.timeout(if queue.is_trusted() { LINGER } else { UNTRUSTED_LINGER }, closing).await;
}

/// A stream of PDUs.
struct Detected {
    stream: Box<dyn Stream>,
    /// That of the first PDU, if it has been read.
    first_byte: Option<u8>,
    key_use: Rc<tls::KeyUse>,
}

/// Tells TLS from plaintext by the first byte.
async fn detect_tls(
    reactor: &Reactor,
    stream: Box<dyn Stream>,
    queue: &impl TargetQueue,
) -> Option<Detected> {
    let mut first = [0];
    tls::read_exact(&*stream, &mut first).await.ok()?;
    if first != [tls::HANDSHAKE_RECORD] {
        return Some(Detected { stream, first_byte: Some(first[0]), key_use: Rc::default() });
    }
    let accepted = tls::accept(reactor, stream, |identity| queue.find_psks(identity)).await;
    let log = |error: &io::Error| queue.log_fault(&format_args!("no TLS handshake: {error}"));
    let (secured, psk) = accepted.inspect_err(log).ok()?;
    queue.secured_by(psk, secured.cipher_suite);
    Some(Detected { stream: secured.stream, first_byte: None, key_use: secured.key_use })
}

impl Connection {
    /// Returns without an error once the TLS keys are spent, so that the host connects again.
    async fn receive(
        self: &Rc<Self>,
        receiver: &mut Receiver<'_>,
        queue: &Rc<impl TargetQueue>,
        key_use: &tls::KeyUse,
    ) -> Result<(), Error> {
        self.initialize(receiver).await?;
        while !key_use.is_spent() {
            let pdu = receiver.next().await?;
            match pdu.kind {
                PduKind::CAPSULE_CMD => self.receive_command(receiver, pdu, queue).await?,
                PduKind::H2C_DATA => self.receive_data(receiver, pdu).await?,
                PduKind::IC_REQ => return Err(Error::pdu(Terminate::SEQUENCE_ERROR, "a second ICReq")),
                _ => return Err(Error::field(field::KIND, "a PDU that only controllers send")),
            }
        }
        queue.log_fault(&format_args!("{}, so the host must connect again", Error::KeysSpent));
        Ok(())
    }

    async fn initialize(&self, receiver: &mut Receiver<'_>) -> Result<(), Error> {
        if receiver.next().await?.kind != PduKind::IC_REQ {
            return Err(Error::pdu(Terminate::SEQUENCE_ERROR, "another PDU before its ICReq"));
        }
        let request: Initialize = receiver.fields();
        check_parameters(&request)?;
        let asked = Digests::from_bits(request.digests);
        receiver.digests = Digests::new().with_header(asked.header()).with_data(asked.data());
        let digests = receiver.digests.into_bits();
        let limit = (MAX_TRANSFER_BYTES as u32).into();
        let mut sender = self.sender.borrow_mut();
        sender.push(PduKind::IC_RESP, &Initialize { digests, limit, ..Initialize::default() });
        sender.configure(receiver.digests, request.alignment);
        Ok(())
    }

    async fn receive_command(
        self: &Rc<Self>,
        receiver: &mut Receiver<'_>,
        pdu: Pdu,
        queue: &Rc<impl TargetQueue>,
    ) -> Result<(), Error> {
        let command: Command = receiver.fields();
        let mut capsule = Ok(IoBuf::default());
        if pdu.data_len > 0 {
            let for_io = if command.fabrics_kind().is_none() { queue.io_in_capsule_bytes() } else { None };
            if pdu.data_len > for_io.unwrap_or(ADMIN_IN_CAPSULE_BYTES) {
                return Err(Error::pdu(Terminate::DATA_LIMIT_EXCEEDED, "too much data in a capsule"));
            }
            let mut data = IoBuf::new(pdu.data_len);
            let intact = receiver.data(&mut data).await?;
            capsule = intact.then_some(data).ok_or(Status::TRANSIENT_TRANSPORT_ERROR);
        }
        let transfer = command.transfer();
        if transfer == Transfer::ToHost {
            receiver.charge_answer(command.sgl.len_bytes.get() as usize);
        }
        // Memory fetches the next command's block while this one runs.
        if let Some(next) = receiver.staged_command() {
            queue.prefetch(next);
        }
        let cid = command.cid.get();
        let exchange =
            TcpExchange { connection: self.clone(), cid, sgl: command.sgl, transfer, capsule, sent_bytes: 0 };
        let has_room = self.sender.borrow().unsent_framing_bytes() <= MAX_UNSENT_FRAMING_BYTES;
        match has_room && queue.submit(command, exchange) {
            true => Ok(()),
            false => Err(Error::pdu(Terminate::SEQUENCE_ERROR, "more commands than its queue holds")),
        }
    }

    async fn receive_data(&self, receiver: &mut Receiver<'_>, pdu: Pdu) -> Result<(), Error> {
        let range: DataRange = receiver.fields();
        let tag = usize::from(range.tag.get());
        let (mut buf, offset) = {
            let open = self.solicited.running(tag);
            let mut open = open.ok_or_else(|| Error::field(field::TAG, "data that was not asked for"))?;
            if open.cid != range.cid.get() {
                return Err(Error::field(field::CID, "data for another command than its tag's"));
            }
            if range.len_bytes.get() as usize != pdu.data_len {
                return Err(Error::field(field::DATA_LEN, "data whose two lengths differ"));
            }
            if range.offset.get() as usize != open.start + open.received
                || pdu.data_len > open.len - open.received
            {
                return Err(Error::pdu(Terminate::DATA_OUT_OF_RANGE, "data out of order or out of range"));
            }
            (std::mem::take(&mut open.buf), open.received)
        };
        let intact = receiver.data(&mut buf[offset..offset + pdu.data_len]).await?;
        self.solicited_total.set(self.solicited_total.get() + pdu.data_len as u64);
        let mut open = self.solicited.running(tag).expect("a transfer runs until it has all its data");
        open.buf = buf;
        open.received += pdu.data_len;
        open.intact &= intact;
        if open.received == open.len {
            drop(open);
            self.solicited.finish(tag, |_| {});
        }
        Ok(())
    }

    async fn watch_for_stall(&self, reactor: &Reactor) -> Error {
        // For each direction in which something is owed, how far it has got.
        let progress = || {
            let sender = self.sender.borrow();
            let sent = (!sender.is_empty()).then_some(sender.total_sent);
            [sent, (!self.solicited.is_idle()).then(|| self.solicited_total.get())]
        };
        stalled(reactor, progress).await.into()
    }

    /// Asks the host for a part of a command's data. Only the end of the connection may cut this short.
    async fn solicit(&self, cid: u16, part: Range<usize>) -> Result<IoBuf, Status> {
        let (start, len) = (part.start, part.len());
        let pending = self.solicited.start(|_| Solicited {
            cid,
            buf: IoBuf::new(len),
            start,
            received: 0,
            len,
            intact: true,
        });
        let tag = (pending.slot() as u16).into();
        let request = DataRange { tag, ..data_range(cid, part) };
        self.sender.borrow_mut().push(PduKind::R2T, &request);
        let mut done = pending.finished().await;
        done.intact.then(|| std::mem::take(&mut done.buf)).ok_or(Status::TRANSIENT_TRANSPORT_ERROR)
    }
}

fn data_range(cid: u16, part: Range<usize>) -> DataRange {
    let offset = (part.start as u32).into();
    DataRange { cid: cid.into(), offset, len_bytes: (part.len() as u32).into(), ..DataRange::default() }
}

struct TcpExchange {
    connection: Rc<Connection>,
    cid: u16,
    sgl: Sgl,
    transfer: Transfer,
    /// The data that came with the command, unless its digest was wrong.
    capsule: Result<IoBuf, Status>,
    sent_bytes: usize,
}

impl TcpExchange {
    fn push_data(&mut self, data: IoBuf, flags: PduFlags) {
        let len = data.len();
        let range = data_range(self.cid, self.sent_bytes..self.sent_bytes + len);
        self.sent_bytes += len;
        self.connection
            .sender
            .borrow_mut()
            .push_data(PduKind::C2H_DATA, (data, ()), 0..len, len, |_| (flags, range));
    }
}

impl Exchange for TcpExchange {
    fn data_len(&self) -> Result<usize, Status> {
        let capsule_len = self.capsule.as_ref().map_err(|status| *status)?.len();
        let len = self.sgl.len_bytes.get() as usize;
        if len == 0 || self.sgl.kind == SglKind::TRANSPORT {
            return Ok(len);
        }
        self.sgl.range_in_capsule(self.transfer, capsule_len).map(|range| range.len())
    }

    async fn receive(&mut self, part: Range<usize>) -> Result<IoBuf, Status> {
        let len = self.data_len()?;
        if self.sgl.kind == SglKind::TRANSPORT {
            return self.connection.solicit(self.cid, part).await;
        }
        // A capsule has room for only one part.
        let mut data = std::mem::replace(&mut self.capsule, Err(Status::INTERNAL_ERROR))?;
        if self.sgl.address.get() > 0 {
            data = IoBuf::copy_of(&data[self.sgl.address.get() as usize..]);
        }
        data.truncate(len);
        Ok(data)
    }

    async fn send(&mut self, data: IoBuf) {
        if self.connection.room.take(data.len()).await.is_ok() {
            self.push_data(data, PduFlags::new());
        }
    }

    async fn respond(&mut self, data: IoBuf, completion: impl FnOnce() -> Completion) {
        let len = data.len();
        if self.connection.room.take(len).await.is_err() {
            return;
        }
        let completion = completion();
        // The data can stand for the response only if the response would say nothing more.
        let implied = len > 0 && completion.sq_head == Completion::NO_FLOW_CONTROL && completion.result == 0;
        if len > 0 {
            self.push_data(data, PduFlags::new().with_last(true).with_success(implied));
        }
        if !implied {
            self.connection.sender.borrow_mut().push(PduKind::CAPSULE_RESP, &completion);
        }
    }
}
