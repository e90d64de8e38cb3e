//! The host's end of a connection. One task per connection drives its queue pair.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use forebay_nvme::rdma::{ConnectAccept, ConnectReject, ConnectRequest};
use forebay_nvme::tcp::Digests;
use forebay_nvme::{Completion, Sgl, SglKind, Transfer};
use forebay_rdma::next_event;
use forebay_rdma_sys::{AccessFlags, Endpoint, Event, Local, Route};
use forebay_reactor::{Reactor, Readiness};
use zerocopy::{FromBytes, IntoBytes};

use super::Mailbox;
use super::exposure::Exposures;
use super::pair::{Pair, PairEvent, Step};
use crate::transport::{Error, HostCommands, HostConnection, Opened, QueueSetup, Submitted, queue_pair};

/// What commands ask of the connection's task.
enum Job {
    Start(usize),
    Invalidate(usize, Step),
}

/// A buffer stays in its slot until that is finished or the queue pair is gone.
struct Connection {
    commands: HostCommands<()>,
    jobs: Mailbox<Job>,
}

/// Its fields are dropped in this order, so the buffers in the slots are the last to go.
struct Driver {
    exposures: Exposures,
    pair: Pair<usize>,
    connection: Rc<Connection>,
    in_capsule_bytes: usize,
}

/// Connects, and agrees on the queue's size. The caller sets the deadline.
pub(crate) async fn open(reactor: &Reactor, address: SocketAddr, setup: QueueSetup) -> Result<Opened, Error> {
    let driver = connect(reactor, address, setup).await.map_err(|error| Error::Connect(error.into()))?;
    let queue = queue_pair(reactor, driver.connection.clone(), setup);
    reactor.spawn(driver.run());
    Ok(Opened { queue, cipher_suite: String::new(), digests: Digests::new() })
}

async fn connect(reactor: &Reactor, address: SocketAddr, setup: QueueSetup) -> Result<Driver, Error> {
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
        granted.ok_or(Error::Protocol("an answer that is not NVMe/RDMA's"))?.controller_receive_entries;
    let depth = granted.get().min(setup.depth.into()) as u8;
    Ok(Driver {
        exposures,
        pair,
        connection: Rc::new(Connection {
            commands: HostCommands::new(depth),
            jobs: Mailbox::new(depth.into()),
        }),
        // An admin queue's capsules have room for no data.
        in_capsule_bytes: if setup.qid == 0 { 0 } else { setup.in_capsule_bytes },
    })
}

fn refusal(event: Event) -> Error {
    let cause = match event {
        Event::Failed(error) => return error.into(),
        Event::Rejected { by_peer: false, .. } => "nothing listens there".into(),
        Event::Rejected { private_data, .. } => {
            let reject = ConnectReject::read_from_prefix(&private_data).unwrap_or_default().0;
            format!("the target refused the queue: {}", reject.reason())
        }
        Event::Resolved | Event::Established(_) | Event::Disconnected => return Error::Closed,
    };
    io::Error::other::<String>(cause).into()
}

impl HostConnection for Connection {
    type Progress = ();

    fn commands(&self) -> &HostCommands<()> {
        &self.commands
    }

    /// A tenant's mapping is not registered.
    fn fills_shared_buffers(&self) -> bool {
        false
    }

    fn start(&self, slot: usize, submitted: &mut Submitted<()>) {
        if submitted.command.transfer() == Transfer::ToHost {
            // Nothing tells us how much a controller wrote, and the old bytes may be another tenant's.
            submitted.buf.fill(0);
        }
        self.jobs.push(Job::Start(slot));
    }
}

impl Driver {
    async fn run(mut self) {
        let connection = self.connection.clone();
        let turns = poll_fn(|cx| self.turn(cx).err().map_or(Poll::Pending, Poll::Ready));
        if let Some(error) = connection.commands.while_open(turns).await {
            connection.commands.close(error);
        }
        // The device lets go of the buffers with the queue pair and the exposures.
        drop(self);
        connection.commands.release_all();
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        let Self { exposures, pair, connection, .. } = self;
        pair.poll(cx, |event| match event {
            PairEvent::Received { capsule, invalidated } => {
                complete(connection, exposures, capsule, invalidated)
            }
            PairEvent::Done(slot) => {
                connection.commands.update(slot, |it| it.in_use = false);
                Ok(())
            }
        })?;
        while let Some(job) = self.connection.jobs.next(cx) {
            match job {
                Job::Start(slot) => self.start(slot)?,
                // SAFETY: it names no memory.
                Job::Invalidate(slot, step) => unsafe { self.pair.push(step, Some(slot)) },
            }
        }
        self.pair.flush()
    }

    fn start(&mut self, slot: usize) -> Result<(), Error> {
        let submitted = &mut self.connection.commands.get(slot);
        let mut command = submitted.command;
        let mut tail = Local::default();
        let len = submitted.buf.len();
        let writes = command.transfer() == Transfer::ToController;
        if len == 0 {
            command.sgl = Sgl::new(SglKind::KEYED, 0);
        } else if writes && command.fabrics_kind().is_none() && len <= self.in_capsule_bytes {
            command.sgl = Sgl::new(SglKind::IN_CAPSULE, len as u32);
            tail = self.pair.keys.local(&submitted.buf)?;
            submitted.in_use = true;
        } else {
            let access = if writes { AccessFlags::REMOTE_READ } else { AccessFlags::REMOTE_WRITE };
            // SAFETY: the slot keeps its buffer until `complete` has ended the exposure, or we are dropped.
            unsafe {
                let (sgl, bind) = self.exposures.open(slot, &submitted.buf, access, &self.pair.keys)?;
                bind.into_iter().for_each(|bind| self.pair.push(bind, None));
                command.sgl = sgl;
            }
        }
        submitted.was_sent = true;
        // SAFETY: a command that is in use keeps its buffer until the token is back, or we are dropped.
        unsafe {
            self.pair.push(Step::send(command.as_bytes(), tail, None), submitted.in_use.then_some(slot))
        };
        Ok(())
    }
}

fn complete(
    Connection { commands, jobs }: &Connection,
    exposures: &mut Exposures,
    capsule: &[u8],
    invalidated: Option<u32>,
) -> Result<(), Error> {
    let completion = Completion::read_from_bytes(capsule).map_err(|_| Error::Protocol("a short response"))?;
    let slot = commands.find(completion.cid.get());
    let slot = slot.ok_or(Error::Protocol("a response to a command that it does not have"))?;
    let invalidate = exposures.close(slot, invalidated)?;
    commands.update(slot, |submitted| {
        submitted.in_use |= invalidate.is_some();
        submitted.completion = Some(completion);
    });
    invalidate.into_iter().for_each(|step| jobs.push(Job::Invalidate(slot, step)));
    Ok(())
}
