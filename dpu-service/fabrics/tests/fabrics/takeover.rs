//! One writer replacing another by reservation.

use std::sync::Arc;

use forebay_block::{Device, IoError};
use forebay_cipher::{Gcm, GcmOptions, Key, Role, Writer};
use forebay_fabrics::{Initiator, Prospect, RemoteNamespace};
use uuid::Uuid;

use crate::gated::Gated;
use crate::raw::RawHost;
use crate::world::*;

const OLD: Uuid = Uuid::from_u128(1);

/// All have one NQN, as a spare that stands in for a dead machine may.
fn host(world: &World, id: u128) -> Arc<Initiator> {
    let (reactors, network) = (world.reactors[0].peers().clone(), Arc::new(world.net.clone()));
    Arc::new(Initiator::with_id(reactors, network, HOST.into(), Uuid::from_u128(id)))
}

fn writer(world: &World, host: &Arc<Initiator>, addresses: &[u8]) -> RemoteNamespace {
    let (host, reactor, paths) =
        (host.clone(), world.reactors[0].clone(), Vec::from_iter(addresses.iter().copied().map(path)));
    world.run(async move {
        let namespace = host.open(&paths, Default::default(), Default::default()).await.unwrap();
        namespace.set_registered(&reactor, true).await;
        namespace
    })
}

fn prospect(world: &World, namespace: &RemoteNamespace) -> Prospect {
    let (namespace, reactor) = (namespace.clone(), world.reactors[0].clone());
    world.run(async move { namespace.prospect(&reactor, Some(OLD)).await })
}

fn preempt(world: &World, namespace: &RemoteNamespace) -> Task<()> {
    let (namespace, reactor) = (namespace.clone(), world.reactors[0].clone());
    world.start(async move { namespace.preempt(&reactor).await.unwrap() })
}

fn write(world: &World, namespace: &RemoteNamespace, stamp: u64) -> Result<(), IoError> {
    world.write(&namespace.device(), 0, pattern(stamp, BLOCK))
}

fn close(world: &World, namespace: RemoteNamespace) {
    world.run(namespace.device().close(&world.reactors[0])).unwrap();
}

/// With a target that has forgotten its registrations, and been reconnected to.
fn restart(world: &World, node: Node, store: Arc<dyn Device>) -> Node {
    world.set_listeners(&node, Vec::new());
    drop(node);
    let node = world.node(store, &[1]);
    world.sim.run_for(ms(3000));
    node
}

#[test]
fn a_write_that_the_old_writer_has_at_the_device_lands_before_the_takeover_ends() {
    for (seed, restarts) in [(0, false), (1, true)] {
        let (world, store) = (World::new(seed), Gated::new(ram()));
        let mut node = world.node(store.clone(), &[1]);
        let old = writer(&world, &host(&world, 1), &[1]);
        if restarts {
            node = restart(&world, node, store.clone());
        }
        store.hold(1);
        let channel = old.device().channel(&world.reactors[0]);
        let late = world.start(async move { channel.write(0, &mut pattern(1, BLOCK), true).await });
        let new = writer(&world, &host(&world, 2), &[1]);
        assert_eq!(prospect(&world, &new), Prospect { obstacle: None, is_reserved: false });

        let preempting = preempt(&world, &new);
        world.sim.run_for(ms(1000));
        assert!(!preempting.is_finished());
        store.release();
        world.finish(preempting);
        world.finish(late).unwrap();
        write(&world, &new, 2).unwrap();
        assert_eq!(write(&world, &old, 3), Err(IoError::Fenced));
        assert!(world.read(&old.device(), 0, BLOCK).unwrap() == *pattern(2, BLOCK));
        drop(node);
    }
}

#[test]
fn the_old_writer_stays_out_until_the_new_ones_last_device_closes() {
    let (world, store) = (World::new(2), ram());
    let node = world.node(store.clone(), &[1]);
    let (old, successor) = (writer(&world, &host(&world, 1), &[1]), host(&world, 2));
    let [first, second] = [(); 2].map(|()| writer(&world, &successor, &[1]));
    world.finish(preempt(&world, &first));
    close(&world, first);
    assert_eq!(write(&world, &old, 1), Err(IoError::Fenced));
    world.net.cut(address(1));
    assert_eq!(write(&world, &old, 1), Err(IoError::Fenced));
    let _node = restart(&world, node, store);
    assert_eq!(write(&world, &old, 1), Err(IoError::Fenced));
    assert!(prospect(&world, &old).is_reserved);
    close(&world, second);
    write(&world, &old, 1).unwrap();
}

#[test]
fn a_successor_is_replaced_in_its_turn() {
    let world = World::new(4);
    let _node = world.node(ram(), &[1]);
    let mut writers = vec![writer(&world, &host(&world, 1), &[1])];
    for id in [2, 3] {
        let new = writer(&world, &host(&world, id), &[1]);
        world.finish(preempt(&world, &new));
        write(&world, &new, 1).unwrap();
        assert!(writers.iter().all(|old| write(&world, old, 2) == Err(IoError::Fenced)));
        writers.push(new);
    }
}

