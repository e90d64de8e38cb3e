//! Verified I/O while paths and controllers fail.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, Health, IoBuf, IoError};
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::net::Route;
use forebay_fabrics::InitiatorOptions;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::stalling::Stalling;
use crate::world::*;

const OPTIONS: InitiatorOptions = InitiatorOptions {
    keep_alive: Duration::from_secs(2),
    io_timeout: Duration::from_secs(30),
    reconnect_delay: Duration::from_millis(200),
    fast_io_fail: None,
    controller_loss: Duration::from_secs(60),
    header_digest: Some(false),
    data_digest: Some(false),
    discover: false,
    route: forebay_net::Route::DEFAULT,
};

/// Workers on every reactor that each write their own blocks and read them back, or only read.
struct Load {
    stop: Rc<Cell<bool>>,
    longest: [Rc<Cell<Duration>>; 2],
    workers: Vec<Task<()>>,
}

impl Load {
    fn start(world: &World, device: &Arc<dyn Device>) -> Self {
        let (stop, longest) = <(Rc<Cell<bool>>, [Rc<Cell<Duration>>; 2])>::default();
        let worker = |index: u64| {
            let reactor = world.reactors[index as usize % 2].clone();
            let writes = index >= 2;
            let channel = device.clone().channel(&reactor);
            let stop = stop.clone();
            let longest = longest[usize::from(writes)].clone();
            let mut random = SmallRng::seed_from_u64(world.seed * 8 + index);
            Task::start(&reactor.clone(), async move {
                while !stop.get() {
                    let began = reactor.now();
                    let len = BLOCK * random.random_range(1..8);
                    let mut data =
                        if writes { pattern(random.random::<u32>().into(), len) } else { IoBuf::zeroed(len) };
                    if writes {
                        channel.write(index << 20, &mut data, random.random()).await.unwrap();
                    }
                    let mut back = IoBuf::new(len);
                    channel.read(index << 20, &mut back).await.unwrap();
                    assert!(*back == *data);
                    longest.set(longest.get().max(reactor.now() - began));
                }
            })
        };
        Self { workers: (0..6).map(worker).collect(), stop, longest }
    }

    /// The longest pauses of readers and of writers since the last call.
    fn pauses(&self) -> [Duration; 2] {
        self.longest.each_ref().map(|longest| longest.take())
    }

    fn finish(self, world: &World) {
        self.stop.set(true);
        self.workers.into_iter().for_each(|worker| world.finish(worker));
    }
}

/// Slow enough that commands are in flight whenever a fault strikes.
fn slow_disk(seed: u64) -> Arc<Disk> {
    let disk = Disk::new(seed, SIZE);
    disk.set_faults(Faults { latency: ms(20), ..Default::default() });
    disk
}

#[test]
fn a_cut_and_a_removed_listener_cost_a_moment_and_a_black_hole_the_keep_alive_time() {
    for seed in 0..3 {
        let world = World::new(seed);
        let node = world.node(slow_disk(seed), &[1, 2]);
        let device = world.connect(&[1, 2], OPTIONS);
        let load = Load::start(&world, &device);
        let assert_pauses_below = |limit: u64| {
            world.sim.run_for(ms(limit + 1000));
            assert!(load.pauses().iter().all(|pause| (ms(1)..ms(limit)).contains(pause)));
        };
        world.sim.run_for(ms(300));
        world.net.cut(address(1));
        assert_pauses_below(1000);
        world.net.set_route(address(2), Route::BlackHole);
        assert_pauses_below(3000);
        world.net.set_route(address(2), Route::Open);
        assert_pauses_below(1000);
        for remaining in [2, 1] {
            world.set_listeners(&node, listeners(&[remaining]));
            assert_pauses_below(1000);
            world.set_listeners(&node, listeners(&[1, 2]));
            world.sim.run_for(ms(300));
        }
        load.finish(&world);
        assert_eq!(states(&device), ["live, optimized"; 2]);
    }
}

#[test]
fn when_a_controller_dies_reads_go_on_at_once_and_writes_after_its_keep_alive_time() {
    for seed in 0..3 {
        let world = World::new(seed);
        let disk = slow_disk(seed);
        let nodes = [world.node(disk.clone(), &[1]), world.node(disk.clone(), &[2])];
        let device = world.connect(&[1, 2], OPTIONS);
        assert_eq!(device.report().health, Health::Healthy);
        let load = Load::start(&world, &device);
        world.sim.run_for(ms(300));
        world.sim.crash(&nodes[0].reactors[0]);
        world.sim.run_for(ms(5000));
        let [reads, writes] = load.pauses();
        assert!(reads < ms(1000) && writes < ms(4000), "{reads:?} {writes:?}");
        assert!(matches!(device.report().health, Health::Degraded(why) if why.contains("10.0.0.1")));

        let _restarted = world.node(disk, &[1]);
        world.sim.run_for(ms(300));
        world.sim.crash(&nodes[1].reactors[0]);
        world.sim.run_for(ms(5000));
        load.finish(&world);
    }
}

#[test]
fn random_faults_on_one_path_at_a_time_give_no_error_and_no_wrong_byte() {
    for seed in 0..6 {
        let world = World::new(seed);
        let disk = slow_disk(seed);
        let mut random = SmallRng::seed_from_u64(seed);
        let mut nodes = [world.node(disk.clone(), &[1, 2]), world.node(disk.clone(), &[3])];
        let device =
            world.connect(&[1, 2, 3], InitiatorOptions { data_digest: Some(seed % 2 == 0), ..OPTIONS });
        let load = Load::start(&world, &device);
        for _ in 0..8 {
            let index = random.random_range(1..=3);
            let span = ms(random.random_range(0..3000));
            world.net.set_route(
                address(index),
                [Route::Open, Route::Refusing, Route::BlackHole][random.random_range(0..3)],
            );
            match random.random_range(0..4) {
                0 => {}
                1 => {
                    world.sim.crash(&nodes[1].reactors[0]);
                    nodes[1] = world.node(disk.clone(), &[3]);
                }
                _ => world.net.cut(address(index)),
            }
            world.sim.run_for(span);
            world.net.set_route(address(index), Route::Open);
        }
        load.finish(&world);
    }
}

