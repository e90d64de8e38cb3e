//! Moving data between our initiator and our target.

use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Health, IoBuf, MAX_IO_BYTES};
use forebay_doubles::disk::Disk;
use forebay_doubles::net::End;
use forebay_fabrics::{Endpoint, Initiator, InitiatorOptions, PathAddress, Target, TargetOptions, Transport};
use forebay_net::Sockets;
use forebay_reactor::{Threads, allowed_cores};
use futures_util::future::join_all;

use crate::world::*;

#[test]
fn data_of_every_size_arrives_with_every_digest_and_capsule_size() {
    for seed in 0..8 {
        let world = World::new(seed);
        let in_capsule_bytes = if seed & 4 == 0 { 0 } else { 16 << 10 };
        let _node =
            world.node_with(tenant(ram()), &[1], TargetOptions { in_capsule_bytes, ..Default::default() });
        let options = InitiatorOptions {
            header_digest: Some(seed & 1 != 0),
            data_digest: Some(seed & 2 != 0),
            ..Default::default()
        };
        let device = world.connect(&[1], options);
        assert_eq!((device.geometry().size_bytes, device.geometry().block_size), (SIZE, 4096));
        for len in [BLOCK, 12 << 10, 16 << 10, 20 << 10, 1 << 20, MAX_IO_BYTES] {
            world.write(&device, 8192, pattern(len as u64, len)).unwrap();
            assert!(world.read(&device, 8192, len).unwrap() == *pattern(len as u64, len), "{len} bytes");
        }
        assert_eq!(device.report().health, Health::Healthy);
    }
}

#[test]
fn more_commands_than_the_queue_and_the_tenants_memory_hold_all_complete() {
    let world = World::new(1);
    let _node = world.node(ram(), &[1]);
    let channel = world.connect(&[1], InitiatorOptions::default()).channel(&world.reactors[0]);
    world.run(async move {
        for (count, len) in [(1000, BLOCK), (60, 1 << 20)] {
            join_all((0..count).map(async |index| {
                let offset = index * len as u64;
                let mut back = IoBuf::new(len);
                channel.write(offset, &mut pattern(index, len), false).await.unwrap();
                channel.read(offset, &mut back).await.unwrap();
                assert!(*back == *pattern(index, len));
            }))
            .await;
        }
    });
}

#[test]
fn zeroed_and_discarded_ranges_read_as_zeros_and_their_neighbours_stay() {
    let world = World::new(2);
    let _node = world.node(ram(), &[1]);
    let device = world.connect(&[1], InitiatorOptions::default());
    assert!(device.geometry().discard_zeroes);
    world.write(&device, 0, pattern(1, 5 * BLOCK)).unwrap();
    let channel = device.clone().channel(&world.reactors[0]);
    world.run(async move {
        channel.write_zeroes(4096, 4096, false).await.unwrap();
        channel.discard(3 * 4096, 4096).await.unwrap();
    });
    let mut expected = pattern(1, 5 * BLOCK);
    expected[BLOCK..2 * BLOCK].fill(0);
    expected[3 * BLOCK..4 * BLOCK].fill(0);
    assert!(world.read(&device, 0, 5 * BLOCK).unwrap() == *expected);
}

#[test]
fn a_flush_on_one_reactor_keeps_what_another_wrote_through_a_power_cut() {
    for seed in 0..8 {
        let world = World::new(seed);
        let disk = Disk::new(seed, SIZE);
        let _node = world.node(disk.clone(), &[1, 2]);
        let device = world.connect(&[1, 2], InitiatorOptions::default());
        let channel = device.clone().channel(&world.reactors[1]);
        let writer = channel.clone();
        world
            .sim
            .block_on(&world.reactors[1], async move { writer.write(0, &mut pattern(1, BLOCK), false).await })
            .unwrap();
        world.flush(&device).unwrap();
        world
            .sim
            .block_on(
                &world.reactors[1],
                async move { channel.write(4096, &mut pattern(2, BLOCK), true).await },
            )
            .unwrap();
        disk.power_cut();
        assert!(disk.peek(0) == *pattern(1, BLOCK) && disk.peek(4096) == *pattern(2, BLOCK));
    }
}

