//! Rotating a volume's key, and the re-encryption that follows. `crash` cuts both short under load.

use std::time::Duration;

use forebay_block::{Device, Health, IoError};
use forebay_cipher::{CipherError, GcmOptions, MAX_RETIRED_KEYS};
use forebay_doubles::disk::{Disk, Faults};
use futures_util::FutureExt;

use crate::decryptor::{data_offset, decrypt_under, page_offset, volume_keys};
use crate::rig::{Service, blocks, key, key_bytes, open, reader, reencrypt, writer};

const SIZE: u64 = 20 << 20;

#[test]
fn the_old_volume_key_opens_no_new_write_and_after_the_reencryption_nothing_at_all() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(60, 10, 1).and(volume.trim(62, 1)).and(volume.write(5000, 1, 1)).unwrap();
    let old_keys = volume_keys(&disk.peek(0), &key_bytes(1)).unwrap();
    let opens = |block| decrypt_under(&disk, &old_keys, block).is_some();
    volume.rotate(2).unwrap();
    volume.write(61, 1, 2).and(volume.write(3000, 1, 2)).and(volume.flush()).unwrap();
    assert_eq!([60, 61, 3000].map(opens), [true, false, false]);
    assert_eq!([1, 2].map(|byte| volume.device.opens_with(&key(byte))), [false, true]);

    volume.reencrypt().unwrap();
    assert!(!(50..80).chain([3000, 5000, 6143]).any(opens));
    assert_eq!(volume_keys(&disk.peek(0), &key_bytes(2)).unwrap().len(), 1);
    volume.close().unwrap();
    let volume = open(&disk, 2, reader()).unwrap();
    assert_eq!(volume.read(59, 5).unwrap(), [0, 1, 2, 0, 1]);
    assert_eq!(volume.scrub().damaged_blocks, 0);
}

#[test]
fn a_reencryption_goes_on_where_it_was_and_covers_the_space_that_the_volume_grows_into() {
    let disk = Disk::with_noise(1, 2 * SIZE);
    Service::new().format(disk.clone(), SIZE);
    let volume = open(&disk, 1, writer("a")).unwrap();
    volume.write(0, 3, 1).and(volume.write(5119, 1, 1)).unwrap();
    volume.rotate(2).unwrap();
    // In pieces of a block, as the scheduler may ask.
    let step = volume.admin(async |gcm, reactor| gcm.reencrypt_step(reactor, async |_| ((), 4096)).await);
    assert_eq!(step, Ok(3 * 4096));
    disk.power_cut();
    let volume = open(&disk, 2, writer("a")).unwrap();
    assert_eq!(volume.device.reencrypted_bytes(), Some(8 << 20));
    volume.reencrypt().unwrap();
    volume.close().unwrap();
    let volume = open(&disk, 2, GcmOptions { size_bytes: Some(SIZE + (4 << 20)), ..writer("a") }).unwrap();
    assert_eq!([2, 5119, 5120, 6143].map(|block| volume.read(block, 1).unwrap()[0]), [1, 1, 0, 0]);
}

#[test]
fn a_write_that_was_sealed_before_a_rotation_and_waited_until_after_it_is_sealed_again() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(0, 1, 1).unwrap();
    disk.set_faults(Faults { latency: Duration::from_micros(100), ..Faults::default() });
    let channel = volume.channel.clone();
    volume.admin(async move |gcm, reactor| {
        // It stops at its check of the header, before it has claimed its block.
        reactor.sleep(Duration::from_secs(3)).await;
        let mut buf = blocks(4000, 1, 2);
        let mut write = channel.write(4000 * 4096, &mut buf, true);
        assert!((&mut write).now_or_never().is_none());
        gcm.add_key(reactor, &key(2)).await.unwrap();
        gcm.switch_key(reactor, &key(2)).await.unwrap();
        reencrypt(gcm, reactor).await.unwrap();
        write.await.unwrap();
    });
    assert_eq!(open(&disk, 2, reader()).unwrap().read(4000, 1), Ok(vec![2]));
}

#[test]
fn rotations_may_overtake_a_reencryption_up_to_a_limit() {
    let (disk, volume) = Service::new().create(SIZE);
    let last = 1 + MAX_RETIRED_KEYS as u8;
    for byte in 2..=last {
        volume.write(byte.into(), 1, 1).unwrap();
        volume.rotate(byte).unwrap();
    }
    assert_eq!(volume.rotate(20), Err(CipherError::TooManyRotations));
    volume.close().unwrap();
    let volume = open(&disk, last, writer("a")).unwrap();
    volume.reencrypt().and(volume.rotate(20)).unwrap();
    assert_eq!(volume.read(2, MAX_RETIRED_KEYS).unwrap(), [1; MAX_RETIRED_KEYS]);
}

#[test]
fn a_block_that_cannot_be_read_holds_the_reencryption_up_and_one_that_is_damaged_stays_so() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(0, 4, 1).and(volume.flush()).unwrap();
    disk.tamper(data_offset(1), |data| data[0] ^= 1);
    volume.rotate(2).unwrap();
    volume.close().unwrap();
    let volume = open(&disk, 2, writer("a")).unwrap();
    for bad in [page_offset(0), data_offset(2)] {
        disk.set_faults(Faults { unreadable: bad..bad + 4096, ..Faults::default() });
        assert_eq!(volume.reencrypt(), Err(CipherError::Io(IoError::Corrupt)));
        assert!(
            matches!(volume.device.report().health, Health::Degraded(why) if why.contains("re-encryption"))
        );
    }
    disk.set_faults(Faults::default());
    volume.reencrypt().unwrap();
    assert_eq!(volume.device.report().health, Health::Healthy);
    assert_eq!(
        [0, 1, 2].map(|block| volume.read(block, 1)),
        [Ok(vec![1]), Err(IoError::Corrupt), Ok(vec![1])]
    );
}

#[test]
fn a_reader_stops_at_a_rotation_without_seeing_damage_and_with_the_new_key_follows_the_reencryption() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(0, 2, 1).and(volume.flush()).unwrap();
    let [busy, idle] = [(); 2].map(|()| open(&disk, 1, reader()).unwrap());
    volume.rotate(2).unwrap();
    volume.write(1, 1, 2).and(volume.flush()).unwrap();
    assert_eq!(busy.read(1, 1), Err(IoError::Unreachable));
    assert_eq!(busy.counter("tag_failures"), 0);
    idle.service.simulation.run_for(Duration::from_millis(1100));
    assert!(busy.device.must_reopen() && idle.device.must_reopen() && !idle.device.opens_with(&key(1)));

    let follower = open(&disk, 2, reader()).unwrap();
    assert_eq!(follower.read(0, 3).unwrap(), [1, 2, 0]);
    volume.reencrypt().unwrap();
    follower.service.simulation.run_for(Duration::from_millis(1100));
    assert_eq!(follower.read(0, 3).unwrap(), [1, 2, 0]);
    assert_eq!(follower.device.reencrypted_bytes(), None);
}
