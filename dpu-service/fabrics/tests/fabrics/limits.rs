//! The target's larger limits, each reached and then passed.

use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property};
use forebay_nvme::{Command, Opcode, Status, Text};
use zerocopy::IntoBytes;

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
        let (subnqn, hostnqn) = (Text::terminated(NQN), Text::terminated(HOST));
        let connect = |qid, cntlid: u16| {
            let (host_id, cntlid) = (number.to_le_bytes(), cntlid.into());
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
        let (cdw10, cdw11) = ((len / 4 - 1).into(), 1.into());
        let report = Command { cdw10, cdw11, ..Command::new(Opcode::RESERVATION_REPORT, 1) };
        assert_eq!(io.fetch(report, len as usize).status(), expected);
    }
}
