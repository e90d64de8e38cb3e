//! Who gets in, and what becomes of connections that misbehave.

use std::time::Duration;

use forebay_doubles::net::Route;
use forebay_fabrics::{Endpoint, InitiatorOptions, Transport};
use forebay_nvme::admin::Feature;
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, DISCOVERY_NQN};
use forebay_nvme::tcp::{DataRange, Initialize, PduKind, Terminate};
use forebay_nvme::{Command, Opcode, Sgl, SglKind, Status};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use zerocopy::{FromBytes, IntoBytes};

use crate::raw::*;
use crate::stalling::Stalling;
use crate::world::*;

const OTHER_NQN: &str = "nqn.2026-12.io.forebay:other";
const OTHER_HOST: &str = "nqn.2020-01.com.example:other";

#[test]
fn only_a_listed_host_connects_and_only_to_its_own_controller() {
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    world.set_subsystems(
        &node,
        vec![subsystem(NQN, &node.tenant, &[HOST]), subsystem(OTHER_NQN, &tenant(ram()), &[OTHER_HOST])],
    );
    let host = RawHost::new(&world, 1, NQN, HOST);
    let _first = host.io_queue(1);
    let io = |qid| Connect { qid, ..ADMIN };
    for (connect, nqn, host, cntlid, expected) in [
        (ADMIN, NQN, OTHER_HOST, ANY_CONTROLLER, Status::CONNECT_INVALID_HOST),
        (ADMIN, NQN, "two\nlines", ANY_CONTROLLER, Status::CONNECT_INVALID_PARAMETERS),
        (ADMIN, NQN, HOST, host.cntlid, Status::CONNECT_INVALID_PARAMETERS),
        (Connect { entries: 257, ..ADMIN }, NQN, HOST, ANY_CONTROLLER, Status::CONNECT_INVALID_PARAMETERS),
        (Connect { format: 1, ..ADMIN }, NQN, HOST, ANY_CONTROLLER, Status::CONNECT_INCOMPATIBLE_FORMAT),
        (io(2), NQN, OTHER_HOST, host.cntlid, Status::CONNECT_INVALID_PARAMETERS),
        (io(2), OTHER_NQN, HOST, host.cntlid, Status::CONNECT_INVALID_PARAMETERS),
        (io(129), NQN, HOST, host.cntlid, Status::CONNECT_INVALID_PARAMETERS),
        (io(1), NQN, HOST, host.cntlid, Status::COMMAND_SEQUENCE_ERROR),
    ] {
        let mut queue = RawQueue::open(&world, 1);
        assert_eq!(queue.connect(connect, nqn, host, cntlid).status(), expected, "{connect:?} {nqn} {host}");
        assert_eq!(queue.read(0).status(), Status::COMMAND_SEQUENCE_ERROR);
    }
    let refusal = world.connect_as(OTHER_HOST, vec![path(1)], InitiatorOptions::default()).err().unwrap();
    assert!(refusal.to_string().contains("does not allow host"), "{refusal}");
}

#[test]
fn a_subsystem_that_is_not_there_yet_is_refused_in_a_way_that_hosts_retry() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    world.set_subsystems(&node, Vec::new());
    let status = RawQueue::open(&world, 1).connect(ADMIN, NQN, HOST, ANY_CONTROLLER).completion.status();
    assert!(!status.is_success() && status.is_retryable(), "{status}");
}

#[test]
fn removing_a_host_ends_its_controllers_and_no_others() {
    let world = World::new(2);
    let node = world.node(ram(), &[1]);
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST, OTHER_HOST])]);
    let hosts = [HOST, OTHER_HOST].map(|host| RawHost::new(&world, 1, NQN, host));
    let mut queues = hosts.each_ref().map(|host| host.io_queue(1));
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[OTHER_HOST])]);
    assert_eq!([hosts[0].admin.hear(), queues[0].hear()], [Heard::Closed, Heard::Closed]);
    queues[1].read(0).ok();
    world.set_subsystems(&node, vec![subsystem(NQN, &tenant(ram()), &[OTHER_HOST])]);
    assert_eq!(queues[1].hear(), Heard::Closed, "the NQN means another tenant now");
}

#[test]
fn a_listener_says_why_it_is_down_and_comes_up_by_itself() {
    let world = World::new(3);
    world.net.set_route(address(1), Route::Absent);
    let node = world.node(ram(), &[1]);
    let bound = || node.target.report().listeners[0].bound.clone().map_err(|error| error.to_string());
    assert!(bound().unwrap_err().contains("address not available"));
    world.net.set_route(address(1), Route::Open);
    world.sim.run_for(ms(1100));
    assert_eq!(bound(), Ok(vec![address(1)]));

    world.set_listeners(
        &node,
        vec![Endpoint { transport: Transport::Tcp, host: "storage".into(), port: 0 }.into()],
    );
    assert!(bound().unwrap_err().contains("cannot resolve"));
    world.net.add_name("storage", &[address(1).ip(), address(2).ip()]);
    world.sim.run_for(ms(1100));
    let addresses = bound().unwrap();
    assert!(addresses.len() == 2 && addresses[0].port() == addresses[1].port() && addresses[0].port() != 0);
}

