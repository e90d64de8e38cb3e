//! The host's end of a connection. One task per connection moves its bytes.

use std::cell::{Cell, RefCell, RefMut};
use std::convert::Infallible;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, ready};

use forebay_net::{Network, Stream};
use forebay_nvme::tcp::{
    ADMIN_IN_CAPSULE_BYTES, DataRange, Digests, Initialize, PduFlags, PduKind, Terminate,
};
use forebay_nvme::{Completion, Sgl, SglKind, Status, Transfer};
use forebay_reactor::Reactor;
use tokio::sync::oneshot;

use super::pdu::{Pdu, check_parameters, field};
use super::receiver::Receiver;
use super::sender::{Sender, while_sending};
use super::tls;
use crate::security::psk::Psk;
use crate::transport::host_queue::{HostCommands, Progress, Response, Submitted};
use crate::transport::{DigestRequest, Error, LINGER, QueuePair, QueueSetup};

struct Connection {
    setup: QueueSetup,
    sender: RefCell<Sender<usize>>,
    commands: Rc<HostCommands>,
    key_use: Rc<tls::KeyUse>,
    /// Once the keys are spent, it sends no more commands, and ends when those that it has sent are answered.
    is_draining: Cell<bool>,
}

/// Connects, and agrees on the connection's parameters. The caller sets the deadline.
pub(crate) async fn open(
    reactor: &Reactor,
    network: &dyn Network,
    setup: QueueSetup,
    psk: Option<&Psk>,
) -> Result<QueuePair, Arc<Error>> {
    let connected = network.connect(reactor, setup.address, setup.route).await;
    let stream = connected.map_err(|error| Error::Connect(Box::new(error.into())))?;
    let tls::Secured { stream, cipher_suite, key_use } = match psk {
        Some(psk) => tls::connect(reactor, stream, psk).await.map_err(Error::Handshake)?,
        None => tls::Secured { stream, cipher_suite: String::new(), key_use: Rc::default() },
    };
    let commands = HostCommands::new(setup.depth);
    let connection = Rc::new(Connection {
        setup,
        sender: RefCell::default(),
        commands: commands.clone(),
        key_use,
        is_draining: Cell::new(false),
    });
    let starter = connection.clone();
    let mut queue =
        QueuePair::new(reactor, setup, commands, Box::new(move |slot, it| starter.start(slot, it)));
    queue.cipher_suite = cipher_suite;
    let (agreed, digests) = oneshot::channel();
    connection.spawn(reactor, stream, agreed);
    let digests = tokio::select! {
        biased;
        cause = queue.closed() => return Err(cause),
        Ok(digests) = digests => digests,
    };
    queue.setup.digests = DigestRequest::exactly(digests);
    Ok(queue)
}

impl Connection {
    fn start(&self, slot: usize, submitted: &mut Submitted) {
        // The command goes back unsent when the connection ends.
        if self.is_draining.get() {
            return;
        }
        let command = &mut submitted.command;
        let len = submitted.buf.len();
        let limit = command.fabrics_kind().map_or(self.setup.in_capsule_bytes, |_| ADMIN_IN_CAPSULE_BYTES);
        let in_capsule = command.transfer() == Transfer::ToController && (1..=limit).contains(&len);
        command.sgl = Sgl::new(if in_capsule { SglKind::IN_CAPSULE } else { SglKind::TRANSPORT }, len as u32);
        (submitted.was_sent, submitted.progress.len) = (true, len);
        let mut sender = self.sender.borrow_mut();
        if in_capsule {
            (submitted.in_use, submitted.progress.moved) = (true, len);
            let buf = std::mem::take(&mut submitted.buf);
            sender.push_data(PduKind::CAPSULE_CMD, (buf, slot), 0..len, len, |_| (PduFlags::new(), *command));
        } else {
            sender.push(PduKind::CAPSULE_CMD, command);
        }
    }

    /// `agreed` gets the digests once the ICResp has come. As a plain function, this has the task compiled in this crate.
    fn spawn(self: Rc<Self>, reactor: &Reactor, stream: Box<dyn Stream>, agreed: oneshot::Sender<Digests>) {
        reactor.spawn(self.run(reactor.clone(), stream, agreed));
    }

    async fn run(
        self: Rc<Self>,
        reactor: Reactor,
        stream: Box<dyn Stream>,
        agreed: oneshot::Sender<Digests>,
    ) {
        let mut receiver = Receiver::new(&*stream);
        let mut sent = |buf, slot| self.commands.update(slot, |it| (it.buf, it.in_use) = (buf, false));
        let receiving = async {
            let max_data_bytes = self.initialize(&mut receiver).await?;
            let _ = agreed.send(receiver.digests);
            self.receive(&mut receiver, max_data_bytes).await
        };
        let work = while_sending(&*stream, &self.sender, &mut sent, receiving);
        if let Some(Err(error)) = self.commands.while_open(work).await {
            self.commands.close(error);
        }
        // Only between PDUs, and with no command behind it that could still reach the controller.
        if let Error::Pdu { status, information, .. } = *self.commands.closed().await
            && self.sender.borrow().is_empty()
        {
            let mut last = Sender::<()>::default();
            last.push_termination(PduKind::H2C_TERM_REQ, status, information, receiver.header());
            let _ = reactor.timeout(LINGER, last.flush(&*stream)).await;
        }
        drop(receiver);
        match self.commands.has_unanswered() {
            true => stream.abort(),
            false => drop(stream),
        }
        self.sender.borrow_mut().abandon().into_iter().for_each(|(buf, slot)| sent(buf, slot));
        self.commands.release_all();
    }

