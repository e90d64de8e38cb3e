//! Capacity, weights and reservations.

use forebay_qos::{Class, Rates, Share};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Background, Setting, Terms};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::*;

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Each tenant has a weight, a reserved percentage, a transfer size and a depth on each reactor.
    #[test]
    fn each_gets_its_reservation_and_its_weight_of_the_rest_however_its_load_falls(
        seed: u64,
        tenants in prop::array::uniform3((1..8u32, prop_oneof![Just(0), 5..30u64], 14..19usize, [4..16usize, 0..16, 0..2])),
    ) {
        const CAPACITY: u64 = 200_000_000;
        let rig = Rig::new(seed, 3, rates(0, CAPACITY));
        let loads = tenants.map(|(points, percent, shift, depths)| {
            let share = Share { reserve: rates(0, CAPACITY * percent / 100), ..weight(points) };
            rig.load(&rig.tenant(share), Write, 1 << shift, &depths)
        });
        let found = rig.measure(2 * SECOND, loads.each_ref());
        let left = 100 - tenants.iter().map(|it| it.1).sum::<u64>();
        let all_points: u32 = tenants.iter().map(|it| it.0).sum();
        for ((points, percent, shift, _), found) in tenants.into_iter().zip(found) {
            let percent = percent as f64 + left as f64 * f64::from(points) / f64::from(all_points);
            assert_within(found * f64::from(1 << shift), CAPACITY as f64 * percent / 100.0, 3.0);
        }
    }
}

#[test]
fn what_one_leaves_unused_goes_to_the_others_and_comes_back_at_once() {
    let rig = Rig::new(1, 2, rates(70_000, 0));
    let tenants = [weight(1), weight(2), Share { reserve: rates(35_000, 0), ..weight(4) }];
    let tenants = tenants.map(|share| rig.tenant(share));
    let [one, two] = [0, 1].map(|index| rig.load(&tenants[index], Read, 4096, &[16, 16]));
    let found = rig.measure(SECOND / 2, [&one, &two]);
    assert_within(found[0], 70_000.0 / 3.0, 1.0);
    assert_within(found[1], 140_000.0 / 3.0, 1.0);

    let four = rig.load(&tenants[2], Read, 4096, &[32]);
    for (found, expected) in rig.measure(SECOND / 2, [&one, &two, &four]).into_iter().zip([5e3, 10e3, 55e3]) {
        assert_within(found, expected, 1.0);
    }
}

#[test]
fn a_reservation_of_one_rate_holds_the_same_part_of_the_pool_at_any_size() {
    for (reserve, len_bytes, most) in [(rates(2000, 0), MIB, 100.0), (rates(0, 20 << 20), 4096, 10_000.0)] {
        let rig = Rig::new(1, 1, rates(10_000, 100 << 20));
        let shares = [Share { reserve, ..weight(1) }, weight(10_000)];
        let loads = shares.map(|share| rig.load(&rig.tenant(share), Read, len_bytes, &[8]));
        let found = rig.measure(2 * SECOND, loads.each_ref());
        assert_within(found[0], 0.2 * most, 5.0);
        assert_within(found[1], 0.8 * most, 2.0);
    }
}

#[test]
fn a_pool_that_is_booked_in_full_starves_nobody() {
    let rig = Rig::new(1, 1, rates(3300, 0));
    let shares = [Share { reserve: rates(3300, 0), ..weight(1) }, class(Class::Bulk)];
    let loads = shares.map(|share| rig.load(&rig.tenant(share), Read, 4096, &[8]));
    let found = rig.measure(SECOND, loads.each_ref());
    assert_within(found[0], 3200.0, 1.0);
    assert_within(found[1], 100.0, 5.0);
}