#[test]
fn controller_ids_of_targets_with_their_own_ranges_never_collide() {
    let world = World::new(4);
    let mut seen = Vec::new();
    for (index, ids) in [(1, 1..=3), (2, 4..=6), (1, 1..=3)] {
        let node = world.node(ram(), &[index]);
        node.target.set_controller_ids(Some(ids.clone()));
        let hosts = [(); 3].map(|()| RawHost::new(&world, index, NQN, HOST));
        let mut given = hosts.each_ref().map(|host| host.cntlid);
        given.sort();
        assert!(given.into_iter().eq(ids));
        seen.push(
            RawQueue::open(&world, index).connect(ADMIN, NQN, HOST, ANY_CONTROLLER).completion.status(),
        );
        world.sim.crash(&node.reactors[0]);
    }
    assert_eq!(seen, [Status::CONNECT_BUSY; 3]);
}

#[test]
fn neither_one_tenant_nor_discovery_gets_every_controller_id() {
    for nqn in [NQN, DISCOVERY_NQN] {
        let world = World::new(4);
        let node = world.node(ram(), &[1]);
        world.set_subsystems(
            &node,
            vec![subsystem(NQN, &node.tenant, &[HOST]), subsystem(OTHER_NQN, &tenant(ram()), &[OTHER_HOST])],
        );
        node.target.set_controller_ids(Some(1..=16));
        let _held = [(); 14].map(|()| RawHost::new(&world, 1, nqn, HOST));
        let refusal = RawQueue::open(&world, 1).connect(ADMIN, nqn, HOST, ANY_CONTROLLER);
        assert_eq!(refusal.status(), Status::CONNECT_BUSY);
        RawHost::new(&world, 1, OTHER_NQN, OTHER_HOST).io_queue(1).read(0).ok();
    }
}

#[test]
fn a_controller_lives_while_it_hears_keep_alives_and_ends_with_its_queues_after() {
    let world = World::new(5);
    let node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = host.io_queue(1);
    host.admin.run(Feature::KEEP_ALIVE_TIMER.set(500), &[]).ok();
    for _ in 0..5 {
        world.sim.run_for(ms(450));
        host.admin.run(Command::new(Opcode::KEEP_ALIVE, 0), &[]).ok();
    }
    world.sim.run_for(ms(450));
    io.read(0).ok();
    world.sim.run_for(ms(60));
    assert_eq!(node.target.report().controllers, []);
    assert_eq!([host.admin.hear(), io.hear()], [Heard::Closed, Heard::Closed]);
}

#[test]
fn half_open_connections_are_bounded_time_out_and_keep_nobody_out() {
    let world = World::new(6);
    let node = world.node(ram(), &[1]);
    let device = world.connect(&[1], InitiatorOptions::default());
    let silent: Vec<_> = (0..600).map(|_| RawQueue::dial(&world, 1)).collect();
    assert_eq!([silent[87].hear(), silent[88].hear()], [Heard::Closed, Heard::Nothing]);
    RawHost::new(&world, 1, NQN, HOST).io_queue(1).read(0).ok();
    world.sim.run_for(Duration::from_secs(20));
    assert_eq!(node.target.report().connections, 1);
    assert_eq!(device.report().counters[0], ("connects", 1));
}

#[test]
fn discovery_in_a_hosts_name_is_bounded_and_costs_neither_its_tenant_nor_its_persistent_controllers() {
    let world = World::new(6);
    let node = world.node(ram(), &[1, 2]);
    let first = RawHost::new(&world, 1, DISCOVERY_NQN, HOST);
    let flood = || {
        let discover = |_| {
            let mut queue = RawQueue::open(&world, 1);
            queue.connect(ADMIN, DISCOVERY_NQN, HOST, ANY_CONTROLLER).ok();
            queue
        };
        (0..520).map(discover).collect::<Vec<_>>()
    };
    let _earlier = flood();
    let second = RawHost::new(&world, 2, DISCOVERY_NQN, HOST);
    let _later = flood();
    world.sim.run_for(Duration::from_secs(10));
    assert_eq!(node.target.report().connections, 4 + 1 + 512);
    assert_eq!([first.admin.hear(), second.admin.hear()], [Heard::Nothing, Heard::Nothing]);
    RawHost::new(&world, 1, NQN, HOST).io_queue(1).read(0).ok();
}

