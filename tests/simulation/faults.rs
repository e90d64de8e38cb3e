//! The scenario of faults and live changes: rounds of them under load, each followed by a calm.

use std::num::{NonZeroU32, NonZeroU64};

use forebay_doubles::disk::Faults;
use forebay_doubles::net::Route;
use forebay_fabrics::AnaState;
use forebay_nvme::Status;
use forebay_qos::{Class, Limits};

use crate::load::LANES;
use crate::oracle::FAULT_STATUSES;
use crate::plan::{self, BackEnd, HONEST, HONEST_VOLUMES, MOST_BLOCKS, NODE, SERVICE, ms};
use crate::storage::sound;
use crate::testbed::Testbed;
use crate::world::World;
use crate::{rival, swap};

/// What clients and counters must show, somewhere in a batch, for its faults to have struck.
pub fn effects() -> Vec<String> {
    let events = [
        "a short read",
        "a host's command that was lost with its connection",
        "a host that was taken off its list",
        "a ring command that was resumed",
        "a flush that reported a fault to Rings",
        "a flush that reported a fault to Host",
        "a loss that was counted after a crash",
        "unflushed writes that outlasted a crash",
        "an unflushed write that was lost",
        "a volume that grew under a pause",
        "a read of another tenant's shared volume",
        "a command that was delayed",
        "a limit on operations",
        "a limit on bytes",
        "a pool's capacity",
        "retries",
        "cache_losses",
        "fenced_by_command",
        "fenced_by_time",
        "replayed_writes",
        "a recovery",
        "a re-encryption",
        "a re-encryption that was resumed",
        "a block that was torn while a client replaced it",
        "torn_blocks",
        swap::REFUSED,
    ];
    let statuses =
        FAULT_STATUSES.into_iter().chain([Status::INVALID_NAMESPACE, Status::NAMESPACE_WRITE_PROTECTED]);
    let stacks = plan::stacks().map(|(cipher, back_end)| format!("a read of {cipher:?} on {back_end:?}"));
    let events = events.into_iter().chain(rival::EFFECTS);
    stacks.chain(events.map(String::from)).chain(statuses.map(|status| status.to_string())).collect()
}

/// Each says what it did. One that does not call `trouble` must fail no command.
const EVENTS: [fn(&Testbed) -> String; 28] = [
    cut_hosts,
    stall_hosts,
    cut_path,
    block_paths,
    delay_writes,
    change_ana,
    sever_rings,
    spoil_disk,
    slow_disk,
    fill_disk,
    crash_node,
    crash_node,
    fail_writes_and_cut_power,
    crash_service,
    crash_service,
    fill_state_folder,
    change_limits,
    change_pool,
    change_listeners,
    change_readers,
    grow_volume,
    withdraw_volume,
    rotate_keys,
    crash_while_reencrypting,
    rival::intrude,
    rival::race,
    swap::swap_storage,
    mend,
];

/// Those that put stored data at risk. Disks tear sectors in each of their power cuts.
const DATA_FAULTS: [fn(&Testbed) -> String; 7] = [
    crash_node,
    fail_writes_and_cut_power,
    crash_service,
    crash_while_reencrypting,
    rival::intrude,
    rival::race,
    swap::swap_storage,
];

pub fn mixed_faults(testbed: &Testbed) {
    let random = &testbed.world.random;
    for _ in 0..3 {
        for _ in 0..2 + random.below(5) {
            inject(testbed, &EVENTS);
            // Long enough for time-outs, and now and then for fencing by time.
            if random.one_in(4) {
                load(testbed);
                testbed.simulation.run_for(ms(random.pick(&[150, 150, 300, 1400])));
            }
        }
        subside(testbed);
    }
}

/// A short history, so that a run can afford very many: any event, and then one that puts stored data at risk.
pub fn data_fault(testbed: &Testbed) {
    inject(testbed, &EVENTS);
    inject(testbed, &DATA_FAULTS);
    subside(testbed);
}

