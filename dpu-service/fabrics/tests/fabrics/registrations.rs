//! Services that meet on one namespace without a takeover: neighbours, rivals, clones and sharers.

use forebay_block::{Exclusion, Health, IoError};
use forebay_doubles::net::Route;
use forebay_fabrics::{Contents, InitiatorOptions, RegistrationError, Takeover};

use crate::world::*;
use crate::writers::*;

#[test]
fn of_two_that_register_for_a_free_volume_at_once_exactly_one_writes() {
    for seed in 0..12 {
        let world = World::new(seed);
        let _node = node_of_both_makes(&world, ram());
        let addresses = [FOREBAY, OTHER_MAKE][seed as usize % 2];
        // Every third pair are clones.
        let hosts = [service(&world, 1), process(&world, if seed % 3 == 0 { 1 } else { 2 }, 2, 0)];
        let slices = [0, 1].map(|index| Slice::whole(&world, &hosts[index], addresses[index]));
        let attempts = slices.each_ref().map(|slice| slice.start_registering(Takeover::Refused));
        let outcomes = attempts.map(|attempt| world.finish(attempt));
        assert_eq!(outcomes.iter().flatten().count(), 1, "{outcomes:?}");
        slices[usize::from(outcomes[0].is_err())].write(1).unwrap();
    }
}

#[test]
fn a_clone_is_refused_while_its_original_lives_and_follows_it_afterwards() {
    for addresses in [FOREBAY, OTHER_MAKE] {
        let world = World::new(0);
        let _node = node_of_both_makes(&world, ram());
        let original = Slice::whole(&world, &service(&world, 1), addresses[0]).registered();
        let clone = Slice::whole(&world, &process(&world, 1, 2, 0), addresses[1]);
        assert_eq!(clone.try_register(Takeover::Refused), Err(RegistrationError::Clone));
        original.write(1).unwrap();
        assert_eq!(counter(&original.namespace.device(), "connects"), 1);
        original.crash();
        clone.registered().write(2).unwrap();
    }
}

#[test]
fn a_restart_fences_the_crashed_process_by_command() {
    for (addresses, contents) in
        [(FOREBAY, Contents::Plain), (FOREBAY, Contents::Gcm), (OTHER_MAKE, Contents::Gcm)]
    {
        let world = World::new(0);
        let store = ram();
        let _node = node_of_both_makes(&world, store.clone());
        let old = Slice::open(&world, &service(&world, 1), &addresses[..1], 0..SIZE, contents).registered();
        old.write(1).unwrap();
        world.net.set_route(address(addresses[0]), Route::BlackHole);
        let _late = old.start_write(2);
        world.sim.run_for(ms(10));

        let host = process(&world, 1, 1, 1);
        let started = world.now();
        host.follow_crash(started);
        let new = Slice::open(&world, &host, &addresses[1..], 0..SIZE, contents).registered();
        new.write(3).unwrap();
        assert!(world.now() - started < ms(500));
        world.net.set_route(address(addresses[0]), Route::Open);
        world.sim.run_for(ms(1000));
        assert!(holds(&world, &store, 3));
    }
}

#[test]
fn a_restart_shuts_out_no_host_that_writes_beside_its_slice() {
    for addresses in [FOREBAY, OTHER_MAKE] {
        let world = World::new(0);
        let _node = node_of_both_makes(&world, ram());
        let open =
            |nonce| Slice::open(&world, &process(&world, 1, 1, nonce), &addresses, 0..MIB, Contents::Gcm);
        open(0).registered().crash();
        let _new = open(1).registered();
        world.write(&world.connect(&[1], InitiatorOptions::default()), MIB, pattern(1, BLOCK)).unwrap();
    }
}