#[test]
fn a_tenant_that_exhausts_its_memory_and_goes_silent_holds_up_nobody_else() {
    let world = World::new(7);
    let node = world.node(ram(), &[1]);
    world.set_subsystems(
        &node,
        vec![subsystem(NQN, &node.tenant, &[HOST]), subsystem(OTHER_NQN, &tenant(ram()), &[OTHER_HOST])],
    );
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut queues = [1, 2, 3, 4].map(|qid| host.io_queue(qid));
    // Queues 1 and 3 share a reactor, as do 2 and 4. One never reads; one never sends its data.
    for (queue, opcode) in [(0, Opcode::READ), (1, Opcode::WRITE)] {
        (0..40).for_each(|_| _ = queues[queue].send(blocks(opcode, 1, 0, 256), &[], 1 << 20));
    }
    world.sim.run_for(ms(10));
    let waiting = [2, 3].map(|queue| queues[queue].send(blocks(Opcode::READ, 1, 0, 1), &[], BLOCK));
    let mut other = RawHost::new(&world, 1, OTHER_NQN, OTHER_HOST);
    other.admin.run(Command::new(Opcode::KEEP_ALIVE, 0), &[]).ok();
    [1, 2]
        .into_iter()
        .for_each(|qid| assert_eq!(other.io_queue(qid).write(0, &pattern(1, 1 << 20)), Status::SUCCESS));
    assert!(queues[2].answer(waiting[0]).is_none() && queues[3].answer(waiting[1]).is_none());
    world.sim.run_for(Duration::from_secs(60));
    queues[2].answer(waiting[0]).unwrap().ok();
    queues[3].answer(waiting[1]).unwrap().ok();
}

#[track_caller]
pub fn assert_terminated(queue: &RawQueue, status: u16, information: u32) {
    let Heard::Pdu(bytes) = queue.hear() else { panic!("no termination request") };
    let fields = Terminate::read_from_bytes(&bytes[8..24]).unwrap();
    assert_eq!(
        (PduKind(bytes[0]), fields.status.get(), fields.information.get()),
        (PduKind::C2H_TERM_REQ, status, information)
    );
    assert!(bytes.len() <= 152);
    assert_eq!(queue.hear(), Heard::Closed);
}

#[test]
fn a_malformed_pdu_ends_its_connection_with_a_termination_request_and_no_other() {
    let world = World::new(8);
    let node = world.node(ram(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut bystander = host.io_queue(1);
    let command = |data: &[u8]| pdu(PduKind::CAPSULE_CMD, 0, blocks(Opcode::WRITE, 1, 0, 1).as_bytes(), data);
    let patched = |mut bytes: Vec<u8>, at: usize, value: u8| {
        bytes[at] = value;
        bytes
    };
    let initialize = |fields: Initialize| pdu(PduKind::IC_REQ, 0, fields.as_bytes(), &[]);
    let invalid = Terminate::INVALID_HEADER_FIELD;
    for (bytes, status, information) in [
        (patched(command(&[]), 0, 8), invalid, 0),
        (pdu(PduKind::R2T, 0, &[0; 16], &[]), invalid, 0),
        (patched(command(&[]), 1, 1), invalid, 1),
        (patched(command(&[]), 2, 24), invalid, 2),
        (patched(command(&[1; 64]), 3, 8), invalid, 3),
        (patched(command(&[1; 64]), 3, 200), invalid, 3),
        (patched(command(&[]), 4, 71), invalid, 4),
        (patched(command(&[1; 64]), 7, 0xff), Terminate::DATA_LIMIT_EXCEEDED, 0),
        (pdu(PduKind::H2C_DATA, 0, &[0; 16], &[1; 64]), invalid, 10),
        (initialize(Initialize::default()), Terminate::SEQUENCE_ERROR, 0),
    ] {
        let queue = host.io_queue(2);
        queue.send_bytes(bytes);
        assert_terminated(&queue, status, information);
    }
    for (bytes, status, information) in [
        (command(&[]), Terminate::SEQUENCE_ERROR, 0),
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), invalid, 0),
        (
            initialize(Initialize { version: 1.into(), ..Default::default() }),
            Terminate::UNSUPPORTED_PARAMETER,
            8,
        ),
        (initialize(Initialize { alignment: 32, ..Default::default() }), invalid, 10),
    ] {
        let queue = RawQueue::dial(&world, 1);
        queue.send_bytes(bytes);
        assert_terminated(&queue, status, information);
    }
    for (offset, len) in [(4, 64), (0, 3 * BLOCK + 4)] {
        let mut queue = host.io_queue(2);
        queue.send(blocks(Opcode::WRITE, 1, 0, 3), &[], 3 * BLOCK);
        let Heard::Pdu(request) = queue.hear() else { panic!("no R2T") };
        let range = DataRange {
            offset: offset.into(),
            len_bytes: (len as u32).into(),
            ..DataRange::read_from_bytes(&request[8..]).unwrap()
        };
        queue.send_bytes(pdu(PduKind::H2C_DATA, 0, range.as_bytes(), &vec![1; len]));
        assert_terminated(&queue, Terminate::DATA_OUT_OF_RANGE, 0);
    }
    let queue = RawQueue::dial(&world, 1);
    queue.send_bytes(initialize(Initialize { digests: 1, ..Default::default() }));
    assert!(matches!(queue.hear(), Heard::Pdu(response) if response[11] == 1));
    queue.send_bytes([patched(patched(command(&[]), 1, 1), 4, 76), vec![0; 4]].concat());
    assert_terminated(&queue, Terminate::HEADER_DIGEST_ERROR, 0);
    assert_eq!(node.tenant.stats().writes, 0);
    bystander.read(0).ok();
}