fn inject(testbed: &Testbed, events: &[fn(&Testbed) -> String]) {
    let World { random, trace, .. } = &*testbed.world;
    load(testbed);
    testbed.simulation.run_for(random.up_to(ms(random.pick(&[2, 8, 30]))));
    trace.log(random.pick(events)(testbed));
}

fn subside(testbed: &Testbed) {
    load(testbed);
    testbed.simulation.run_for(testbed.world.random.up_to(ms(10)));
    testbed.calm();
}

fn load(testbed: &Testbed) {
    for (client, lane) in testbed.clients.iter().flat_map(|client| (0..LANES).map(move |lane| (client, lane)))
    {
        let world = testbed.world.clone();
        client.start(lane, async move |client| {
            client.run_random(lane, &world.random, world.random.below(5)).await
        });
    }
}

/// Keeps the lanes at work for a few `spells`.
pub fn work_for(testbed: &Testbed, spells: u32) {
    for _ in 0..spells {
        load(testbed);
        testbed.simulation.run_for(ms(6));
    }
}

pub fn trouble(testbed: &Testbed, back_end: BackEnd) {
    testbed.world.oracle.borrow_mut().trouble(|volume| volume.back_end == back_end);
}

fn cut_hosts(Testbed { world, .. }: &Testbed) -> String {
    let address = world.random.pick(&SERVICE);
    world.upset(0..HONEST);
    world.net.cut(address);
    format!("connections to {address} are cut")
}

fn stall_hosts(Testbed { world, .. }: &Testbed) -> String {
    let address = world.random.pick(&SERVICE);
    world.net.set_route(address, Route::BlackHole);
    format!("{address} is silent")
}

fn cut_path(Testbed { world, .. }: &Testbed) -> String {
    let address = world.random.pick(&NODE);
    world.net.cut(address);
    format!("connections to {address} are cut")
}

fn block_paths(testbed: &Testbed) -> String {
    let World { random, net, .. } = &*testbed.world;
    let paths = random.pick(&[&NODE[..1], &NODE[1..], &NODE]);
    let (route, cuts) =
        random.pick(&[(Route::BlackHole, false), (Route::BlackHole, true), (Route::Refusing, true)]);
    trouble(testbed, BackEnd::Remote);
    paths.iter().for_each(|address| net.set_route(*address, route));
    if cuts {
        paths.iter().for_each(|address| net.cut(*address));
    }
    format!("{paths:?} are {route:?}; cut: {cuts}")
}

/// Writes that the service has given up on one path arrive there after later ones have gone by the other.
fn delay_writes(testbed: &Testbed) -> String {
    let World { random, net, .. } = &*testbed.world;
    let address = random.pick(&NODE);
    net.set_route(address, Route::BlackHole);
    work_for(testbed, 1);
    net.cut(address);
    work_for(testbed, 3);
    net.open_with_late_closes(address, testbed.world.reactor.now(), ms(5));
    format!("{address} has been silent and cut, and now delivers what it held")
}

fn change_ana(testbed: &Testbed) -> String {
    let ana_states = NODE.map(|_| {
        testbed.world.random.pick(&[AnaState::OPTIMIZED, AnaState::NON_OPTIMIZED, AnaState::INACCESSIBLE])
    });
    if ana_states.contains(&AnaState::INACCESSIBLE) {
        trouble(testbed, BackEnd::Remote);
    }
    testbed.world.storage.set_ana_states(ana_states);
    format!("the node's paths are {ana_states:?}")
}

fn sever_rings(testbed: &Testbed) -> String {
    let tenant = testbed.world.random.index(HONEST);
    testbed.sever(tenant);
    format!("tenant {tenant}'s rings lose their link")
}

fn set_disk(testbed: &Testbed, back_end: BackEnd, faults: Faults) -> String {
    let storage = &testbed.world.storage;
    if back_end == BackEnd::Disk { &storage.local } else { &storage.remote }.set_faults(faults.clone());
    format!("{back_end:?} has {faults:?}")
}

