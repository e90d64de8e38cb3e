//! The limits of the target and of the initiator, each reached and then passed.

use forebay_fabrics::InitiatorOptions;
use forebay_nvme::admin::{Feature, GetLog};
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, DISCOVERY_NQN, Property};
use forebay_nvme::log::LogId;
use forebay_nvme::tcp::{PduKind, Terminate};
use forebay_nvme::{Command, Opcode, Sgl, SglKind, Status, Text};
use zerocopy::IntoBytes;

use crate::connections::assert_terminated;
use crate::raw::*;
use crate::world::*;

#[test]
fn one_tenant_gets_3584_connections_and_leaves_room_for_another() {
    const OTHER_NQN: &str = "nqn.2026-12.io.forebay:other";
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    let both = vec![subsystem(NQN, &node.tenant, &[HOST]), subsystem(OTHER_NQN, &tenant(ram()), &[HOST])];
    world.set_subsystems(&node, both);
    let controller = |_| {
        let host = RawHost::new(&world, 1, NQN, HOST);
        ((1..128).map(|qid| host.io_queue(qid)).collect::<Vec<_>>(), host)
    };
    let mut held: Vec<_> = (0..28).map(controller).collect();
    let connect = || RawQueue::open(&world, 1).connect(ADMIN, NQN, HOST, ANY_CONTROLLER).status();
    assert_eq!(connect(), Status::CONNECT_BUSY);
    RawHost::new(&world, 1, OTHER_NQN, HOST).io_queue(1).read(0).ok();
    held[0].0.pop().unwrap().read(0).ok();
    world.sim.run_for(ms(10));
    assert_eq!(connect(), Status::SUCCESS);
}

#[test]
fn a_namespace_takes_256_registrants() {
    let world = World::new(1);
    let _node = world.node(ram(), &[1]);
    let register = |number: u128| {
        let subnqn = Text::terminated(NQN);
        let hostnqn = Text::terminated(HOST);
        let connect = |qid, cntlid: u16| {
            let host_id = number.to_le_bytes();
            let cntlid = cntlid.into();
            let data = ConnectData { host_id, cntlid, subnqn, hostnqn, ..Default::default() };
            let mut queue = RawQueue::open(&world, 1);
            (queue.run(Connect { qid, ..ADMIN }.command(), data.as_bytes()).result() as u16, queue)
        };
        let (cntlid, mut admin) = connect(0, ANY_CONTROLLER);
        admin.run(Property::CONFIGURATION.set(ENABLE), &[]).ok();
        connect(1, cntlid).1.run(Command::new(Opcode::RESERVATION_REGISTER, 1), [0u64, 1].as_bytes()).status()
    };
    (1..=256).for_each(|number| assert_eq!(register(number), Status::SUCCESS));
    assert_eq!(register(257), Status::INTERNAL_ERROR);
}