#[test]
fn a_host_that_overruns_its_queue_is_dropped() {
    let world = World::new(9);
    let store = Stalling::new(ram());
    let _node = world.node(store.clone(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = host.io_queue(1);
    store.hold(usize::MAX);
    (0..129).for_each(|lba| _ = io.send(blocks(Opcode::WRITE, 1, lba, 1), &[1; BLOCK], BLOCK));
    assert_terminated(&io, Terminate::SEQUENCE_ERROR, 0);
}

#[test]
fn data_is_padded_to_the_alignment_that_the_host_asks_for() {
    let world = World::new(10);
    let _node = world.node(ram(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = RawQueue::dial(&world, 1);
    io.send_bytes(pdu(
        PduKind::IC_REQ,
        0,
        Initialize { alignment: 15, ..Default::default() }.as_bytes(),
        &[],
    ));
    io.hear();
    io.connect(Connect { qid: 1, ..ADMIN }, NQN, HOST, host.cntlid).ok();
    io.send(blocks(Opcode::READ, 1, 0, 1), &[], BLOCK);
    assert!(matches!(io.hear(), Heard::Pdu(data) if data[3] == 64 && data.len() == 64 + BLOCK));
}

#[test]
fn random_commands_and_mangled_pdus_leave_the_target_serving_and_clean() {
    for seed in 0..6 {
        let world = World::new(seed);
        let mut random = SmallRng::seed_from_u64(seed);
        let node = world.node(ram(), &[1]);
        for _ in 0..30 {
            let host = RawHost::new(&world, 1, NQN, HOST);
            let queues = [host.io_queue(1), host.admin];
            for _ in 0..30 {
                let mut dword = || {
                    [0, 1, 2, 255, random.random::<u8>().into(), random.random(), u32::MAX]
                        [random.random_range(0..7)]
                };
                let [nsid, cdw10, cdw11, cdw12] = [(); 4].map(|()| dword().into());
                let opcodes = [0, 1, 2, 6, 8, 9, 0xa, 0xc, 0xd, 0xe, 0x11, 0x15, 0x18, 0x7f, 0xc0];
                let opcode = Opcode(opcodes[random.random_range(0..opcodes.len())]);
                let data = vec![random.random(); [0, 0, 16, 4096][random.random_range(0..4)]];
                let kind = if data.is_empty() { SglKind::TRANSPORT } else { SglKind::IN_CAPSULE };
                let sgl = Sgl::new(kind, [0, 4, 16, 4096][random.random_range(0..4)]);
                let command = Command { opcode, nsid, sgl, cdw10, cdw11, cdw12, ..Default::default() };
                let mut bytes = pdu(PduKind::CAPSULE_CMD, 0, command.as_bytes(), &data);
                if random.random_ratio(1, 8) {
                    bytes[random.random_range(0..72)] = random.random();
                }
                queues[random.random_range(0..2)].send_bytes(bytes);
            }
            world.sim.run_for(ms(5));
        }
        world.sim.run_for(Duration::from_secs(5));
        assert_eq!((node.target.report().connections, world.net.connections()), (0, 0));
        RawHost::new(&world, 1, NQN, HOST).io_queue(1).read(0).ok();
    }
}

#[test]
fn a_shutdown_answers_the_writes_at_the_device_before_it_closes() {
    let world = World::new(11);
    let store = Stalling::new(ram());
    let node = world.node(store.clone(), &[1]);
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = host.io_queue(1);
    store.hold(1);
    let cid = io.send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    world.sim.run_for(ms(10));
    let target = node.target.clone();
    let stopping = world.start(async move { target.shutdown().await });
    world.sim.run_for(ms(500));
    assert!(!stopping.is_finished());
    store.release();
    io.answer(cid).unwrap().ok();
    assert_eq!(io.hear(), Heard::Closed);
    world.finish(stopping);
    assert_holds_nothing(&node.target);
}
