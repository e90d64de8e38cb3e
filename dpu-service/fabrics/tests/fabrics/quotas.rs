//! Small quotas and caps, as a host meets them.

use std::num::NonZeroU64;

use forebay_nvme::admin::{Feature, Identify};
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, Property};
use forebay_nvme::identify::{Cns, Controller, NvmController};
use forebay_nvme::{ALL_NAMESPACES, Command, Opcode, Status};
use forebay_qos::{Caps, Limits};
use forebay_volume::{Direction, Terms};

use crate::raw::*;
use crate::world::*;

fn limits(iops: u64, bandwidth: u64) -> Limits {
    Limits { iops: NonZeroU64::new(iops), bandwidth: NonZeroU64::new(bandwidth), ..Limits::default() }
}

/// The queues, depth and transfer size that a host gets when it asks for the most.
fn offer(host: &mut RawHost) -> (u64, u64, u64) {
    let queues = host.admin.run(Feature::NUMBER_OF_QUEUES.set(0xfffe_fffe), &[]).result() & 0xffff;
    let depth = host.admin.run(Property::CAPABILITIES.get(), &[]).result() & 0xffff;
    let controller: Controller = host.identify(Cns::CONTROLLER, 0);
    assert_eq!(u64::from(controller.maxcmd.get()), depth + 1);
    assert!(16 + 32 * controller.nanagrpid.get() + 4 * controller.mnan.get() <= 4096 << controller.mdts);
    (queues + 1, depth + 1, 4096 << controller.mdts)
}

#[test]
fn what_a_host_may_queue_drains_within_ten_seconds() {
    for (iops, bandwidth, hosts, expected) in [
        (0, 0, &[HOST][..], (128, 256, 1 << 20)),
        (20_000, 200_000_000, &[HOST], (8, 256, 512 << 10)),
        (20_000, 200_000_000, &[HOST, "nqn.2020-01.com.example:other"], (8, 256, 256 << 10)),
        (100, 0, &[HOST], (2, 256, 1 << 20)),
        (16, 128 << 10, &[HOST], (1, 128, 8 << 10)),
    ] {
        let world = World::new(1);
        let node = world.node(ram(), &[1]);
        node.tenant.set_limits(limits(iops, bandwidth));
        world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, hosts)]);
        assert_eq!(offer(&mut RawHost::new(&world, 1, NQN, HOST)), expected);
    }
}

#[test]
fn hosts_are_asked_to_clear_no_more_in_a_command_than_one_operation_pays_for() {
    let world = World::new(1);
    let _node = world.node(ram(), &[1]);
    let offer: NvmController = RawHost::new(&world, 1, NQN, HOST).identify(Cns::COMMAND_SET_CONTROLLER, 0);
    assert_eq!((4096 << offer.wzsl, 4096 * offer.dmsl.get()), (64 << 20, 1 << 30));
    assert_eq!(u64::from(offer.dmrsl.get()), offer.dmsl.get());
}

#[test]
fn a_limit_lowered_too_far_drains_on_debt_and_has_the_host_reconnect() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    let apply = |iops| {
        node.tenant.set_limits(limits(iops, 0));
        world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST])]);
    };
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    host.admin.run(Feature::NUMBER_OF_QUEUES.set(0), &[]).ok();
    let mut queue = host.io_queue(1);
    // One queue still drains in time at this rate, so nothing ends.
    apply(40);
    world.sim.run_for(ms(5000));
    let cids: Vec<_> = (0..120).map(|lba| queue.send(blocks(Opcode::READ, 1, lba, 1), &[], BLOCK)).collect();
    world.sim.run_for(ms(50));

    let lowered = world.now();
    apply(16);
    cids.into_iter().for_each(|cid| drop(queue.answer(cid).expect("no command is lost").ok()));
    assert!(world.now() - lowered < ms(1000));
    world.sim.run_for(ms(1000));
    assert_eq!(host.admin.hear(), Heard::Closed);

    // Like Linux, it keeps its old depth whatever it is told. The debt does not delay it beyond its time.
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    assert_eq!(offer(&mut host), (1, 128, 1 << 20));
    let connect = |queue: &mut RawQueue, entries| {
        queue.connect(Connect { qid: 1, entries, ..ADMIN }, NQN, HOST, host.cntlid).status()
    };
    assert_eq!(connect(&mut RawQueue::open(&world, 1), 256), Status::CONNECT_INVALID_PARAMETERS);
    let mut queue = RawQueue::open(&world, 1);
    let started = world.now();
    assert_eq!(connect(&mut queue, 128), Status::SUCCESS);
    let cids: Vec<_> = (0..127).map(|lba| queue.send(blocks(Opcode::READ, 1, lba, 1), &[], BLOCK)).collect();
    cids.into_iter().for_each(|cid| drop(queue.answer(cid).expect("no command is lost").ok()));
    assert!((ms(5000)..ms(10_000)).contains(&(world.now() - started)));
}