#[test]
fn a_reservation_report_has_at_most_32_kib() {
    let world = World::new(2);
    let _node = world.node(ram(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = host.io_queue(1);
    for (len, expected) in [(32 << 10, Status::SUCCESS), ((32 << 10) + 4, Status::INVALID_FIELD)] {
        let cdw10 = (len / 4 - 1).into();
        let cdw11 = 1.into();
        let report = Command { cdw10, cdw11, ..Command::new(Opcode::RESERVATION_REPORT, 1) };
        assert_eq!(io.fetch(report, len as usize).status(), expected);
    }
}

#[test]
fn a_controller_has_128_queues_of_2_to_256_entries() {
    let world = World::new(3);
    let _node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    assert_eq!(host.admin.run(Feature::NUMBER_OF_QUEUES.set(0x00ff_00ff), &[]).result(), 0x007f_007f);
    let taken = Status::SUCCESS;
    let refused = Status::CONNECT_INVALID_PARAMETERS;
    for (qid, entries, expected) in [
        (128, 32, taken),
        (129, 32, refused),
        (1, 2, taken),
        (2, 1, refused),
        (3, 256, taken),
        (4, 257, refused),
    ] {
        let answer =
            RawQueue::open(&world, 1).connect(Connect { qid, entries, ..ADMIN }, NQN, HOST, host.cntlid);
        assert_eq!(answer.status(), expected, "queue {qid}");
    }
}

#[test]
fn a_capsule_carries_16_kib_for_io_and_8_kib_otherwise() {
    let world = World::new(4);
    let _node = world.node(ram(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    for (queue, command, most) in [
        (host.io_queue(1), blocks(Opcode::WRITE, 1, 0, 4), 16 << 10),
        (RawHost::new(&world, 1, NQN, HOST).admin, Command::new(Opcode::KEEP_ALIVE, 0), 8 << 10),
    ] {
        let send = |stamp, len: usize| {
            let command = Command { sgl: Sgl::new(SglKind::IN_CAPSULE, len as u32), ..command };
            queue.send_bytes(pdu(PduKind::CAPSULE_CMD, 0, command.as_bytes(), &vec![stamp; len]));
        };
        send(1, most);
        assert!(matches!(queue.hear(), Heard::Pdu(answer) if PduKind(answer[0]) == PduKind::CAPSULE_RESP));
        send(2, most + 4);
        assert_terminated(&queue, Terminate::DATA_LIMIT_EXCEEDED, 0);
    }
    assert!(host.io_queue(2).read(3).ok().data == [1; BLOCK]);
}

#[test]
fn a_read_of_the_discovery_log_may_be_128_kib_longer_than_that() {
    let world = World::new(5);
    let _node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, DISCOVERY_NQN, HOST);
    let most = 2048 + (128 << 10);
    for (len_bytes, expected) in [(most, Status::SUCCESS), (most + 4, Status::INVALID_FIELD)] {
        let get = GetLog { id: LogId::DISCOVERY, len_bytes, ..GetLog::default() };
        assert_eq!(host.admin.fetch(get.command(0), len_bytes as usize).status(), expected);
    }
}

#[test]
fn a_silent_host_has_15_s_to_connect_and_120_s_at_discovery() {
    let world = World::new(6);
    let node = world.node(ram(), &[1]);
    let lasts = |queue: RawQueue, millis: u64| {
        world.sim.run_for(ms(millis - 100));
        assert_eq!(node.target.report().connections, 1);
        assert_eq!(queue.hear(), Heard::Closed);
        world.sim.run_for(ms(1000));
    };
    lasts(RawQueue::open(&world, 1), 15_000);
    lasts(RawHost::new(&world, 1, DISCOVERY_NQN, HOST).admin, 120_000);
}

#[test]
fn discovery_controllers_beyond_1024_count_as_unidentified() {
    let world = World::new(7);
    let node = world.node(ram(), &[1]);
    let names: Vec<_> = (0..257).map(|index| format!("{HOST}{index}")).collect();
    let hosts: Vec<_> = names.iter().map(String::as_str).collect();
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &hosts)]);
    let held: Vec<_> =
        (0..1025).map(|index| RawHost::new(&world, 1, DISCOVERY_NQN, hosts[index / 4])).collect();
    let _unidentified: Vec<_> = (0..512).map(|_| RawQueue::dial(&world, 1)).collect();
    assert_eq!([held[1023].admin.hear(), held[1024].admin.hear()], [Heard::Nothing, Heard::Closed]);
}

#[test]
fn the_initiator_refuses_a_discovery_log_of_16385_records() {
    let world = World::new(8);
    let node = world.node(ram(), &(1..=29).collect::<Vec<_>>());
    let subsystems = (0..565).map(|index| subsystem(&format!("{NQN}{index}"), &node.tenant, &[HOST]));
    world.set_subsystems(&node, subsystems.collect());
    let options = InitiatorOptions { discover: true, ..Default::default() };
    let refusal = world.connect_as(HOST, vec![path(1)], options).err().unwrap().to_string();
    assert!(refusal.contains("has 16385 records; at most 16384"), "{refusal}");
}

#[test]
fn the_initiator_uses_16_of_the_paths_that_it_discovers() {
    let world = World::new(9);
    let _node = world.node(ram(), &(1..=17).collect::<Vec<_>>());
    let device = world.connect(&[1], InitiatorOptions { discover: true, ..Default::default() });
    // The first is the discovery controller's.
    let paths = device.report().paths;
    assert_eq!(paths.len(), 1 + 16);
    assert!(format!("{:?}", paths[0]).contains("more paths than the 16"), "{:?}", paths[0]);
}
