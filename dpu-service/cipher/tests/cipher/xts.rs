//! XTS volumes, against dm-crypt and against XTS written out on RustCrypto's AES.

use std::sync::Arc;

use aes_gcm::KeyInit;
use aes_gcm::aes::Aes256;
use aes_gcm::aes::cipher::BlockCipherEncrypt;
use aws_lc_rs::digest;
use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_cipher::{CipherError, Key, Xts};
use forebay_doubles::disk::Disk;

use crate::rig::{Service, blocks, key};

fn encrypt_sector(key: &[u8], sector: u64, plain: &[u8]) -> Vec<u8> {
    let aes = |key: &[u8], block: u128| {
        let mut block = block.to_le_bytes().into();
        Aes256::new_from_slice(key).unwrap().encrypt_block(&mut block);
        u128::from_le_bytes(block.into())
    };
    let mut tweak = aes(&key[32..], sector.into());
    let encrypt = |block: &[u8]| {
        let sealed = aes(&key[..32], u128::from_le_bytes(block.try_into().unwrap()) ^ tweak) ^ tweak;
        tweak = (tweak << 1) ^ ((tweak >> 127) * 0x87);
        sealed.to_le_bytes()
    };
    plain.chunks(16).flat_map(encrypt).collect()
}

#[test]
fn each_sector_is_stored_under_its_own_64_bit_number() {
    let key_bytes: Vec<u8> = (0x81..0xc1).collect();
    for (sector_size, block) in [(512, 0), (512, 1 << 33), (4096, 3), (4096, 1 << 33)] {
        let disk = Disk::new(1, 1 << 50);
        let volume = Service::new().attach(Xts::new(disk.clone(), &key(1), sector_size).unwrap());
        volume.write(block, 2, 1).unwrap();
        let plain = blocks(block, 2, 1);
        let first = block * 4096 / u64::from(sector_size);
        let sectors = plain.chunks(sector_size as usize).zip(first..);
        let expected: Vec<u8> =
            sectors.flat_map(|(plain, sector)| encrypt_sector(&key_bytes, sector, plain)).collect();
        assert_eq!([block, block + 1].map(|block| disk.peek(block * 4096)).concat(), expected);
        assert_eq!(volume.read(block, 2).unwrap(), [1, 1]);
    }
}

#[test]
fn fresh_trimmed_and_zeroed_blocks_read_as_zeros_but_written_zeros_are_encrypted() {
    let devices: [Arc<dyn Device>; 2] = [Disk::new(1, 1 << 20), Ram::new(1 << 20).unwrap()];
    for (device, sector_size) in devices.into_iter().zip([512, 4096]) {
        let volume = Service::new().attach(Xts::new(device.clone(), &key(1), sector_size).unwrap());
        volume.write(1, 5, 1).and(volume.trim(2, 1)).and(volume.write(5, 1, 0)).unwrap();
        volume.io(async |channel| channel.write_zeroes(4 * 4096, 4096, false).await).unwrap();
        assert_eq!(volume.read(0, 7).unwrap(), [0, 1, 0, 1, 0, 0, 0]);
        let stored = volume.service.run(async move |reactor| {
            let mut stored = IoBuf::new(4096);
            device.channel(reactor).read(5 * 4096, &mut stored).await.map(|()| stored)
        });
        assert_ne!(*stored.unwrap(), [0; 4096]);
    }
}

#[test]
fn equal_key_halves_and_odd_sectors_are_refused() {
    let refusal = |key: Key, sector_size| Xts::new(Disk::new(1, 4096), &key, sector_size).err();
    assert_eq!(refusal(Key::parse(&[0x80; 64]).unwrap(), 512), Some(CipherError::WeakKey));
    assert_eq!(refusal(key(1), 1024), Some(CipherError::BadSectorSize(1024)));
}

/// The digests are of what Linux 6.12 stored for `yes forebay | head -c 8192`, under
/// `cryptsetup open --type plain --cipher aes-xts-plain64 --key-size 512` and, for 4096,
/// `--sector-size 4096 --iv-large-sectors`.
#[test]
fn the_stored_bytes_are_those_of_dm_crypt() {
    let stored_by_linux = [
        (512, 3, "178acdb20bd498a986edd3e12791a260999387d2b5ac278e71cfd0f7c6468147"),
        (512, 1 << 33, "0bf6e846210f1675c1be0e58b53b69b9b99a884264ed255189b63e5a5c66041b"),
        (4096, 3, "edab2cbf07b606a92ed0797158a74ba09390dbe6cce63c7904ce3180d64e4e1c"),
        (4096, 1 << 33, "5bfcc3d019365b188dc9846a8eb0a53bd4256030c68330b136f46d49bc963906"),
    ];
    for (sector_size, block, expected) in stored_by_linux {
        let disk = Disk::new(1, 1 << 50);
        let volume = Service::new().attach(Xts::new(disk.clone(), &key(1), sector_size).unwrap());
        volume.io(async move |channel| {
            let mut plain = IoBuf::copy_of(&b"forebay\n".repeat(1024));
            let mut back = IoBuf::new(8192);
            channel.write(block * 4096, &mut plain, false).await.unwrap();
            channel.read(block * 4096, &mut back).await.unwrap();
            assert_eq!(*back, *plain);
        });
        let stored = [block, block + 1].map(|block| disk.peek(block * 4096)).concat();
        assert_eq!(hex::encode(digest::digest(&digest::SHA256, &stored)), expected);
    }
}
