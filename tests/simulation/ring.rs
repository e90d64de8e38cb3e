//! A client that fills its rings by hand, over shared memory or over a link that reorders.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_doubles::link::Client;
use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Layout};
use forebay_reactor::Reactor;
use forebay_rings::{Attachment, End, Link, LinkOp, Place, Resumption, SharedMemory};
use zerocopy::IntoBytes;

use crate::plan::{ROGUE, ms, nsid};
use crate::request::{Kind, LONGEST_BLOCKS, Outcome, Request};
use crate::service::Service;
use crate::stamps::{BLOCK, BLOCK_CELLS, CELL};
use crate::world::World;

/// Each lane has one command at a time, and a slot and a buffer of its own.
pub const LANES: usize = 4;
const LANE_BYTES: u64 = (LONGEST_BLOCKS + 1) * BLOCK;
pub const DATA_BYTES: usize = LANES * LANE_BYTES as usize;
/// What a buffer holds before a read. The cell behind the read must keep it.
const UNTOUCHED: u8 = 0x55;

pub fn layout() -> Layout {
    Layout::new(2, 32).unwrap()
}

#[derive(Clone)]
pub enum Memory {
    Shared(Arc<SharedMemory>, Arc<File>),
    Remote(Arc<Client>),
}

impl Memory {
    fn new(world: &World) -> Self {
        if world.dice.one_in(2) {
            let (memory, file) = SharedMemory::create(layout()).unwrap();
            return Self::Shared(memory, Arc::new(file.into()));
        }
        let client = Client::new(world.dice.seed(), &[layout().ring_bytes() as usize, DATA_BYTES], false);
        client.slowness.store(20, Ordering::Relaxed);
        Self::Remote(client)
    }

    pub fn data(&self, offset: u64) -> DataPointer {
        DataPointer { region: matches!(self, Self::Remote(_)).into(), offset }
    }

    /// The index of a remote memory, and the offset.
    fn locate(&self, place: Place) -> (usize, u64) {
        match (self, place) {
            (_, Place::Rings(offset)) => (0, offset),
            (Self::Shared(..), Place::Data(data)) => (0, layout().ring_bytes() + data.offset),
            (Self::Remote(_), Place::Data(data)) => (1, data.offset),
        }
    }

    pub fn load(&self, place: Place, len_bytes: usize) -> Vec<u8> {
        let (index, offset) = self.locate(place);
        match self {
            Self::Remote(client) => client.memories[index].load(offset, len_bytes),
            Self::Shared(_, file) => {
                let mut bytes = vec![0; len_bytes];
                file.read_exact_at(&mut bytes, offset).unwrap();
                bytes
            }
        }
    }

    pub fn store(&self, place: Place, bytes: &[u8]) {
        let (index, offset) = self.locate(place);
        match self {
            Self::Remote(client) => client.memories[index].store(offset, bytes),
            Self::Shared(_, file) => file.write_all_at(bytes, offset).unwrap(),
        }
    }

    fn word(&self, offset: u64) -> u64 {
        u64::from_le_bytes(self.load(Place::Rings(offset), 8).try_into().unwrap())
    }

    fn link(&self, reactor: &Reactor) -> Rc<dyn Link> {
        match self {
            Self::Shared(memory, _) => memory.link(),
            Self::Remote(client) => client.link(reactor),
        }
    }

    /// Says whether it has a link that can break.
    fn set_down(&self, is_down: bool) -> bool {
        let Self::Remote(client) = self else { return false };
        client.down.store(is_down, Ordering::Relaxed);
        true
    }
}

/// Sees a second completion of a command, which would leave no trace in the client's memory.
struct Witness {
    link: Rc<dyn Link>,
    memory: Memory,
    /// The last sequence number for each completion word.
    posted: RefCell<BTreeMap<u64, u64>>,
}

impl Link for Witness {
    fn post(&self, offset: u64, word: u64) {
        if offset >= layout().completion(0, 0) {
            let last = self.posted.borrow_mut().insert(offset, word >> 16).unwrap_or(0);
            assert!(word >> 16 > last.max(self.memory.word(offset) >> 16), "a ring command completed twice");
        }
        self.link.post(offset, word);
    }

    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        self.link.contains(data, len_bytes)
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        self.link.read(from, buf)
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        self.link.write(to, buf)
    }

    fn orders_writes(&self) -> bool {
        self.link.orders_writes()
    }

    fn is_mapped(&self) -> bool {
        self.link.is_mapped()
    }

    fn window(&self, data: DataPointer, len_bytes: usize) -> Option<IoBuf> {
        self.link.window(data, len_bytes)
    }

    fn fill(&self, data: DataPointer, len_bytes: usize, fill: &mut dyn FnMut(&mut [u8]) -> bool) -> bool {
        self.link.fill(data, len_bytes, fill)
    }
}

pub struct Ring {
    pub memory: Memory,
    world: Rc<World>,
    tenant: usize,
    attachment: RefCell<Option<Rc<Attachment>>>,
    tails: [Cell<u64>; 2],
    attachments: Cell<u64>,
}

