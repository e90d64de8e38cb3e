//! The cap on a tenant's payloads in flight.

use std::sync::Arc;

use forebay_doubles::drive::Drive;
use forebay_qos::{Caps, Rates};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Tenant, Terms};

use crate::rig::*;

/// A tenant with three volumes, on a drive that takes 10 ms for any number of commands.
fn three_volumes() -> (Rig, Arc<Tenant>) {
    let mut rig = Rig::new(1, 1, Rates::default());
    rig.drive = Drive::new(u64::MAX, SECOND / 100);
    let tenant = rig.tenant(weight(1));
    (0..2).for_each(|_| rig.add_volume(&tenant, rig.drive.hollow(SIZE)));
    (rig, tenant)
}

#[test]
fn the_cap_bounds_what_is_in_flight_and_changes_live() {
    let (mut rig, tenant) = three_volumes();
    let loads = [(false, 1), (false, 2), (true, 1), (true, 3)].map(|way| {
        (rig.as_host, rig.nsid) = way;
        rig.load(&tenant, Read, MIB, &[40])
    });
    for mib in [32u32, 2, 8] {
        let caps = Caps { pooled_bytes: Some(u64::from(mib) << 20), ..Caps::default() };
        tenant.set_terms(Terms { caps, ..Terms::default() });
        let found = rig.measure(SECOND, loads.each_ref());
        assert_within(found.iter().sum(), f64::from(mib) * 100.0, 1.0);
        assert!(found.iter().all(|rate| *rate > 0.0), "{found:?}");
    }
}

#[test]
fn commands_that_wait_for_one_pool_hold_no_memory() {
    let mut rig = Rig::new(1, 1, rates(0, 100_000_000));
    let tenant = rig.tenant(weight(1));
    rig.add_volume(&tenant, rig.drive.hollow(SIZE));
    for nsid in [1, 2] {
        rig.nsid = nsid;
        rig.load(&tenant, Write, MIB, &[64]);
    }
    (rig.pool, rig.nsid) = (rig.pool.sibling().into(), 3);
    rig.add_volume(&tenant, Drive::new(2_000_000_000, SECOND / 10_000).hollow(SIZE));
    rig.pause = SECOND / 1000;
    let reads = rig.load(&tenant, Read, 4096, &[1]);
    rig.measure(SECOND, [&reads]);
    assert!(reads.longest() < SECOND / 5000, "{:?}", reads.longest());
}

#[test]
fn no_volume_and_no_front_end_can_hold_all_of_it() {
    // Whether each is of a host, and its namespace: those that are stuck, and the one that goes on.
    for (stuck, other) in [
        (&[(true, 1)][..], (false, 1)),
        (&[(false, 1)], (false, 2)),
        (&[(true, 1), (true, 2), (true, 3)], (false, 3)),
        (&[(true, 1), (false, 1)], (false, 2)),
    ] {
        let (mut rig, tenant) = three_volumes();
        let reactor = rig.reactors[0].clone();
        for (round, &(as_host, nsid)) in stuck.iter().cycle().take(100).enumerate() {
            // Each change opens the namespaces anew.
            tenant.set_terms(Terms { share: weight(round as u32 + 1), ..Terms::default() });
            let io = if as_host { tenant.host_io(&reactor) } else { tenant.io(&reactor) };
            let namespace = io.namespace(nsid).unwrap();
            reactor.spawn(async move {
                let _grant = namespace.admit(Write, 0, MIB).await.unwrap();
                std::future::pending::<()>().await;
            });
        }
        rig.simulation.run_for(SECOND / 1000);
        (rig.as_host, rig.nsid) = other;
        assert_within(rig.measure(SECOND, [&rig.load(&tenant, Read, MIB, &[16])])[0], 400.0, 1.0);
    }
}

#[test]
fn commands_that_give_up_waiting_for_memory_keep_none() {
    let (mut rig, tenant) = three_volumes();
    let reactor = rig.reactors[0].clone();
    for index in 0..300 {
        let io = if index % 2 == 0 { tenant.host_io(&reactor) } else { tenant.io(&reactor) };
        let namespace = io.namespace(index % 3 + 1).unwrap();
        let clock = reactor.clone();
        reactor.spawn(async move {
            let command = async {
                let _grant = namespace.admit(Write, 0, MIB >> (index % 5)).await;
                clock.sleep(SECOND / 100).await;
            };
            let _ = clock.timeout(SECOND / 1000 * (index * 7 % 31), command).await;
        });
    }
    for (as_host, nsid) in [(false, 1), (true, 2)] {
        (rig.as_host, rig.nsid) = (as_host, nsid);
        let load = rig.load(&tenant, Read, MIB, &[40]);
        assert_within(rig.measure(SECOND, [&load])[0], 2400.0, 1.0);
        load.stop.set(true);
    }
}
