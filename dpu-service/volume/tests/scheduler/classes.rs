//! What a higher class sees of a lower one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::IoBuf;
use forebay_doubles::drive::Drive;
use forebay_qos::{Class, Rates, Share, TURN_BYTES};
use forebay_volume::Direction::{Read, Write};

use crate::rig::*;

/// The reader's p99 over its p99 alone, and the writer's rate over the most that it could have.
fn contend(rig: &Rig, reader: Class, writer: Share, most_bytes: f64) -> (f64, f64) {
    let reads = rig.load(&rig.tenant(class(reader)), Read, 4096, &[1]);
    rig.measure(SECOND / 20, [&reads]);
    let alone = reads.p99();
    let writes = rig.load(&rig.tenant(writer), Write, MIB, &[16, 16]);
    let [_, rate] = rig.measure(SECOND, [&reads, &writes]);
    (reads.p99().div_duration_f64(alone), rate * MIB as f64 / most_bytes)
}

#[test]
fn a_latency_reader_hardly_notices_a_bulk_writer_on_drives_of_any_depth() {
    for (speed, delay_us, capacity) in
        [(2e9, 100, 0.0), (2e9, 100, 1.5e9), (1e9, 2000, 0.0), (4e9, 400, 0.0), (2e8, 1000, 0.0)]
    {
        let mut rig = Rig::new(1, 2, rates(0, capacity as u64));
        rig.drive = Drive::new(speed as u64, Duration::from_micros(delay_us));
        rig.simulation.run_for(SECOND);
        let most = if capacity > 0.0 { capacity } else { speed };
        let (slowdown, kept) = contend(&rig, Class::Latency, class(Class::Bulk), most);
        assert!(slowdown <= 1.5 && kept >= 0.7, "{speed} B/s, {delay_us} µs: {slowdown}, {kept}");
    }
}

#[test]
fn without_classes_the_reader_waits_behind_all_the_writes() {
    let (slowdown, _) = contend(&Rig::new(1, 2, Rates::default()), Class::Standard, weight(1), 2e9);
    assert!(slowdown > 100.0, "{slowdown}");
}

#[test]
fn standard_yields_to_latency_and_bulk_to_standard() {
    let (slowdown, kept) = contend(&Rig::new(1, 2, Rates::default()), Class::Latency, weight(1), 2e9);
    assert!(slowdown <= 1.5 && kept >= 0.7, "{slowdown}, {kept}");
    // Bulk commands are not sliced for a standard tenant, which so waits for one of them.
    let (slowdown, kept) =
        contend(&Rig::new(1, 2, Rates::default()), Class::Standard, class(Class::Bulk), 2e9);
    assert!(slowdown <= 12.0 && kept >= 0.7, "{slowdown}, {kept}");
}

#[test]
fn the_window_is_shared_by_weight_and_opens_when_the_latency_tenant_leaves() {
    let rig = Rig::new(1, 2, Rates::default());
    let reads = rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let writers = [1, 3].map(|points| rig.tenant(Share { class: Class::Bulk, ..weight(points) }));
    let [light, heavy] =
        [(0, [4, 4]), (1, [4, 0])].map(|(it, depths)| rig.load(&writers[it], Write, MIB, &depths));
    let found = rig.measure(SECOND / 2, [&light, &heavy]);
    assert_within(found[1] / found[0], 3.0, 5.0);
    assert!(rig.pool.window_bytes().is_some() && writers[0].io(&rig.reactors[0]).is_throttling());

    reads.stop.set(true);
    rig.simulation.run_for(2 * SECOND + SECOND / 10);
    assert!(rig.pool.window_bytes().is_none() && !writers[0].io(&rig.reactors[0]).is_throttling());
}

#[test]
fn bulk_is_never_starved_and_keeps_its_reservation() {
    // Here even one slice makes a read slow, so the window stays at its least.
    for (reserved, least) in [(0, 1e8), (400_000_000, 3.8e8)] {
        let mut rig = Rig::new(1, 2, rates(0, 10_000_000_000));
        rig.drive = Drive::new(500_000_000, Duration::from_micros(100));
        let writer = Share { reserve: rates(0, reserved), ..class(Class::Bulk) };
        let (_, kept) = contend(&rig, Class::Latency, writer, least);
        assert!(kept >= 1.0, "{reserved}: {kept}");
    }
}

#[test]
fn a_back_end_that_hangs_does_not_keep_the_window_from_the_others() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let hung = Drive::new(1 << 30, 3600 * SECOND).hollow(SIZE);
    rig.load(&rig.tenant_on(class(Class::Bulk), hung), Write, MIB, &[8]);
    let writes = rig.load(&rig.tenant(class(Class::Bulk)), Write, MIB, &[8]);
    assert!(rig.measure(SECOND / 2, [&writes])[0] * MIB as f64 > 1.4e9);
}

#[test]
fn sliced_commands_keep_their_bytes_at_any_alignment_and_count_once() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let tenant = rig.tenant_on(class(Class::Bulk), rig.drive.over(Ram::new(SIZE).unwrap()));
    let namespace = tenant.io(&rig.reactors[0]).namespace(1).unwrap();
    let pattern: Vec<u8> = (0..MIB + 4).map(|at| (at % 251) as u8).collect();
    let cases = [(0, MIB), (4096, MIB), (65_535, MIB), (61_440, 69_632), (100, 70_000)];
    rig.simulation.block_on(&rig.reactors[0], async move {
        for (shift, (offset, len)) in cases.into_iter().enumerate() {
            let (bytes, mut back) = (&pattern[shift..][..len], IoBuf::zeroed(len));
            let grant = namespace.admit(Write, offset, len).await.unwrap();
            grant.write(&mut IoBuf::copy_of(bytes), false).await.unwrap();
            namespace.admit(Read, offset, len).await.unwrap().read(&mut back).await.unwrap();
            assert!(*back == *bytes, "{offset}, {len}");
        }
    });
    assert_eq!((tenant.stats().reads, tenant.stats().writes), (5, 5));
}

#[test]
fn a_turn_of_a_latency_tenants_reactor_copies_little_for_others_in_any_pool() {
    let mut rig = Rig::new(1, 1, Rates::default());
    let reactor = rig.reactors[0].clone();
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    rig.pool = rig.pool.sibling().into();
    let namespace = rig.tenant(class(Class::Bulk)).io(&reactor).namespace(1).unwrap();
    let copied = Rc::new(Cell::new(0));
    for _ in 0..8 {
        let (namespace, copied) = (namespace.clone(), copied.clone());
        reactor.spawn(async move {
            let (grant, mut buf) = (namespace.admit(Write, 0, MIB).await.unwrap(), IoBuf::new(MIB));
            let copy = async |at: usize, step: &mut IoBuf| {
                step.fill((at / TURN_BYTES) as u8);
                copied.set(copied.get() + step.len());
                Ok::<(), ()>(())
            };
            grant.copy(&mut buf, copy).await.unwrap();
            assert_eq!((buf.len(), buf[MIB - 1]), (MIB, 31));
        });
    }
    rig.simulation.block_on(&rig.reactors[0], async move {
        while copied.get() < 8 * MIB {
            let before = copied.get();
            reactor.yield_now().await;
            assert!(copied.get() - before <= 2 * TURN_BYTES);
        }
    });
}
