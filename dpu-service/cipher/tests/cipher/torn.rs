//! Blocks of which only some sectors have been written. `crash` has the disk tear them under load.

use forebay_block::{IoBuf, IoError};
use forebay_cipher::Xts;
use forebay_doubles::disk::{Disk, Faults};

use crate::decryptor::{SECOND_COPY, data_offset, page_offset, slots};
use crate::rig::{Opened, Service, blocks, key, open, reader, writer};

const SIZE: u64 = 1 << 20;

/// The sectors of `new` that have a bit in `mask`, and the others of `old`.
fn mix(old: &[u8], new: &[u8], mask: u8) -> Vec<u8> {
    (0..8).flat_map(|at| &(if mask >> at & 1 == 1 { new } else { old })[at * 512..][..512]).copied().collect()
}

/// Leaves block 0 as if `change` had been cut short, with only the sectors of each mask written in turn.
fn tear(
    change: impl FnOnce(&Opened),
    masks: impl Iterator<Item = u8>,
    check: impl Fn(&std::sync::Arc<Disk>),
) {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(0, 1, 1).and(volume.flush()).unwrap();
    let old_slot = slots(&disk, 0)[0];
    let old = disk.peek(data_offset(0));
    change(&volume);
    disk.tamper(page_offset(0), |page| page[..32].copy_from_slice(&old_slot));
    for mask in masks {
        let disk = disk.image(4 * SIZE);
        disk.tamper(data_offset(0), |new| new.copy_from_slice(&mix(&old, new, mask)));
        check(&disk);
    }
}

#[test]
fn a_block_that_is_rewritten_as_it_was_reads_whichever_of_its_sectors_were_written() {
    let rewrite = |volume: &Opened| {
        volume.rotate(2).unwrap();
        volume.write(0, 1, 1).unwrap();
    };
    tear(rewrite, 0..=255, |disk| {
        for options in [reader(), writer("a")] {
            assert_eq!(open(disk, 2, options).unwrap().read(0, 1), Ok(vec![1]));
        }
    });
}

#[test]
fn such_a_block_is_stored_whole_before_it_gives_up_a_slot_and_is_still_authenticated() {
    tear(
        |volume| volume.write(0, 1, 1).unwrap(),
        [0b0110_0101].into_iter(),
        |disk| {
            let flipped = disk.image(4 * SIZE);
            flipped.tamper(data_offset(0), |data| data[700] ^= 1);
            assert_eq!(open(&flipped, 1, writer("a")).unwrap().read(0, 1), Err(IoError::Corrupt));

            let before = slots(disk, 0);
            let volume = open(disk, 1, writer("a")).unwrap();
            disk.set_faults(Faults { unwritable: data_offset(0)..data_offset(1), ..Faults::default() });
            assert!(volume.write(0, 1, 2).is_err() && volume.counter("torn_blocks") > 0);
            assert_eq!((slots(disk, 0), volume.read(0, 1)), (before, Ok(vec![1])));
        },
    );
}

#[test]
fn a_block_that_a_user_was_replacing_fails_until_it_is_rewritten() {
    tear(
        |volume| volume.write(0, 1, 2).unwrap(),
        [0b0000_1111].into_iter(),
        |disk| {
            let volume = open(disk, 1, writer("a")).unwrap();
            assert_eq!(volume.read(0, 1), Err(IoError::Corrupt));
            assert_eq!(volume.write(0, 1, 3).and(volume.read(0, 1)), Ok(vec![3]));
        },
    );
}

#[test]
fn a_write_to_part_of_a_block_takes_extra_steps_only_where_a_tear_could_cost_the_rest() {
    for (tears, block, changed_bytes, expected) in
        [(true, 0, 1500, 2), (true, 0, 500, 0), (true, 1, 1500, 0), (false, 0, 1500, 0)]
    {
        let disk = Disk::new(1, 4 * SIZE);
        if tears {
            disk.tear_writes();
        }
        Service::new().format(disk.clone(), SIZE);
        let volume = open(&disk, 1, writer("a")).unwrap();
        volume.write(0, 1, 1).unwrap();
        let before = disk.counts().flushes;
        volume.io(async move |channel| {
            let mut old = IoBuf::new(4096);
            channel.read(block * 4096, &mut old).await.unwrap();
            let mut new = IoBuf::copy_of(&old);
            new[..changed_bytes].fill(9);
            channel.prepare_partial_write(block * 4096, &old, &new).await.unwrap();
        });
        assert_eq!(disk.counts().flushes - before, expected);
    }
}

#[test]
fn the_only_good_copy_of_the_header_or_the_map_is_written_last() {
    for (good, bad) in [(0, SECOND_COPY), (SECOND_COPY, 0)] {
        for offset in [0, 4096] {
            let (disk, volume) = Service::new().create(SIZE);
            volume.write(0, 1, 1).and(volume.close()).unwrap();
            let intact = disk.peek(bad + offset);
            disk.tamper(bad + offset, |block| block[3600..].fill(1));
            disk.set_faults(Faults { unwritable: good + offset..good + offset + 1, ..Faults::default() });
            assert!(open(&disk, 1, writer("a")).is_err());
            assert_eq!(disk.peek(bad + offset)[3600..4000], intact[3600..4000]);
        }
    }
}

#[test]
fn a_large_xts_sector_that_is_torn_reads_as_old_and_new_parts_also_at_its_first_write() {
    for old_version in [0, 1] {
        let disk = Disk::new(1, 4096);
        let volume = Service::new().attach(Xts::new(disk.clone(), &key(1), 4096).unwrap());
        if old_version > 0 {
            volume.write(0, 1, old_version).unwrap();
        }
        let old = disk.peek(0);
        volume.write(0, 1, 2).unwrap();
        disk.tamper(0, |new| new.copy_from_slice(&mix(&old, new, 0b0101_0010)));
        let read = volume.io(async |channel| {
            let mut buf = IoBuf::new(4096);
            channel.read(0, &mut buf).await.map(|()| buf)
        });
        assert_eq!(*read.unwrap(), mix(&blocks(0, 1, old_version), &blocks(0, 1, 2), 0b0101_0010));
    }
}
