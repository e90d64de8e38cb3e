//! What a higher class sees of a lower one.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_doubles::drive::Drive;
use forebay_qos::{CHUNK_BYTES, Class, Flow, Member, Rates, Share, TURN_BYTES, Throttled};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Background, Setting};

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
fn the_writers_copies_on_any_reactor_leave_the_drive_busy() {
    // The usual drive and a copy at 5 GB/s, all five times slower.
    let mut rig = Rig { copy_speed: 1, ..Rig::new(1, 2, Rates::default()) };
    rig.drive = Drive::new(400_000_000, Duration::from_micros(500));
    let (slowdown, kept) = contend(&rig, Class::Latency, class(Class::Bulk), 4e8);
    assert!(slowdown <= 1.45 && kept >= 0.85, "{slowdown}, {kept}");
}

#[test]
fn a_nearly_idle_latency_tenant_is_protected_and_leaves_the_drive_to_the_writer() {
    for pause_ms in [300, 1100, 3000] {
        let mut rig = Rig::new(1, 1, Rates::default());
        // It takes 20 chunks in flight to fill.
        rig.drive = Drive::new(16 << 20, 40 * SECOND / 1000);
        let writes = rig.load(&rig.tenant(class(Class::Bulk)), Write, MIB, &[8]);
        rig.pause = Duration::from_millis(pause_ms);
        let reads = rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
        rig.simulation.run_for(45 * SECOND);
        let [rate, _] = rig.measure(10 * SECOND, [&writes, &reads]);
        let slowdown = reads.longest().as_secs_f64() / 0.04;
        assert!(slowdown <= 1.5 && rate >= 0.8 * 16.0, "{pause_ms} ms: {slowdown}, {rate}");
    }
}

#[test]
fn a_latency_tenants_large_writes_do_not_excuse_its_slow_reads() {
    let rig = Rig::new(1, 2, Rates::default());
    let tenant = rig.tenant(class(Class::Latency));
    let puts = rig.load(&tenant, Write, MIB, &[1]);
    rig.simulation.run_for(SECOND / 2);
    puts.stop.set(true);
    let reads = rig.load(&tenant, Read, 4096, &[1]);
    let writes = rig.load(&rig.tenant(class(Class::Bulk)), Write, MIB, &[16, 16]);
    rig.measure(SECOND / 2, [&reads, &writes]);
    assert!(reads.p99() <= Duration::from_micros(128), "{:?}", reads.p99());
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

/// A latency reader on a drive where even one slice makes a read slow, and a bulk writer that has reserved
/// `reserved` bytes a second.
fn crowded(capacity: Rates, reserved: u64) -> (Rig, Rc<Load>, Rc<Load>) {
    let mut rig = Rig::new(1, 1, capacity);
    rig.drive = Drive::new(50_000_000, SECOND / 1000);
    let reads = rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let writer = rig.tenant(Share { reserve: rates(0, reserved), ..class(Class::Bulk) });
    let writes = rig.load(&writer, Write, 32 << 10, &[16]);
    (rig, reads, writes)
}

#[test]
fn a_reservation_beyond_the_window_starves_nobody() {
    for reserved in [30_000_000, 40_000_000, 500_000_000] {
        let (rig, _, writes) = crowded(rates(0, 1_000_000_000), reserved);
        let others = rig.load(&rig.tenant(class(Class::Bulk)), Write, 32 << 10, &[4]);
        let [writes, others] = rig.measure(SECOND, [&writes, &others]);
        assert!(others >= writes / 35.0, "{reserved}: {others} beside {writes}");
        assert!(writes * 32_768.0 >= 0.95 * reserved.min(45_000_000) as f64, "{reserved}: {writes}");
    }
}

#[test]
fn a_reservation_counts_for_nothing_in_a_pool_without_a_capacity() {
    let longest = [0, 500_000_000].map(|reserved| {
        let (rig, reads, _) = crowded(Rates::default(), reserved);
        rig.measure(SECOND / 2, [&reads]);
        reads.longest()
    });
    assert_eq!(longest[0], longest[1]);
}

#[test]
fn background_work_that_waits_for_the_window_does_not_hold_up_a_pause() {
    let (rig, ..) = crowded(rates(0, 1_000_000_000), 500_000_000);
    let reactor = rig.reactors[0].clone();
    let volume = rig.tenant(weight(1)).exports()[&1].volume.clone();
    let background = Background::new(&reactor, &volume);
    let moved = Rc::new(Cell::new(0));
    let counted = moved.clone();
    let clock = reactor.clone();
    reactor.spawn(async move {
        let hold = background.hold().unwrap();
        while counted.get() < 8 * MIB {
            let (_room, len_bytes) = hold.chunk(MIB / 4).await;
            clock.sleep(SECOND / 1000).await;
            counted.set(counted.get() + len_bytes);
        }
    });
    rig.simulation.run_for(SECOND / 2);
    let before = moved.get();
    let started = reactor.now();
    rig.simulation.block_on(&reactor, async move { volume.pause().await });
    assert!((1..8 * MIB).contains(&before) && moved.get() >= 8 * MIB, "{before}");
    assert!(reactor.now() - started < SECOND / 25);
}

#[test]
fn trims_and_zeroes_yield_in_steps_and_clear_just_their_range() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let (ram, reactor): (Arc<dyn Device>, _) = (Ram::new(SIZE).unwrap(), rig.reactors[0].clone());
    let tenant = rig.tenant_on(class(Class::Bulk), rig.drive.over(ram.clone()));
    let namespace = tenant.io(&reactor).namespace(1).unwrap();
    let store = ram.channel(&reactor);
    rig.simulation.run_for(SECOND / 1000);
    rig.simulation.block_on(&rig.reactors[0], async move {
        let edges = [0, 4096, 16 << 20, SIZE - 8192, SIZE - 4096];
        for (is_trim, steps) in [(true, 4), (false, 64)] {
            for offset in edges {
                store.write(offset, &mut IoBuf::copy_of(&[1; 4096]), false).await.unwrap();
            }
            let grant = namespace.admit_metadata().await;
            let started = reactor.now();
            match is_trim {
                true => grant.discard(&[(4096, SIZE - 8192)]).await.unwrap(),
                false => grant.write_zeroes(4096, SIZE - 8192, false, false).await.unwrap(),
            }
            assert_within((reactor.now() - started).as_secs_f64(), f64::from(steps) * 100e-6, 5.0);
            for (offset, byte) in edges.into_iter().zip([1, 0, 0, 0, 1]) {
                let mut buf = IoBuf::new(4096);
                store.read(offset, &mut buf).await.unwrap();
                assert!(*buf == [byte; 4096], "at {offset}");
            }
        }
    });
}

