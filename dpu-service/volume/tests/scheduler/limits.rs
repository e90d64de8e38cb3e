//! Limits, debt, caps and the latencies that are reported.

use std::num::NonZeroU64;
use std::time::Duration;

use forebay_qos::{Backlog, Caps, Class, Limits, Rates};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Clearing, Export, Histogram, Holdings, Terms, Volume};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::*;

fn limits(iops: u64, bandwidth: u64) -> Limits {
    Limits { iops: NonZeroU64::new(iops), bandwidth: NonZeroU64::new(bandwidth), ..Limits::default() }
}

#[test]
fn a_bandwidth_limit_is_met_at_every_size_and_depth() {
    for (len_bytes, depth) in [4096, 65_536, MIB].into_iter().flat_map(|len| [(len, 1), (len, 128)]) {
        let rig = Rig::new(1, 1, Rates::default());
        let tenant = rig.tenant(weight(1));
        tenant.set_limits(limits(0, 20 << 20));
        let found = rig.measure(3 * SECOND, [&rig.load(&tenant, Write, len_bytes, &[depth])])[0];
        assert_within(found * len_bytes as f64, f64::from(20 << 20), 2.0);
    }
}

#[test]
fn a_sliced_command_costs_one_operation() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let tenant = rig.tenant(class(Class::Bulk));
    tenant.set_limits(limits(200, 0));
    assert_within(rig.measure(SECOND, [&rig.load(&tenant, Write, MIB, &[4])])[0], 200.0, 1.0);
}

#[test]
fn a_whole_volume_discard_ignores_a_write_limit_and_a_flood_has_its_own() {
    let rig = Rig::new(1, 1, Rates::default());
    let tenant = rig.tenant(weight(1));
    let clock = rig.reactors[0].clone();
    tenant.set_limits(Limits { metadata_ops: NonZeroU64::new(100), ..limits(10, 40_960) });
    let writes = rig.load(&tenant, Write, 4096, &[64]);
    let io = tenant.io(&clock);
    let took = rig.simulation.block_on(&rig.reactors[0], async move {
        let namespace = io.namespace(1).unwrap();
        for _ in 0..100 {
            namespace.admit_metadata().await.discard(&[(0, SIZE)]).await.unwrap();
            namespace.admit_metadata().await.flush(None).await.unwrap();
            io.admit_admin().await;
        }
        clock.now().as_nanos() as f64 / 1e9
    });
    assert_within(took, 3.0, 1.0);
    assert_within(writes.latencies.borrow().len() as f64, 30.0, 4.0);
}

#[test]
fn clearing_is_limited_as_small_writes_are_and_by_its_length() {
    for (limits, kind, len_bytes, expected) in [
        (limits(100, 0), Clearing::Zeroes, 64 << 20, 1.0),
        (limits(1000, 50 * 4096), Clearing::Trim, 1 << 30, 2.0),
        (limits(100, 0), Clearing::Zeroes, 256 << 20, 4.0),
        (Limits { metadata_ops: NonZeroU64::new(1000), ..limits(1, 0) }, Clearing::Trim, 30 << 30, 3.0),
    ] {
        let rig = Rig::new(1, 1, Rates::default());
        let tenant = rig.tenant(weight(1));
        tenant.set_limits(limits);
        let namespace = tenant.io(&rig.reactors[0]).namespace(1).unwrap();
        rig.simulation.block_on(&rig.reactors[0], async move {
            for _ in 0..100 {
                namespace.admit_clearing(kind, len_bytes).await;
            }
        });
        assert_within(rig.reactors[0].now().as_nanos() as f64 / 1e9, expected, 1.0);
    }
}

#[test]
fn a_change_of_one_limit_costs_nothing_of_another() {
    let rig = Rig::new(1, 4, Rates::default());
    let tenant = rig.tenant(weight(1));
    let load = rig.load(&tenant, Read, MIB, &[2, 2, 2, 2]);
    for change in 0..100 {
        tenant.set_terms(Terms { burst: Duration::from_micros(change), ..Terms::default() });
        tenant.set_limits(limits(1000 + change, 2 << 20));
        rig.simulation.run_for(SECOND / 10);
    }
    assert_within(load.latencies.borrow().len() as f64, 20.0, 5.0);
}

