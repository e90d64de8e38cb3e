//! Which paths the initiator accepts, and how it spreads I/O over them.

use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Slice;
use forebay_block::{Device, Health, IoBuf, IoError};
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::net::Route;
use forebay_fabrics::{
    AnaState, ConnectError, Endpoint, InitiatorOptions, ListenerConfig, PathAddress, Transport,
};
use futures_util::future::join_all;

use crate::world::*;

fn read_many(world: &World, device: &Arc<dyn Device>) {
    let channel = device.clone().channel(&world.reactors[0]);
    world.sim.run_for(ms(10));
    world.run(async move {
        join_all((0..8).map(async |_| {
            for _ in 0..50 {
                channel.read(0, &mut IoBuf::new(BLOCK)).await.unwrap();
            }
        }))
        .await;
    });
}

#[test]
fn io_follows_ana_fails_over_and_fails_back() {
    let world = World::new(0);
    let store = ram();
    let nodes = [world.node(store.clone(), &[1]), world.node(store, &[2])];
    let device = world.connect(&[1, 2], InitiatorOptions::default());
    for (ana_state, used) in [
        ([AnaState::OPTIMIZED, AnaState::OPTIMIZED], [true, true]),
        ([AnaState::OPTIMIZED, AnaState::NON_OPTIMIZED], [true, false]),
        ([AnaState::INACCESSIBLE, AnaState::NON_OPTIMIZED], [false, true]),
        ([AnaState::OPTIMIZED, AnaState::NON_OPTIMIZED], [true, false]),
    ] {
        for (index, (node, ana_state)) in (1..).zip(nodes.iter().zip(ana_state)) {
            world.set_listeners(node, vec![ListenerConfig { endpoint: address(index).into(), ana_state }]);
        }
        world.sim.run_for(ms(100));
        let before = nodes.each_ref().map(|node| node.tenant.stats().reads);
        read_many(&world, &device);
        assert_eq!(
            [0, 1].map(|index| nodes[index].tenant.stats().reads > before[index]),
            used,
            "{ana_state:?}"
        );
    }
    let events = &device.report().paths[0].events;
    assert!(
        events[1].ends_with("ANA state changed to inaccessible") && events[2].ends_with("to optimized"),
        "{events:?}"
    );
    assert_eq!(counter(&device, "connects"), 2);
}

#[test]
fn a_slow_path_gets_less_of_the_load() {
    let world = World::new(1);
    let slow = Disk::new(1, SIZE);
    slow.set_faults(Faults { latency: ms(5), ..Default::default() });
    let nodes = [world.node(slow, &[1]), world.node(Disk::new(2, SIZE), &[2])];
    read_many(&world, &world.connect(&[1, 2], InitiatorOptions::default()));
    let [slow, fast] = nodes.each_ref().map(|node| node.tenant.stats().reads);
    assert!(slow > 0 && fast > 5 * slow, "{slow} {fast}");
}

#[test]
fn a_path_to_another_namespace_is_refused_at_the_start_and_later() {
    let world = World::new(2);
    let store = ram();
    let nodes = [world.node(store.clone(), &[1]), world.node(store.clone(), &[2])];
    let device = world.connect(&[1, 2], InitiatorOptions::default());
    for (impostor, cause) in [
        (export(2, ram()), "leads to the namespace with UUID"),
        (export(1, Slice::new(store.clone(), 0, Some(1 << 20)).unwrap()), "has only 1048576 of"),
    ] {
        nodes[1].tenant.set_exports([(1, impostor)].into());
        world.sim.run_for(ms(1500));
        assert_eq!(states(&device), ["live, optimized", "refused"]);
        assert!(matches!(device.report().health, Health::Degraded(why) if why.contains(cause)));
        read_many(&world, &device);
        assert_eq!(nodes[1].tenant.stats().reads, 0);
    }
    nodes[1].tenant.set_exports([(1, export(2, ram()))].into());
    let refusal = world.connect_as(HOST, vec![path(1), path(2)], InitiatorOptions::default()).err();
    assert!(matches!(refusal, Some(ConnectError::Mismatch(_))), "{refusal:?}");
    nodes[1].tenant.set_exports([(1, export(1, store))].into());
    world.sim.run_for(ms(1500));
    assert_eq!(device.report().health, Health::Healthy);
}

