//! A write that is sent again is never overtaken by its earlier self.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::Device;
use forebay_doubles::net::Route;
use forebay_fabrics::{Initiator, InitiatorOptions};
use forebay_nvme::admin::Fence;
use forebay_nvme::identify::{self, Cns};
use forebay_nvme::nvm::{DatasetManagement, DatasetRange};
use forebay_nvme::{Opcode, Status};
use forebay_qos::Limits;
use zerocopy::IntoBytes;

use crate::raw::*;
use crate::stalling::Stalling;
use crate::world::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Held {
    InTheSocket,
    InTheQuotasLine,
    InAPause,
    AtTheDevice,
}

/// Holds write X on path 1, fails over, has X and then Y complete on path 2, and lets the first X go
/// after `hold_for` or as soon as Y has completed. Returns how long the writes took.
fn overtake(seed: u64, held: Held, one_target: bool, hold_for: Duration) -> (Duration, Arc<dyn Device>) {
    let world = World::new(seed);
    let store = Stalling::new(ram());
    let first = world.node(store.clone(), if one_target { &[1, 2] } else { &[1] });
    let _second = (!one_target).then(|| world.node(store.clone(), &[2]));
    world.net.set_route(address(2), Route::Refusing);
    let device = world.connect(&[1, 2], InitiatorOptions { reconnect_delay: ms(10), ..Default::default() });
    let channel = device.clone().channel(&world.reactors[0]);
    world.sim.run_for(ms(100 + seed * 400));
    let volume = first.tenant.io(&first.reactors[0]).namespace(1).unwrap().volume().clone();
    match held {
        Held::InAPause => {
            let volume = volume.clone();
            world.run(async move { volume.pause().await });
        }
        Held::InTheSocket => world.net.set_route(address(1), Route::BlackHole),
        Held::InTheQuotasLine => {
            first.tenant.set_limits(Limits { write_bandwidth: NonZeroU64::new(1), ..Default::default() });
            let other = channel.clone();
            world.start(async move { other.write(4096, &mut pattern(9, BLOCK), true).await });
        }
        Held::AtTheDevice => store.hold(1),
    }
    let writes = world.start(async move {
        channel.write(0, &mut pattern(1, BLOCK), true).await.unwrap();
        channel.write(0, &mut pattern(2, BLOCK), true).await.unwrap();
    });
    world.sim.run_for(ms(10));
    assert!(!writes.is_finished());

    // The host sees its connections close, and the target sees nothing.
    world.net.set_route(address(2), Route::Open);
    world.net.set_route(address(1), Route::BlackHole);
    world.net.cut(address(1));
    let cut_at = world.now();
    world.sim.run_for(ms(100));
    if one_target {
        first.tenant.set_limits(Limits::default());
    }
    while !writes.is_finished() && world.now() - cut_at < hold_for {
        world.sim.run_for(ms(10));
    }
    let pause = world.now() - cut_at;
    world.net.set_route(address(1), Route::Open);
    first.tenant.set_limits(Limits::default());
    store.release();
    if held == Held::InAPause {
        volume.resume(store);
    }
    world.finish(writes);
    world.sim.run_for(ms(1000));
    assert!(world.read(&device, 0, BLOCK).unwrap() == *pattern(2, BLOCK), "{held:?}");
    (pause, device)
}

#[test]
fn on_one_target_the_old_controller_is_fenced_at_once() {
    for (seed, held) in (0..8).zip([Held::InTheSocket, Held::InTheQuotasLine].into_iter().cycle()) {
        let (pause, device) = overtake(seed, held, true, Duration::from_secs(60));
        assert!(pause < ms(200), "{held:?}: {pause:?}");
        assert_eq!([counter(&device, "fenced_by_command"), counter(&device, "fenced_by_time")], [1, 0]);
    }
}

#[test]
fn on_one_target_a_write_at_the_device_is_waited_for_however_long_it_takes() {
    for seed in 0..4 {
        let (pause, _) = overtake(seed, Held::AtTheDevice, true, Duration::from_secs(20));
        assert!(pause >= Duration::from_secs(20), "{pause:?}");
    }
}

#[test]
fn across_targets_writes_wait_out_the_keep_alive_time_and_a_grace() {
    let places = [Held::InTheSocket, Held::InTheQuotasLine, Held::InAPause];
    for (seed, held) in (0..9).zip(places.into_iter().cycle()) {
        let (pause, device) = overtake(seed, held, false, Duration::from_secs(60));
        assert!((ms(4700)..ms(6100)).contains(&pause), "{held:?}: {pause:?}");
        assert_eq!([counter(&device, "fenced_by_command"), counter(&device, "fenced_by_time")], [0, 1]);
    }
    overtake(0, Held::AtTheDevice, false, Duration::from_secs(4));
}

