//! A second reading of the format in `docs/formats.md`, on RustCrypto's AES and GCM.

use aes_gcm::aes::Aes256;
use aes_gcm::aes::cipher::BlockCipherEncrypt;
use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use aws_lc_rs::{digest, hmac};
use forebay_doubles::disk::Disk;

use crate::rig::{Service, UUID, key_bytes, named, put_back, versions};

pub const SECOND_COPY: u64 = 1 << 20;

fn region_start(block: u64) -> u64 {
    (2 << 20) + block / 2048 * 2080 * 4096
}

pub fn data_offset(block: u64) -> u64 {
    region_start(block) + (32 + block % 2048) * 4096
}

pub fn page_offset(block: u64) -> u64 {
    region_start(block) + block % 2048 / 64 * 4096
}

pub fn slots(disk: &Disk, block: u64) -> [[u8; 32]; 2] {
    let page = disk.peek(page_offset(block));
    [0, 32].map(|side| page[block as usize % 64 * 64 + side..][..32].try_into().unwrap())
}

pub fn has_data(slot: &[u8; 32]) -> bool {
    slot[12..16] != [0; 4]
}

fn mac(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &parts.concat()).as_ref().try_into().unwrap()
}

fn aes(key: &[u8; 32], block: [u8; 16]) -> [u8; 16] {
    let mut block = block.into();
    Aes256::new(key.into()).encrypt_block(&mut block);
    block.into()
}

fn gcm_open(key: &[u8; 32], nonce: &[u8], aad: &[u8], sealed: &[u8], tag: &[u8]) -> Option<Vec<u8>> {
    let mut plain = sealed.to_vec();
    let nonce = nonce.try_into().unwrap();
    let tag = tag.try_into().unwrap();
    Aes256Gcm::new(key.into()).decrypt_inout_detached(nonce, aad, (&mut plain[..]).into(), tag).ok()?;
    Some(plain)
}

fn xaes_open(key: &[u8; 32], nonce: &[u8], aad: &[u8], sealed: &[u8], tag: &[u8]) -> Option<Vec<u8>> {
    let l = u128::from_be_bytes(aes(key, [0; 16]));
    let k1 = if l >> 127 == 0 { l << 1 } else { (l << 1) ^ 0x87 };
    let half = |number: u8| {
        let message = [&[0, number, 0x58, 0], &nonce[..12]].concat();
        aes(key, (u128::from_be_bytes(message.try_into().unwrap()) ^ k1).to_be_bytes())
    };
    gcm_open(&[half(1), half(2)].concat().try_into().unwrap(), &nonce[12..], aad, sealed, tag)
}

fn unwrap(key: &[u8], uuid: &[u8], key_slot: &[u8]) -> Option<Vec<u8>> {
    let wrapping = mac(key, &[b"forebay wrap", &key_slot[..32]]);
    gcm_open(&wrapping, &[0; 12], uuid, &key_slot[32..64], &key_slot[64..80])
}

/// The volume key, and then the retired ones.
pub fn volume_keys(header: &[u8], key: &[u8]) -> Option<Vec<Vec<u8>>> {
    assert_eq!(header[..20], *b"forebay-gcm\0\0\0\0\0\x02\0\0\0");
    assert_eq!(header[4064..], *digest::digest(&digest::SHA256, &header[..4064]).as_ref());
    let uuid = &header[32..48];
    let current = unwrap(key, uuid, &header[320..])?;
    assert_eq!(header[4032..4064], mac(&mac(&current, &[b"forebay mac", uuid]), &[&header[..4032]]));
    let retired = header[512..1152].chunks(80).filter_map(|key_slot| unwrap(&current, uuid, key_slot));
    Some([current.clone()].into_iter().chain(retired).collect())
}

/// Gives a volume that has not been rotated the header of format 1, with this name as its writer.
pub fn make_format_1(disk: &Disk, key: &[u8], writer: &str) {
    let mut header = disk.peek(0);
    let mac_key = mac(&volume_keys(&header, key).unwrap()[0], &[b"forebay mac", &header[32..48]]);
    header[16] = 1;
    header[20] = writer.len() as u8;
    header[64..320].fill(0);
    header[64..][..writer.len()].copy_from_slice(writer.as_bytes());
    header[480..4032].fill(0);
    let signature = mac(&mac_key, &[&header[..4032]]);
    header[4032..4064].copy_from_slice(&signature);
    let sum = digest::digest(&digest::SHA256, &header[..4064]);
    header[4064..].copy_from_slice(sum.as_ref());
    put_back(disk, 0, &header);
}

