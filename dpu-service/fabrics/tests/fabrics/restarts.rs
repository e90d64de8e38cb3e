//! What the target remembers of its hosts across its restarts: their unflushed writes, the volumes that they
//! know, and their reservations.

use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, IoError};
use forebay_doubles::archive::MemoryArchive;
use forebay_doubles::disk::Disk;
use forebay_fabrics::{Credentials, Initiator, Process, TargetOptions};
use forebay_nvme::admin::{Feature, Identify};
use forebay_nvme::fabrics::Property;
use forebay_nvme::identify::{Cns, Namespace};
use forebay_nvme::nvm::{EARLIER_LOSS, ReservationAction as Action, ReservationStatus};
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode, Status};
use forebay_volume::{Cache, Export, Tenant, Volume, local_cache};
use uuid::Uuid;
use zerocopy::FromBytes;

use crate::raw::*;
use crate::world::*;

const HOSTS: [&str; 4] = ["nqn.a", "nqn.b", "nqn.c", HOST];
const OK: Status = Status::SUCCESS;
const LOST: Status = Status::WRITE_FAULT;
const CONFLICT: Status = Status::RESERVATION_CONFLICT;
const SECOND: Duration = Duration::from_secs(1);

/// A storage node with a state folder.
struct Machine<'w> {
    world: &'w World,
    disk: Arc<Disk>,
    archive: MemoryArchive,
    node: Option<Node>,
}

impl<'w> Machine<'w> {
    fn new(world: &'w World) -> Self {
        let disk = Disk::new(world.seed, SIZE);
        let mut machine = Self { world, disk, archive: MemoryArchive::default(), node: None };
        machine.start(1);
        machine
    }

    fn open(&self, uuid: u128) -> Export {
        let volume = Volume::new("v", Uuid::from_u128(uuid));
        let disk: Arc<dyn Device> = self.disk.clone();
        let archive = self.archive.shared();
        self.world.run(async move {
            volume.open_record(&archive, &*disk, local_cache(&disk, disk.loss_count())).await.unwrap();
            volume.bring_online(disk);
            Export { volume, read_only: false }
        })
    }

    /// Kills the last process, and serves the volume `uuid` as namespace 1.
    fn start(&mut self, uuid: u128) {
        if let Some(old) = self.node.take() {
            self.world.sim.crash(&old.reactors[0]);
        }
        let tenant = Tenant::new("train", Default::default());
        tenant.set_exports([(1, self.open(uuid))].into());
        let options = TargetOptions { archive: Some(self.archive.shared()), ..TargetOptions::default() };
        let node = self.world.node_with(tenant, &[1], options);
        self.world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &HOSTS)]);
        self.node = Some(node);
    }

    fn cut_power(&mut self) {
        self.disk.power_cut();
        self.archive.reboot();
        self.start(1);
    }

    fn export(&self, export: Export) {
        self.node.as_ref().unwrap().tenant.set_exports([(1, export)].into());
    }

    fn connect(&self, host: usize) -> Session<'w> {
        let host = RawHost::new(self.world, 1, NQN, HOSTS[host]);
        Session { io: host.io_queue(1), host }
    }
}

struct Session<'w> {
    host: RawHost<'w>,
    io: RawQueue<'w>,
}

impl Session<'_> {
    fn write(&mut self) -> Status {
        self.io.write(0, &[1; BLOCK])
    }

    fn flush(&mut self) -> Status {
        self.io.run(Command::new(Opcode::FLUSH, 1), &[]).status()
    }

    fn reserve(&mut self, opcode: Opcode, action: Action, keys: [u64; 2]) -> Status {
        let command = Command { cdw10: action.into_bits().into(), ..Command::new(opcode, 1) };
        self.io.run(command, &keys.map(u64::to_le_bytes).concat()).status()
    }

    fn register(&mut self, key: u64, persistence: u8) -> Status {
        self.reserve(Opcode::RESERVATION_REGISTER, Action::new().with_persistence(persistence), [0, key])
    }

    fn acquire(&mut self, key: u64) -> Status {
        self.reserve(Opcode::RESERVATION_ACQUIRE, Action::new().with_kind(1), [key, 0])
    }

    fn report(&mut self) -> ReservationStatus {
        let command =
            Command { cdw10: 15.into(), cdw11: 1.into(), ..Command::new(Opcode::RESERVATION_REPORT, 1) };
        ReservationStatus::read_from_bytes(&self.io.fetch(command, 64).ok().data).unwrap()
    }
}