impl Ring {
    pub fn attach(world: &Rc<World>, tenant: usize, service: &Service) -> Rc<Self> {
        let (attachment, tails, attachments) = Default::default();
        let this =
            Self { memory: Memory::new(world), world: world.clone(), tenant, attachment, tails, attachments };
        this.resume(service);
        Rc::new(this)
    }

    /// Has `service` serve the rings. Their last attachment has drained or crashed.
    pub fn resume(&self, service: &Service) {
        let resumption = (self.attachments.replace(self.attachments.get() + 1) > 0).then(Resumption::default);
        let memory = self.memory.clone();
        let is_honest = self.tenant != ROGUE;
        memory.set_down(false);
        let link = move |reactor: &Reactor| match memory.link(reactor) {
            link if is_honest => {
                Rc::new(Witness { link, memory: memory.clone(), posted: RefCell::default() })
            }
            link => link,
        };
        let reactors = service.reactors[0].peers();
        let tenant = &service.tenants[self.tenant];
        self.attachment
            .replace(Some(Attachment::resume(reactors, tenant, layout(), resumption, link).into()));
    }

    /// Breaks the link, or on shared memory suspends the attachment, and waits until that has drained.
    pub async fn sever(&self) -> End {
        let attachment = self.attachment.borrow().clone().expect("it has been attached");
        if !self.memory.set_down(true) {
            attachment.suspend();
        }
        let end = attachment.drained().await;
        // By then, no word is still on its way.
        self.world.reactor.sleep(ms(5)).await;
        end
    }

    /// How many commands the last attachment has completed.
    pub fn completed(&self) -> u64 {
        self.attachment.borrow().as_ref().map_or(0, |attachment| attachment.traffic().commands)
    }

    fn is_aborted(&self) -> bool {
        self.memory.word(Layout::ABORT) != 0
    }

    /// Gives the command's sequence number.
    pub fn submit(&self, queue: u32, slot: u16, command: Command) -> u64 {
        let tail = &self.tails[queue as usize];
        let layout = layout();
        let position = tail.replace(tail.get() + 1);
        let command = Command { slot: slot.into(), sequence: tail.get().into(), ..command };
        self.memory.store(Place::Rings(layout.held(queue, slot.into())), command.as_bytes());
        self.memory.store(Place::Rings(layout.entry(queue, position)), command.as_bytes());
        self.memory.store(Place::Rings(layout.doorbell(queue)), &(tail.get() as u32).to_le_bytes());
        tail.get()
    }

    pub async fn run(&self, lane: usize, request: &Request) -> Outcome {
        let queue = lane as u32 % 2;
        let slot = lane as u16 / 2;
        let data = self.memory.data(lane as u64 * LANE_BYTES);
        let len = request.len_bytes();
        match request.kind {
            Kind::Read => self.memory.store(Place::Data(data), &vec![UNTOUCHED; len + CELL as usize]),
            Kind::Write { .. } => self.memory.store(Place::Data(data), &request.payload()),
            _ => {}
        }
        let word = || self.memory.word(layout().completion(queue, slot.into()));
        let before = word();
        let attachments = self.attachments.get();
        let sequence = self.submit(queue, slot, encode(request, data));
        let mut pause = Duration::from_micros(100);
        while word() == before {
            assert!(!self.is_aborted(), "tenant {}'s sound rings were aborted", self.tenant);
            self.world.reactor.sleep(pause).await;
            pause = (pause * 5 / 4).min(ms(5));
        }
        assert_eq!(word() >> 16, sequence, "a slot got another command's completion");
        self.world.diary.saw_if(attachments != self.attachments.get(), "a ring command that was resumed");
        let mut bytes = Vec::new();
        if request.kind == Kind::Read {
            bytes = self.memory.load(Place::Data(data), len + CELL as usize);
            assert!(bytes.split_off(len) == [UNTOUCHED; CELL as usize], "{request:?} overran its buffer");
        }
        Some((Status(word() as u16), bytes))
    }
}

fn encode(request: &Request, data: DataPointer) -> Command {
    let nsid = nsid(request.volume);
    let lba = request.lba();
    let blocks = request.blocks();
    let skip = (request.cells.start % BLOCK_CELLS * CELL) as u32;
    let len = request.len_bytes() as u32;
    match request.kind {
        Kind::Read => Command::read(nsid, lba, blocks, data).only_bytes(skip, len),
        Kind::Write { fua: false } => Command::write(nsid, lba, blocks, data).only_bytes(skip, len),
        Kind::Write { fua: true } => {
            Command::write(nsid, lba, blocks, data).only_bytes(skip, len).force_unit_access()
        }
        Kind::Zeroes => Command::write_zeroes(nsid, lba, blocks),
        Kind::Trim => Command::trim(nsid, lba, blocks),
        Kind::Flush => Command::flush(nsid),
    }
}
