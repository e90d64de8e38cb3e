//! What the rogue does. It only ever writes one byte value, so any other that it gets back is not its own.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use forebay_nvme::admin::{GetLog, Identify};
use forebay_nvme::identify::Cns;
use forebay_nvme::log::LogId;
use forebay_nvme::nvm::Blocks;
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode, Status};
use forebay_queue::Command as Entry;
use forebay_rings::{End, Place};
use zerocopy::IntoBytes;

use crate::plan::{FIRST_BLOCKS, ROGUE, ROGUE_VOLUME, SERVICE, ms, nsid, subsystem_nqn};
use crate::ring::{self, DATA_BYTES, Ring};
use crate::service::Service;
use crate::session::{Door, Message, Session, capsule, data_pdus};
use crate::stamps::{self, BLOCK};
use crate::world::World;

const OWN: u8 = 0xee;
const VOLUME_BYTES: usize = (FIRST_BLOCKS * BLOCK) as usize;

fn assert_own(bytes: &[u8], what: &str) {
    let is_own = |piece: &[u8]| {
        piece == [0; 512] || piece == [OWN; 512] || piece.iter().all(|byte| matches!(*byte, 0 | OWN))
    };
    let source = || stamps::foreign_volume(bytes, None);
    assert!(bytes.chunks(512).all(is_own), "the rogue got stale bytes in {what}; of volume {:x?}", source());
}

fn transfer(opcode: Opcode, lba: u64, count: u64) -> Command {
    Blocks { lba, count: count as u32, fua: false, deallocate: false }.command(opcode, nsid(ROGUE_VOLUME))
}

pub struct Rogue {
    world: Rc<World>,
    service: Rc<Service>,
    nqn: String,
    is_at_work: Cell<bool>,
    must_stop: Cell<bool>,
}

impl Rogue {
    pub fn new(world: &Rc<World>, service: &Rc<Service>) -> Rc<Self> {
        let world = world.clone();
        let service = service.clone();
        let nqn = subsystem_nqn(ROGUE);
        Rc::new(Self { world, service, nqn, is_at_work: false.into(), must_stop: false.into() })
    }

    pub fn is_at_work(&self) -> bool {
        self.is_at_work.get()
    }

    pub fn stop(&self) {
        self.must_stop.set(true);
    }

    /// A misdeed first asks once its harm is in place.
    pub fn goes_on(&self) -> bool {
        self.is_at_work.set(true);
        !self.must_stop.get()
    }

