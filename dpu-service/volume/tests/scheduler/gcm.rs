//! What a higher class sees of the traffic that a GCM volume adds beneath the scheduler.

use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, Key, OpenAs, Writer};
use forebay_doubles::drive::Drive;
use forebay_qos::{Class, Limits, Rates, Share};
use forebay_volume::Direction::{Read, Write};
use forebay_volume::{Export, Setting, Tenant, Terms, Volume};
use uuid::Uuid;

use crate::rig::*;

const SPEED: u64 = 100_000_000;
const DELAY: Duration = Duration::from_millis(2);

/// The usual drive, twenty times slower.
fn rig(capacity: Rates) -> Rig {
    Rig { drive: Drive::new(SPEED, DELAY), span_bytes: SIZE, ..Rig::new(1, 2, capacity) }
}

fn with_volume(name: &str, share: Share, volume: &Arc<Volume>) -> Arc<Tenant> {
    let tenant = Tenant::new(name, Limits::default());
    tenant.set_terms(Terms { share, ..Terms::default() });
    tenant.set_exports([(1, Export { volume: volume.clone(), read_only: name != "owner" })].into());
    tenant
}

fn gcm_tenant(rig: &Rig, share: Share) -> Arc<Tenant> {
    let volume = Volume::new("v", Uuid::max());
    volume.set_setting(Setting { pool: rig.pool.clone(), is_encrypted: true, ..Setting::default() });
    volume.set_use("owner", None);
    let ram = Ram::new(Gcm::backend_bytes(SIZE).unwrap()).unwrap();
    let (back_end, pacer): (Arc<dyn Device>, _) = (rig.drive.over(ram), Some(volume.pacer()));
    let reactor = rig.reactors[0].clone();
    let gcm: Arc<dyn Device> = rig.simulation.block_on(&rig.reactors[0], async move {
        let key = Key::generate();
        Gcm::format(&reactor, &back_end, &key, Uuid::max(), Some(SIZE)).await.unwrap();
        let writer = Writer { service_id: Uuid::max(), name: "test".into() };
        let options = GcmOptions { pacer, ..GcmOptions::new(OpenAs::Writer(writer)) };
        Gcm::open(&reactor, back_end, &key, &options).await.unwrap()
    });
    volume.bring_online(gcm);
    with_volume("owner", share, &volume)
}

#[test]
fn tags_and_checkpoints_keep_within_the_window() {
    let rig = rig(Rates::default());
    let reads = rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    rig.measure(SECOND, [&reads]);
    let alone = reads.p99();
    let writes = rig.load(&gcm_tenant(&rig, class(Class::Bulk)), Write, MIB, &[8, 8]);
    rig.simulation.run_for(4 * SECOND);
    let [_, rate] = rig.measure(3 * SECOND, [&reads, &writes]);
    let (slowdown, kept) = (reads.p99().div_duration_f64(alone), rate * MIB as f64 / SPEED as f64);
    assert!(slowdown <= 1.25 && kept >= 0.75, "{slowdown}, {kept}");
}

#[test]
fn the_pages_of_a_trim_keep_within_the_window() {
    let rig = rig(Rates::default());
    let (tenant, reactor) = (gcm_tenant(&rig, class(Class::Bulk)), &rig.reactors[0]);
    let writes = rig.load(&tenant, Write, MIB, &[8]);
    rig.simulation.run_for(SECOND);
    writes.stop.set(true);
    rig.simulation.run_for(2 * SECOND);
    let reads = rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    rig.measure(SECOND / 5, [&reads]);
    let alone = reads.longest();
    let namespace = tenant.io(reactor).namespace(1).unwrap();
    let trim = async move { namespace.admit_metadata().await.discard(&[(0, SIZE)]).await.unwrap() };
    rig.simulation.block_on(reactor, trim);
    assert!(reads.longest() <= alone.mul_f64(1.4), "{:?} against {alone:?}", reads.longest());
}

#[test]
fn a_latency_tenant_reads_a_bulk_tenants_volume_without_waiting_for_the_window() {
    let mut rig = rig(Rates::default());
    let owner = gcm_tenant(&rig, class(Class::Bulk));
    let fill = rig.load(&owner, Write, MIB, &[1]);
    rig.simulation.run_for(SECOND);
    fill.stop.set(true);
    rig.simulation.run_for(2 * SECOND);
    rig.span_bytes = 0;
    let reads = rig.load(
        &with_volume("reader", class(Class::Latency), &owner.exports()[&1].volume),
        Read,
        4096,
        &[1],
    );
    rig.simulation.run_for(SECOND / 5);
    rig.span_bytes = SIZE;
    let writes = rig.load(&gcm_tenant(&rig, class(Class::Bulk)), Write, MIB, &[8, 8]);
    let [_, rate] = rig.measure(SECOND, [&reads, &writes]);
    assert!(rate > 0.0 && reads.p99() < DELAY.mul_f64(1.4), "{rate}, {:?}", reads.p99());
}

#[test]
fn the_window_is_shared_by_weight_with_plain_volumes() {
    let rig = rig(Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let bulk = |points| Share { class: Class::Bulk, ..weight(points) };
    let tenants = [gcm_tenant(&rig, bulk(1)), gcm_tenant(&rig, bulk(2)), rig.tenant(bulk(1))];
    let [light, heavy, plain] = tenants.each_ref().map(|tenant| rig.load(tenant, Write, MIB / 4, &[16, 16]));
    rig.simulation.run_for(3 * SECOND);
    let [light, heavy, plain] = rig.measure(3 * SECOND, [&light, &heavy, &plain]);
    assert_within(heavy / light, 2.0, 10.0);
    assert_within(plain / light, 1.0, 10.0);
}

#[test]
fn a_reserved_rate_is_served_beyond_the_window() {
    let mut rig = rig(rates(0, 1_000_000_000));
    // Here even one chunk makes a read slow, so the window stays at its least.
    rig.drive = Drive::new(50_000_000, SECOND / 5000);
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let tenant = gcm_tenant(&rig, Share { reserve: rates(0, 36_000_000), ..class(Class::Bulk) });
    let writes = rig.load(&tenant, Write, MIB / 4, &[16]);
    let [rate] = rig.measure(SECOND, [&writes]);
    assert!(rate * (MIB / 4) as f64 >= 0.9 * 36e6, "{rate}");
}

#[test]
fn paced_writes_keep_their_bytes_at_any_alignment() {
    let rig = rig(Rates::default());
    rig.load(&rig.tenant(class(Class::Latency)), Read, 4096, &[1]);
    let namespace = gcm_tenant(&rig, class(Class::Bulk)).io(&rig.reactors[0]).namespace(1).unwrap();
    let pattern: Vec<u8> = (0..MIB + 4).map(|at| (at % 251) as u8).collect();
    rig.simulation.block_on(&rig.reactors[0], async move {
        for (shift, (offset, len)) in
            [(0, MIB), (4096, MIB), (65_535, MIB), (100, 70_000)].into_iter().enumerate()
        {
            let bytes = &pattern[shift..][..len];
            let mut back = IoBuf::zeroed(len);
            let grant = namespace.admit(Write, offset, len).await.unwrap();
            grant.write(&mut IoBuf::copy_of(bytes), false).await.unwrap();
            namespace.admit(Read, offset, len).await.unwrap().read(&mut back).await.unwrap();
            assert!(*back == *bytes, "{offset}, {len}");
        }
    });
}
