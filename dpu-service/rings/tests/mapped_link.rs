//! The front end over shared memory, with quotas and GCM behind it. It is a program of its own because it
//! replaces the allocator.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, Key, Role, Writer};
use forebay_doubles::allocator::{Counting, allocations};
use forebay_nvme::Status;
use forebay_qos::Limits;
use forebay_queue::{Command, DataPointer, Layout, STAGING_REGION};
use forebay_reactor::{Reactor, Simulation};
use forebay_rings::{Attachment, Link, Place, SharedMemory};
use forebay_volume::{Export, Tenant, Volume};
use zerocopy::transmute;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const DEPTH: u32 = 32;
const BLOCK: usize = 4096;

/// A service, and a client that fills its one ring by hand. Block `n` goes through slot `n`.
struct Rig {
    simulation: Simulation,
    reactor: Reactor,
    backend: Arc<Ram>,
    tenant: Arc<Tenant>,
    attachment: Attachment,
    layout: Layout,
    memory: Rc<dyn Link>,
    tail: u64,
}

impl Rig {
    fn new(iops: u64) -> Self {
        let (simulation, backend) = (Simulation::new(1), Ram::new(16 << 20).unwrap());
        let (reactor, device) = (simulation.add_service(1).remove(0), backend.clone() as Arc<dyn Device>);
        let ours = reactor.clone();
        let gcm = simulation.block_on(&reactor, async move {
            let key = Key::generate();
            Gcm::format(&ours, &device, &key, Default::default(), None).await.unwrap();
            Gcm::open(
                &ours,
                device,
                &key,
                &GcmOptions::new(Role::Writer(Writer { service_id: Default::default(), name: "a".into() })),
            )
            .await
            .unwrap()
        });
        let limits = Limits { iops: NonZeroU64::new(iops), burst: Duration::ZERO, ..Limits::default() };
        let (tenant, volume) = (Tenant::new("t", limits), Volume::new("v", Default::default()));
        volume.bring_online(gcm);
        tenant.set_exports(BTreeMap::from([(1, Export { volume, read_only: false })]));
        let layout = Layout::new(1, DEPTH).unwrap();
        let shared = SharedMemory::create(layout).unwrap().0;
        let memory = shared.link();
        let attachment = Attachment::start(reactor.peers(), &tenant, layout, move |_| shared.link());
        Self { simulation, reactor, backend, tenant, attachment, layout, memory, tail: 0 }
    }

    fn staging(&self, slot: u32) -> IoBuf {
        self.memory.window(place(slot), BLOCK).unwrap()
    }

    /// Runs a command in every slot, and gives their statuses.
    fn round(&mut self, command: fn(u32, u64, u32, DataPointer) -> Command) -> [Status; DEPTH as usize] {
        for slot in 0..DEPTH {
            let (sequence, bare) = ((self.tail + 1).into(), command(1, slot.into(), 1, place(slot)));
            let words: [u64; 8] = transmute!(Command { slot: (slot as u16).into(), sequence, ..bare });
            for (offset, word) in (self.layout.entry(0, self.tail)..).step_by(8).zip(words) {
                self.memory.post(offset, word);
            }
            self.tail += 1;
        }
        self.memory.post(self.layout.doorbell(0), self.tail);
        let (mut bytes, first) = (IoBuf::new(8 * DEPTH as usize), self.tail - u64::from(DEPTH) + 1);
        for _ in 0..10_000 {
            self.simulation.run_for(Duration::from_micros(5));
            drop(self.memory.read(Place::Rings(self.layout.completion(0, 0)), &mut bytes));
            let words = std::array::from_fn(|slot| u64::from_le_bytes(bytes.as_chunks().0[slot]));
            if words.iter().zip(first..).all(|(word, sequence)| word >> 16 == sequence) {
                return words.map(|word| Status(word as u16).kind());
            }
        }
        panic!("the commands did not complete");
    }

    fn write_all(&mut self, salt: u8) {
        (0..DEPTH).for_each(|slot| self.staging(slot).fill(slot as u8 ^ salt));
        assert_eq!(self.round(Command::write), [Status::SUCCESS; DEPTH as usize]);
    }

    fn check_all(&mut self, salt: u8) {
        (0..DEPTH).for_each(|slot| self.staging(slot).fill(!(slot as u8 ^ salt)));
        assert_eq!(self.round(Command::read), [Status::SUCCESS; DEPTH as usize]);
        assert!((0..DEPTH).all(|slot| *self.staging(slot) == [slot as u8 ^ salt; BLOCK]));
    }
}

fn place(slot: u32) -> DataPointer {
    DataPointer { region: STAGING_REGION, offset: u64::from(slot) * BLOCK as u64 }
}

#[test]
fn io_in_steady_state_allocates_nothing() {
    let mut rig = Rig::new(1_000_000_000);
    let counts = [0, 1].map(|_| {
        let before = allocations();
        for salt in 0..20 {
            rig.write_all(salt);
            rig.check_all(salt);
        }
        allocations() - before
    });
    assert!(counts[0] > 0 && counts[1] == 0, "{counts:?} allocations while warming up, and after");
}

#[test]
fn reads_that_need_no_task_are_held_to_the_quota_and_counted() {
    const IOPS: u64 = 400_000;
    const READS: u64 = 200 * DEPTH as u64;
    let mut rig = Rig::new(IOPS);
    rig.write_all(9);
    // Only a tenant that has saved some quota up gets the shortcut.
    rig.simulation.run_for(Duration::from_millis(2));
    let started = rig.reactor.now();
    (0..READS / u64::from(DEPTH)).for_each(|_| rig.check_all(9));
    // A millisecond's worth may have been saved up.
    let allowed = (rig.reactor.now() - started + Duration::from_millis(1)).as_secs_f64() * IOPS as f64;
    assert!(READS as f64 <= allowed, "{READS} reads, where {allowed} were allowed");
    let (stats, traffic) = (rig.tenant.stats(), rig.attachment.traffic());
    assert_eq!((stats.reads, stats.read_bytes), (READS, READS * BLOCK as u64));
    assert_eq!(traffic.staged_bytes, (READS + u64::from(DEPTH)) * BLOCK as u64);
}

#[test]
fn damage_is_an_error_however_the_read_goes_and_leaves_no_plaintext() {
    let mut rig = Rig::new(1_000_000_000);
    rig.write_all(0x80);
    (0..20).for_each(|_| rig.check_all(0x80));
    let disk = rig.backend.clone().channel(&rig.reactor);
    rig.simulation.block_on(&rig.reactor, async move {
        // The data follows two headers and the first region's metadata.
        let (offset, mut stored) = ((2 << 20) + 32 * BLOCK as u64, IoBuf::new(DEPTH as usize * BLOCK));
        disk.read(offset, &mut stored).await.unwrap();
        stored.iter_mut().step_by(BLOCK).for_each(|byte| *byte ^= 1);
        disk.write(offset, &mut stored, false).await.unwrap();
    });
    assert_eq!(rig.round(Command::read), [Status::UNRECOVERED_READ_ERROR; DEPTH as usize]);
    assert!((0..DEPTH).all(|slot| *rig.staging(slot) == [0; BLOCK]));
    assert_eq!(rig.tenant.stats().media_errors, u64::from(DEPTH));
}
