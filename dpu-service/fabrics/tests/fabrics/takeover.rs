//! One writer replacing another.

use std::sync::Arc;

use forebay_block::{Device, IoError};
use forebay_cipher::{Gcm, GcmOptions, Key, OpenAs, Writer};
use forebay_doubles::net::Route;
use forebay_fabrics::{Contents, RegistrationError, Takeover};
use forebay_nvme::nvm::ReservationAction as Action;
use forebay_nvme::{Command, Opcode, Status};
use uuid::Uuid;

use crate::raw::RawHost;
use crate::stalling::Stalling;
use crate::world::*;
use crate::writers::*;

#[test]
fn a_write_that_the_old_writer_has_at_the_device_lands_before_the_takeover_ends() {
    for addresses in [FOREBAY, OTHER_MAKE] {
        let world = World::new(0);
        let ram = ram();
        let store = Stalling::new(ram.clone());
        let _node = node_of_both_makes(&world, store.clone());
        let old = Slice::whole(&world, &service(&world, 1), addresses[0]).registered();
        store.hold(1);
        let late = old.start_write(1);
        let new = Slice::whole(&world, &service(&world, 2), addresses[1]);
        assert!(matches!(new.try_register(Takeover::Refused), Err(RegistrationError::Held { .. })));

        let taking = new.start_registering(Takeover::Fenced);
        world.sim.run_for(ms(1000));
        assert!(!taking.is_finished());
        store.release();
        world.finish(taking).unwrap();
        new.write(2).unwrap();
        let _ = world.finish(late);
        assert_eq!(old.write(3), Err(IoError::Fenced));
        assert!(holds(&world, &ram, 2));
    }
}

#[test]
fn a_delayed_write_does_not_land_after_the_successor_has_stopped_or_dropped_the_volume() {
    for (addresses, drops) in [FOREBAY, OTHER_MAKE].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let world = World::new(1);
        let store = ram();
        let _node = node_of_both_makes(&world, store.clone());
        let old = Slice::whole(&world, &service(&world, 1), addresses[0]).registered();
        old.write(0).unwrap();
        world.net.set_route(address(addresses[0]), Route::BlackHole);
        let channel = old.namespace.device().channel(&world.reactors[0]);
        let late = world.start(async move { channel.write(0, &mut pattern(1, BLOCK), true).await });
        let new = Slice::whole(&world, &service(&world, 2), addresses[1]);
        new.try_register(Takeover::Fenced).unwrap();
        new.write(2).unwrap();
        if drops {
            new.release();
        }
        new.stop();
        world.net.set_route(address(addresses[0]), Route::Open);
        assert!(world.finish(late).is_err() && holds(&world, &store, 2));
        Slice::whole(&world, &service(&world, 3), addresses[1]).registered().write(3).unwrap();
    }
}

#[test]
fn successors_are_replaced_in_their_turn_while_a_neighbour_goes_on() {
    for addresses in [FOREBAY, OTHER_MAKE] {
        let world = World::new(4);
        let _node = node_of_both_makes(&world, ram());
        let open = |id, extent| Slice::open(&world, &service(&world, id), &addresses, extent, Contents::Gcm);
        let neighbour = open(9, MIB..2 * MIB).registered();
        let mut writers = vec![open(1, 0..MIB).registered()];
        for id in [2, 3] {
            let new = open(id, 0..MIB);
            new.try_register(Takeover::Fenced).unwrap();
            new.write(1).and(neighbour.write(1)).unwrap();
            assert!(writers.iter().all(|old| old.write(2) == Err(IoError::Fenced)));
            writers.push(new);
        }
    }
}

#[test]
fn a_target_that_forgets_a_takeover_still_admits_one_writer() {
    for seed in 0..6 {
        let world = World::new(seed);
        let store = ram();
        let node = world.node(store.clone(), &FOREBAY);
        let old = Slice::whole(&world, &service(&world, 1), 1).registered();
        let new = Slice::whole(&world, &service(&world, 2), 2);
        new.try_register(Takeover::Fenced).unwrap();
        let _node = restart(&world, node, store, &FOREBAY);
        let writes = [old.start_write(1), new.start_write(2)].map(|write| world.finish(write));
        assert!(writes.contains(&Ok(())) && writes.contains(&Err(IoError::Fenced)), "{writes:?}");
    }
}