#[test]
fn a_write_of_a_process_that_crashed_does_not_land_on_its_successors() {
    let survives = |knows_of_the_crash: bool| {
        let world = World::new(0);
        let _node = world.node(ram(), &[1, 2]);
        let crashed = RawHost::new(&world, 1, NQN, HOST);
        let mut queue = crashed.io_queue(1);
        world.net.set_route(address(1), Route::BlackHole);
        queue.send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);

        let successor = Initiator::new(world.reactors[0].peers().clone(), Arc::new(world.net.clone()), HOST);
        if knows_of_the_crash {
            successor.follow_crash(world.now());
        }
        let device =
            world.run(async move { successor.connect(&[path(2)], Default::default()).await }).unwrap();
        let channel = device.clone().channel(&world.reactors[0]);
        let write = world.start(async move { channel.write(0, &mut pattern(2, BLOCK), true).await });
        world.read(&device, 0, BLOCK).unwrap();
        world.sim.run_for(ms(1000));
        world.net.set_route(address(1), Route::Open);
        world.finish(write).unwrap();
        world.sim.run_for(ms(1000));
        world.read(&device, 0, BLOCK).unwrap() == *pattern(2, BLOCK)
    };
    assert_eq!([survives(false), survives(true)], [false, true]);
}

#[test]
fn the_first_flush_after_a_crash_reaches_the_target() {
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    let successor = Initiator::new(world.reactors[0].peers().clone(), Arc::new(world.net.clone()), HOST);
    successor.follow_crash(world.now());
    let device = world.run(async move { successor.connect(&[path(1)], Default::default()).await }).unwrap();
    for _ in 0..2 {
        world.flush(&device).unwrap();
        assert_eq!(node.tenant.exports()[&1].volume.stats().metadata_ops, 1);
    }
}

#[test]
fn the_target_itself_holds_back_a_host_that_retries_at_once() {
    let world = World::new(0);
    let store = Stalling::new(ram());
    let _node = world.node(store.clone(), &[1, 2]);
    let hosts = [1, 2].map(|index| RawHost::new(&world, index, NQN, HOST));
    let mut queues = hosts.each_ref().map(|host| host.io_queue(1));
    store.hold(1);
    queues[0].send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    world.sim.run_for(ms(10));
    world.net.cut(address(1));
    world.sim.run_for(ms(1));
    let retry = queues[1].send(blocks(Opcode::WRITE, 1, 0, 1), &[1; BLOCK], BLOCK);
    assert!(queues[1].answer(retry).is_none());
    queues[1].read(5).ok();
    store.release();
    queues[1].answer(retry).unwrap().ok();
}

#[test]
fn nothing_that_waited_in_a_pause_is_stored_after_its_connection_has_closed() {
    let world = World::new(0);
    let store = ram();
    world.write(&store, 0, pattern(1, BLOCK)).unwrap();
    let node = world.node(store.clone(), &[1]);
    let volume = node.tenant.io(&node.reactors[0]).namespace(1).unwrap().volume().clone();
    let host = RawHost::new(&world, 1, NQN, HOST);
    let mut queue = host.io_queue(1);
    let paused = volume.clone();
    world.run(async move { paused.pause().await });
    let range = DatasetRange { blocks: 1.into(), ..DatasetRange::default() };
    let discard = DatasetManagement { ranges: 1, deallocate: true }.command(1);
    queue.send(blocks(Opcode::WRITE, 1, 0, 1), &[2; BLOCK], BLOCK);
    queue.send(blocks(Opcode::WRITE_ZEROES, 1, 0, 1), &[], 0);
    queue.send(discard, range.as_bytes(), size_of::<DatasetRange>());
    world.sim.run_for(ms(10));
    world.net.cut(address(1));
    world.sim.run_for(ms(10));
    volume.resume(store.clone());
    world.sim.run_for(ms(10));
    assert!(world.read(&store, 0, BLOCK).unwrap() == *pattern(1, BLOCK));
    assert_eq!(volume.stats().errors, 0);
}

#[test]
fn a_host_can_fence_only_its_own_controllers() {
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST, "nqn.other"])]);
    let [mut old, mut new, mut other] =
        [HOST, HOST, "nqn.other"].map(|host| RawHost::new(&world, 1, NQN, host));
    let vendor = old.identify::<identify::Controller>(Cns::CONTROLLER, 0).vendor;
    let fence =
        Fence { target_token: vendor.target_token.get(), controller_token: vendor.controller_token.get() };
    other.admin.run(fence.command(), &[]);
    let elsewhere = Fence { target_token: !fence.target_token, ..fence };
    assert_eq!(new.admin.run(elsewhere.command(), &[]).status(), Status::INVALID_FIELD);
    assert_eq!(old.admin.hear(), Heard::Nothing);
    new.admin.run(fence.command(), &[]).ok();
    assert_eq!(old.admin.hear(), Heard::Closed);
}