#[test]
fn a_third_writer_or_a_path_that_is_down_is_an_obstacle() {
    let world = World::new(3);
    let _node = world.node(ram(), &[1]);
    let [_old, new, third] = [1, 2, 3].map(|id| writer(&world, &host(&world, id), &[1]));
    assert!(prospect(&world, &new).obstacle.unwrap().contains("other hosts"));
    close(&world, third);
    assert_eq!(prospect(&world, &new).obstacle, None);
    let half = writer(&world, &host(&world, 2), &[1, 2]);
    assert!(prospect(&world, &half).obstacle.unwrap().contains("a path that is down"));
}

#[test]
fn a_registration_that_failed_is_made_before_the_first_write() {
    let (world, store) = (World::new(5), ram());
    let node = world.node(store.clone(), &[1]);
    let (host_3, reactor) = (host(&world, 3), world.reactors[0].clone());
    let third =
        world.run(async move { host_3.open(&[path(1)], Default::default(), Default::default()).await });
    let third = third.unwrap();
    write(&world, &third, 1).unwrap();
    let volume = node.tenant.exports()[&1].volume.clone();
    drop(world.run({
        let volume = volume.clone();
        async move { volume.take_offline().await }
    }));
    let registering = third.clone();
    world.run(async move { registering.set_registered(&reactor, true).await });
    volume.bring_online(store);
    world.sim.run_for(ms(3000));

    let new = writer(&world, &host(&world, 2), &[1]);
    assert_eq!(prospect(&world, &new).obstacle, None);
    write(&world, &third, 2).unwrap();
    assert!(prospect(&world, &new).obstacle.unwrap().contains("other hosts"));
}

#[test]
fn every_attempt_at_a_takeover_waits_for_a_writer_that_is_not_registered() {
    let (world, store) = (World::new(6), Gated::new(ram()));
    let _node = world.node(store.clone(), &[1]);
    let old = RawHost::new(&world, 1, NQN, HOST);
    let mut io = old.io_queue(1);
    store.hold(1);
    io.send(crate::raw::blocks(forebay_nvme::Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    let new = writer(&world, &host(&world, 2), &[1]);
    let attempts = [(); 2].map(|()| {
        let attempt = preempt(&world, &new);
        world.sim.run_for(ms(1000));
        assert!(!attempt.is_finished());
        attempt
    });
    store.release();
    attempts.into_iter().for_each(|attempt| world.finish(attempt));
}

/// Opens the namespace's GCM volume as the service does. The first host formats it.
fn gcm(world: &World, id: u128, address: u8) -> Arc<dyn Device> {
    let (host, reactor) = (host(world, id), world.reactors[0].clone());
    world.run(async move {
        let namespace = host.open(&[path(address)], Default::default(), Default::default()).await.unwrap();
        namespace.set_sole_writer(true);
        namespace.set_registered(&reactor, true).await;
        let (device, key) = (namespace.device(), Key::parse(&b"5e".repeat(64)).unwrap());
        if id == 1 {
            Gcm::format(&reactor, &device, &key, Uuid::from_u128(9), None).await.unwrap();
        } else {
            namespace.preempt(&reactor).await.unwrap();
        }
        let options =
            GcmOptions::new(Role::Takeover(Writer { service_id: Uuid::from_u128(id), name: id.to_string() }));
        Gcm::open(&reactor, device, &key, &options).await.unwrap() as Arc<dyn Device>
    })
}

/// A GCM volume whose writer has lost its path with the metadata of a write to block 0 still to store.
fn cut_off_writer(world: &World, node: &Node) -> (Arc<dyn Device>, Task<Result<(), IoError>>) {
    let old = gcm(world, 1, 1);
    world.write(&old, 0, pattern(1, 2 * BLOCK)).and(world.flush(&old)).unwrap();
    world.set_listeners(node, listeners(&[2]));
    let channel = old.clone().channel(&world.reactors[0]);
    let pending = world.start(async move { channel.write(0, &mut pattern(2, BLOCK), true).await });
    world.sim.run_for(ms(100));
    assert!(!pending.is_finished());
    (old, pending)
}

#[test]
fn a_pending_write_is_not_sent_again_after_a_takeover_whose_reservation_is_gone() {
    for (seed, target_restarts) in [(7, false), (8, true)] {
        let (world, store) = (World::new(seed), ram());
        let mut node = world.node(store.clone(), &[1, 2]);
        let (_old, pending) = cut_off_writer(&world, &node);
        let new = gcm(&world, 2, 2);
        world.write(&new, BLOCK as u64, pattern(3, BLOCK)).and(world.flush(&new)).unwrap();
        if !target_restarts {
            world.run(new.clone().close(&world.reactors[0])).unwrap();
        }
        world.set_listeners(&node, Vec::new());
        let stored = || Vec::from_iter((0..16).map(|mib| world.read(&store, mib << 20, 1 << 20).unwrap()));
        let before = stored();
        match target_restarts {
            true => node = restart(&world, node, store.clone()),
            false => world.set_listeners(&node, listeners(&[1])),
        }
        assert_eq!(world.finish(pending), Err(IoError::Fenced));
        assert!(stored() == before);
        drop(node);
    }
}

#[test]
fn a_pending_write_succeeds_after_a_restart_of_the_target_with_no_takeover() {
    let (world, store) = (World::new(9), ram());
    let node = world.node(store.clone(), &[1, 2]);
    let (volume, pending) = cut_off_writer(&world, &node);
    let _node = restart(&world, node, store);
    world.finish(pending).and(world.flush(&volume)).unwrap();
    assert!(world.read(&volume, 0, BLOCK).unwrap() == *pattern(2, BLOCK));
}