#[test]
fn a_clear_does_not_wait_out_its_tenants_writes_at_each_step() {
    // In the reader's pool the writes wait for the window, and in another for the reactor.
    for is_same_pool in [true, false] {
        let mut rig = Rig { copy_speed: 1, ..Rig::new(1, 1, Rates::default()) };
        rig.drive = Drive::new(if is_same_pool { 200_000_000 } else { u64::MAX }, SECOND / 10_000);
        rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
        if !is_same_pool {
            rig.pool = rig.pool.sibling().into();
        }
        let tenant = rig.tenant_on(class(Class::Bulk), rig.drive.hollow(1 << 30));
        let writes = rig.load(&tenant, Write, MIB, &[64]);
        let reactor = rig.reactors[0].clone();
        rig.simulation.run_for(SECOND / 5);
        let namespace = tenant.io(&reactor).namespace(1).unwrap();
        let took = rig.simulation.block_on(&rig.reactors[0], async move {
            let started = reactor.now();
            namespace.admit_metadata().await.discard(&[(0, 1 << 30)]).await.unwrap();
            namespace.admit_metadata().await.write_zeroes(0, 64 << 20, false, false).await.unwrap();
            reactor.now() - started
        });
        // Their 128 steps take less than one write, which waits for 63 others.
        assert!(took < writes.longest() / 2, "{is_same_pool}: {took:?}, {:?}", writes.longest());
    }
}