#[test]
fn controllers_that_were_not_expected_share_the_same_ten_seconds() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    node.tenant.set_limits(limits(0, 1 << 20));
    // Each round brings back those that were made to reconnect, and one more.
    let mut hosts = Vec::new();
    for count in 1..=8 {
        while hosts.len() < count {
            let mut host = RawHost::new(&world, 1, NQN, HOST);
            let (queues, depth, transfer_bytes) = offer(&mut host);
            hosts.push((queues * depth * transfer_bytes, host));
            let live: Vec<_> = node.target.report().controllers.iter().map(|it| it.id).collect();
            hosts.retain(|(_, host)| live.contains(&host.cntlid));
            assert!(hosts.iter().map(|(bytes, _)| bytes).sum::<u64>() <= 8 << 20, "with {count}");
        }
    }
    let refusal = RawQueue::open(&world, 1).connect(ADMIN, NQN, HOST, ANY_CONTROLLER).completion.status();
    assert_eq!(refusal, Status::CONNECT_BUSY);

    node.tenant.set_limits(limits(0, 384 << 10));
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST])]);
    world.sim.run_for(ms(1500));
    assert_eq!(node.target.report().controllers.len(), 3);
}

#[test]
fn a_small_controller_reconnects_when_it_cannot_describe_all_namespaces() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    node.tenant.set_limits(limits(0, 128 << 10));
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    let device = ram();
    let most = |host: &mut RawHost| host.identify::<Controller>(Cns::CONTROLLER, 0).mnan.get();
    assert_eq!(most(&mut host), 227);
    for (count, controllers) in [(227, 1), (228, 0)] {
        node.tenant
            .set_exports((1..=count).map(|nsid| (nsid, export(nsid.into(), device.clone()))).collect());
        world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST])]);
        assert_eq!(node.target.report().controllers.len(), controllers);
    }
    assert_eq!(most(&mut RawHost::new(&world, 1, NQN, HOST)), 4096);
}

#[test]
fn a_host_does_not_wait_behind_the_tenants_rings() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    node.tenant.set_limits(limits(100, 0));
    for reactor in node.reactors.iter().flat_map(|reactor| [reactor; 500]) {
        let namespace = node.tenant.io(reactor).namespace(1).unwrap();
        reactor.spawn(async move { drop(namespace.admit(Direction::Read, 0, BLOCK).await) });
    }
    let host = RawHost::new(&world, 1, NQN, HOST);
    let started = world.now();
    host.io_queue(1).read(0).ok();
    assert!(world.now() - started < ms(500));
}

#[test]
fn a_reservation_command_and_a_flush_of_all_namespaces_cost_one_operation() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    node.tenant.set_exports((1..=4).map(|nsid| (nsid, export(nsid.into(), ram()))).collect());
    node.tenant.set_limits(Limits { metadata_ops: NonZeroU64::new(20), ..Limits::default() });
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut queue = host.io_queue(1);
    let register = (Command::new(Opcode::RESERVATION_REGISTER, 1), &[0; 16][..]);
    for (command, data) in [register, (Command::new(Opcode::FLUSH, ALL_NAMESPACES), &[])] {
        let started = world.now();
        (0..20).for_each(|_| drop(queue.run(command, data).ok()));
        assert!((ms(900)..ms(1100)).contains(&(world.now() - started)), "{:?}", command.opcode);
    }
}

#[test]
fn admin_commands_wait_for_their_budget_but_keep_alive_and_connect_do_not() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    node.tenant.set_limits(Limits { metadata_ops: NonZeroU64::new(10), ..Limits::default() });
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST, "nqn.2020-01.com.example:other"])]);
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    let identify = Identify { cns: Cns::CONTROLLER, nsid: 0, csi: 0 }.command();
    let started = world.now();
    let flood: Vec<_> = (0..30).map(|_| host.admin.send(identify, &[], 4096)).collect();
    host.admin.run(Command::new(Opcode::KEEP_ALIVE, 0), &[]).ok();
    RawQueue::open(&world, 1).connect(ADMIN, NQN, HOST, ANY_CONTROLLER).ok();
    assert!(world.now() - started < ms(500));
    host.admin.answer(flood[29]).unwrap().ok();
    assert!(world.now() - started > ms(2800));
}

#[test]
fn caps_bound_controllers_and_queues_and_a_refusal_may_be_retried() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    let caps = Caps { connections: Some(2), queues: Some(3), ..Caps::default() };
    node.tenant.set_terms(Terms { caps, ..Terms::default() });
    let mut first = RawHost::new(&world, 1, NQN, HOST);
    assert_eq!(offer(&mut first).0, 3);
    let queues = [1, 2, 3].map(|qid| first.io_queue(qid));
    let second = RawHost::new(&world, 1, NQN, HOST);
    let connect =
        |connect, cntlid| RawQueue::open(&world, 1).connect(connect, NQN, HOST, cntlid).completion.status();
    assert_eq!(connect(ADMIN, ANY_CONTROLLER), Status::CONNECT_BUSY);
    assert_eq!(connect(Connect { qid: 1, ..ADMIN }, second.cntlid), Status::CONNECT_BUSY);

    drop((first, queues));
    world.sim.run_for(ms(1000));
    assert_eq!(connect(Connect { qid: 1, ..ADMIN }, second.cntlid), Status::SUCCESS);
    assert_eq!(connect(ADMIN, ANY_CONTROLLER), Status::SUCCESS);
}
