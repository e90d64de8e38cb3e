//! An NVMe/TCP host with one controller, which it sets up again when it has lost it. It sends nothing twice.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange};
use forebay_nvme::{Command, Opcode, Status};
use futures_util::future::select_all;
use tokio::sync::{Mutex, Notify, oneshot};
use zerocopy::IntoBytes;

use crate::plan::{SERVICE, ms, nsid, subsystem_nqn};
use crate::request::{Kind, Outcome, Request};
use crate::session::{Door, Message, Session, capsule, data_pdus};
use crate::world::World;

struct Pending {
    /// To send on request, or received so far.
    data: Vec<u8>,
    reply: oneshot::Sender<(Status, Vec<u8>)>,
}

struct Queue {
    session: Session,
    sending: Mutex<()>,
    last_cid: Cell<u16>,
    pending: RefCell<BTreeMap<u16, Pending>>,
}

impl Queue {
    async fn send(&self, bytes: &[u8]) {
        let _turn = self.sending.lock().await;
        self.session.send(bytes).await;
    }

    /// Returns when the connection ends.
    async fn serve(&self) {
        const UNKNOWN: &str = "a PDU for a command that has completed, or was never sent";
        while let Some(message) = self.session.receive().await {
            match message {
                Message::Response(completion) => {
                    let Pending { data, reply } =
                        self.pending.borrow_mut().remove(&completion.cid.get()).expect(UNKNOWN);
                    drop(reply.send((completion.status(), data)));
                }
                Message::Data(range, bytes) => {
                    self.pending
                        .borrow_mut()
                        .get_mut(&range.cid.get())
                        .expect(UNKNOWN)
                        .data
                        .extend_from_slice(&bytes);
                }
                Message::ReadyFor(range) => {
                    let pdus =
                        data_pdus(range, &self.pending.borrow().get(&range.cid.get()).expect(UNKNOWN).data);
                    self.send(&pdus).await;
                }
            }
        }
    }
}

/// Its task owns it.
struct Controller {
    queues: Vec<Rc<Queue>>,
    leave: Notify,
}

pub struct Host {
    world: Rc<World>,
    tenant: usize,
    controller: RefCell<Weak<Controller>>,
    connecting: Mutex<()>,
}

impl Host {
    pub fn new(world: &Rc<World>, tenant: usize) -> Self {
        Self { world: world.clone(), tenant, controller: RefCell::default(), connecting: Mutex::new(()) }
    }

    pub fn connections(&self) -> usize {
        self.controller.borrow().upgrade().map_or(0, |controller| 1 + controller.queues.len())
    }

    pub fn disconnect(&self) {
        self.controller.take().upgrade().inspect(|controller| controller.leave.notify_one());
    }

    /// Returns once the host has a controller.
    pub async fn connect(&self) {
        let _turn = self.connecting.lock().await;
        while self.connections() == 0 {
            if let Err(status) = self.try_to_connect().await {
                self.world
                    .trace
                    .saw_if(status == Status::CONNECT_INVALID_HOST, "a host that was taken off its list");
                self.world.trace.log(format!("host {} cannot connect: {status}", self.tenant));
                self.world.reactor.sleep(ms(10)).await;
            }
        }
    }

    async fn try_to_connect(&self) -> Result<(), Status> {
        let world = self.world.clone();
        let tenant = self.tenant;
        let upsets = world.upsets[tenant].get();
        let nqn = subsystem_nqn(tenant);
        let door = Door { world: &world, address: world.random.pick(&SERVICE), tenant, nqn: &nqn };
        let (admin, cntlid, count) = door.controller(2).await?;
        let mut queues = Vec::new();
        for qid in 1..=count {
            let (session, _) = door.queue(qid, cntlid).await?;
            let (sending, last_cid, pending) = Default::default();
            queues.push(Rc::new(Queue { session, sending, last_cid, pending }));
        }
        let controller = Rc::new(Controller { queues, leave: Notify::new() });
        self.controller.replace(Rc::downgrade(&controller));
        self.world.reactor.spawn(async move {
            let is_lost = tokio::select! {
                biased;
                () = controller.leave.notified() => false,
                _ = select_all(controller.queues.iter().map(|queue| Box::pin(queue.serve()))) => true,
                _ = admin.receive() => true,
            };
            assert!(
                !is_lost || world.upsets[tenant].get() != upsets,
                "tenant {tenant}'s host was dropped for no reason"
            );
            for lost in controller.queues.iter().map(|queue| queue.pending.take()) {
                world.trace.saw_if(!lost.is_empty(), "a host's command that was lost with its connection");
            }
        });
        Ok(())
    }

    /// Call it right after [`Self::connect`].
    pub async fn run(&self, lane: usize, request: &Request) -> Outcome {
        let controller = self.controller.borrow().upgrade();
        let queue = controller.map(|it| it.queues[lane % it.queues.len()].clone()).expect("it is connected");
        let (command, data) = encode(request);
        let len = if request.kind == Kind::Read { request.len_bytes() } else { data.len() };
        let cid = queue.last_cid.replace(queue.last_cid.get().wrapping_add(1));
        let bytes = capsule(command, cid, &data, len);
        let (reply, outcome) = oneshot::channel();
        queue.pending.borrow_mut().insert(cid, Pending { data, reply });
        queue.send(&bytes).await;
        let (status, data) = outcome.await.ok()?;
        Some((status, if request.kind == Kind::Read { data } else { Vec::new() }))
    }
}

fn encode(request: &Request) -> (Command, Vec<u8>) {
    let nsid = nsid(request.volume);
    let lba = request.lba();
    let count = request.blocks();
    let blocks = |opcode, fua| Blocks { lba, count, fua, deallocate: false }.command(opcode, nsid);
    match request.kind {
        Kind::Read => (blocks(Opcode::READ, false), Vec::new()),
        Kind::Write { fua } => (blocks(Opcode::WRITE, fua), request.payload()),
        Kind::Zeroes => (blocks(Opcode::WRITE_ZEROES, false), Vec::new()),
        Kind::Flush => (Command::new(Opcode::FLUSH, nsid), Vec::new()),
        Kind::Trim => {
            let range = DatasetRange { blocks: count.into(), lba: lba.into(), ..DatasetRange::default() };
            (DatasetManagement { ranges: 1, deallocate: true }.command(nsid), range.as_bytes().into())
        }
    }
}
