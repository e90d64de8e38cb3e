//! Reservations between hosts that share a namespace.

use std::num::NonZeroU64;

use forebay_nvme::admin::AsyncEvent;
use forebay_nvme::log::{LogId, ReservationNotice, ReservationNotification};
use forebay_nvme::nvm::{Registrant, ReservationAction as Action, ReservationStatus};
use forebay_nvme::{Command, Opcode, Status};
use forebay_qos::Limits;
use zerocopy::FromBytes;

use crate::raw::*;
use crate::stalling::Stalling;
use crate::world::*;

const HOSTS: [&str; 3] = ["nqn.a", "nqn.b", "nqn.c"];
const OK: Status = Status::SUCCESS;
const CONFLICT: Status = Status::RESERVATION_CONFLICT;

fn send(io: &mut RawQueue, opcode: Opcode, action: u8, kind: u8, keys: [u64; 2]) -> u16 {
    let cdw10 = Action::new().with_action(action).with_kind(kind).into_bits().into();
    io.send(Command { cdw10, ..Command::new(opcode, 1) }, &keys.map(u64::to_le_bytes).concat(), 16)
}

fn run(io: &mut RawQueue, opcode: Opcode, action: u8, kind: u8, keys: [u64; 2]) -> Status {
    let cid = send(io, opcode, action, kind, keys);
    io.answer(cid).unwrap().status()
}

/// The reservation's kind, and each registrant's key and whether it is a holder.
fn report(io: &mut RawQueue) -> (u8, Vec<(u64, u8)>) {
    let command =
        Command { cdw10: 255.into(), cdw11: 1.into(), ..Command::new(Opcode::RESERVATION_REPORT, 1) };
    let page = io.fetch(command, 1024).ok().data;
    let (status, rest) = ReservationStatus::ref_from_prefix(&page).unwrap();
    let registrants = &<[Registrant]>::ref_from_bytes(rest).unwrap()[..status.registrants.get().into()];
    (status.kind.0, registrants.iter().map(|entry| (entry.key.get(), entry.holds_reservation)).collect())
}

/// Three hosts, of which the first two are registered with keys 1 and 2.
fn hosts<'w>(world: &'w World, node: &Node) -> ([RawHost<'w>; 3], [RawQueue<'w>; 3]) {
    world.set_subsystems(node, vec![subsystem(NQN, &node.tenant, &HOSTS)]);
    let hosts = HOSTS.map(|host| RawHost::new(world, 1, NQN, host));
    let mut queues = hosts.each_ref().map(|host| host.io_queue(1));
    for (io, key) in queues.iter_mut().zip([1, 2]) {
        assert_eq!(run(io, Opcode::RESERVATION_REGISTER, Action::REGISTER, 0, [0, key]), OK);
    }
    (hosts, queues)
}

#[test]
fn each_kind_lets_the_right_hosts_read_and_write() {
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    let (_hosts, mut queues) = hosts(&world, &node);
    // For the holder, the other registrant and the host that is not registered.
    for (kind, rights) in (1..).zip(["rw r- r-", "rw -- --", "rw rw r-", "rw rw --", "rw rw r-", "rw rw --"])
    {
        assert_eq!(run(&mut queues[0], Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, kind, [1, 0]), OK);
        let found = queues.each_mut().map(|io| {
            let letter = |status, letter| {
                if status == OK {
                    letter
                } else if status == CONFLICT {
                    '-'
                } else {
                    '?'
                }
            };
            String::from_iter([letter(io.read(0).status(), 'r'), letter(io.write(0, &[0; BLOCK]), 'w')])
        });
        assert_eq!(found.join(" "), rights, "kind {kind}");
        assert_eq!(report(&mut queues[2]), (kind, vec![(1, 1), (2, u8::from(kind > 4))]));
        assert_eq!(run(&mut queues[0], Opcode::RESERVATION_RELEASE, Action::RELEASE, kind, [1, 0]), OK);
    }
    assert_eq!(queues[2].write(0, &[0; BLOCK]), OK);
}

