//! A back end that fails, fills up or forgets, and what I/O costs on one that does not.

use std::collections::HashSet;
use std::time::Duration;

use forebay_block::{Device, Health, IoError};
use forebay_cipher::GcmOptions;
use forebay_doubles::disk::{Disk, Faults};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::decryptor::{page_offset, slots};
use crate::rig::{Service, blocks, key, writer};

const SIZE: u64 = 32 << 20;

fn slow() -> Faults {
    Faults { latency: Duration::from_micros(100), ..Faults::default() }
}

#[test]
fn fresh_trimmed_and_zeroed_blocks_read_as_zeros_on_a_noisy_disk_also_after_a_restart() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(10, 6, 1).and(volume.trim(11, 2)).unwrap();
    volume.io(async |channel| channel.write_zeroes(14 * 4096, 4096, false).await).unwrap();
    let expected = [0, 1, 0, 0, 1, 0, 1, 0];
    assert_eq!((volume.read(9, 8).unwrap(), volume.read(5000, 8).unwrap()), (expected.to_vec(), vec![0; 8]));
    volume.close().unwrap();
    let volume = service.open(disk);
    assert_eq!((volume.read(9, 8).unwrap(), volume.read(5000, 8).unwrap()), (expected.to_vec(), vec![0; 8]));
}

#[test]
fn a_trim_takes_one_write_for_each_page_and_one_for_each_regions_data() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(1980, 4, 1).and(volume.write(2200, 4, 1)).and(volume.flush()).unwrap();
    let before = disk.counts().writes;
    volume.trim(1982, 220).unwrap();
    assert_eq!(disk.counts().writes - before, (2 + 1) + (3 + 1));
    assert_eq!([volume.read(1980, 4).unwrap(), volume.read(2200, 4).unwrap()], [[1, 1, 0, 0], [0, 0, 1, 1]]);
}

#[test]
fn a_block_rewritten_between_flushes_survives_every_power_cut() {
    let mut seen = HashSet::new();
    for seed in 0..40 {
        let mut service = Service::new();
        let disk = Disk::new(seed, 2 * SIZE);
        service.format(disk.clone(), SIZE);
        for versions in [1..4, 4..5] {
            let volume = service.open(disk.clone());
            versions.for_each(|version| volume.write(0, 1, version).unwrap());
            disk.power_cut();
            service = Service::new();
            seen.extend(service.open(disk.clone()).read(0, 1).unwrap());
        }
    }
    assert_eq!(seen, [2, 3, 4].into());
}

#[test]
fn a_data_write_that_fails_after_its_slot_is_reported_and_the_block_stays_readable() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(0, 1, 1).and(volume.flush()).unwrap();
    let watched = disk.clone();
    let before = slots(&disk, 0);
    disk.set_faults(slow());
    service.reactor.spawn({
        let reactor = service.reactor.clone();
        async move {
            while slots(&watched, 0) == before {
                reactor.sleep(Duration::from_nanos(10)).await;
            }
            watched.set_faults(Faults { write_error: 1.0, ..slow() });
        }
    });
    assert_eq!(volume.write(0, 1, 2), Err(IoError::Os(5)));
    assert!(matches!(volume.read(0, 1).unwrap()[..], [1 | 2]));
    disk.set_faults(slow());
    volume.write(0, 1, 3).unwrap();
    disk.power_cut();
    assert!(matches!(Service::new().open(disk).read(0, 1).unwrap()[..], [1..=3]));
}

#[test]
fn lost_writes_are_replayed_and_a_flush_fails_for_as_long_as_they_cannot_be() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(0, 100, 1).unwrap();
    disk.power_cut();
    assert_eq!(volume.read(0, 100).unwrap(), [1; 100]);
    assert!(volume.counter("replayed_writes") > 0);

    volume.write(0, 100, 2).unwrap();
    for faults in [Faults { flush_error: 1.0, ..slow() }, Faults { write_error: 1.0, ..slow() }] {
        disk.set_faults(faults);
        assert!(volume.flush().is_err() && volume.flush().is_err());
        assert!(matches!(volume.device.report().health, Health::Degraded(_)));
    }
    disk.set_faults(slow());
    volume.flush().unwrap();
    assert_eq!(volume.device.report().health, Health::Healthy);
    disk.power_cut();
    assert_eq!(Service::new().open(disk).read(0, 100).unwrap(), [2; 100]);
}

#[test]
fn a_full_disk_says_so_keeps_its_data_and_takes_writes_again_after_a_trim() {
    let service = Service::new();
    let disk = Disk::new(1, 2 * SIZE);
    service.format(disk.clone(), SIZE);
    let volume = service.open(disk.clone());
    disk.set_faults(Faults { capacity_bytes: Some(100 * 4096), ..Faults::default() });
    let full = (0..300).find(|block| volume.write(*block, 1, 1).is_err()).unwrap();
    assert_eq!(volume.write(full, 1, 1), Err(IoError::NoSpace));
    assert_eq!(volume.flush().and(volume.read(0, full as usize)), Ok(vec![1; full as usize]));
    volume.trim(0, 10).and(volume.write(full, 10, 2)).unwrap();
    assert_eq!(volume.read(full, 10).unwrap(), [2; 10]);
}

