//! A host that a test drives PDU by PDU. It shares none of the initiator's code, and like Linux it
//! keeps flow control on and fences nothing.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

pub use forebay_doubles::wire::{pdu, read_pdu, write_all};
use forebay_net::{Network, Stream};
use forebay_nvme::admin::{AsyncEvent, Feature, GetLog, Identify};
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property};
use forebay_nvme::identify::Cns;
use forebay_nvme::log::LogId;
use forebay_nvme::nvm::Blocks;
use forebay_nvme::tcp::{DataRange, Initialize, PduKind};
use forebay_nvme::{ALL_NAMESPACES, Command, Completion, Opcode, Sgl, SglKind, Status, Text};
use zerocopy::{FromBytes, IntoBytes};

use crate::world::*;

/// How long, in virtual time, a host waits before it concludes that nothing comes.
const SILENCE: Duration = Duration::from_secs(1);

pub fn blocks(opcode: Opcode, nsid: u32, lba: u64, count: u32) -> Command {
    Blocks { lba, count, fua: false, deallocate: false }.command(opcode, nsid)
}

#[derive(Debug, PartialEq)]
pub enum Heard {
    Pdu(Vec<u8>),
    Closed,
    Nothing,
}

#[derive(Debug)]
pub struct Answer {
    pub completion: Completion,
    pub data: Vec<u8>,
}

impl Answer {
    pub fn status(&self) -> Status {
        self.completion.status().kind()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status(), Status::SUCCESS);
        self
    }

    #[track_caller]
    pub fn result(self) -> u64 {
        self.ok().completion.result.get()
    }
}

pub struct RawQueue<'w> {
    world: &'w World,
    stream: Rc<dyn Stream>,
    last_cid: u16,
    /// Data to send on request, or data received so far.
    data: BTreeMap<u16, Vec<u8>>,
    completed: BTreeMap<u16, Completion>,
}

impl<'w> RawQueue<'w> {
    /// A connection on which nothing has been said.
    pub fn dial(world: &'w World, index: u8) -> Self {
        let stream = world
            .run(world.net.connect(&world.reactors[0], address(index), Default::default()))
            .unwrap()
            .into();
        // The high bits show that the target does not take an ID for an index.
        Self { world, stream, last_cid: 0xf000, data: BTreeMap::new(), completed: BTreeMap::new() }
    }

    pub fn open(world: &'w World, index: u8) -> Self {
        let queue = Self::dial(world, index);
        queue.send_bytes(pdu(PduKind::IC_REQ, 0, Initialize::default().as_bytes(), &[]));
        assert!(
            matches!(queue.hear(), Heard::Pdu(response) if response[..8] == [1, 0, 128, 0, 128, 0, 0, 0])
        );
        queue
    }

    pub fn send_bytes(&self, bytes: Vec<u8>) {
        let stream = self.stream.clone();
        self.world.run(async move { write_all(&*stream, &bytes).await });
    }

    pub fn hear(&self) -> Heard {
        let stream = self.stream.clone();
        let reactor = self.world.reactors[0].clone();
        match self.world.run(async move { reactor.timeout(SILENCE, read_pdu(&*stream)).await }) {
            Ok(pdu) => pdu.map_or(Heard::Closed, Heard::Pdu),
            Err(_) => Heard::Nothing,
        }
    }

    /// Sends a command whose data pointer covers `len` bytes, and returns its ID. Up to 8 KiB of `data`
    /// go in the capsule.
    pub fn send(&mut self, mut command: Command, data: &[u8], len: usize) -> u16 {
        self.last_cid = self.last_cid.wrapping_add(1);
        let in_capsule = (1..=8192).contains(&data.len());
        command.cid = self.last_cid.into();
        command.sgl = Sgl::new(if in_capsule { SglKind::IN_CAPSULE } else { SglKind::TRANSPORT }, len as u32);
        self.data.insert(self.last_cid, if in_capsule { Vec::new() } else { data.into() });
        self.send_bytes(pdu(
            PduKind::CAPSULE_CMD,
            0,
            command.as_bytes(),
            if in_capsule { data } else { &[] },
        ));
        self.last_cid
    }