#[test]
fn each_host_whose_writes_may_be_lost_hears_of_it_whoever_flushes_first() {
    for restarts in [false, true] {
        let world = World::new(0);
        let mut machine = Machine::new(&world);
        let mut sessions = [0, 1, 2].map(|host| machine.connect(host));
        assert_eq!([sessions[0].write(), sessions[1].write()], [OK; 2]);
        if restarts {
            machine.cut_power();
            sessions = [0, 1, 2].map(|host| machine.connect(host));
        } else {
            machine.disk.power_cut();
        }
        assert_eq!([sessions[2].flush(), sessions[1].flush()], [OK, LOST]);
        let all = sessions[0].io.run(Command::new(Opcode::FLUSH, ALL_NAMESPACES), &[]);
        assert_eq!((all.status(), all.completion.result.get()), (LOST, EARLIER_LOSS));
        assert_eq!(sessions.each_mut().map(Session::flush), [OK; 3]);
    }
}

#[test]
fn a_crash_alone_fails_no_flush_and_a_power_cut_none_of_a_host_that_had_long_flushed() {
    let world = World::new(1);
    let mut machine = Machine::new(&world);
    assert_eq!(machine.connect(0).write(), OK);
    machine.start(1);
    let mut session = machine.connect(0);
    let saves = machine.archive.saves();
    for _ in 0..3 {
        assert_eq!([session.flush(), session.write()], [OK; 2]);
    }
    assert_eq!((session.flush(), machine.archive.saves()), (OK, saves), "a busy host causes no saves");
    world.sim.run_for(11 * SECOND);
    machine.cut_power();
    assert_eq!(machine.connect(0).flush(), OK);
}

#[test]
fn a_host_is_told_again_until_it_must_have_heard() {
    for shuts_down in [false, true] {
        let world = World::new(2);
        let mut machine = Machine::new(&world);
        assert_eq!(machine.connect(0).write(), OK);
        machine.cut_power();
        machine.connect(0).io.send(Command::new(Opcode::FLUSH, 1), &[], 0);
        world.sim.run_for(200 * SECOND);
        assert_eq!(machine.connect(0).flush(), LOST);
        machine.start(1);
        let mut session = machine.connect(0);
        assert_eq!([session.flush(), session.flush()], [LOST, OK]);
        if shuts_down {
            session.host.admin.run(Property::CONFIGURATION.set(ENABLE | 1 << 14), &[]).ok();
        }
        world.sim.run_for(if shuts_down { 11 } else { 131 } * SECOND);
        machine.start(1);
        assert_eq!(machine.connect(0).flush(), OK);
    }
}

#[test]
fn an_initiator_sees_the_epoch_of_the_cache_move_with_each_crash_that_left_writes_in_it() {
    let world = World::new(3);
    let mut machine = Machine::new(&world);
    let open = || {
        let initiator = world.initiator(HOST);
        world.run(async move { initiator.open(&[path(1)], Default::default(), Credentials::default()).await })
    };
    let first = open().unwrap();
    let before = first.cache_probe()();
    world.write(&first.device(), 0, pattern(1, BLOCK)).unwrap();
    assert!(matches!(before, Cache::Epoch(_)) && open().unwrap().cache_probe()() == before);
    machine.start(1);
    let after = open().unwrap().cache_probe()();
    assert!(matches!(after, Cache::Epoch(_)) && after != before);
}

#[test]
fn users_of_one_nqn_hear_of_a_loss_apart() {
    let world = World::new(4);
    let machine = Machine::new(&world);
    let devices = [1, 2].map(|id| {
        let process = Process { service_id: Uuid::from_u128(id << 100), lock: 0, nonce: 0 };
        let peers = world.reactors[0].peers().clone();
        let net = Arc::new(world.net.clone());
        let initiator = Initiator::of_process(peers, net, HOST.into(), process);
        world.run(async move { initiator.connect(&[path(1)], Default::default()).await }).unwrap()
    });
    devices.iter().for_each(|device| world.write(device, 0, pattern(1, BLOCK)).unwrap());
    machine.disk.power_cut();
    for device in &devices {
        assert_eq!([world.flush(device), world.flush(device)], [Err(IoError::LostWrites), Ok(())]);
        world.sim.run_for(131 * SECOND);
    }
}

#[test]
fn a_host_reaches_another_volume_under_an_nsid_only_once_it_has_identified_it() {
    for restarts in [false, true] {
        let world = World::new(5);
        let mut machine = Machine::new(&world);
        machine.connect(0).host.identify::<Namespace>(Cns::NAMESPACE, 1);
        let mut sessions = [0, 0].map(|host| machine.connect(host));
        if restarts {
            machine.start(2);
            sessions = [0, 0].map(|host| machine.connect(host));
        } else {
            machine.export(machine.open(2));
        }
        assert_eq!(sessions.each_mut().map(Session::write), [Status::INVALID_NAMESPACE; 2]);
        assert_eq!((machine.disk.counts().writes, machine.connect(1).write()), (0, OK));
        sessions[0].host.identify::<Namespace>(Cns::NAMESPACE, 1);
        assert_eq!(sessions.each_mut().map(Session::write), [OK, Status::INVALID_NAMESPACE]);
        machine.start(2);
        assert_eq!(machine.connect(0).write(), OK);
    }
}

