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
use crate::stage::Stage;
use crate::storage::sound;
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
const EVENTS: [fn(&Stage) -> String; 28] = [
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
    change_doors,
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
const UPHEAVALS: [fn(&Stage) -> String; 7] = [
    crash_node,
    fail_writes_and_cut_power,
    crash_service,
    crash_while_reencrypting,
    rival::intrude,
    rival::race,
    swap::swap_storage,
];

pub fn weather(stage: &Stage) {
    let dice = &stage.world.dice;
    for _ in 0..3 {
        for _ in 0..2 + dice.below(5) {
            strike(stage, &EVENTS);
            // Long enough for time-outs, and now and then for fencing by time.
            if dice.one_in(4) {
                load(stage);
                stage.simulation.run_for(ms(dice.pick(&[150, 150, 300, 1400])));
            }
        }
        subside(stage);
    }
}

/// A short history, so that a run can afford very many: any event, and then an upheaval.
pub fn upheaval(stage: &Stage) {
    strike(stage, &EVENTS);
    strike(stage, &UPHEAVALS);
    subside(stage);
}

fn strike(stage: &Stage, events: &[fn(&Stage) -> String]) {
    let World { dice, diary, .. } = &*stage.world;
    load(stage);
    stage.simulation.run_for(dice.up_to(ms(dice.pick(&[2, 8, 30]))));
    diary.log(dice.pick(events)(stage));
}

fn subside(stage: &Stage) {
    load(stage);
    stage.simulation.run_for(stage.world.dice.up_to(ms(10)));
    stage.calm();
}

fn load(stage: &Stage) {
    for (client, lane) in stage.clients.iter().flat_map(|client| (0..LANES).map(move |lane| (client, lane))) {
        let world = stage.world.clone();
        client
            .start(lane, async move |client| client.run_random(lane, &world.dice, world.dice.below(5)).await);
    }
}

/// Keeps the lanes at work for a few `spells`.
pub fn work_for(stage: &Stage, spells: u32) {
    for _ in 0..spells {
        load(stage);
        stage.simulation.run_for(ms(6));
    }
}

pub fn trouble(stage: &Stage, back_end: BackEnd) {
    stage.world.oracle.borrow_mut().trouble(|volume| volume.back_end == back_end);
}

fn cut_hosts(Stage { world, .. }: &Stage) -> String {
    let address = world.dice.pick(&SERVICE);
    world.upset(0..HONEST);
    world.net.cut(address);
    format!("connections to {address} are cut")
}

fn stall_hosts(Stage { world, .. }: &Stage) -> String {
    let address = world.dice.pick(&SERVICE);
    world.net.set_route(address, Route::BlackHole);
    format!("{address} is silent")
}

fn cut_path(Stage { world, .. }: &Stage) -> String {
    let address = world.dice.pick(&NODE);
    world.net.cut(address);
    format!("connections to {address} are cut")
}

fn block_paths(stage: &Stage) -> String {
    let World { dice, net, .. } = &*stage.world;
    let paths = dice.pick(&[&NODE[..1], &NODE[1..], &NODE]);
    let (route, cuts) =
        dice.pick(&[(Route::BlackHole, false), (Route::BlackHole, true), (Route::Refusing, true)]);
    trouble(stage, BackEnd::Remote);
    paths.iter().for_each(|address| net.set_route(*address, route));
    if cuts {
        paths.iter().for_each(|address| net.cut(*address));
    }
    format!("{paths:?} are {route:?}; cut: {cuts}")
}

/// Writes that the service has given up on one path arrive there after later ones have gone by the other.
fn delay_writes(stage: &Stage) -> String {
    let World { dice, net, .. } = &*stage.world;
    let address = dice.pick(&NODE);
    net.set_route(address, Route::BlackHole);
    work_for(stage, 1);
    net.cut(address);
    work_for(stage, 3);
    net.open_with_late_closes(address, stage.world.reactor.now(), ms(5));
    format!("{address} has been silent and cut, and now delivers what it held")
}

fn change_ana(stage: &Stage) -> String {
    let ana_states = NODE.map(|_| {
        stage.world.dice.pick(&[AnaState::OPTIMIZED, AnaState::NON_OPTIMIZED, AnaState::INACCESSIBLE])
    });
    if ana_states.contains(&AnaState::INACCESSIBLE) {
        trouble(stage, BackEnd::Remote);
    }
    stage.world.storage.set_ana_states(ana_states);
    format!("the node's paths are {ana_states:?}")
}

fn sever_rings(stage: &Stage) -> String {
    let tenant = stage.world.dice.index(HONEST);
    stage.sever(tenant);
    format!("tenant {tenant}'s rings lose their link")
}

fn set_disk(stage: &Stage, back_end: BackEnd, faults: Faults) -> String {
    let storage = &stage.world.storage;
    if back_end == BackEnd::Disk { &storage.local } else { &storage.remote }.set_faults(faults.clone());
    format!("{back_end:?} has {faults:?}")
}

fn pick_disk(stage: &Stage) -> BackEnd {
    stage.world.dice.pick(&[BackEnd::Disk, BackEnd::Remote])
}

fn spoil_disk(stage: &Stage) -> String {
    let back_end = pick_disk(stage);
    let chance = || stage.world.dice.pick(&[0.0, 0.05, 0.3]);
    // A node whose disk lost its cache in silence would leave the service nothing to go by.
    let loss = || if back_end == BackEnd::Disk { chance() } else { 0.0 };
    // The node reports a failed read as a media error, and GCM believes eight of those in a row.
    let read_error = if back_end == BackEnd::Remote { chance() / 3.0 } else { chance() };
    let write_error = chance();
    let flush_error = loss();
    let cache_loss = loss() / 4.0;
    trouble(stage, back_end);
    set_disk(stage, back_end, Faults { read_error, write_error, flush_error, cache_loss, ..sound() })
}

/// At its slowest, an operation outlasts the initiator's `io_timeout`.
fn slow_disk(stage: &Stage) -> String {
    let back_end = pick_disk(stage);
    if back_end == BackEnd::Remote {
        trouble(stage, back_end);
    }
    set_disk(stage, back_end, Faults { latency: ms(stage.world.dice.pick(&[3, 30])), ..sound() })
}

fn fill_disk(stage: &Stage) -> String {
    let back_end = pick_disk(stage);
    trouble(stage, back_end);
    set_disk(stage, back_end, Faults { capacity_bytes: Some(0), ..sound() })
}

fn crash_node(stage: &Stage) -> String {
    let World { storage, dice, oracle, net, .. } = &*stage.world;
    let loses_power = !dice.one_in(4);
    let restarts = !dice.one_in(3);
    trouble(stage, BackEnd::Remote);
    storage.crash_node(&stage.simulation);
    if loses_power {
        storage.remote.power_cut();
        storage.node_archive.reboot();
        oracle.borrow_mut().accounts.iter_mut().for_each(|account| account.note_remote_power_cut());
    }
    if restarts {
        storage.start_node(&stage.simulation, net, dice);
    }
    format!("the node crashes; power cut: {loses_power}; restarts at once: {restarts}")
}

/// Clients can read what failed writes have stored, until the power goes.
fn fail_writes_and_cut_power(stage: &Stage) -> String {
    trouble(stage, BackEnd::Remote);
    stage.world.diary.log(set_disk(stage, BackEnd::Remote, Faults { write_error: 0.5, ..sound() }));
    work_for(stage, 2);
    stage.world.diary.log(set_disk(stage, BackEnd::Remote, Faults { write_error: 1.0, ..sound() }));
    work_for(stage, 1);
    crash_node(stage)
}

fn crash_service(stage: &Stage) -> String {
    let World { storage, dice, .. } = &*stage.world;
    let mut told = "the service crashes".to_owned();
    stage.restart(|| {
        if !dice.one_in(3) {
            trouble(stage, BackEnd::Disk);
            storage.local.power_cut();
            told += " in a power cut";
        }
        if dice.one_in(3) {
            told += &format!(", and {}", crash_node(stage));
        }
    });
    told
}

/// Writes are then flushed one by one, and no loss may be forgotten.
fn fill_state_folder(stage: &Stage) -> String {
    stage.world.archive.set_full(true);
    work_for(stage, 1);
    stage.world.archive.set_full(false);
    "the state folder has been full".into()
}

fn change_limits(stage: &Stage) -> String {
    let World { dice, plan, .. } = &*stage.world;
    let (iops, bandwidth) = dice.pick(&[(500, 0), (1500, 0), (0, 4_000_000), (1000, 8_000_000), (0, 0)]);
    let iops = NonZeroU64::new(iops);
    let bandwidth = NonZeroU64::new(bandwidth);
    let tenant = dice.index(HONEST);
    let limits = Limits { iops, bandwidth, ..Limits::default() };
    // A controller that is too large for the new limits has to reconnect.
    stage.world.upset([tenant]);
    plan.borrow_mut().tenants[tenant].limits = limits;
    plan.borrow_mut().tenants[tenant].terms.burst = ms(dice.pick(&[1, 5]));
    stage.service().apply();
    format!("tenant {tenant} has {limits:?}")
}

fn change_pool(stage: &Stage) -> String {
    let World { dice, plan, .. } = &*stage.world;
    let iops = NonZeroU64::new(dice.pick(&[0, 1000, 2500]));
    plan.borrow_mut().capacity.iops = iops;
    for tenant in &mut plan.borrow_mut().tenants[..HONEST] {
        tenant.terms.share.class = dice.pick(&[Class::Latency, Class::Standard, Class::Bulk]);
        tenant.terms.share.weight = NonZeroU32::new(dice.pick(&[1, 4])).unwrap();
        tenant.terms.share.reserve.iops = iops.and(NonZeroU64::new(dice.pick(&[0, 300])));
    }
    stage.service().apply();
    format!("the pool has {iops:?} IOPS for {:?}", plan.borrow().tenants.map(|tenant| tenant.terms.share))
}

fn change_doors(stage: &Stage) -> String {
    let World { dice, plan, .. } = &*stage.world;
    let told = if dice.one_in(2) {
        let tenant = dice.index(HONEST);
        stage.world.upset([tenant]);
        plan.borrow_mut().tenants[tenant].lists_host = false;
        format!("tenant {tenant} lists no host")
    } else {
        stage.world.upset(0..HONEST);
        let listeners = &mut plan.borrow_mut().listeners;
        *listeners = 3 - *listeners;
        format!("the service has {listeners} listeners")
    };
    stage.service().apply();
    told
}

fn change_readers(stage: &Stage) -> String {
    let World { plan, oracle, .. } = &*stage.world;
    for volume in 0..HONEST_VOLUMES {
        plan.borrow_mut().volumes[volume].is_shared ^= true;
        oracle.borrow_mut().accounts[volume].grants += 1;
    }
    stage.service().apply();
    "the volumes that were shared are not, and the others are".into()
}

fn grow_volume(stage: &Stage) -> String {
    let World { dice, plan, .. } = &*stage.world;
    let volume = dice.index(HONEST_VOLUMES);
    let blocks = MOST_BLOCKS.min(plan.borrow().volumes[volume].blocks + dice.below(12));
    plan.borrow_mut().volumes[volume].blocks = blocks;
    stage.service().reopen(volume, None);
    format!("volume {volume} grows to {blocks} blocks")
}

fn withdraw_volume(stage: &Stage) -> String {
    let World { dice, oracle, .. } = &*stage.world;
    let volume = dice.index(HONEST_VOLUMES);
    oracle.borrow_mut().accounts[volume].is_troubled = true;
    stage.service().reopen(volume, Some(dice.up_to(ms(20))));
    format!("volume {volume} goes offline for a while")
}

fn rotate_keys(stage: &Stage) -> String {
    (0..HONEST_VOLUMES).for_each(|volume| stage.service().rotate(volume));
    "the GCM volumes get new keys".into()
}

fn crash_while_reencrypting(stage: &Stage) -> String {
    let World { dice, diary, .. } = &*stage.world;
    diary.log(rotate_keys(stage));
    stage.simulation.run_for(dice.up_to(ms(20)));
    if dice.one_in(3) { crash_node(stage) } else { crash_service(stage) }
}

fn mend(stage: &Stage) -> String {
    stage.mend();
    "all is mended".into()
}
