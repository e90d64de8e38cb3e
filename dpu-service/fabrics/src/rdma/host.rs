//! The host's end of a connection. One task per connection drives its queue pair.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use forebay_nvme::rdma::{ConnectAccept, ConnectReject, ConnectRequest};
use forebay_nvme::{Completion, Sgl, SglKind, Transfer};
use forebay_rdma::next_event;
use forebay_rdma_sys::{AccessFlags, Endpoint, Event, Local, Route};
use forebay_reactor::{Reactor, Readiness};
use zerocopy::{FromBytes, IntoBytes};

use super::exposure::Exposures;
use super::pair::{Happening, Pair, Step};
use super::{Fault, Orders};
use crate::initiator::slots::{Carrier, Slot, Slots, queue_pair};
use crate::initiator::{QueuePair, QueueSetup};

/// What commands ask of the connection's task.
enum Order {
    Start(usize),
    Invalidate(usize, Step),
}

/// A buffer stays in its slot until that is finished or the queue pair is gone.
struct Connection {
    slots: Slots<()>,
    orders: Orders<Order>,
}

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
    let queue = queue_pair(reactor, driver.connection.clone(), setup);
    reactor.spawn(driver.run());
    Ok(queue)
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
    let depth = granted.get().min(setup.depth.into()) as u8;
    Ok(Driver {
        exposures,
        pair,
        connection: Rc::new(Connection { slots: Slots::new(depth), orders: Orders::new(depth.into()) }),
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

impl Carrier for Connection {
    type Progress = ();

    fn slots(&self) -> &Slots<()> {
        &self.slots
    }

    /// A tenant's mapping is not registered.
    fn fills_shared_buffers(&self) -> bool {
        false
    }

    fn start(&self, index: usize, slot: &mut Slot<()>) {
        if slot.command.transfer() == Transfer::ToHost {
            // Nothing tells us how much a controller wrote, and the old bytes may be another tenant's.
            slot.buf.fill(0);
        }
        self.orders.push(Order::Start(index));
    }
}

impl Driver {
    async fn run(mut self) {
        let connection = self.connection.clone();
        let turns = poll_fn(|cx| self.turn(cx).err().map_or(Poll::Pending, Poll::Ready));
        if let Some(fault) = connection.slots.while_open(turns).await {
            connection.slots.close(&fault.to_string());
        }
        // The device lets go of the buffers with the queue pair and the exposures.
        drop(self);
        connection.slots.release_all();
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        let Self { exposures, pair, connection, .. } = self;
        pair.poll(cx, |happening| match happening {
            Happening::Received { capsule, invalidated } => {
                complete(connection, exposures, capsule, invalidated)
            }
            Happening::Done(index) => {
                connection.slots.update(index, |slot| slot.in_use = false);
                Ok(())
            }
        })?;
        while let Some(order) = self.connection.orders.next(cx) {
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
            let access = if writes { AccessFlags::REMOTE_READ } else { AccessFlags::REMOTE_WRITE };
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
    Connection { slots, orders }: &Connection,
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
    invalidate.into_iter().for_each(|step| orders.push(Order::Invalidate(index, step)));
    Ok(())
}
