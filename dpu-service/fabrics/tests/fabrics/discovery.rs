//! The discovery log, and paths that are found through it.

use forebay_fabrics::{Endpoint, InitiatorOptions, Transport};
use forebay_nvme::Status;
use forebay_nvme::admin::{AsyncEvent, GetLog};
use forebay_nvme::fabrics::DISCOVERY_NQN;
use forebay_nvme::log::{DiscoveryEntry, DiscoveryHeader, LogId};
use zerocopy::FromBytes;

use crate::raw::*;
use crate::world::*;

/// The generation, and each record's subsystem and address.
fn listing(host: &mut RawHost) -> (u64, Vec<String>) {
    let header = DiscoveryHeader::read_from_bytes(&host.log(LogId::DISCOVERY, 0, 1024)).unwrap();
    let record = |index| {
        let entry = DiscoveryEntry::read_from_bytes(&host.log(LogId::DISCOVERY, index * 1024, 1024)).unwrap();
        [entry.subnqn.as_str(), entry.traddr.as_str(), entry.trsvcid.as_str()].map(Option::unwrap).join(" ")
    };
    (header.genctr.get(), (1..=header.numrec.get() as usize).map(record).collect())
}

#[test]
fn the_log_reads_the_same_whole_and_in_pieces() {
    let world = World::new(0);
    let node = world.node(ram(), &[1]);
    for count in [0, 1, 3, 4, 8, 500] {
        world.set_subsystems(
            &node,
            (0..count).map(|index| subsystem(&format!("{NQN}{index:03}"), &node.tenant, &[HOST])).collect(),
        );
        let mut host = RawHost::new(&world, 1, DISCOVERY_NQN, HOST);
        let whole = host.log(LogId::DISCOVERY, 0, (count + 1) * 1024);
        for (index, entry) in <[DiscoveryEntry]>::ref_from_bytes(&whole[1024..]).unwrap().iter().enumerate() {
            assert_eq!(entry.subnqn.as_str().unwrap(), format!("{NQN}{index:03}"));
        }
        for piece in [20, 1020, 1024, 4096, 5004].into_iter().filter(|piece| count < 500 || *piece > 4000) {
            let pieces =
                (0..whole.len()).step_by(piece).flat_map(|offset| host.log(LogId::DISCOVERY, offset, piece));
            assert!(
                pieces.take(whole.len()).eq(whole.iter().copied()),
                "{count} records in pieces of {piece}"
            );
        }
    }
}

#[test]
fn a_host_sees_and_hears_of_its_own_subsystems_only() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, DISCOVERY_NQN, HOST);
    let ours = subsystem(NQN, &node.tenant, &[HOST]);
    world.set_subsystems(
        &node,
        vec![
            ours.clone(),
            subsystem("nqn.b", &node.tenant, &["nqn.x"]),
            subsystem("nqn.c", &node.tenant, &[]),
        ],
    );
    assert_eq!(host.events(), []);
    let (mut generation, records) = listing(&mut host);
    assert_eq!(records, [format!("{NQN} 10.0.0.1 4420")]);
    assert_eq!(listing(&mut RawHost::new(&world, 1, DISCOVERY_NQN, "nqn.unlisted")).1, [""; 0]);

    let mut expect_change = |count| {
        assert_eq!(host.events(), [AsyncEvent::DISCOVERY_CHANGED]);
        let (new_generation, records) = listing(&mut host);
        assert!(std::mem::replace(&mut generation, new_generation) < new_generation);
        assert_eq!(records.len(), count);
    };
    world.set_subsystems(&node, vec![ours.clone(), subsystem("nqn.b", &node.tenant, &[HOST])]);
    expect_change(2);
    world.set_listeners(&node, listeners(&[1, 2]));
    expect_change(4);
    world.set_subsystems(&node, vec![ours]);
    expect_change(2);
}

#[test]
fn an_unlisted_host_cannot_have_a_megabyte_made_for_it() {
    let world = World::new(3);
    let _node = world.node(ram(), &[1]);
    let mut unlisted = RawHost::new(&world, 1, DISCOVERY_NQN, "nqn.unlisted");
    let get = GetLog { id: LogId::DISCOVERY, len_bytes: 1 << 20, ..GetLog::default() };
    assert_eq!(unlisted.admin.fetch(get.command(0), 1 << 20).status(), Status::INVALID_FIELD);
    assert!(unlisted.log(LogId::DISCOVERY, 1024, 64 << 10) == [0; 64 << 10]);
}

#[test]
fn a_wildcard_listener_is_listed_by_the_address_that_the_host_used() {
    let world = World::new(2);
    let node = world.node(ram(), &[1]);
    world.set_listeners(
        &node,
        ["0.0.0.0", "fd00::1"]
            .map(|host| Endpoint { transport: Transport::Tcp, host: host.into(), port: 4420 }.into())
            .into(),
    );
    let (_, records) = listing(&mut RawHost::new(&world, 9, DISCOVERY_NQN, HOST));
    assert_eq!(records, [format!("{NQN} 10.0.0.9 4420"), format!("{NQN} fd00::1 4420")]);
}

#[test]
fn discovered_paths_come_and_go_with_the_listeners() {
    for seed in 0..4 {
        let world = World::new(seed);
        let node = world.node(ram(), &[1, 2]);
        let options = InitiatorOptions {
            discover: true,
            header_digest: Some(seed & 1 != 0),
            data_digest: Some(seed & 2 != 0),
            ..Default::default()
        };
        let device = world.connect(&[1], options);
        let addresses =
            || device.report().paths.into_iter().skip(1).map(|path| path.address).collect::<Vec<_>>();
        assert_eq!(addresses(), [1, 2].map(|index| path(index).to_string()));
        world.write(&device, 0, pattern(1, BLOCK)).unwrap();
        world.set_listeners(&node, listeners(&[1, 3]));
        world.sim.run_for(ms(3000));
        assert_eq!(addresses(), [1, 3].map(|index| path(index).to_string()));
        world.set_listeners(&node, listeners(&[3]));
        assert!(world.read(&device, 0, BLOCK).unwrap() == *pattern(1, BLOCK));
        let refusal = world.connect_as("nqn.unlisted", vec![path(3)], options).err().unwrap();
        assert!(refusal.to_string().contains("discovery lists no path"), "{refusal}");
    }
}