#[test]
fn the_turns_of_a_latency_tenants_reactor_go_by_class_and_weight() {
    let rig = Rig::new(1, 1, Rates::default());
    let reactor = rig.reactors[0].clone();
    let flow = |share| {
        Rc::new(Flow::new(&reactor, rig.pool.sibling().into(), Member::new(share), &Throttled::default()))
    };
    flow(class(Class::Latency)).announce(reactor.now());
    let [light, heavy] = [(1, 1024), (3, 256)].map(|(points, depth)| {
        let flow = flow(Share { class: Class::Bulk, ..weight(points) });
        let passed = Rc::new(Cell::new(0));
        for _ in 0..depth {
            let flow = flow.clone();
            let passed = passed.clone();
            reactor.spawn(async move {
                for _ in 0..8 {
                    flow.pace(CHUNK_BYTES).await;
                    passed.set(passed.get() + 1);
                }
            });
        }
        passed
    });
    let reader = flow(class(Class::Standard));
    rig.simulation.block_on(&rig.reactors[0], async move {
        let chunks = || light.get() + heavy.get();
        while chunks() < 2000 {
            let before = chunks();
            reader.pace(4096).await;
            assert!(chunks() - before <= 2, "a read waited for {} chunks", chunks() - before);
            reactor.yield_now().await;
        }
        assert_within(f64::from(heavy.get()) / f64::from(light.get()), 3.0, 5.0);
    });
}

#[test]
fn a_command_that_hangs_holds_up_no_others_of_its_tenant() {
    let (rig, _, others) = crowded(Rates::default(), 0);
    others.stop.set(true);
    let reactor = &rig.reactors[0];
    let member = Member::new(class(Class::Bulk));
    let flow = Rc::new(Flow::new(reactor, rig.pool.clone(), member, &Throttled::default()));
    rig.simulation.run_for(SECOND / 10);
    for _ in 0..32 {
        let flow = flow.clone();
        reactor.spawn(async move {
            let _room = flow.chunk(CHUNK_BYTES, true).await;
            std::future::pending::<()>().await;
        });
    }
    let clock = reactor.clone();
    let done = Rc::new(Cell::new(0));
    let counted = done.clone();
    reactor.spawn(async move {
        loop {
            let _room = flow.chunk(CHUNK_BYTES, true).await;
            clock.sleep(SECOND / 1000).await;
            counted.set(counted.get() + 1);
        }
    });
    rig.simulation.run_for(SECOND);
    let before = done.get();
    rig.simulation.run_for(SECOND);
    assert!(before > 0 && done.get() - before >= 950, "{before}, {}", done.get());
}

#[test]
fn a_back_end_that_hangs_does_not_keep_the_window_from_the_others() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let hung = Drive::new(1 << 30, 3600 * SECOND).hollow(SIZE);
    let stuck = rig.tenant_on(class(Class::Bulk), hung);
    rig.load(&stuck, Write, MIB, &[40]);
    let writes = rig.load(&rig.tenant(class(Class::Bulk)), Write, MIB, &[8]);
    assert!(rig.measure(SECOND / 2, [&writes])[0] * MIB as f64 > 1.4e9);

    // Kernels wait for as long as their commands are said to be throttled.
    writes.stop.set(true);
    rig.simulation.run_for(SECOND * 6 / 10);
    assert!(!stuck.io(&rig.reactors[0]).is_throttling());
}

#[test]
fn chunked_commands_keep_their_bytes_at_any_alignment_and_count_once() {
    let rig = Rig::new(1, 1, Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let tenant = rig.tenant_on(class(Class::Bulk), rig.drive.over(Ram::new(SIZE).unwrap()));
    tenant.exports()[&1].volume.set_setting(Setting {
        pool: rig.pool.clone(),
        is_encrypted: true,
        ..Setting::default()
    });
    let namespace = tenant.io(&rig.reactors[0]).namespace(1).unwrap();
    let pattern: Vec<u8> = (0..MIB + 4).map(|at| (at % 251) as u8).collect();
    let cases = [(0, MIB), (4096, MIB), (65_535, MIB), (61_440, 69_632), (100, 70_000)];
    rig.simulation.block_on(&rig.reactors[0], async move {
        for (shift, (offset, len)) in cases.into_iter().enumerate() {
            let bytes = &pattern[shift..][..len];
            let mut back = IoBuf::zeroed(len);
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
        let namespace = namespace.clone();
        let copied = copied.clone();
        reactor.spawn(async move {
            let grant = namespace.admit(Write, 0, MIB).await.unwrap();
            let mut buf = IoBuf::new(MIB);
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