#[test]
fn frequent_changes_of_a_limit_neither_grant_a_burst_nor_starve_large_commands() {
    for (len_bytes, depths) in [(4096, [16, 0, 0]), (4096, [1, 8, 64]), (MIB, [2, 2, 2])] {
        let rig = Rig::new(1, 3, Rates::default());
        let tenant = rig.tenant(weight(1));
        let load = rig.load(&tenant, Read, len_bytes, &depths);
        tenant.set_terms(Terms { burst: SECOND / 5, ..Terms::default() });
        for change in 0..2000 {
            tenant.set_limits(limits(0, (4 << 20) + change % 2));
            rig.simulation.run_for(SECOND / 100);
        }
        assert_within((load.latencies.borrow().len() * len_bytes) as f64, f64::from(80 << 20), 4.0);
    }
}

#[test]
fn a_hosts_backlog_drains_in_time_whatever_else_the_tenant_has_waiting() {
    for (ring_depths, host_depths) in [([500, 500, 500], [128, 0, 0]), ([0, 0, 0], [126, 1, 1])] {
        let mut rig = Rig::new(1, 3, Rates::default());
        let tenant = rig.tenant(weight(1));
        tenant.set_limits(limits(0, 128 << 10));
        let rings = rig.load(&tenant, Read, 64 << 10, &ring_depths);
        rig.as_host = true;
        let host = rig.load(&tenant, Read, 8 << 10, &host_depths);
        rig.simulation.run_for(100 * SECOND);
        assert!(host.longest() <= Backlog::DRAIN + SECOND / 10, "{:?}", host.longest());
        assert_within(tenant.stats().read_bytes as f64, f64::from(100 << 17), 10.0);
        assert!(ring_depths[0] == 0 || rings.latencies.borrow().len() >= 30);
    }
}

#[test]
fn small_commands_get_as_much_of_a_bandwidth_limit_in_their_turn_as_large_ones() {
    for (as_host, direction, depths, turns) in [(true, Read, &[4; 8][..], 9.0), (false, Write, &[4], 2.0)] {
        let mut rig = Rig::new(1, 8, Rates::default());
        let tenant = rig.tenant(weight(1));
        tenant.set_limits(limits(0, 200_000_000));
        let small = rig.load(&tenant, Read, 4096, &[32]);
        rig.as_host = as_host;
        let large = rig.load(&tenant, direction, MIB / 2, depths);
        let [small, large] = rig.measure(SECOND, [&small, &large]);
        assert_within(small * 4096.0, 2e8 / turns, 5.0);
        assert_within(small * 4096.0 + large * (MIB / 2) as f64, 2e8, 1.0);
    }
}

#[test]
fn a_host_that_queues_more_than_it_may_gains_only_after_a_change_of_limits() {
    let rig = Rig { as_host: true, ..Rig::new(1, 1, Rates::default()) };
    let tenant = rig.tenant(weight(1));
    tenant.set_limits(limits(0, 1 << 20));
    let host = rig.load(&tenant, Read, MIB, &[100]);
    rig.simulation.run_for(Backlog::DRAIN + SECOND);
    assert!(host.latencies.borrow().len() >= 100);
    rig.simulation.run_for(Backlog::DRAIN);
    assert_within(rig.measure(200 * SECOND, [&host])[0], 0.8, 2.0);
}

#[test]
fn one_quota_covers_all_volumes_and_reactors_however_uneven_the_load() {
    let rig = Rig::new(1, 3, Rates::default());
    let tenant = rig.tenant(weight(1));
    let second = Volume::new("w", uuid::Uuid::nil());
    second.bring_online(rig.drive.hollow(SIZE));
    let first = tenant.exports()[&1].clone();
    tenant.set_exports([(1, first), (2, Export { volume: second.clone(), read_only: false })].into());
    tenant.set_limits(limits(30_000, 0));
    rig.load(&tenant, Read, 4096, &[100, 1]);
    let namespace = tenant.io(&rig.reactors[2]).namespace(2).unwrap();
    rig.reactors[2].spawn(async move {
        let mut buf = forebay_block::IoBuf::new(4096);
        while namespace.admit(Read, 0, 4096).await.unwrap().read(&mut buf).await.is_ok() {}
    });
    rig.simulation.run_for(SECOND);
    assert_within(tenant.stats().reads as f64, 30_000.0, 0.2);
    assert!(second.stats().reads > 1000);
}

