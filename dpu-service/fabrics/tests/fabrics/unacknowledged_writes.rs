//! Flushes cover data that no controller has acknowledged. GCM settles a block's slots by what it reads
//! after a flush, so a block that changed later would fail its tag for good.

use forebay_block::IoError;
use forebay_cipher::{Gcm, GcmOptions, Key, OpenAs, Writer};
use forebay_doubles::disk::{Disk, Faults};
use forebay_doubles::net::Route;
use forebay_fabrics::{AnaState, Contents, Credentials, InitiatorOptions, RegistrationRequest};
use forebay_nvme::nvm::ReservationAction as Action;
use forebay_nvme::{Command, Opcode};
use uuid::Uuid;

use crate::raw::RawHost;
use crate::world::*;
use crate::writers::{Slice, service};

const BLOCKS: usize = 16;

fn contents(disk: &Disk) -> Vec<u8> {
    (0..BLOCKS).flat_map(|block| disk.peek((block * BLOCK) as u64)).collect()
}

#[test]
fn what_a_failed_change_has_stored_is_durable_after_a_flush() {
    for change in ["write", "fua", "zeroes"] {
        let world = World::new(0);
        let disk = Disk::with_noise(0, SIZE);
        let _node = world.node(disk.clone(), &[1]);
        let device = world.connect(&[1], InitiatorOptions::default());
        let before = contents(&disk);
        let channel = device.clone().channel(&world.reactors[0]);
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
    let world = World::new(0);
    let disk = Disk::new(0, SIZE);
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
    let world = World::new(0);
    let disk = Disk::new(0, SIZE);
    let _node = world.node(disk.clone(), &[1]);
    world.write(&world.connect(&[1], InitiatorOptions::default()), 0, pattern(1, BLOCKS * BLOCK)).unwrap();
    let namespace = Slice::whole(&world, &service(&world, 1), 1).registered().namespace;
    world.flush(&namespace.device()).unwrap();
    disk.power_cut();
    assert!(contents(&disk) == *pattern(1, BLOCKS * BLOCK));
}

#[test]
fn a_write_that_a_reservation_refused_fails_no_flush() {
    let world = World::new(0);
    let node = world.node(Disk::new(0, SIZE), &[1]);
    world.set_subsystems(&node, vec![subsystem(NQN, &node.tenant, &[HOST, "nqn.holder"])]);
    let device = world.connect(&[1], InitiatorOptions::default());
    let holder = RawHost::new(&world, 1, NQN, "nqn.holder");
    let mut io = holder.io_queue(1);
    for (opcode, action, keys) in [
        (Opcode::RESERVATION_REGISTER, Action::new().with_action(Action::REGISTER), [0, 1]),
        (Opcode::RESERVATION_ACQUIRE, Action::new().with_action(Action::ACQUIRE).with_kind(1), [1, 0]),
    ] {
        let command = Command { cdw10: action.into_bits().into(), ..Command::new(opcode, 1) };
        io.run(command, &keys.map(u64::to_le_bytes).concat()).ok();
    }
    assert_eq!(world.write(&device, 0, pattern(1, BLOCK)), Err(IoError::Fenced));
    let channel = device.clone().channel(&world.reactors[0]);
    assert_eq!(world.run(async move { channel.write_zeroes(0, 4096, false).await }), Err(IoError::Fenced));
    assert_eq!(world.flush(&device), Ok(()));
    assert_eq!(world.run(device.close(&world.reactors[0])), Ok(()));
}

#[test]
fn a_write_that_was_never_sent_fails_no_flush() {
    let world = World::new(0);
    let _node = world.node(Disk::new(0, SIZE), &[1]);
    let device = world.connect(&[1], InitiatorOptions { fast_io_fail: Some(ms(10)), ..Default::default() });
    world.net.set_route(address(1), Route::Refusing);
    world.net.cut(address(1));
    world.sim.run_for(ms(10));
    assert_eq!(world.write(&device, 0, pattern(1, BLOCK)), Err(IoError::Unreachable));
    assert_eq!(world.flush(&device), Ok(()));
}

#[test]
fn a_gcm_volume_opens_though_a_path_fails_under_its_first_flush() {
    let world = World::new(0);
    let disk = Disk::new(0, SIZE);
    let node = world.node(disk.clone(), &[]);
    let mut both = listeners(&[1, 2]);
    both[1].ana_state = AnaState::NON_OPTIMIZED;
    world.set_listeners(&node, both);
    let initiator = world.initiator(HOST);
    let reactor = world.reactors[0].clone();
    let net = world.net.clone();
    let opening = async move {
        let key = Key::parse(&std::array::from_fn::<u8, 64, _>(|at| 0x80 | at as u8)).unwrap();
        Gcm::format(&reactor, &(disk as _), &key, Uuid::from_u128(1), Some(1 << 20)).await.unwrap();
        let namespace = initiator
            .open_slice(0, &[path(1), path(2)], Default::default(), Credentials::default())
            .await
            .unwrap();
        namespace.register_writer(&reactor, &RegistrationRequest::new(0..SIZE, Contents::Gcm)).await.unwrap();
        reactor.sleep(ms(100)).await;
        // Reads stay on the better path, so only the flush finds out.
        net.set_route(address(2), Route::BlackHole);
        let device = namespace.device();
        let options = GcmOptions::new(OpenAs::Writer(Writer { service_id: Uuid::nil(), name: "a".into() }));
        Gcm::open(&reactor, device.clone(), &key, &options).await.map(|_| counter(&device, "cache_losses"))
    };
    assert_eq!(world.run(opening).unwrap(), 1);
}