#[test]
fn with_all_paths_gone_io_fails_by_its_deadline_and_works_again_when_one_returns() {
    let world = World::new(0);
    let node = world.node(ram(), &[1, 2]);
    let device = world.connect(&[1, 2], InitiatorOptions { fast_io_fail: Some(ms(3000)), ..OPTIONS });
    for _ in 0..2 {
        world.write(&device, 0, pattern(1, BLOCK)).unwrap();
        world.set_listeners(&node, Vec::new());
        world.sim.run_for(ms(10));
        for (least, most) in [(3000, 3100), (0, 10)] {
            let began = world.now();
            assert_eq!(world.write(&device, 0, pattern(2, BLOCK)), Err(IoError::Unreachable));
            assert!((ms(least)..ms(most)).contains(&(world.now() - began)), "{:?}", world.now() - began);
        }
        assert!(matches!(device.report().health, Health::Failed(why) if why.contains("connection refused")));
        world.sim.run_for(OPTIONS.controller_loss);
        assert_eq!(states(&device), ["lost"; 2]);
        world.set_listeners(&node, listeners(&[2]));
        world.sim.run_for(OPTIONS.reconnect_delay * 11);
        assert!(world.read(&device, 0, BLOCK).unwrap() == *pattern(1, BLOCK));
    }
}

#[test]
fn a_command_that_outlasts_its_time_out_resets_the_path_and_is_sent_again() {
    let world = World::new(0);
    let store = Stalling::new(ram());
    let _node = world.node(store.clone(), &[1]);
    let device = world.connect(&[1], InitiatorOptions { io_timeout: ms(800), ..OPTIONS });
    let channel = device.clone().channel(&world.reactors[0]);
    store.hold(1);
    let write = world.start(async move { channel.write(0, &mut pattern(1, BLOCK), false).await });
    world.sim.run_for(ms(790));
    assert_eq!(counter(&device, "connects"), 1);
    world.sim.run_for(ms(150));
    assert!(device.report().paths[0].events.iter().any(|event| event.contains("took longer than 800ms")));
    store.release();
    assert_eq!((world.finish(write), counter(&device, "connects")), (Ok(()), 2));
}

#[test]
fn losing_a_controller_with_unflushed_writes_is_counted_and_fails_the_next_flush() {
    let world = World::new(0);
    let _node = world.node(ram(), &[1]);
    let device = world.connect(&[1], OPTIONS);
    let cut_and_read = || {
        world.net.cut(address(1));
        world.read(&device, 0, BLOCK).unwrap();
        device.loss_count()
    };
    world.write(&device, 0, pattern(1, BLOCK)).unwrap();
    world.flush(&device).unwrap();
    assert_eq!(cut_and_read(), 0);
    world.write(&device, 0, pattern(2, BLOCK)).unwrap();
    assert_eq!(cut_and_read(), 1);
    assert_eq!([world.flush(&device), world.flush(&device)], [Err(IoError::LostWrites), Ok(())]);
}

#[test]
fn a_flush_reaches_every_target_that_was_written_through_and_reports_its_failure() {
    let world = World::new(0);
    let disks = [0, 1].map(|seed| Disk::new(seed, SIZE));
    let _nodes = [world.node(disks[0].clone(), &[1]), world.node(disks[1].clone(), &[2])];
    let device = world.connect(&[1, 2], OPTIONS);
    let write_through_both = || (0..8).for_each(|_| world.write(&device, 0, pattern(1, BLOCK)).unwrap());
    write_through_both();
    world.flush(&device).unwrap();
    assert_eq!(disks.each_ref().map(|disk| disk.counts().flushes), [1, 1]);
    write_through_both();
    disks[1].set_faults(Faults { flush_error: 1.0, ..Default::default() });
    assert_eq!((world.flush(&device), device.loss_count()), (Err(IoError::Remote(0x4280)), 1));
}

#[test]
fn a_service_that_cannot_reach_its_back_end_sends_hosts_to_another() {
    let world = World::new(0);
    let store = ram();
    let _storage = world.node(store, &[8, 9]);
    let _gateways = [(1, 8), (2, 9)].map(|(front, back)| {
        let tenant = forebay_volume::Tenant::new("train", Default::default());
        let node = world.node_with(tenant, &[front], Default::default());
        let initiator = forebay_fabrics::Initiator::new(
            node.reactors[0].peers().clone(),
            Arc::new(world.net.clone()),
            HOST,
        );
        let options = InitiatorOptions { fast_io_fail: Some(ms(100)), ..OPTIONS };
        let remote = world.run(async move { initiator.connect(&[path(back)], options).await }).unwrap();
        node.tenant.set_exports([(1, export(5, remote))].into());
        node
    });
    let device = world.connect(&[1, 2], OPTIONS);
    world.write(&device, 0, pattern(1, BLOCK)).unwrap();
    world.net.set_route(address(8), Route::Refusing);
    world.net.cut(address(8));
    (0..4).for_each(|_| assert!(world.read(&device, 0, BLOCK).unwrap() == *pattern(1, BLOCK)));
    world.sim.run_for(ms(1100));
    assert_eq!(states(&device), ["live, inaccessible", "live, optimized"]);
}
