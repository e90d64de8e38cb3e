//! The host's end of a connection. One task per connection drives its queue pair.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use forebay_block::IoBuf;
use forebay_nvme::rdma::{ConnectAccept, ConnectReject, ConnectRequest};
use forebay_nvme::{Command, Completion, Opcode, Sgl, SglKind, Transfer};
use forebay_rdma::next_event;
use forebay_rdma_sys::{Access, Endpoint, Event, Local, Route};
use forebay_reactor::{Op, Reactor, Readiness};
use tokio::sync::watch;
use zerocopy::{FromBytes, IntoBytes};

use super::Fault;
use super::exposure::Exposures;
use super::pair::{Happening, Pair, Step};
use super::slots::{Order, Slots};
use crate::initiator::{Lost, QueuePair, QueueSetup};

/// A command times out after this many whole ticks of the connection's clock.
const TIMEOUT_TICKS: u32 = 8;

struct Connection {
    slots: Slots,
    failure: watch::Sender<Option<String>>,
}

struct RdmaQueue(Rc<Connection>);

/// Its fields are dropped in this order, so the buffers in the slots are the last to go.
struct Driver {
    exposures: Exposures,
    pair: Pair<usize>,
    connection: Rc<Connection>,
    in_capsule_bytes: usize,
}

/// Connects, and agrees on the queue's size. The caller sets the deadline.
pub(crate) async fn open(
    reactor: &Reactor,
    address: SocketAddr,
    setup: QueueSetup,
) -> Result<Box<dyn QueuePair>, String> {
    let driver =
        connect(reactor, address, setup).await.map_err(|fault| format!("cannot connect: {fault}"))?;
    let queue = RdmaQueue(driver.connection.clone());
    reactor.spawn(driver.run(reactor.clone(), setup));
    Ok(Box::new(queue))
}

async fn connect(reactor: &Reactor, address: SocketAddr, setup: QueueSetup) -> Result<Driver, Fault> {
    let source = setup.route.interface.map(|interface| interface.source_for(address)).transpose()?;
    let endpoint =
        Readiness::new(reactor, Endpoint::resolve(address, Route { source, tos: setup.route.tos })?)?;
    match next_event(&endpoint).await? {
        Event::Resolved => {}
        other => return Err(refusal(other)),
    }
    let exposures = Exposures::new(&endpoint.get_ref().device()?, setup.depth.into())?;
    let entries = u16::from(setup.depth) + 1;
    let pair = Pair::new(reactor, endpoint, &exposures.domain, entries.into(), size_of::<Completion>())?;
    let request = ConnectRequest {
        qid: setup.qid.into(),
        host_receive_entries: entries.into(),
        host_send_size: (entries - 1).into(),
        cntlid: setup.cntlid.into(),
        ..ConnectRequest::default()
    };
    pair.endpoint.get_ref().connect(request.as_bytes())?;
    let accept = match next_event(&pair.endpoint).await? {
        Event::Established(data) => ConnectAccept::read_from_prefix(&data).ok().map(|(accept, _)| accept),
        other => return Err(refusal(other)),
    };
    let granted = accept.filter(|accept| accept.format == 0 && accept.controller_receive_entries != 0);
    let granted =
        granted.ok_or(Fault::Protocol("an answer that is not NVMe/RDMA's"))?.controller_receive_entries;
    let slots = Slots::new(granted.get().min(setup.depth.into()) as u8);
    Ok(Driver {
        exposures,
        pair,
        connection: Rc::new(Connection { slots, failure: watch::Sender::new(None) }),
        // An admin queue's capsules have room for no data.
        in_capsule_bytes: if setup.is_admin { 0 } else { setup.in_capsule_bytes },
    })
}

fn refusal(event: Event) -> Fault {
    let cause = match event {
        Event::Failed(error) => return error.into(),
        Event::Rejected { by_peer: false, .. } => "nothing listens there".into(),
        Event::Rejected { private_data, .. } => {
            let reject = ConnectReject::read_from_prefix(&private_data).unwrap_or_default().0;
            format!("the target refused the queue: {}", reject.reason())
        }
        Event::Resolved | Event::Established(_) | Event::Disconnected => return Fault::Closed,
    };
    io::Error::other::<String>(cause).into()
}

impl QueuePair for RdmaQueue {
    fn submit<'a>(&'a self, command: Command, buf: &'a mut IoBuf) -> Op<'a, Result<Completion, Lost>> {
        Op::new(self.0.slots.submit(command, buf))
    }

