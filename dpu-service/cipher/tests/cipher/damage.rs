//! A back end that changes what it was given.

use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, Health, IoError};
use forebay_cipher::{CipherError, Gcm, Scrubbed};
use forebay_doubles::disk::{Disk, Faults};

use crate::decryptor::{SECOND_COPY, data_offset, page_offset, slots};
use crate::rig::{Service, key, writer};

const SIZE: u64 = 32 << 20;

/// Blocks 0 to 199 at version 1, closed cleanly.
fn written() -> (Service, Arc<Disk>) {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(0, 200, 1).and(volume.close()).unwrap();
    (service, disk)
}

fn slots_of(block: usize) -> std::ops::Range<usize> {
    block % 64 * 64..block % 64 * 64 + 64
}

fn fails_just(damaged: &[u64], damage: impl Fn(&Disk)) {
    let (service, disk) = written();
    damage(&disk);
    let volume = service.open(disk.clone());
    for block in 0..200 {
        let expected = if damaged.contains(&block) { Err(IoError::Corrupt) } else { Ok(vec![1]) };
        assert_eq!(volume.read(block, 1), expected, "block {block}");
    }
    assert_eq!(volume.counter("tag_failures"), damaged.len() as u64);
    assert!(matches!(volume.device.report().health, Health::Degraded(_)));
    assert_eq!(volume.read(0, 200), Err(IoError::Corrupt));
    let found = volume.scrub().damaged.into_iter().flat_map(|bytes| bytes.start / 4096..bytes.end / 4096);
    assert_eq!(found.collect::<Vec<_>>(), damaged);

    damaged.iter().for_each(|block| volume.write(*block, 1, 1).unwrap());
    assert_eq!(volume.device.report().health, Health::Healthy);
    volume.close().unwrap();
    assert_eq!(service.open(disk).read(0, 200).unwrap(), [1; 200]);
}

#[test]
fn a_flipped_bit_fails_one_block_until_it_is_rewritten() {
    fails_just(&[70], |disk| disk.tamper(data_offset(70), |data| data[4095] ^= 1));
}

#[test]
fn a_zeroed_block_is_an_error_not_zeros() {
    fails_just(&[70], |disk| disk.tamper(data_offset(70), |data| data.fill(0)));
}

#[test]
fn blocks_swapped_with_their_slots_fail() {
    fails_just(&[3, 4], |disk| {
        let third = disk.peek(data_offset(3));
        let fourth = disk.peek(data_offset(4));
        disk.tamper(data_offset(3), |data| data.copy_from_slice(&fourth));
        disk.tamper(data_offset(4), |data| data.copy_from_slice(&third));
        disk.tamper(page_offset(3), |page| page[3 * 64..5 * 64].rotate_left(64));
    });
}

#[test]
fn zeroed_metadata_is_an_error_not_zeros() {
    fails_just(&Vec::from_iter(64..128), |disk| disk.tamper(page_offset(64), |page| page.fill(0)));
}

#[test]
fn after_recovery_damage_to_a_write_that_a_crash_interrupted_is_an_error() {
    let (disk, crashing) = Service::new().create(SIZE);
    crashing.write(5000, 1, 1).unwrap();
    // A clean close before the recovery does not excuse the next writer from it.
    Service::new().open(disk.clone()).close().unwrap();

    let volume = Service::new().open(disk.clone());
    volume.admin(async |gcm, reactor| {
        let mut position = 0;
        while gcm.needs_recovery() {
            gcm.recover_step(reactor, &mut position, async |len_bytes| ((), len_bytes)).await.unwrap();
        }
    });
    volume.close().unwrap();
    disk.tamper(data_offset(5000), |data| data[0] ^= 1);
    let volume = Service::new().open(disk);
    assert!(!volume.device.needs_recovery());
    assert_eq!(volume.read(5000, 1), Err(IoError::Corrupt));
}

#[test]
fn another_blocks_marker_does_not_make_zeros() {
    fails_just(&[199], |disk| {
        disk.tamper(page_offset(199), |page| page.copy_within(slots_of(200), slots_of(199).start))
    });
}

#[test]
fn a_block_from_another_volume_with_the_same_key_and_uuid_fails() {
    let (_service, other) = written();
    fails_just(&[9], |disk| {
        disk.tamper(data_offset(9), |data| data.copy_from_slice(&other.peek(data_offset(9))));
        disk.tamper(page_offset(9), |page| page[slots_of(9)].copy_from_slice(&slots(&other, 9).concat()));
    });
}

#[test]
fn an_old_version_of_the_data_alone_fails() {
    let (service, disk) = written();
    let volume = service.open(disk.clone());
    let old = disk.peek(data_offset(5));
    volume.write(5, 1, 2).and(volume.close()).unwrap();
    disk.tamper(data_offset(5), |data| data.copy_from_slice(&old));
    assert_eq!(service.open(disk).read(5, 1), Err(IoError::Corrupt));
}

#[test]
fn damage_is_caught_on_a_cached_read_too_and_right_after_a_flush() {
    let service = Service::new();
    let (disk, volume) = service.create(SIZE);
    volume.write(7, 1, 1).and(volume.flush()).unwrap();
    disk.tamper(data_offset(7), |data| data[0] ^= 1);
    assert_eq!(volume.read(7, 1), Err(IoError::Corrupt));
    assert_eq!(Service::new().open(disk.image(2 * SIZE)).read(7, 1), Err(IoError::Corrupt));
}