#[test]
fn every_write_and_flush_completes_on_a_disk_of_depth_one() {
    let service = Service::new();
    let (disk, _) = service.create(SIZE);
    disk.limit_depth(1);
    disk.set_faults(slow());
    let volume = service.open_with(disk, key(1), GcmOptions { replay_bytes: 16384, ..writer("a") }).unwrap();
    let results = volume.io(async |channel| {
        let command = async |index: u64| match (index % 7, index * 31 % 150) {
            (0, _) => channel.flush().await,
            (kind, first) => channel.write(first * 4096, &mut blocks(first, 3, 1), kind == 1).await,
        };
        join_all((0..400).map(command)).await
    });
    assert_eq!(results, [Ok(()); 400]);
}

#[test]
fn a_write_that_its_caller_drops_still_finishes_in_order() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    disk.set_faults(slow());
    volume.write(0, 1, 1).unwrap();
    volume.io(async |channel| {
        for version in [2, 3] {
            assert!(channel.write(0, &mut blocks(0, 1, version), false).now_or_never().is_none());
        }
    });
    volume.close().unwrap();
    assert_eq!(service.open(disk).read(0, 1).unwrap(), [3]);
}

#[test]
fn no_nonce_repeats_across_crashes_and_cloned_images() {
    let (disk, _) = Service::new().create(SIZE);
    let mut nonces = HashSet::new();
    for disk in [disk.image(2 * SIZE), disk.image(2 * SIZE), disk.clone(), disk] {
        Service::new().open(disk.clone()).write(0, 100, 1).unwrap();
        (0..100).for_each(|block| assert!(nonces.insert(slots(&disk, block)[1][..16].to_vec())));
        disk.power_cut();
    }
}

#[test]
fn writes_share_their_barriers_and_cached_reads_need_no_metadata() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    disk.set_faults(slow());
    volume.write(2047, 1, 1).unwrap();
    let before = disk.counts();
    volume.io(async |channel| {
        let write = async |block| channel.write(block * 4096, &mut blocks(block, 1, 1), false).await.unwrap();
        join_all((0..1024).map(write)).await
    });
    let written = disk.counts();
    assert_eq!(written.flushes, before.flushes);
    assert!(written.writes - before.writes <= 1024 + 2 * 16, "{written:?}");
    (0..100).for_each(|block| assert_eq!(volume.read(block * 10, 1).unwrap(), [1]));
    assert_eq!(disk.counts().reads - written.reads, 100);
}

#[test]
fn a_write_reads_its_page_only_if_the_slots_are_not_cached() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(0, 64, 1).and(volume.close()).unwrap();
    let volume = service.open(disk.clone());
    for (block, reads) in [(3, 1), (5, 0), (3, 0)] {
        let before = volume.counter("metadata_reads");
        volume.write(block, 1, 2).unwrap();
        service.simulation.run_for(Duration::from_secs(3));
        assert_eq!(volume.counter("metadata_reads") - before, reads);
    }
    assert!((0..64).all(|block| slots(&disk, block)[0] == slots(&disk, block)[1]));
    volume.close().unwrap();
    assert_eq!(service.open(disk).read(2, 5).unwrap(), [1, 2, 1, 2, 1]);
}

#[test]
fn unflushed_data_is_bounded_and_an_idle_volume_settles_and_falls_silent() {
    let service = Service::new();
    let (disk, _) = service.create(SIZE);
    let options = GcmOptions { replay_bytes: 64 * 4096, ..writer("a") };
    let volume = service.open_with(disk.clone(), key(1), options).unwrap();
    (0..1000).for_each(|block| volume.write(block, 1, 1).unwrap());
    disk.power_cut();
    service.simulation.run_for(Duration::from_secs(3));
    assert!((1..=64).contains(&volume.counter("replayed_writes")));
    assert!((0..1000).all(|block| slots(&disk, block)[0] == slots(&disk, block)[1]));
    let settled = disk.counts();
    service.simulation.run_for(Duration::from_secs(60));
    assert_eq!(disk.counts(), settled);
}

#[test]
fn one_unwritable_metadata_page_does_not_stop_writes_elsewhere() {
    let service = Service::new();
    let (disk, volume) = service.create(1 << 30);
    volume.write(0, 1, 1).and(volume.flush()).unwrap();
    disk.set_faults(Faults { unwritable: page_offset(0)..page_offset(64), ..Faults::default() });
    assert_eq!(volume.write(0, 1, 2), Err(IoError::Os(5)));
    (1..2500).for_each(|page| volume.write(page * 64, 1, 1).unwrap());
    assert_eq!(volume.flush().and(volume.read(0, 1)), Ok(vec![1]));
}