    async fn receive(&self, receiver: &mut Receiver<'_>, max_data_bytes: usize) -> Result<Infallible, Error> {
        loop {
            self.is_draining.set(self.key_use.is_spent());
            if self.is_draining.get() && !self.commands.has_unanswered() {
                return Err(Error::KeysSpent);
            }
            let pdu = receiver.next().await?;
            match pdu.kind {
                PduKind::C2H_DATA => self.receive_data(receiver, pdu)?.await?,
                PduKind::CAPSULE_RESP => {
                    let completion: Completion = receiver.fields();
                    let (slot, mut submitted) = self.find(completion.cid.get(), field::RESPONSE_CID)?;
                    submitted.complete(Response::from(&completion));
                    self.commands.finish_if_done(slot, submitted);
                }
                PduKind::R2T => self.send_data(receiver.fields(), max_data_bytes)?,
                PduKind::IC_RESP => return Err(Error::pdu(Terminate::SEQUENCE_ERROR, "a second ICResp")),
                _ => return Err(Error::field(field::KIND, "a PDU that only hosts send")),
            }
        }
    }

    /// Gives the most data that the target takes in one PDU.
    async fn initialize(&self, receiver: &mut Receiver<'_>) -> Result<usize, Error> {
        let request = self.setup.digests;
        let parameters = Initialize { digests: request.wanted.into_bits(), ..Default::default() };
        self.sender.borrow_mut().push(PduKind::IC_REQ, &parameters);
        if receiver.next().await?.kind != PduKind::IC_RESP {
            return Err(Error::pdu(Terminate::SEQUENCE_ERROR, "another PDU before its ICResp"));
        }
        let response: Initialize = receiver.fields();
        check_parameters(&response)?;
        if !request.accepts(response.digests) {
            return Err(Error::unsupported(field::DIGESTS, "other digest settings than were asked for"));
        }
        if response.limit.get() < 4096 || !response.limit.get().is_multiple_of(4) {
            return Err(Error::field(field::LIMIT, "an invalid limit on data PDUs"));
        }
        receiver.digests = Digests::from_bits(response.digests);
        self.sender.borrow_mut().configure(receiver.digests, response.alignment);
        Ok(response.limit.get() as usize)
    }

    #[inline]
    fn find(&self, cid: u16, field: u32) -> Result<(usize, RefMut<'_, Submitted>), Error> {
        let found = self.commands.find(cid);
        found.ok_or_else(|| Error::field(field, "a PDU for a command that it does not have"))
    }

    /// Checks the header of a C2HData, and gives the future that receives its data.
    #[inline(always)]
    fn receive_data(
        &self,
        receiver: &mut Receiver<'_>,
        pdu: Pdu,
    ) -> Result<impl Future<Output = Result<(), Error>>, Error> {
        let header: DataRange = receiver.fields();
        let (slot, submitted) = self.find(header.cid.get(), field::CID)?;
        if header.len_bytes.get() as usize != pdu.data_len {
            return Err(Error::field(field::DATA_LEN, "data whose two lengths differ"));
        }
        if pdu.flags.success() && !pdu.flags.last() {
            return Err(Error::field(field::FLAGS, "success before the last of its data"));
        }
        let range = submitted.next_range(&header, true)?;
        let mut filled = 0;
        Ok(poll_fn(move |cx| {
            let mut submitted = self.commands.get(slot);
            let intact = ready!(receiver.poll_data(cx, &mut submitted.buf[range.clone()], &mut filled))?;
            submitted.progress.moved = range.end;
            submitted.progress.damaged |= !intact;
            if pdu.flags.success() {
                submitted.complete(Response { status: Status::SUCCESS, result: 0 });
            }
            self.commands.finish_if_done(slot, submitted);
            Poll::Ready(Ok(()))
        }))
    }

    fn send_data(&self, request: DataRange, max_data_bytes: usize) -> Result<(), Error> {
        let (slot, mut submitted) = self.find(request.cid.get(), field::CID)?;
        if submitted.in_use {
            return Err(Error::pdu(Terminate::SEQUENCE_ERROR, "an R2T while the last one is being served"));
        }
        let range = submitted.next_range(&request, false)?;
        (submitted.in_use, submitted.progress.moved) = (true, range.end);
        let end = range.end;
        let header = |piece: &Range<usize>| {
            let offset = (piece.start as u32).into();
            let fields =
                DataRange { offset, len_bytes: (piece.len() as u32).into(), reserved: [0; 4], ..request };
            (PduFlags::new().with_last(piece.end == end), fields)
        };
        let owned = (std::mem::take(&mut submitted.buf), slot);
        self.sender.borrow_mut().push_data(PduKind::H2C_DATA, owned, range, max_data_bytes, header);
        Ok(())
    }
}

impl Submitted {
    /// The part of the buffer that a C2HData or an R2T names, if it is the part that comes next.
    fn next_range(&self, header: &DataRange, reads: bool) -> Result<Range<usize>, Error> {
        let offset = header.offset.get() as usize;
        let len = header.len_bytes.get() as usize;
        let Progress { len: total, moved, .. } = self.progress;
        let is_read = self.command.transfer() == Transfer::ToHost;
        if is_read != reads || offset != moved || !(1..=total - moved).contains(&len) {
            let what = "a data range out of order or out of bounds";
            return Err(Error::pdu(Terminate::DATA_OUT_OF_RANGE, what));
        }
        Ok(offset..offset + len)
    }

    /// Does not believe a success without all the data: the buffer would pass on its old bytes.
    fn complete(&mut self, response: Response) {
        let Progress { len, moved, damaged } = &self.progress;
        self.completion = Some(match response.status.is_success() {
            true if *damaged => Response { status: Status::TRANSIENT_TRANSPORT_ERROR, result: 0 },
            true if moved < len => Response { status: Status::DATA_TRANSFER_ERROR, result: 0 },
            _ => response,
        });
    }
}