    fn close(&self, cause: &str) {
        self.0.fail(cause);
    }

    fn closed(&self) -> Op<'_, String> {
        Op::new(self.0.failed())
    }
}

impl Drop for RdmaQueue {
    fn drop(&mut self) {
        self.0.fail("the queue was dropped");
    }
}

impl Connection {
    fn fail(&self, cause: &str) {
        self.slots.close();
        self.failure.send_modify(|failure| *failure = failure.take().or_else(|| Some(cause.into())));
    }

    async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    async fn until_a_command_is_late(&self, reactor: &Reactor, setup: QueueSetup) {
        let is_untimed =
            |opcode| setup.is_admin && matches!(opcode, Opcode::ASYNC_EVENT_REQUEST | Opcode::FENCE);
        loop {
            reactor.sleep(setup.timeout / TIMEOUT_TICKS).await;
            let mut slots = self.slots.all.borrow_mut();
            for slot in slots.iter_mut().filter(|slot| slot.is_running() && !is_untimed(slot.command.opcode))
            {
                slot.age += 1;
                if slot.age > TIMEOUT_TICKS {
                    return;
                }
            }
        }
    }
}

impl Driver {
    async fn run(mut self, reactor: Reactor, setup: QueueSetup) {
        let connection = self.connection.clone();
        let cause = tokio::select! {
            biased;
            cause = connection.failed() => cause,
            fault = poll_fn(|cx| self.turn(cx).err().map_or(Poll::Pending, Poll::Ready)) => fault.to_string(),
            () = connection.until_a_command_is_late(&reactor, setup) => {
                format!("a command took longer than {:?}", setup.timeout)
            }
        };
        connection.fail(&cause);
        drop(self);
        connection.slots.release_all();
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Self { exposures, pair, connection, .. } = self;
        pair.poll(cx, |happening| match happening {
            Happening::Received { capsule, invalidated } => {
                complete(&connection.slots, exposures, capsule, invalidated)
            }
            Happening::Done(index) => {
                connection.slots.update(index, |slot| slot.in_use = false);
                Ok(())
            }
        })?;
        while let Some(order) = self.connection.slots.orders.next(cx) {
            match order {
                Order::Start(index) => self.start(index)?,
                // SAFETY: it names no memory.
                Order::Invalidate(index, step) => unsafe { self.pair.push(step, Some(index)) },
            }
        }
        self.pair.flush()
    }

    fn start(&mut self, index: usize) -> Result<(), Fault> {
        let slot = &mut self.connection.slots.all.borrow_mut()[index];
        let (mut command, mut tail, len) = (slot.command, Local::default(), slot.buf.len());
        let writes = command.transfer() == Transfer::ToController;
        if len == 0 {
            command.sgl = Sgl::new(SglKind::KEYED, 0);
        } else if writes && command.fabrics_kind().is_none() && len <= self.in_capsule_bytes {
            (command.sgl, tail) =
                (Sgl::new(SglKind::IN_CAPSULE, len as u32), self.pair.keys.local(&slot.buf)?);
            slot.in_use = true;
        } else {
            let access = if writes { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
            // SAFETY: the slot keeps its buffer until `complete` has ended the exposure, or we are dropped.
            unsafe {
                let (sgl, bind) = self.exposures.open(index, &slot.buf, access, &self.pair.keys)?;
                bind.into_iter().for_each(|bind| self.pair.push(bind, None));
                command.sgl = sgl;
            }
        }
        slot.was_sent = true;
        // SAFETY: a slot that is in use keeps its buffer until the token is back, or we are dropped.
        unsafe { self.pair.push(Step::send(command.as_bytes(), tail, None), slot.in_use.then_some(index)) };
        Ok(())
    }
}

fn complete(
    slots: &Slots,
    exposures: &mut Exposures,
    capsule: &[u8],
    invalidated: Option<u32>,
) -> Result<(), Fault> {
    let completion = Completion::read_from_bytes(capsule).map_err(|_| Fault::Protocol("a short response"))?;
    let index = slots.find(completion.cid.get());
    let index = index.ok_or(Fault::Protocol("a response to a command that it does not have"))?;
    let invalidate = exposures.close(index, invalidated)?;
    slots.update(index, |slot| {
        slot.in_use |= invalidate.is_some();
        slot.completion = Some(completion);
    });
    invalidate.into_iter().for_each(|step| slots.orders.push(Order::Invalidate(index, step)));
    Ok(())
}