#[test]
fn a_busy_initiator_writes_nothing_to_the_volume_that_takes_its_nsid() {
    let world = World::new(10);
    let node = world.node(ram(), &[1]);
    let channel = world.connect(&[1], Default::default()).channel(&world.reactors[0]);
    let _writers = [(); 8].map(|()| {
        let channel = channel.clone();
        world.start(async move {
            for _ in 0..200 {
                let _ = channel.write(0, &mut pattern(1, BLOCK), false).await;
            }
        })
    });
    world.sim.run_for(ms(2));
    assert!((1..1600).contains(&node.tenant.stats().writes), "the writers are at work");
    let other = Disk::new(0, SIZE);
    node.tenant.set_exports([(1, export(2, other.clone()))].into());
    world.sim.run_for(SECOND);
    assert_eq!(other.counts().writes, 0);
}

#[test]
fn commands_and_identify_wait_for_a_volume_that_is_opening_but_not_for_ever() {
    for opens in [true, false] {
        let world = World::new(6);
        let machine = Machine::new(&world);
        let stand_in = Volume::stand_in("v");
        stand_in.set_opening(true);
        machine.export(Export { volume: stand_in, read_only: false });
        let Session { mut host, mut io } = machine.connect(0);
        let identify = Identify { cns: Cns::NAMESPACE_DESCRIPTORS, nsid: 1, csi: 0 }.command();
        let identify = host.admin.send(identify, &[], 4096);
        let read = io.send(blocks(Opcode::READ, 1, 0, 1), &[], BLOCK);
        assert!(io.answer(read).is_none() && host.admin.answer(identify).is_none());
        match opens {
            true => machine.export(machine.open(1)),
            false => world.sim.run_for(9 * SECOND),
        }
        let statuses = [io.answer(read), host.admin.answer(identify)].map(|it| it.unwrap().status());
        assert_eq!(
            statuses,
            if opens { [OK; 2] } else { [Status::ANA_INACCESSIBLE, Status::NAMESPACE_NOT_READY] }
        );
    }
}

#[test]
fn a_reservation_outlasts_a_crash_and_unless_a_host_asks_otherwise_a_power_cut() {
    for (persistence, feature, persists) in [
        (Action::KEEP_PERSISTENCE, None, true),
        (Action::DO_NOT_PERSIST, None, false),
        (Action::DO_NOT_PERSIST, Some(1), true),
        (Action::PERSIST, Some(0), false),
    ] {
        let world = World::new(7);
        let mut machine = Machine::new(&world);
        let mut holder = machine.connect(0);
        assert_eq!(holder.host.identify::<Namespace>(Cns::NAMESPACE, 1).rescap & 1, 1);
        assert_eq!([holder.register(7, 1), holder.register(7, persistence)], [Status::INVALID_FIELD, OK]);
        assert_eq!(holder.acquire(7), OK);
        if let Some(value) = feature {
            let set = Command { nsid: 1.into(), ..Feature::RESERVATION_PERSISTENCE.set(value) };
            holder.host.admin.run(set, &[]).ok();
        }
        machine.start(1);
        let mut holder = machine.connect(0);
        let status = holder.report();
        assert_eq!((status.generation.get(), status.kind.0, status.persists), (1, 1, persists.into()));
        assert_eq!([holder.write(), machine.connect(1).write()], [OK, CONFLICT]);
        machine.cut_power();
        assert_eq!(machine.connect(1).write(), if persists { CONFLICT } else { OK });
    }
}

#[test]
fn a_reservation_that_cannot_be_saved_is_refused() {
    let world = World::new(8);
    let machine = Machine::new(&world);
    let mut session = machine.connect(0);
    assert_eq!(session.register(7, Action::PERSIST), OK);
    machine.archive.set_full(true);
    assert_eq!([session.acquire(7), machine.connect(1).write()], [Status::INTERNAL_ERROR, OK]);
}

#[test]
fn evict_ends_the_controllers_of_a_registrant_and_reserves_nothing() {
    let world = World::new(9);
    let machine = Machine::new(&world);
    let [mut old, mut new, mut bystander] = [0, 1, 2].map(|host| machine.connect(host));
    assert_eq!([old.register(1, 0), new.register(2, 0)], [OK; 2]);
    let mut evict =
        |action| new.reserve(Opcode::EVICT, Action::new().with_action(action).with_kind(1), [2, 1]);
    assert_eq!([evict(Action::PREEMPT), evict(Action::PREEMPT_AND_ABORT)], [Status::INVALID_FIELD, OK]);
    assert_eq!([old.io.hear(), old.host.admin.hear()], [Heard::Closed, Heard::Closed]);
    assert_eq!((bystander.write(), new.report().registrants.get()), (OK, 1));
}