#[test]
fn a_slice_is_refused_over_anothers_until_that_is_dropped() {
    let ends: [fn(Slice) -> Option<Slice>; 3] = [
        |slice| Some(slice),
        |slice| {
            slice.stop();
            None
        },
        |slice| {
            slice.crash();
            None
        },
    ];
    for (end, contents) in ends.into_iter().zip([Contents::Gcm, Contents::Xts, Contents::Plain]) {
        let world = World::new(0);
        let _node = world.node(ram(), &[1]);
        let open = |host, extent, contents| Slice::open(&world, &host, &[1], extent, contents);
        let _first = end(open(service(&world, 1), MIB..3 * MIB, contents).registered());
        let overlap = Err(RegistrationError::Overlap { extent: MIB..3 * MIB, service: 0x0010_1010 });
        let other_contents = if contents == Contents::Plain { Contents::Xts } else { Contents::Plain };
        for (extent, contents) in
            [(0..MIB + 4096, contents), (2 * MIB..4 * MIB, contents), (MIB..3 * MIB, other_contents)]
        {
            assert_eq!(open(service(&world, 2), extent, contents).try_register(Takeover::Fenced), overlap);
        }

        let mut neighbour = open(service(&world, 2), 0..MIB, contents).registered();
        neighbour.request.extent.end = 2 * MIB;
        assert_eq!(neighbour.try_register(Takeover::Refused), overlap);
        neighbour.write(1).unwrap();
        open(process(&world, 1, 1, 1), MIB..3 * MIB, contents).registered().release();
        neighbour.try_register(Takeover::Refused).unwrap();
    }
}

#[test]
fn an_idle_writer_registers_again_after_its_target_forgot() {
    let world = World::new(0);
    let store = ram();
    let node = world.node(store.clone(), &[1]);
    let first = Slice::whole(&world, &service(&world, 1), 1).registered();
    let _node = restart(&world, node, store, &[1]);
    let second = Slice::open(&world, &service(&world, 2), &[1], MIB..2 * MIB, Contents::Plain);
    assert!(matches!(second.try_register(Takeover::Refused), Err(RegistrationError::Overlap { .. })));
    first.write(1).unwrap();
}

#[test]
fn a_slice_that_finds_no_room_among_the_registrants_is_checked_and_then_degraded() {
    let world = World::with_reactors(0, 1);
    let _node = world.node(ram(), &[1]);
    let host = service(&world, 1);
    let open = |host, index: u64, blocks: u64| {
        Slice::open(&world, host, &[1], index * 8192..index * 8192 + blocks * 4096, Contents::Plain)
    };
    (1..=256).for_each(|index| open(&host, index, 1).registered().stop());
    let last = open(&host, 257, 1).registered();
    last.write(1).unwrap();
    assert!(!last.namespace.has_reservations());
    assert!(
        matches!(last.namespace.device().report().health, Health::Degraded(reason) if reason.contains("no room"))
    );
    let unlisted = service(&world, 2);
    assert!(matches!(
        open(&unlisted, 0, 3).try_register(Takeover::Refused),
        Err(RegistrationError::Overlap { .. })
    ));
}

fn sharer<'w>(world: &'w World, id: u8, address: u8) -> Slice<'w> {
    Slice::open(world, &service(world, id), &[address], 0..SIZE, Contents::Xts)
}

fn exclude(world: &World, slice: &Slice) -> Result<Exclusion, IoError> {
    let channel = slice.namespace.device().channel(&world.reactors[0]);
    world.run(async move { channel.exclude_other_writers(0).await })
}

#[test]
fn two_services_write_whole_blocks_of_a_headerless_volume_and_only_one_alone_writes_parts() {
    for addresses in [FOREBAY, OTHER_MAKE] {
        let world = World::new(0);
        let _node = node_of_both_makes(&world, ram());
        let first = sharer(&world, 1, addresses[0]).registered();
        let exclusion = exclude(&world, &first).unwrap();
        let second = sharer(&world, 2, addresses[1]);
        let joining = second.start_registering(Takeover::Refused);
        world.sim.run_for(ms(1000));
        assert!(!joining.is_finished());
        drop(exclusion);
        world.finish(joining).unwrap();

        for slice in [&first, &second] {
            assert_eq!(exclude(&world, slice).err(), Some(IoError::SharedBlock));
            slice.write(1).unwrap();
        }
        second.stop();
        assert!(exclude(&world, &first).is_ok());
    }
}

#[test]
fn a_partial_write_that_was_cut_off_does_not_land_on_a_newcomers_write() {
    let world = World::new(0);
    let store = ram();
    let _node = world.node(store.clone(), &FOREBAY);
    let first = sharer(&world, 1, 1).registered();
    let exclusion = exclude(&world, &first).unwrap();
    world.net.set_route(address(1), Route::Refusing);
    world.net.cut(address(1));
    world.sim.run_for(ms(10));
    let second = sharer(&world, 2, 2).registered();
    second.write(2).unwrap();
    world.net.set_route(address(1), Route::Open);
    assert!(first.write(1).is_err() && holds(&world, &store, 2));
    drop(exclusion);
    first.write(3).unwrap();
}
