//! Namespaces that are added, grown, taken offline and removed while hosts are connected.

use std::collections::BTreeMap;

use forebay_backends::{Ram, Slice};
use forebay_fabrics::MAX_NSID;
use forebay_nvme::admin::AsyncEvent;
use forebay_nvme::identify::{self, Cns};
use forebay_nvme::log::{self, AnaState, LogId};
use forebay_nvme::{Opcode, Status};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use zerocopy::little_endian::U32;

use crate::raw::*;
use crate::world::*;

/// Reads the ANA log as Linux does: at the largest size that Identify allows for.
fn ana_states(host: &mut RawHost) -> Vec<(u32, AnaState)> {
    let controller: identify::Controller = host.identify(Cns::CONTROLLER, 0);
    let len = 16 + 32 * controller.nanagrpid.get() + 4 * controller.mnan.get();
    let page = host.log(LogId::ANA, 0, len as usize);
    log::ana_groups(&page)
        .flat_map(|(group, nsids)| nsids.iter().map(|nsid| (nsid.get(), group.state)))
        .collect()
}

fn blocks_of(host: &mut RawHost, nsid: u32) -> u64 {
    host.identify::<identify::Namespace>(Cns::NAMESPACE, nsid).nsze.get()
}

#[test]
fn the_lists_hold_every_namespace_up_to_the_limit() {
    let world = World::new(0);
    let store = ram();
    let node = world.node(store.clone(), &[1]);
    for count in [1, 229, 1025, MAX_NSID] {
        node.tenant.set_exports((1..=count).map(|nsid| (nsid, export(nsid.into(), store.clone()))).collect());
        let mut host = RawHost::new(&world, 1, NQN, HOST);
        assert!(ana_states(&mut host).into_iter().eq((1..=count).map(|nsid| (nsid, AnaState::OPTIMIZED))));
        let mut active = Vec::new();
        while active.len() % 1024 == 0 && active.len() < count as usize {
            let page: [U32; 1024] =
                host.identify(Cns::ACTIVE_NAMESPACES, active.last().copied().unwrap_or(0));
            active.extend(page.iter().map(|nsid| nsid.get()).take_while(|nsid| *nsid != 0));
        }
        assert!(active.into_iter().eq(1..=count));
    }
}

#[test]
fn a_new_namespace_is_announced_even_if_no_request_was_outstanding() {
    let world = World::new(1);
    let node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    let first = node.tenant.exports()[&1].clone();
    node.tenant.set_exports([(1, first.clone()), (7, export(7, ram()))].into());
    world.sim.run_for(ms(10));
    assert_eq!(host.events(), [AsyncEvent::ANA_CHANGED, AsyncEvent::NAMESPACE_CHANGED]);
    assert_eq!(ana_states(&mut host), [(1, AnaState::OPTIMIZED), (7, AnaState::OPTIMIZED)]);

    node.tenant.set_exports([(1, first)].into());
    assert_eq!(host.events(), [], "the last event's log has not been read");
    assert_eq!(host.log(LogId::CHANGED_NAMESPACES, 0, 8), [7, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(host.events(), [AsyncEvent::NAMESPACE_CHANGED]);
    assert_eq!(blocks_of(&mut host, 7), 0);
}

#[test]
fn each_controller_hears_of_each_growth() {
    let world = World::new(2);
    let store = ram();
    let node = world.node(Slice::new(store.clone(), 0, Some(1 << 20)).unwrap(), &[1, 2]);
    let mut hosts = [1, 2].map(|index| RawHost::new(&world, index, NQN, HOST));
    for mib in [2, 3] {
        let volume = node.tenant.exports()[&1].volume.clone();
        let larger = Slice::new(store.clone(), 0, Some(mib << 20)).unwrap();
        world.run(async move {
            volume.pause().await;
            volume.resume(larger);
        });
        node.tenant.announce();
        for host in &mut hosts {
            assert_eq!(host.events(), [AsyncEvent::NAMESPACE_CHANGED]);
            assert_eq!(host.log(LogId::CHANGED_NAMESPACES, 0, 4), [1, 0, 0, 0]);
            assert_eq!(blocks_of(host, 1), mib * 256);
            assert!(host.io_queue(mib as u16).read(mib * 256 - 1).ok().data == [0; BLOCK]);
        }
    }
}

#[test]
fn an_offline_volume_stays_listed_and_is_inaccessible_until_it_returns() {
    let world = World::new(3);
    let node = world.node(ram(), &[1]);
    let mut host = RawHost::new(&world, 1, NQN, HOST);
    let mut io = host.io_queue(1);
    let volume = node.tenant.exports()[&1].volume.clone();
    let leaving = volume.clone();
    let store = world.run(async move { leaving.take_offline().await }).unwrap();
    node.tenant.announce();
    assert_eq!(host.events(), [AsyncEvent::ANA_CHANGED]);
    assert_eq!(
        (ana_states(&mut host), blocks_of(&mut host, 1)),
        (vec![(1, AnaState::INACCESSIBLE)], SIZE / 4096)
    );
    assert_eq!(io.read(0).completion.status(), Status::ANA_INACCESSIBLE);
    volume.bring_online(store);
    node.tenant.announce();
    assert_eq!(host.events(), [AsyncEvent::ANA_CHANGED]);
    io.read(0).ok();
}

#[test]
fn under_random_changes_each_command_completes_once_and_none_touches_space_that_was_given_up() {
    for seed in 0..8 {
        let world = World::new(seed);
        let mut random = SmallRng::seed_from_u64(seed);
        let node = world.node(ram(), &[1]);
        let host = RawHost::new(&world, 1, NQN, HOST);
        let mut io = host.io_queue(1);
        let mut exports = BTreeMap::new();
        let mut removed = Vec::new();
        for round in 0..40 {
            let mut write = || {
                io.send(
                    blocks(Opcode::WRITE, random.random_range(1..4), 0, 4),
                    &pattern(round, 4 * BLOCK),
                    4 * BLOCK,
                )
            };
            let cids = [(); 6].map(|()| write());
            io.answer(cids[0]).unwrap();
            let nsid = random.random_range(1..4);
            match exports.get(&nsid).cloned() {
                None => drop(exports.insert(nsid, export(round.into(), Ram::new(1 << 20).unwrap()))),
                Some(export) if random.random() => world.run(async move {
                    let store = export.volume.pause().await.unwrap();
                    export.volume.resume(store);
                }),
                Some(export) => {
                    exports.remove(&nsid);
                    let store = world.run(async move { export.volume.take_offline().await }).unwrap();
                    world.write(&store, 0, pattern(99, BLOCK)).unwrap();
                    removed.push(store);
                }
            }
            node.tenant.set_exports(exports.clone());
            for cid in &cids[1..] {
                let status = io.answer(*cid).unwrap().status();
                assert!(
                    matches!(status, Status::SUCCESS | Status::INVALID_NAMESPACE | Status::ANA_INACCESSIBLE),
                    "{status}"
                );
            }
        }
        assert!(removed.iter().all(|store| world.read(store, 0, BLOCK).unwrap() == *pattern(99, BLOCK)));
        assert_eq!(io.hear(), Heard::Nothing);
    }
}