    /// Serves the connection until the command completes, the connection closes or all is quiet.
    pub fn answer(&mut self, cid: u16) -> Option<Answer> {
        while !self.completed.contains_key(&cid) {
            let Heard::Pdu(bytes) = self.hear() else { return None };
            let range = DataRange::read_from_bytes(&bytes[8..24]).unwrap();
            match PduKind(bytes[0]) {
                PduKind::CAPSULE_RESP => {
                    let completion = Completion::read_from_bytes(&bytes[8..]).unwrap();
                    assert!(
                        self.completed.insert(completion.cid.get(), completion).is_none(),
                        "completed twice"
                    );
                }
                PduKind::C2H_DATA => self.data.get_mut(&range.cid.get()).unwrap().extend(&bytes[24..]),
                PduKind::R2T => {
                    let wanted = &self.data[&range.cid.get()][range.offset.get() as usize..];
                    for (index, piece) in wanted[..range.len_bytes.get() as usize].chunks(20_000).enumerate()
                    {
                        let offset = range.offset + index as u32 * 20_000;
                        let len_bytes = (piece.len() as u32).into();
                        let fields = DataRange { offset, len_bytes, ..range };
                        self.send_bytes(pdu(PduKind::H2C_DATA, 0, fields.as_bytes(), piece));
                    }
                }
                kind => panic!("unexpected {kind:?}"),
            }
        }
        Some(Answer { completion: self.completed[&cid], data: self.data.remove(&cid).unwrap() })
    }

    /// Runs a command that takes `data`.
    #[track_caller]
    pub fn run(&mut self, command: Command, data: &[u8]) -> Answer {
        let cid = self.send(command, data, data.len());
        self.answer(cid).expect("a completion")
    }

    /// Runs a command that gives `len` bytes.
    #[track_caller]
    pub fn fetch(&mut self, command: Command, len: usize) -> Answer {
        let cid = self.send(command, &[], len);
        self.answer(cid).expect("a completion")
    }

    pub fn connect(&mut self, connect: Connect, nqn: &str, host: &str, cntlid: u16) -> Answer {
        let host_id = [*host.as_bytes().last().unwrap(); 16];
        let subnqn = Text::terminated(nqn);
        let hostnqn = Text::terminated(host);
        let data = ConnectData { host_id, cntlid: cntlid.into(), subnqn, hostnqn, ..Default::default() };
        self.run(connect.command(), data.as_bytes())
    }

    pub fn write(&mut self, lba: u64, data: &[u8]) -> Status {
        self.run(blocks(Opcode::WRITE, 1, lba, (data.len() / BLOCK) as u32), data).status()
    }

    pub fn read(&mut self, lba: u64) -> Answer {
        self.fetch(blocks(Opcode::READ, 1, lba, 1), BLOCK)
    }
}

pub const ADMIN: Connect =
    Connect { format: 0, qid: 0, entries: 32, no_flow_control: false, keep_alive_ms: 0 };
pub const ENABLE: u64 = 0x46_0001;

/// A running controller with all events enabled.
pub struct RawHost<'w> {
    pub admin: RawQueue<'w>,
    pub cntlid: u16,
    index: u8,
    nqn: String,
    host: String,
    event_request: Option<u16>,
}

impl<'w> RawHost<'w> {
    pub fn new(world: &'w World, index: u8, nqn: &str, host: &str) -> Self {
        let mut admin = RawQueue::open(world, index);
        let cntlid = admin.connect(ADMIN, nqn, host, ANY_CONTROLLER).result() as u16;
        admin.run(Property::CONFIGURATION.set(ENABLE), &[]).ok();
        admin.run(Feature::ASYNC_EVENTS.set(u32::MAX), &[]).ok();
        Self { admin, cntlid, index, nqn: nqn.into(), host: host.into(), event_request: None }
    }

    pub fn io_queue(&self, qid: u16) -> RawQueue<'w> {
        let mut queue = RawQueue::open(self.admin.world, self.index);
        queue.connect(Connect { qid, entries: 128, ..ADMIN }, &self.nqn, &self.host, self.cntlid).ok();
        queue
    }

    pub fn identify<T: FromBytes>(&mut self, cns: Cns, nsid: u32) -> T {
        T::read_from_bytes(&self.admin.fetch(Identify { cns, nsid, csi: 0 }.command(), 4096).ok().data)
            .unwrap()
    }

    pub fn log(&mut self, id: LogId, offset: usize, len: usize) -> Vec<u8> {
        let get = GetLog { id, offset: offset as u64, len_bytes: len as u64, ..GetLog::default() };
        self.admin.fetch(get.command(ALL_NAMESPACES), len).ok().data
    }

    /// The events that come before all is quiet. One request stays outstanding.
    pub fn events(&mut self) -> Vec<AsyncEvent> {
        std::iter::from_fn(|| {
            let request = Command::new(Opcode::ASYNC_EVENT_REQUEST, 0);
            let cid = *self.event_request.get_or_insert_with(|| self.admin.send(request, &[], 0));
            let event = AsyncEvent::from_bits(self.admin.answer(cid)?.result() as u32);
            self.event_request = None;
            Some(event)
        })
        .collect()
    }
}