#[test]
fn data_damaged_in_transit_is_sent_again_on_the_same_connection() {
    for (seed, len) in [(0, BLOCK), (1, 64 << 10)] {
        let world = World::new(seed);
        let node = world.node(ram(), &[1]);
        let device = world.connect(&[1], InitiatorOptions::default());
        world.write(&device, 0, pattern(0, len)).unwrap();
        world.read(&device, 0, len).unwrap();
        world.net.damage(End::Server);
        world.write(&device, 0, pattern(1, len)).unwrap();
        world.net.damage(End::Client);
        assert!(world.read(&device, 0, len).unwrap() == *pattern(1, len));
        assert_eq!(node.tenant.stats().writes, 2, "the damaged write was not stored");
        assert!(device.report().counters.starts_with(&[("connects", 1), ("retries", 2)]));
    }
}

#[test]
fn both_digests_are_used_unless_one_is_turned_off() {
    let world = World::new(0);
    let _node = world.node(ram(), &[1]);
    let engine = |data_digest| {
        world.connect(&[1], InitiatorOptions { data_digest, ..Default::default() }).report().engine
    };
    assert_eq!(engine(None), "NVMe/TCP, header and data digests");
    assert_eq!(engine(Some(false)), "NVMe/TCP, header digests");
}

#[test]
fn closing_the_device_leaves_no_controller_and_no_connection() {
    let world = World::new(3);
    let node = world.node(ram(), &[1, 2]);
    let device = world.connect(&[1, 2], InitiatorOptions::default());
    world.write(&device, 0, pattern(1, BLOCK)).unwrap();
    assert_eq!(node.target.report().controllers.len(), 2);
    world.run(device.close(&world.reactors[0])).unwrap();
    world.sim.run_for(ms(10));
    assert_eq!((node.target.report().controllers, world.net.connections()), (vec![], 0));
}

#[test]
fn real_sockets_carry_data_by_address_and_by_name() {
    let cores = allowed_cores().unwrap();
    let threads = Threads::start(&[cores[0], cores[cores.len() - 1]], Duration::from_micros(200)).unwrap();
    threads.block_on(|reactor| async move {
        let target = Target::new(reactor.peers().clone(), Arc::new(Sockets), TargetOptions::default());
        target.set_subsystems(vec![subsystem(NQN, &tenant(ram()), &[HOST])]).await;
        let initiator = Initiator::new(reactor.peers().clone(), Arc::new(Sockets), HOST);
        for (stamp, host) in [(1, "127.0.0.1"), (2, "localhost"), (3, "::1")] {
            target
                .set_listeners(vec![
                    Endpoint { transport: Transport::Tcp, host: host.into(), port: 0 }.into(),
                ])
                .await;
            let port = match &target.report().listeners[0].bound {
                Err(cause) if host == "::1" => {
                    forebay_doubles::skip(&format!("NVMe/TCP over IPv6: {cause}"));
                    continue;
                }
                bound => bound.as_ref().unwrap()[0].port(),
            };
            let paths = [PathAddress {
                endpoint: Endpoint { transport: Transport::Tcp, host: host.into(), port },
                ..path(0)
            }];
            let device = initiator.connect(&paths, InitiatorOptions::default()).await.unwrap();
            let channel = device.clone().channel(&reactor);
            join_all((0..16).map(async |index| {
                let len = BLOCK << (index % 9);
                let offset = index << 20;
                let mut back = IoBuf::new(len);
                channel.write(offset, &mut pattern(stamp + index, len), false).await.unwrap();
                channel.read(offset, &mut back).await.unwrap();
                assert!(*back == *pattern(stamp + index, len));
            }))
            .await;
            device.close(&reactor).await.unwrap();
        }
        target.shutdown().await;
        assert_holds_nothing(&target);
    });
}

#[test]
fn io_goes_on_after_the_target_has_crashed_and_restarted() {
    let world = World::new(4);
    let store = ram();
    let node = world.node(store.clone(), &[1]);
    let device = world.connect(&[1], InitiatorOptions::default());
    world.write(&device, 0, pattern(1, BLOCK)).unwrap();
    world.flush(&device).unwrap();
    world.sim.crash(&node.reactors[0]);
    let _restarted = world.node(store, &[1]);
    assert!(world.read(&device, 0, BLOCK).unwrap() == *pattern(1, BLOCK));
    assert_eq!(device.loss_count(), 0);
}