fn pick_disk(testbed: &Testbed) -> BackEnd {
    testbed.world.random.pick(&[BackEnd::Disk, BackEnd::Remote])
}

fn spoil_disk(testbed: &Testbed) -> String {
    let back_end = pick_disk(testbed);
    let chance = || testbed.world.random.pick(&[0.0, 0.05, 0.3]);
    // A node whose disk lost its cache in silence would leave the service nothing to go by.
    let loss = || if back_end == BackEnd::Disk { chance() } else { 0.0 };
    // The node reports a failed read as a media error, and GCM believes eight of those in a row.
    let read_error = if back_end == BackEnd::Remote { chance() / 3.0 } else { chance() };
    let write_error = chance();
    let flush_error = loss();
    let cache_loss = loss() / 4.0;
    trouble(testbed, back_end);
    set_disk(testbed, back_end, Faults { read_error, write_error, flush_error, cache_loss, ..sound() })
}

/// At its slowest, an operation outlasts the initiator's `io_timeout`.
fn slow_disk(testbed: &Testbed) -> String {
    let back_end = pick_disk(testbed);
    if back_end == BackEnd::Remote {
        trouble(testbed, back_end);
    }
    set_disk(testbed, back_end, Faults { latency: ms(testbed.world.random.pick(&[3, 30])), ..sound() })
}

fn fill_disk(testbed: &Testbed) -> String {
    let back_end = pick_disk(testbed);
    trouble(testbed, back_end);
    set_disk(testbed, back_end, Faults { capacity_bytes: Some(0), ..sound() })
}

fn crash_node(testbed: &Testbed) -> String {
    let World { storage, random, oracle, net, .. } = &*testbed.world;
    let loses_power = !random.one_in(4);
    let restarts = !random.one_in(3);
    trouble(testbed, BackEnd::Remote);
    storage.crash_node(&testbed.simulation);
    if loses_power {
        storage.remote.power_cut();
        storage.node_archive.reboot();
        oracle.borrow_mut().accounts.iter_mut().for_each(|account| account.note_remote_power_cut());
    }
    if restarts {
        storage.start_node(&testbed.simulation, net, random);
    }
    format!("the node crashes; power cut: {loses_power}; restarts at once: {restarts}")
}

/// Clients can read what failed writes have stored, until the power goes.
fn fail_writes_and_cut_power(testbed: &Testbed) -> String {
    trouble(testbed, BackEnd::Remote);
    testbed.world.trace.log(set_disk(testbed, BackEnd::Remote, Faults { write_error: 0.5, ..sound() }));
    work_for(testbed, 2);
    testbed.world.trace.log(set_disk(testbed, BackEnd::Remote, Faults { write_error: 1.0, ..sound() }));
    work_for(testbed, 1);
    crash_node(testbed)
}

fn crash_service(testbed: &Testbed) -> String {
    let World { storage, random, .. } = &*testbed.world;
    let mut told = "the service crashes".to_owned();
    testbed.restart(|| {
        if !random.one_in(3) {
            trouble(testbed, BackEnd::Disk);
            storage.local.power_cut();
            told += " in a power cut";
        }
        if random.one_in(3) {
            told += &format!(", and {}", crash_node(testbed));
        }
    });
    told
}

/// Writes are then flushed one by one, and no loss may be forgotten.
fn fill_state_folder(testbed: &Testbed) -> String {
    testbed.world.archive.set_full(true);
    work_for(testbed, 1);
    testbed.world.archive.set_full(false);
    "the state folder has been full".into()
}