    pub fn door(&self) -> Door<'_> {
        Door { world: &self.world, address: SERVICE[0], tenant: ROGUE, nqn: &self.nqn }
    }

    /// The admin queue and the I/O queues, which land on the reactors in turn.
    async fn connect<const QUEUES: usize>(&self) -> (Session, [Session; QUEUES]) {
        let (admin, cntlid, _) = self.door().controller(QUEUES as u16).await.unwrap();
        let mut queues = Vec::new();
        for qid in 1..=QUEUES as u16 {
            queues.push(self.door().queue(qid, cntlid).await.unwrap().0);
        }
        (admin, queues.try_into().ok().unwrap())
    }

    async fn pause(&self, most: Duration) {
        self.world.reactor.sleep(self.world.random.up_to(most)).await;
    }

    /// Shows whatever a write without all its data has stored.
    pub async fn read_volume(&self) {
        let (_admin, [queue]) = self.connect().await;
        let (_, data) = queue.call(transfer(Opcode::READ, 0, FIRST_BLOCKS), &[], VOLUME_BYTES).await.unwrap();
        assert_own(&data, "its volume");
    }

    fn attach(&self) -> Rc<Ring> {
        let ring = Ring::attach(&self.world, ROGUE, &self.service);
        ring.client.store(Place::Data(ring.client.data(0)), &vec![OWN; DATA_BYTES / 2]);
        ring
    }

    /// A read or a write of any bytes, now and then in another tenant's volume.
    fn entry(&self, ring: &Ring) -> Entry {
        let random = &self.world.random;
        let volume = if random.one_in(4) { random.index(ROGUE_VOLUME) } else { ROGUE_VOLUME };
        let skip = random.below(BLOCK);
        let len = 1 + random.below(10 * BLOCK);
        let blocks = (skip + len).div_ceil(BLOCK) as u32;
        let data = ring.client.data(random.below(DATA_BYTES as u64));
        let build = random.pick(&[Entry::read, Entry::write]);
        build(nsid(volume), random.below(FIRST_BLOCKS), blocks, data).only_bytes(skip as u32, len as u32)
    }

    async fn leave(&self, ring: &Ring) -> End {
        let end = ring.sever().await;
        assert_own(&ring.client.load(Place::Data(ring.client.data(0)), DATA_BYTES), "its buffers");
        end
    }

    pub async fn scribble(&self) {
        let World { random, trace, .. } = &*self.world;
        let layout = ring::layout();
        while self.goes_on() {
            let ring = self.attach();
            for slot in 0..24 {
                let mut entry = self.entry(&ring);
                entry.as_mut_bytes()[random.index(64)] ^= random.pick(&[0, 1, 0x80]);
                ring.client.submit(slot as u32 % 2, slot, entry);
                let near = random.pick(&[layout.doorbell(0), layout.entry(0, 0), layout.held(0, 0), 0]);
                let offset = near + random.below(random.pick(&[8, 512, 2048]));
                let noise: Vec<_> =
                    (0..random.pick(&[0, 0, 1, 8, 200])).map(|_| random.below(256) as u8).collect();
                ring.client.store(Place::Rings(offset), &noise);
                self.pause(Duration::from_micros(300)).await;
            }
            let end = self.leave(&ring).await;
            trace.saw_if(matches!(end, End::Mangled { .. }), "rings that were found mangled");
            trace.saw_if(ring.completed() > 0, "a scribbled command that got a status");
            // The service then rebuilds its state from the same rings.
            ring.resume(&self.service);
            self.pause(ms(2)).await;
            self.leave(&ring).await;
        }
    }

    /// Asks each reactor for more than its memory there holds, reads none of it, and sends no data for writes.
    pub async fn go_deaf(&self) {
        const READS: u16 = 16;
        let (_admin, queues) = self.connect::<4>().await;
        let (readers, writers) = queues.split_at(2);
        let served = || self.service.tenants[ROGUE].stats().reads;
        let before = served();
        for cid in 0..READS {
            for queue in readers {
                queue.send(&capsule(transfer(Opcode::READ, 0, FIRST_BLOCKS), cid, &[], VOLUME_BYTES)).await;
            }
        }
        for queue in writers {
            queue.send(&capsule(transfer(Opcode::WRITE, 0, FIRST_BLOCKS), 0, &[], VOLUME_BYTES)).await;
        }
        self.world.reactor.sleep(ms(20)).await;
        while self.goes_on() {
            self.pause(ms(5)).await;
        }
        self.world.trace.saw_if(served() - before < 2 * u64::from(READS), "reads that waited for their host");
        for queue in readers {
            let Some(Message::Data(_, data)) = queue.receive().await else { panic!("a read's data is due") };
            assert_own(&data, "a read that had waited");
        }
    }

    /// Opens more connections than the target keeps for strangers, and more all the time.
    pub async fn flood(&self) {
        let mut held = Vec::new();
        while held.len() < 600 || self.goes_on() {
            for _ in 0..20 {
                let session = self.door().dial().await.unwrap();
                // Nothing, or the start of an ICReq.
                session.send(&[0, 0, 128][..self.world.random.pick(&[0, 0, 0, 3])]).await;
                held.push(session);
            }
            self.pause(ms(4)).await;
        }
        let first = self.world.reactor.timeout(ms(100), held[0].receive()).await;
        self.world.trace.saw_if(matches!(first, Ok(None)), "a stranger that was pushed out");
    }

    pub async fn keep_dying(&self) {
        let World { random, trace, .. } = &*self.world;
        let as_host = async {
            while self.goes_on() {
                let (_admin, [queue]) = self.connect().await;
                queue.send(&capsule(transfer(Opcode::READ, 0, 16), 1, &[], 16 * BLOCK as usize)).await;
                let blocks = random.pick(&[1, 2, 3, 12]);
                let data = vec![OWN; (blocks * BLOCK) as usize];
                let mut bytes =
                    capsule(transfer(Opcode::WRITE, random.below(60), blocks), 0, &data, data.len());
                if bytes.len() < data.len() {
                    queue.send(&bytes).await;
                    bytes = loop {
                        if let Message::ReadyFor(range) = queue.receive().await.unwrap() {
                            break data_pdus(range, &data);
                        }
                    };
                }
                queue.send(&bytes[..random.index(bytes.len())]).await;
                trace.saw("a write that was cut off");
                self.pause(ms(1)).await;
            }
        };
        let as_ring = async {
            while self.goes_on() {
                let ring = self.attach();
                (0..16).for_each(|slot| _ = ring.client.submit(slot as u32 % 2, slot, self.entry(&ring)));
                self.pause(ms(1)).await;
                self.leave(&ring).await;
                trace.saw_if((1..16).contains(&ring.completed()), "rings that went with commands in flight");
            }
        };
        futures_util::future::join(as_host, as_ring).await;
    }

    /// Asks for more than there is to give, and gives less than it says.
    pub async fn misstate_lengths(&self) {
        let World { random, trace, .. } = &*self.world;
        let (admin, [queue]) = self.connect().await;
        let mut round = 0u8;
        while round < 32 || self.goes_on() {
            let nsid = random.pick(&[0, 1, nsid(ROGUE_VOLUME), ALL_NAMESPACES]);
            let len = random.pick(&[4096, 8192, 20_000]);
            let id = LogId(random.pick(&[1, 2, 3, 4, 5, 0xc, 0x80]));
            let log =
                GetLog { id, offset: random.pick(&[0, 4, 512]), len_bytes: len as u64, ..GetLog::default() };
            let identify = Identify { cns: Cns(random.below(8) as u8), nsid, csi: 0 };
            for (command, len) in [(log.command(nsid), len), (identify.command(), random.pick(&[4096, len]))]
            {
                if let Ok((_, data)) = admin.call(command, &[], len).await {
                    assert_eq!(stamps::foreign_volume(&data, None), None, "stale bytes answer {command:?}");
                    trace.saw_if(len > 4096, "a request for more than there is to give");
                }
            }
            if let Ok((_, data)) = queue.call(transfer(Opcode::READ, random.below(60), 1), &[], len).await {
                assert_own(&data, "a read");
            }
            let short = vec![OWN; 1 + random.index(BLOCK as usize - 1)];
            let claimed = random.pick(&[short.len(), BLOCK as usize]);
            let refusal =
                queue.call(transfer(Opcode::WRITE, random.below(60), 1), &short, claimed).await.err();
            trace.saw_if(
                refusal == Some(Status::DATA_SGL_LENGTH_INVALID),
                "a write that was longer than its data",
            );
            round = round.saturating_add(1);
        }
    }
}