#[test]
fn an_overdraft_drains_the_backlog_at_once_and_a_fifth_of_the_rate_pays_for_it() {
    let rig = Rig { as_host: true, ..Rig::new(1, 2, Rates::default()) };
    let tenant = rig.tenant(weight(1));
    tenant.set_limits(limits(100, 0));
    let backlog = rig.load(&tenant, Read, 4096, &[100, 100]);
    rig.simulation.run_for(SECOND / 1000);
    backlog.stop.set(true);
    tenant.overdraw(rig.reactors[0].now());
    rig.simulation.run_for(SECOND / 20);
    assert_eq!(backlog.latencies.borrow().len(), 200);

    let load = rig.load(&tenant, Read, 4096, &[4]);
    assert_within(rig.measure(9 * SECOND, [&load])[0], 80.0, 1.0);
    rig.simulation.run_for(SECOND);
    assert_within(rig.measure(2 * SECOND, [&load])[0], 100.0, 1.0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_fitted_backlog_drains_in_time_and_is_not_needlessly_small(
        (ops_shift, bytes_shift) in (0..24u32, 0..24u32),
        controllers in 1..=16u32,
    ) {
        let limits = limits((16 * u64::from(controllers)) << ops_shift, (u64::from(controllers) << 17) << bytes_shift);
        let most = Backlog { queues: 128, depth: 256, transfer_bytes: 1 << 20 };
        let fitted = most.fitted(&limits, Backlog::DRAIN / controllers);
        let took = fitted.drain_time(&limits) * controllers;
        prop_assert!(took <= Backlog::DRAIN + Duration::from_micros(1) && (fitted == most || 2 * took > Backlog::DRAIN - Duration::from_micros(1)), "{:?}", fitted);
    }
}

#[test]
fn caps_refuse_what_does_not_fit_and_count_what_is_given_up() {
    let tenant = Rig::new(1, 1, Rates::default()).tenant(weight(1));
    assert_eq!(tenant.ledger().room().pinned_bytes, 4 << 30);
    tenant.set_terms(Terms { caps: Caps { queues: Some(10), ..Caps::default() }, ..Terms::default() });
    let claim = |queues| tenant.ledger().claim(Holdings { connections: 1, queues, pinned_bytes: 0 });
    let first = claim(8).unwrap();
    let refusal = claim(3).err().unwrap().to_string();
    assert_eq!(refusal, "the tenant's cap on queues is 10; it has 8, and this takes 3 more");
    assert_eq!((tenant.ledger().held().connections, tenant.ledger().room().queues), (1, 2));
    drop(first);
    assert!(claim(10).is_ok());
}

#[test]
fn sampled_latencies_tell_throttling_from_the_back_end() {
    let rig = Rig::new(1, 1, Rates::default());
    let tenant = rig.tenant(weight(1));
    tenant.set_limits(limits(20_000, 0));
    rig.load(&tenant, Read, 4096, &[20]);
    rig.simulation.run_for(SECOND);
    let latencies = tenant.latencies();
    let usual = |histogram: &Histogram| *histogram.iter().max_by_key(|(_, count)| **count).unwrap().0 as f64;
    assert_within(latencies.total.values().sum::<u64>() as f64, 20_000.0, 1.0);
    assert_within(usual(&latencies.total), Duration::from_millis(1).as_nanos() as f64, 7.0);
    assert_within(usual(&latencies.throttle), 898e3, 7.0);
    assert_within(usual(&latencies.back_end), 102e3, 7.0);
    assert_eq!(usual(&latencies.cipher), 0.0);
}