fn change_limits(testbed: &Testbed) -> String {
    let World { random, plan, .. } = &*testbed.world;
    let (iops, bandwidth) = random.pick(&[(500, 0), (1500, 0), (0, 4_000_000), (1000, 8_000_000), (0, 0)]);
    let iops = NonZeroU64::new(iops);
    let bandwidth = NonZeroU64::new(bandwidth);
    let tenant = random.index(HONEST);
    let limits = Limits { iops, bandwidth, ..Limits::default() };
    // A controller that is too large for the new limits has to reconnect.
    testbed.world.upset([tenant]);
    plan.borrow_mut().tenants[tenant].limits = limits;
    plan.borrow_mut().tenants[tenant].terms.burst = ms(random.pick(&[1, 5]));
    testbed.service().apply();
    format!("tenant {tenant} has {limits:?}")
}

fn change_pool(testbed: &Testbed) -> String {
    let World { random, plan, .. } = &*testbed.world;
    let iops = NonZeroU64::new(random.pick(&[0, 1000, 2500]));
    plan.borrow_mut().capacity.iops = iops;
    for tenant in &mut plan.borrow_mut().tenants[..HONEST] {
        tenant.terms.share.class = random.pick(&[Class::Latency, Class::Standard, Class::Bulk]);
        tenant.terms.share.weight = NonZeroU32::new(random.pick(&[1, 4])).unwrap();
        tenant.terms.share.reserve.iops = iops.and(NonZeroU64::new(random.pick(&[0, 300])));
    }
    testbed.service().apply();
    format!("the pool has {iops:?} IOPS for {:?}", plan.borrow().tenants.map(|tenant| tenant.terms.share))
}

fn change_listeners(testbed: &Testbed) -> String {
    let World { random, plan, .. } = &*testbed.world;
    let told = if random.one_in(2) {
        let tenant = random.index(HONEST);
        testbed.world.upset([tenant]);
        plan.borrow_mut().tenants[tenant].lists_host = false;
        format!("tenant {tenant} lists no host")
    } else {
        testbed.world.upset(0..HONEST);
        let listeners = &mut plan.borrow_mut().listeners;
        *listeners = 3 - *listeners;
        format!("the service has {listeners} listeners")
    };
    testbed.service().apply();
    told
}

fn change_readers(testbed: &Testbed) -> String {
    let World { plan, oracle, .. } = &*testbed.world;
    for volume in 0..HONEST_VOLUMES {
        plan.borrow_mut().volumes[volume].is_shared ^= true;
        oracle.borrow_mut().accounts[volume].grants += 1;
    }
    testbed.service().apply();
    "the volumes that were shared are not, and the others are".into()
}

fn grow_volume(testbed: &Testbed) -> String {
    let World { random, plan, .. } = &*testbed.world;
    let volume = random.index(HONEST_VOLUMES);
    let blocks = MOST_BLOCKS.min(plan.borrow().volumes[volume].blocks + random.below(12));
    plan.borrow_mut().volumes[volume].blocks = blocks;
    testbed.service().reopen(volume, None);
    format!("volume {volume} grows to {blocks} blocks")
}

fn withdraw_volume(testbed: &Testbed) -> String {
    let World { random, oracle, .. } = &*testbed.world;
    let volume = random.index(HONEST_VOLUMES);
    oracle.borrow_mut().accounts[volume].is_troubled = true;
    testbed.service().reopen(volume, Some(random.up_to(ms(20))));
    format!("volume {volume} goes offline for a while")
}

fn rotate_keys(testbed: &Testbed) -> String {
    (0..HONEST_VOLUMES).for_each(|volume| testbed.service().rotate(volume));
    "the GCM volumes get new keys".into()
}

fn crash_while_reencrypting(testbed: &Testbed) -> String {
    let World { random, trace, .. } = &*testbed.world;
    trace.log(rotate_keys(testbed));
    testbed.simulation.run_for(random.up_to(ms(20)));
    if random.one_in(3) { crash_node(testbed) } else { crash_service(testbed) }
}

fn mend(testbed: &Testbed) -> String {
    testbed.mend();
    "all is mended".into()
}
