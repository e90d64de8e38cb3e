//! Flushes cover data that no controller has acknowledged. GCM settles a block's slots by what it reads
//! after a flush, so a block that changed later would fail its tag for good.

use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::net::Route;
use forebay_fabrics::{Credentials, InitiatorOptions};

use crate::world::*;

const BLOCKS: usize = 16;

fn contents(disk: &Disk) -> Vec<u8> {
    (0..BLOCKS).flat_map(|block| disk.peek((block * BLOCK) as u64)).collect()
}

#[test]
fn what_a_failed_change_has_stored_is_durable_after_a_flush() {
    for change in ["write", "fua", "zeroes"] {
        let (world, disk) = (World::new(0), Disk::with_noise(0, SIZE));
        let (_node, device) =
            (world.node(disk.clone(), &[1]), world.connect(&[1], InitiatorOptions::default()));
        let (before, channel) = (contents(&disk), device.clone().channel(&world.reactors[0]));
        disk.set_faults(Faults { write_error: 1.0, ..Default::default() });
        let failing = async move {
            match change {
                "zeroes" => channel.write_zeroes(0, (BLOCKS * BLOCK) as u64, false).await,
                _ => channel.write(0, &mut pattern(1, BLOCKS * BLOCK), change == "fua").await,
            }
        };
        world.run(failing).unwrap_err();
        world.flush(&device).unwrap();
        let flushed = contents(&disk);
        disk.power_cut();
        assert!(flushed != before && contents(&disk) == flushed, "{change}");
    }
}

#[test]
fn a_write_that_was_given_up_cannot_land_after_a_flush() {
    let (world, disk) = (World::new(0), Disk::new(0, SIZE));
    let _nodes = [1, 2].map(|index| world.node(disk.clone(), &[index]));
    world.net.set_route(address(2), Route::Refusing);
    let options =
        InitiatorOptions { fast_io_fail: Some(ms(10)), reconnect_delay: ms(50), ..Default::default() };
    let device = world.connect(&[1, 2], options);
    world.read(&device, 0, BLOCK).unwrap();
    world.write(&device, 1 << 20, pattern(1, BLOCK)).and_then(|()| world.flush(&device)).unwrap();
    world.net.set_route(address(1), Route::BlackHole);
    let channel = device.clone().channel(&world.reactors[0]);
    let write = world.start(async move { channel.write(0, &mut pattern(2, BLOCK), false).await });
    world.sim.run_for(ms(1));
    world.net.cut(address(1));
    world.finish(write).unwrap_err();
    world.net.set_route(address(2), Route::Open);
    world.sim.run_for(ms(100));
    world.flush(&device).unwrap();
    assert_eq!(counter(&device, "fenced_by_time"), 1);
}

#[test]
fn a_sole_writers_first_flush_covers_what_the_last_writer_left() {
    let (world, disk) = (World::new(0), Disk::new(0, SIZE));
    let _node = world.node(disk.clone(), &[1]);
    world.write(&world.connect(&[1], InitiatorOptions::default()), 0, pattern(1, BLOCKS * BLOCK)).unwrap();
    let initiator = world.initiator(HOST);
    let opening = async move { initiator.open(&[path(1)], Default::default(), Credentials::default()).await };
    let namespace = world.run(opening).unwrap();
    namespace.set_sole_writer(true);
    world.flush(&namespace.device()).unwrap();
    disk.power_cut();
    assert!(contents(&disk) == *pattern(1, BLOCKS * BLOCK));
}