fn decrypt(disk: &Disk, key: &[u8], block: u64) -> Option<Vec<u8>> {
    let header = disk.peek(0);
    let uuid = &header[32..48];
    let keys = volume_keys(&header, key)?;

    let index = block / 2048 / 32256;
    let bit = (block / 2048 % 32256) as usize;
    let map = disk.peek((1 + index) * 4096);
    assert_eq!(map[..24], [&b"forebay-map\0\0\0\0\0"[..], &index.to_le_bytes()].concat());
    assert!(keys.iter().any(|key| map[4064..] == mac(&mac(key, &[b"forebay mac", uuid]), &[&map[..4064]])));
    if map[32 + bit / 8] >> (bit % 8) & 1 == 0 {
        return Some(vec![0; 4096]);
    }
    decrypt_under(disk, &keys, block)
}

/// For a block of a region that is set up. It needs neither the header nor the map.
pub fn decrypt_under(disk: &Disk, volume_keys: &[Vec<u8>], block: u64) -> Option<Vec<u8>> {
    let derived =
        |label: &'static [u8]| volume_keys.iter().map(move |key| mac(key, &[label, UUID.as_bytes()]));
    let slots = slots(disk, block);
    let stored = disk.peek(data_offset(block));
    let aad = [&UUID.as_bytes()[..], &block.to_le_bytes()].concat();
    let open = |slot: &[u8; 32]| {
        let nonce = [&slot[..12], &[0; 8], &slot[12..16]].concat();
        derived(b"forebay data").find_map(|key| xaes_open(&key, &nonce, &aad, &stored, &slot[16..]))
    };
    let mut markers =
        derived(b"forebay marker").map(|key| [[0; 16], aes(&key, u128::from(block).to_le_bytes())].concat());
    let zeros = markers.any(|marker| slots.iter().any(|slot| slot[..] == marker)).then(|| vec![0; 4096]);
    slots.iter().filter(|slot| has_data(slot)).find_map(open).or(zeros)
}

/// Both vectors of c2sp.org/XAES-256-GCM.
#[test]
fn our_xaes_is_the_published_one() {
    let vectors = [
        (1, "", "ce546ef63c9cc60765923609b33a9a1974e96e52daf2fcf7075e2271"),
        (3, "c2sp.org/XAES-256-GCM", "986ec1832593df5443a179437fd083bf3fdb41abd740a21f71eb769d"),
    ];
    for (key, aad, sealed) in vectors {
        let sealed = hex::decode(sealed).unwrap();
        let plain =
            xaes_open(&[key; 32], b"ABCDEFGHIJKLMNOPQRSTUVWX", aad.as_bytes(), &sealed[..12], &sealed[12..]);
        assert_eq!(plain.unwrap(), b"XAES-256-GCM");
    }
}

#[test]
fn a_decryptor_written_from_the_docs_reads_a_volume() {
    let far = (300 << 30) / 4096;
    let (disk, volume) = Service::new().create(1 << 40);
    volume.write(2040, 16, 1).and(volume.write(far, 1, 2)).and(volume.trim(2041, 1)).unwrap();
    volume.rotate(2).unwrap();
    volume.write(2042, 1, 3).unwrap();
    assert_eq!(disk.peek(0)[32..56], [&UUID.as_bytes()[..], &(1u64 << 40).to_le_bytes()].concat());
    assert_eq!((disk.peek(0)[20], disk.peek(0)[64]), (1, b'a'));
    assert_eq!(disk.peek(0)[480..504], [&named("a").service_id.as_bytes()[..], &1u64.to_le_bytes()].concat());
    assert_eq!(disk.peek(0), disk.peek(SECOND_COPY));
    let key = key_bytes(2);
    for (block, version) in [(0, 0), (2040, 1), (2041, 0), (2042, 3), (2055, 1), (9000, 0), (far, 2)] {
        assert_eq!(
            versions(block, &decrypt(&disk, &key, block).unwrap()),
            Some(vec![version]),
            "block {block}"
        );
    }
    assert_eq!(decrypt(&disk, &[7; 64], 2040), None);
    volume.close().unwrap();
}