#[test]
fn a_scrub_mends_whatever_has_a_second_copy() {
    let (service, disk) = written();
    let volume = service.open(disk.clone());
    disk.tamper(page_offset(5), |page| page[slots_of(5).start + 20] ^= 1);
    disk.tamper(0, |header| header[100] ^= 1);
    disk.tamper(SECOND_COPY + 4096, |map| map.fill(0));
    let clean = Scrubbed { position: SIZE, checked_bytes: 8 << 20, ..Scrubbed::default() };
    assert_eq!(volume.scrub(), Scrubbed { mended_copies: 2, ..clean.clone() });
    assert_eq!(slots(&disk, 5)[0], slots(&disk, 5)[1]);
    assert_eq!(volume.scrub(), clean);
}

#[test]
fn either_copy_of_the_header_and_the_map_is_enough_and_opening_mends_the_other() {
    for copy in [0, SECOND_COPY] {
        let (service, disk) = written();
        disk.tamper(copy, |header| header[330] ^= 1);
        disk.tamper(copy + 4096, |map| map[32] = 0);
        assert_eq!(service.open(disk.clone()).read(0, 200).unwrap(), [1; 200]);
        assert_eq!([0, 4096].map(|at| disk.peek(at)), [0, 4096].map(|at| disk.peek(SECOND_COPY + at)));
    }
}

#[test]
fn losing_both_copies_of_the_map_loses_no_data_and_invents_no_zeros() {
    let (service, disk) = written();
    [0, SECOND_COPY].into_iter().for_each(|copy| disk.tamper(copy + 4096, |map| map[32] = 0));
    let volume = service.open(disk);
    assert!(matches!(volume.device.report().health, Health::Degraded(why) if why.contains("region map")));
    assert_eq!(volume.read(0, 200).unwrap(), [1; 200]);
    assert_eq!(volume.read(5000, 1), Err(IoError::Corrupt));
    assert_eq!(volume.write(5000, 1, 2).and(volume.read(5000, 1)), Ok(vec![2]));
}

#[test]
fn a_header_changed_in_both_copies_is_refused_even_with_a_good_checksum() {
    for fix_checksum in [false, true] {
        let (service, disk) = written();
        for copy in [0, SECOND_COPY] {
            disk.tamper(copy, |header| {
                header[48..56].copy_from_slice(&4096u64.to_le_bytes());
                let sum = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &header[..4064]);
                if fix_checksum {
                    header[4064..].copy_from_slice(sum.as_ref());
                }
            });
        }
        assert_eq!(service.open_with(disk, key(1), writer("a")).err(), Some(CipherError::DamagedHeader));
    }
}

#[test]
fn a_bad_sector_costs_only_its_own_blocks() {
    let (service, disk) = written();
    let bad = |offset| disk.set_faults(Faults { unreadable: offset..offset + 4096, ..Faults::default() });
    bad(0);
    let volume = service.open(disk.clone());
    bad(data_offset(70));
    assert_eq!(volume.scrub().damaged_blocks, 1);
    volume.close().unwrap();

    bad(page_offset(64));
    let volume = service.open(disk.clone());
    assert_eq!((volume.read(63, 1), volume.read(64, 1)), (Ok(vec![1]), Err(IoError::Corrupt)));
    assert_eq!(volume.write(64, 1, 2), Err(IoError::Corrupt));
    assert_eq!(volume.write(64, 64, 2).and(volume.read(64, 64)), Ok(vec![2; 64]));
}

/// Reads at `offset` fail as a bad sector's do, until the third is over.
fn falter(service: &Service, disk: &Arc<Disk>, offset: u64, faults: Faults) {
    let faults = Faults { latency: Duration::from_micros(100), ..faults };
    disk.set_faults(Faults { unreadable: offset..offset + 4096, ..faults.clone() });
    let (reactor, disk, until) = (service.reactor.clone(), disk.clone(), disk.counts().reads + 3);
    service.reactor.spawn(async move {
        while disk.counts().reads <= until {
            reactor.sleep(Duration::from_micros(1)).await;
        }
        disk.set_faults(faults);
    });
}

#[test]
fn a_media_error_that_passes_costs_no_data_though_the_write_that_met_it_fails() {
    let unwritable = || Faults { unwritable: data_offset(64)..data_offset(65), ..Faults::default() };
    let (service, disk) = written();
    let volume = service.open(disk.clone());
    falter(&service, &disk, page_offset(64), unwritable());
    assert!(volume.write(64, 64, 2).is_err());
    assert!(volume.read(64, 64).unwrap().iter().all(|version| matches!(version, 1 | 2)));

    // A crash leaves the block in doubt, with its data under the second slot.
    disk.set_faults(Faults::default());
    volume.write(64, 1, 3).and(volume.flush()).unwrap();
    let service = Service::new();
    let disk = disk.image(Gcm::backend_bytes(SIZE).unwrap());
    let volume = service.open(disk.clone());
    let [loser, winner] = slots(&disk, 64);
    assert_ne!(loser, winner);
    falter(&service, &disk, data_offset(64), unwritable());
    assert!(volume.write(64, 1, 4).is_err());
    assert!(slots(&disk, 64).contains(&winner) && matches!(volume.read(64, 1).unwrap()[..], [3 | 4]));
}
