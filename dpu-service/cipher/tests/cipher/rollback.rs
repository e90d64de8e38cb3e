//! A back end of which a part has gone back to an earlier state.

use std::sync::Arc;

use forebay_cipher::{CipherError, GcmOptions};
use forebay_doubles::disk::Disk;

use crate::decryptor::{SECOND_COPY, data_offset, slots};
use crate::rig::{Service, open, put_back, reader, writer};

const SIZE: u64 = 32 << 20;
/// One block deep in a region, and a region whose first page has no marker left.
const LONE: u64 = 2000;
const FULL: u64 = 4096;

/// Its first 2 MiB are those from before its data was written.
fn restored() -> Arc<Disk> {
    let (disk, volume) = Service::new().create(SIZE);
    let [header, map] = [0, 4096].map(|offset| disk.peek(offset));
    volume.write(LONE, 1, 1).and(volume.write(FULL, 64, 1)).and(volume.close()).unwrap();
    disk.tamper(data_offset(FULL), |data| data[0] ^= 1);
    put_back(&disk, 0, &header);
    put_back(&disk, 4096, &map);
    disk
}

#[test]
fn data_that_a_stale_map_leaves_out_is_read() {
    for options in [reader(), writer("a")] {
        let volume = open(&restored(), 1, options).unwrap();
        assert_eq!([LONE, FULL + 63, 3000].map(|block| volume.read(block, 1).unwrap()[0]), [1, 1, 0]);
    }
}

#[test]
fn it_is_neither_lost_to_a_write_or_a_rotation_nor_missed_by_a_trim() {
    let volume = open(&restored(), 1, writer("a")).unwrap();
    volume.write(0, 1, 2).and(volume.trim(FULL, 2)).unwrap();
    assert_eq!((volume.read(LONE, 1).unwrap(), volume.read(FULL, 3).unwrap()), (vec![1], vec![0, 0, 1]));
    assert_eq!(volume.counter("stale_regions"), 2);

    let volume = open(&restored(), 1, writer("a")).unwrap();
    volume.rotate(2).and(volume.reencrypt()).unwrap();
    assert_eq!(volume.read(LONE, 1).unwrap(), [1]);
}

#[test]
fn a_scrub_checks_it_and_mends_the_map() {
    let disk = restored();
    let found = open(&disk, 1, writer("a")).unwrap().scrub();
    assert_eq!((found.checked_bytes, found.damaged_blocks), (16 << 20, 1));
    assert!(found.mended_copies > 0);
    assert_eq!([0, SECOND_COPY].map(|copy| disk.peek(copy + 4096)[32]), [0b101; 2]);
}

#[test]
fn an_earlier_volume_in_the_same_place_is_not_taken_for_such_data() {
    let disk = restored();
    Service::new().format(disk.clone(), SIZE);
    let volume = open(&disk, 1, writer("a")).unwrap();
    assert_eq!([LONE, FULL + 1].map(|block| volume.read(block, 1).unwrap()[0]), [0, 0]);
}

#[test]
fn a_header_from_before_the_volume_grew_loses_nothing() {
    let disk = Disk::new(1, 1 << 40);
    Service::new().format(disk.clone(), SIZE);
    let header = disk.peek(0);
    let grown = || open(&disk, 1, GcmOptions { size_bytes: Some(600 << 30), ..writer("a") }).unwrap();
    let far = (500 << 30) / 4096;
    let volume = grown();
    volume.write(far, 1, 1).and(volume.close()).unwrap();
    put_back(&disk, 0, &header);
    assert_eq!(grown().read(far, 1).unwrap(), [1]);
}

#[test]
fn one_header_from_before_a_rotation_does_not_let_the_old_key_in() {
    for copy in [0, SECOND_COPY] {
        let (disk, volume) = Service::new().create(SIZE);
        let header = disk.peek(0);
        volume.rotate(2).unwrap();
        volume.write(0, 1, 1).and(volume.close()).unwrap();
        disk.tamper(copy, |stored| stored.copy_from_slice(&header));
        assert_eq!(open(&disk, 1, writer("a")).err(), Some(CipherError::WrongKey));
        assert_eq!(open(&disk, 2, writer("a")).unwrap().read(0, 1).unwrap(), [1]);
    }
}

#[test]
fn an_erasure_wipes_the_slots_that_a_stale_map_leaves_out() {
    let disk = restored();
    let volume = open(&disk, 1, writer("a")).unwrap();
    volume.admin(async |gcm, reactor| gcm.erase(reactor).await).unwrap();
    assert_eq!([LONE, FULL + 63].map(|block| slots(&disk, block)), [[[0; 32]; 2]; 2]);
}