#[test]
fn both_rates_of_a_capacity_are_caps() {
    for (len_bytes, expected) in [(4096, 10_000.0), (MIB, 100.0)] {
        let rig = Rig::new(1, 2, rates(10_000, 100 << 20));
        let load = rig.load(&rig.tenant(weight(1)), Read, len_bytes, &[8, 8]);
        assert_within(rig.measure(SECOND, [&load])[0], expected, 1.0);
    }
}

#[test]
fn capacity_weights_and_pools_change_under_load() {
    let rig = Rig::new(1, 1, rates(1_000_000_000, 0));
    let tenants = [1, 1].map(|points| rig.tenant(weight(points)));
    let [a, b] = tenants.each_ref().map(|tenant| rig.load(tenant, Read, 4096, &[2]));
    rig.simulation.run_for(SECOND / 100);
    assert!(!tenants[0].io(&rig.reactors[0]).is_throttling());

    rig.pool.set_capacity(rates(1000, 0));
    tenants[1].set_terms(Terms { share: weight(3), ..Terms::default() });
    let found = rig.measure(SECOND, [&a, &b]);
    assert_within(found[0], 250.0, 2.0);
    assert_within(found[1], 750.0, 2.0);
    assert!(tenants[0].io(&rig.reactors[0]).is_throttling());

    tenants[0].exports()[&1].volume.set_setting(Setting::default());
    let found = rig.measure(SECOND / 2, [&a, &b]);
    assert!(found[0] > 15_000.0);
    assert_within(found[1], 1000.0, 1.0);

    rig.pool.set_capacity(Rates::default());
    assert!(rig.measure(SECOND / 10, [&b])[0] > 15_000.0);
}

#[test]
fn classes_that_all_wait_share_sixteen_to_four_to_one() {
    let rig = Rig::new(1, 2, rates(2100, 0));
    let loads = [Class::Latency, Class::Standard, Class::Bulk]
        .map(|it| rig.load(&rig.tenant(class(it)), Read, 4096, &[4, 4]));
    for (found, expected) in rig.measure(2 * SECOND, loads.each_ref()).into_iter().zip([1600.0, 400.0, 100.0])
    {
        assert_within(found, expected, 4.0);
    }
}

#[test]
fn background_work_takes_a_bulk_share_and_costs_no_tenant_its_quota() {
    let rig = Rig::new(1, 1, rates(0, 100 << 20));
    let tenant = rig.tenant(weight(1));
    let load = rig.load(&tenant, Read, MIB, &[4]);
    let background = Background::new(&rig.reactors[0], &tenant.exports()[&1].volume);
    let clock = rig.reactors[0].clone();
    let took = rig.simulation.block_on(&rig.reactors[0], async move {
        for _ in 0..5 {
            assert_eq!(background.hold().unwrap().chunk(MIB / 4).await.1, MIB / 4);
            background.pay(8 << 20).await;
        }
        clock.now().as_nanos() as f64 / 1e9
    });
    assert_within(took, 2.0, 5.0);
    assert_within(load.latencies.borrow().len() as f64, 160.0, 5.0);
    assert_eq!(tenant.stats().reads, load.latencies.borrow().len() as u64);
}

#[test]
fn commands_that_give_up_waiting_leave_nothing_behind() {
    let rig = Rig::new(1, 1, rates(100, 0));
    let tenant = rig.tenant(weight(1));
    let reactor = rig.reactors[0].clone();
    let load = rig.load(&tenant, Read, 4096, &[2]);
    for patience_ms in 0..50 {
        let io = tenant.io(&reactor);
        let clock = reactor.clone();
        reactor.spawn(async move {
            let namespace = io.namespace(1).unwrap();
            drop(clock.timeout(SECOND / 1000 * (patience_ms * 7 % 50), namespace.admit(Read, 0, 4096)).await);
        });
    }
    assert_within(rig.measure(SECOND, [&load])[0], 100.0, 1.0);
    load.stop.set(true);
    rig.simulation.run_for(SECOND);
    assert!(!tenant.io(&reactor).is_throttling());
}