#[test]
fn a_wrong_key_or_host_changes_nothing_and_a_holder_that_leaves_releases() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    let (_hosts, mut queues) = hosts(&world, &node);
    for (host, opcode, action, kind, keys, expected) in [
        (0, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 1, [1, 0], OK),
        (0, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 2, [1, 0], CONFLICT),
        (0, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 7, [1, 0], Status::INVALID_FIELD),
        (0, Opcode::RESERVATION_REGISTER, Action::REGISTER, 0, [0, 9], CONFLICT),
        (0, Opcode::RESERVATION_RELEASE, Action::RELEASE, 2, [1, 0], Status::INVALID_FIELD),
        (1, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 1, [2, 0], CONFLICT),
        (1, Opcode::RESERVATION_ACQUIRE, Action::PREEMPT, 1, [2, 9], CONFLICT),
        (1, Opcode::RESERVATION_RELEASE, Action::RELEASE, 1, [2, 0], OK),
        (1, Opcode::RESERVATION_RELEASE, Action::CLEAR, 0, [1, 0], CONFLICT),
        (2, Opcode::RESERVATION_ACQUIRE, Action::PREEMPT, 1, [0, 1], CONFLICT),
    ] {
        assert_eq!(
            run(&mut queues[host], opcode, action, kind, keys),
            expected,
            "{host} {opcode:?} {action}"
        );
        assert_eq!(report(&mut queues[2]), (1, vec![(1, 1), (2, 0)]));
    }
    assert_eq!(run(&mut queues[0], Opcode::RESERVATION_REGISTER, Action::REPLACE, 0, [1, 5]), OK);
    assert_eq!(report(&mut queues[2]), (1, vec![(5, 1), (2, 0)]));
    assert_eq!(run(&mut queues[0], Opcode::RESERVATION_REGISTER, Action::UNREGISTER, 0, [5, 0]), OK);
    assert_eq!(report(&mut queues[2]), (0, vec![(2, 0)]));
}

#[test]
fn preempt_and_abort_waits_for_writes_at_the_device_and_stops_the_others() {
    let world = World::new(2);
    let store = Stalling::new(ram());
    let node = world.node(store.clone(), &[1]);
    let (mut hosts, [mut old, mut new, _]) = hosts(&world, &node);
    assert_eq!(run(&mut old, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 1, [1, 0]), OK);
    store.hold(1);
    let at_device = old.send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    let awaiting_data = old.send(blocks(Opcode::WRITE, 1, 0, 4), &[1; 4 * BLOCK], 4 * BLOCK);
    world.sim.run_for(ms(10));
    node.tenant.set_limits(Limits { write_bandwidth: NonZeroU64::new(1), ..Default::default() });
    let throttled = [(); 2].map(|()| old.send(blocks(Opcode::WRITE, 1, 0, 4), &[1; 4 * BLOCK], 4 * BLOCK));
    world.sim.run_for(ms(10));

    let preempt = send(&mut new, Opcode::RESERVATION_ACQUIRE, Action::PREEMPT_AND_ABORT, 1, [2, 1]);
    assert!(new.answer(preempt).is_none());
    store.release();
    new.answer(preempt).unwrap().ok();
    node.tenant.set_limits(Limits::default());
    assert_eq!(new.write(0, &[2; BLOCK]), OK);

    let statuses = [at_device, awaiting_data, throttled[1]].map(|cid| old.answer(cid).unwrap().status());
    assert_eq!(statuses, [OK, CONFLICT, Status::ABORT_REQUESTED]);
    assert!(old.read(0).data == [2; BLOCK]);
    assert_eq!(hosts[0].events(), [AsyncEvent::RESERVATION_LOG_AVAILABLE]);
    let entry =
        ReservationNotification::read_from_bytes(&hosts[0].log(LogId::RESERVATION_NOTIFICATION, 0, 64))
            .unwrap();
    assert_eq!((entry.notice, entry.nsid.get()), (ReservationNotice::REGISTRATION_PREEMPTED, 1));
}

#[test]
fn a_host_that_gives_up_on_preempt_and_abort_still_writes_after_its_victims() {
    let world = World::new(3);
    let store = Stalling::new(ram());
    let node = world.node(store.clone(), &[1]);
    let ([_old_host, new_host, _], [mut old, mut new, _]) = hosts(&world, &node);
    assert_eq!(run(&mut old, Opcode::RESERVATION_ACQUIRE, Action::ACQUIRE, 1, [1, 0]), OK);
    store.hold(1);
    old.send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    world.sim.run_for(ms(10));
    let preempt = send(&mut new, Opcode::RESERVATION_ACQUIRE, Action::PREEMPT_AND_ABORT, 1, [2, 1]);
    assert!(new.answer(preempt).is_none());
    drop((new, new_host));

    let new_host = RawHost::new(&world, 1, NQN, HOSTS[1]);
    let mut new = new_host.io_queue(1);
    assert_eq!(report(&mut new), (1, vec![(2, 1)]));
    let write = new.send(blocks(Opcode::WRITE, 1, 0, 1), &[2; BLOCK], BLOCK);
    assert!(new.answer(write).is_none());
    store.release();
    new.answer(write).unwrap().ok();
    assert!(new.read(0).data == [2; BLOCK]);
}