#[test]
fn paths_that_all_end_at_one_target_earn_a_warning() {
    let world = World::new(3);
    let _node = world.node(ram(), &[1, 2]);
    let health = world.connect(&[1, 2], InitiatorOptions::default()).report().health;
    assert!(matches!(health, Health::Degraded(why) if why.contains("one controller")));
}

#[test]
fn a_failed_connect_names_each_path_and_its_cause_and_leaves_nothing_running() {
    let world = World::new(4);
    let _node = world.node(ram(), &[1]);
    world.net.set_route(address(3), Route::BlackHole);
    let named = PathAddress {
        endpoint: Endpoint { transport: Transport::Tcp, host: "nowhere".into(), port: 4420 },
        ..path(1)
    };
    let paths = vec![
        PathAddress { nsid: 2, ..path(1) },
        PathAddress { nqn: "nqn.x".into(), ..path(1) },
        path(2),
        path(3),
        named,
    ];
    let Err(ConnectError::Unreachable(causes)) = world.connect_as(HOST, paths, InitiatorOptions::default())
    else {
        panic!()
    };
    for cause in [
        "no namespace 2",
        "no subsystem \"nqn.x\"",
        "10.0.0.2:4420: cannot connect",
        "no answer within 5s",
        "cannot resolve",
    ] {
        assert!(causes.contains(cause), "{causes}");
    }
    world.net.set_route(address(3), Route::Open);
    world.sim.run_for(ms(3000));
    assert_eq!(world.net.connections(), 0);
}

#[test]
fn a_connect_that_is_given_up_at_any_step_leaves_nothing_running() {
    for micros in (0..3000).step_by(50) {
        let world = World::new(micros);
        let _node = world.node(ram(), &[1]);
        // This path keeps the call waiting, however far the other has got.
        world.net.set_route(address(3), Route::BlackHole);
        let initiator = world.initiator(HOST);
        let reactor = world.reactors[0].clone();
        let has_given_up = world.run(async move {
            let paths = [path(1), path(3)];
            let connecting = initiator.connect(&paths, InitiatorOptions::default());
            reactor.timeout(Duration::from_micros(micros), connecting).await.is_err()
        });
        assert!(has_given_up);
        world.net.set_route(address(3), Route::Open);
        world.sim.run_for(ms(3000));
        assert_eq!(world.net.connections(), 0);
    }
}

#[test]
fn times_out_of_range_or_order_are_refused() {
    let default = InitiatorOptions::default();
    for (options, cause) in [
        (InitiatorOptions { keep_alive: ms(0), ..default }, "keep_alive must be between"),
        (InitiatorOptions { fast_io_fail: Some(ms(601_000)), ..default }, "fast_io_fail must not exceed"),
        (InitiatorOptions { controller_loss: ms(500), ..default }, "reconnect_delay must not exceed"),
    ] {
        assert!(options.check().unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_name_is_tried_at_each_of_its_addresses() {
    let world = World::new(5);
    let _node = world.node(ram(), &[2]);
    world.net.add_name("array", &[address(1).ip(), address(2).ip()]);
    let named = PathAddress {
        endpoint: Endpoint { transport: Transport::Tcp, host: "array".into(), port: 4420 },
        ..path(1)
    };
    let device = world.connect_as(HOST, vec![named], InitiatorOptions::default()).unwrap();
    assert_eq!(world.read(&device, 0, BLOCK), Ok(vec![0; BLOCK]));
}

#[test]
fn errors_of_the_remote_device_keep_their_meaning() {
    let world = World::new(6);
    let disk = Disk::new(6, SIZE);
    let node = world.node(disk.clone(), &[1]);
    let device = world.connect(&[1], InitiatorOptions::default());
    disk.set_faults(Faults { unreadable: 0..4096, capacity_bytes: Some(0), ..Default::default() });
    assert_eq!(world.read(&device, 0, BLOCK), Err(IoError::Corrupt));
    assert_eq!(world.write(&device, 4096, pattern(1, BLOCK)), Err(IoError::NoSpace));
    node.tenant.set_exports([(1, forebay_volume::Export { read_only: true, ..export(1, disk) })].into());
    assert_eq!(world.write(&device, 4096, pattern(1, BLOCK)), Err(IoError::ReadOnly));
    assert!(world.connect(&[1], InitiatorOptions::default()).geometry().read_only);
}
