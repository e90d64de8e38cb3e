//! Pages of metadata whose settling waits for their next write.

use std::sync::Arc;
use std::time::Duration;

use forebay_cipher::GcmOptions;
use forebay_doubles::disk::{Disk, Faults};

use crate::decryptor::{page_offset, slots};
use crate::rig::{Opened, Service, key, writer};

const PAGES: u64 = 96;
const BLOCKS: u64 = 64 * PAGES;

/// All its blocks have version 1, and it flushes after every few writes.
fn filled(service: &Service, cache_bytes: u64) -> (Arc<Disk>, Opened) {
    let (disk, volume) = service.create(BLOCKS * 4096);
    (0..PAGES).for_each(|page| volume.write(page * 64, 64, 1).unwrap());
    volume.close().unwrap();
    let options = GcmOptions { cache_bytes, replay_bytes: 8 * 4096, ..writer("a") };
    (disk.clone(), service.open_with(disk, key(1), options).unwrap())
}

fn unsettled(disk: &Disk) -> Vec<u64> {
    (0..BLOCKS).filter(|block| slots(disk, *block)[0] != slots(disk, *block)[1]).collect()
}

/// Each page gets a write in turn, to its block number `round`.
fn scatter(volume: &Opened, round: u64) {
    (0..PAGES).for_each(|page| volume.write(page * 64 + round, 1, 2).unwrap());
}

fn assert_scattered(volume: &Opened, rounds: usize) {
    for page in 0..PAGES {
        assert_eq!(volume.read(page * 64, 64).unwrap(), [vec![2; rounds], vec![1; 64 - rounds]].concat());
    }
}

#[test]
fn scattered_writes_store_each_page_once_and_are_settled_after_a_pause() {
    let service = Service::new();
    let (disk, volume) = filled(&service, 1 << 20);
    (0..2).for_each(|round| scatter(&volume, round));
    let before = volume.counter("metadata_writes");
    (2..12).for_each(|round| scatter(&volume, round));
    assert_eq!(volume.counter("metadata_writes") - before, 10 * PAGES);
    assert_eq!(unsettled(&disk).len() as u64, PAGES);
    service.simulation.run_for(Duration::from_millis(1100));
    assert_eq!(unsettled(&disk), [0; 0]);
    assert_eq!(volume.counter("metadata_reads"), PAGES);
    assert_scattered(&service.open(disk), 12);
}

#[test]
fn a_power_cut_loses_no_flushed_write_of_a_parked_page() {
    let service = Service::new();
    let (disk, volume) = filled(&service, 1 << 20);
    (0..3).for_each(|round| scatter(&volume, round));
    volume.flush().unwrap();
    disk.power_cut();
    assert!(unsettled(&disk).len() as u64 >= PAGES);
    assert_scattered(&Service::new().open(disk), 3);
}

/// Page 0 is parked with block 1 to settle, and the cache has lost it.
fn parked_and_evicted(service: &Service) -> (Arc<Disk>, Opened) {
    let (disk, volume) = filled(service, 4096);
    volume.read(0, 1).and(volume.write(1, 1, 2)).unwrap();
    (1..20).for_each(|page| volume.write(page * 64, 1, 2).unwrap());
    assert!(unsettled(&disk).contains(&1));
    (disk, volume)
}

#[test]
fn a_parked_page_that_the_cache_has_lost_is_read_and_settled_at_the_close() {
    let service = Service::new();
    let (disk, volume) = parked_and_evicted(&service);
    volume.close().unwrap();
    assert_eq!(unsettled(&disk), [0; 0]);
    assert_eq!(service.open(disk).read(0, 3).unwrap(), [1, 2, 1]);
}

#[test]
fn one_that_has_become_unreadable_holds_nothing_up() {
    let media_error = Faults { unreadable: page_offset(0)..page_offset(64), ..Faults::default() };
    for (faults, is_passing) in
        [(media_error, false), (Faults { read_error: 1.0, ..Faults::default() }, true)]
    {
        let service = Service::new();
        let (disk, volume) = parked_and_evicted(&service);
        disk.set_faults(faults);
        if is_passing {
            service.simulation.run_for(Duration::from_secs(3));
            disk.set_faults(Faults::default());
        }
        volume.close().unwrap();
        assert_eq!(unsettled(&disk), [1]);
        disk.set_faults(Faults::default());
        assert_eq!(service.open(disk).read(0, 3).unwrap(), [1, 2, 1]);
    }
}

#[test]
fn reads_that_bring_parked_pages_back_do_not_overfill_the_table() {
    const MANY: u64 = 4500;
    let service = Service::new();
    let (disk, volume) = service.create(MANY * 64 * 4096);
    (0..MANY).for_each(|page| volume.write(page * 64, 1, 1).unwrap());
    volume.close().unwrap();
    let options = GcmOptions { cache_bytes: 4096, replay_bytes: 8 * 4096, ..writer("a") };
    let volume = service.open_with(disk, key(1), options).unwrap();
    for first in (0..MANY).map(|page| page * 64) {
        volume.read(first, 1).and(volume.write(first, 1, 2)).unwrap();
    }
    let before = volume.counter("metadata_writes");
    (0..MANY).for_each(|page| assert_eq!(volume.read(page * 64, 1).unwrap(), [2]));
    assert!((MANY - 4096..MANY).contains(&(volume.counter("metadata_writes") - before)));
}