#[test]
fn a_path_that_is_down_is_an_obstacle() {
    let world = World::new(3);
    let _node = world.node(ram(), &[1]);
    let obstacle = |addresses| {
        Slice::open(&world, &service(&world, 1), addresses, 0..SIZE, Contents::Gcm)
            .namespace
            .fencing_obstacle()
    };
    assert_eq!(obstacle(&[1]), None);
    assert!(obstacle(&[1, 2]).unwrap().contains("a path that is down"));
}

#[test]
fn a_writer_of_version_0_1_is_shut_out_by_a_reservation_and_its_own_is_taken_over() {
    for has_reserved in [false, true] {
        let world = World::new(5);
        let _node = world.node(ram(), &[1]);
        // The raw host's identifier is its NQN's last byte, repeated.
        let old = RawHost::new(&world, 1, NQN, HOST);
        let old_id = Uuid::from_bytes([b't'; 16]);
        let mut io = old.io_queue(1);
        let key = 0xf0ba_7474_7474_7474_u64;
        let mut act = |opcode, action: Action, keys: [u64; 2]| {
            let command = Command { cdw10: action.into_bits().into(), ..Command::new(opcode, 1) };
            io.run(command, &keys.map(u64::to_le_bytes).concat()).ok();
        };
        act(Opcode::RESERVATION_REGISTER, Action::new(), [0, key]);
        if has_reserved {
            act(Opcode::RESERVATION_ACQUIRE, Action::new().with_kind(1), [key, 0]);
        }
        let mut new = Slice::whole(&world, &service(&world, 2), 1);
        if has_reserved {
            assert_eq!(new.try_register(Takeover::Refused), Err(RegistrationError::Reserved));
        }
        new.request.replaces = Some(old_id);
        new.try_register(Takeover::Fenced).unwrap();
        new.write(1).unwrap();
        assert_eq!(io.write(0, &[1; BLOCK]).kind(), Status::RESERVATION_CONFLICT);
    }
}

/// Opens the namespace's GCM volume as the service does. The first host formats it.
fn gcm(world: &World, id: u8, address: u8) -> Arc<dyn Device> {
    let slice = Slice::whole(world, &service(world, id), address);
    slice.try_register(Takeover::Fenced).unwrap();
    let device = slice.namespace.device();
    let reactor = world.reactors[0].clone();
    world.run(async move {
        let key = Key::parse(&b"5e".repeat(64)).unwrap();
        if id == 1 {
            Gcm::format(&reactor, &device, &key, Uuid::from_u128(9), None).await.unwrap();
        }
        let options = GcmOptions::new(OpenAs::Takeover(Writer {
            service_id: Uuid::from_u128(id.into()),
            name: id.to_string(),
        }));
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
fn a_pending_write_is_not_sent_again_after_a_takeover_whose_successor_is_gone() {
    for (seed, target_restarts) in [(7, false), (8, true)] {
        let world = World::new(seed);
        let store = ram();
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
            true => node = restart(&world, node, store.clone(), &[1]),
            false => world.set_listeners(&node, listeners(&[1])),
        }
        assert_eq!(world.finish(pending), Err(IoError::Fenced));
        assert!(stored() == before);
        drop(node);
    }
}

#[test]
fn a_pending_write_succeeds_after_a_restart_of_the_target_with_no_takeover() {
    let world = World::new(9);
    let store = ram();
    let node = world.node(store.clone(), &[1, 2]);
    let (volume, pending) = cut_off_writer(&world, &node);
    let _node = restart(&world, node, store, &[1]);
    world.finish(pending).and(world.flush(&volume)).unwrap();
    assert!(world.read(&volume, 0, BLOCK).unwrap() == *pattern(2, BLOCK));
}
