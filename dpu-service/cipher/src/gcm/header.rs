//! The header's bytes: what the volume is, who writes to it, and its wrapped keys. It is stored twice.

use std::mem::offset_of;

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use aws_lc_rs::digest::{SHA256, digest};
use forebay_block::{Channel, IoBuf, IoError};
use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::keyring::{Keyring, VolumeKeys};
use super::layout::{BLOCK_BYTES, COPIES, FIRST_REGION};
use super::mirror::Mirror;
use super::{Gcm, GcmInfo, Writer};
use crate::CipherError;
use crate::aws_lc::{self, Secret};

const MAGIC: [u8; 16] = *b"forebay-gcm\0\0\0\0\0";
const VERSION: u32 = 2;

/// A volume key under another key. Unused, it is all zeros.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct KeySlot {
    salt: [u8; 32],
    wrapped: [u8; 32],
    tag: [u8; 16],
}

impl KeySlot {
    pub fn wrap(key: &[u8], uuid: &[u8; 16], volume_key: &[u8; 32]) -> Self {
        let salt = aws_lc::random();
        let mut wrapped = *volume_key;
        let tag =
            Self::cipher(key, &salt).encrypt_inout_detached(&[0; 12].into(), uuid, (&mut wrapped[..]).into());
        Self { salt, wrapped, tag: tag.expect("GCM seals 32 bytes").into() }
    }

    pub fn unwrap(&self, key: &[u8], uuid: &[u8; 16]) -> Option<Secret> {
        let mut volume_key = Secret::new(self.wrapped);
        Self::cipher(key, &self.salt)
            .decrypt_inout_detached(&[0; 12].into(), uuid, (&mut volume_key[..]).into(), &self.tag.into())
            .ok()?;
        Some(volume_key)
    }

    pub fn is_used(&self) -> bool {
        *self != Self::new_zeroed()
    }

    /// Each salt gives a key that is used once, so the nonce can be zero.
    fn cipher(key: &[u8], salt: &[u8; 32]) -> Aes256Gcm {
        Aes256Gcm::new((&*aws_lc::hmac_sha256(key, &[&b"forebay wrap"[..], salt].concat())).into())
    }
}

/// Format 1 has zeros from `writer_id` on, and forgets its writer's name when that closes.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    magic: [u8; 16],
    version: U32,
    writer_len: U32,
    /// Rises with every update; the higher copy is the newer.
    generation: U64,
    pub uuid: [u8; 16],
    pub size_bytes: U64,
    /// Drawn at every open for writing, so that a writer can tell when it has been replaced.
    pub tenure: [u8; 8],
    /// The last writer's name.
    writer: [u8; Writer::MAX_NAME_BYTES],
    /// The volume key under operators' keys. The second is used only while a key is being rotated.
    pub key_slots: [KeySlot; 2],
    writer_id: [u8; 16],
    /// One until the last writer has closed the volume or finished erasing it, and else zero.
    is_held: U64,
    /// Nothing before this offset is under a retired key.
    pub reencrypted_bytes: U64,
    /// Earlier volume keys under the present one, newest first.
    pub retired: [KeySlot; Gcm::MAX_RETIRED_KEYS],
    reserved: [u8; 2880],
    mac: [u8; 32],
    /// Needs no key, and so tells damage from a wrong key.
    checksum: [u8; 32],
}
const _: () = assert!(size_of::<Header>() == BLOCK_BYTES && offset_of!(Header, retired) == 512);

/// What one of the header's two places holds.
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum Found {
    Header(Header),
    Damaged,
    Nothing,
}

/// A copy whose checksum is right.
pub struct Intact {
    pub header: Header,
    /// How to replace it without being left with none.
    pub mirror: Mirror,
}

impl Header {
    pub fn new(uuid: Uuid, size_bytes: u64) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            uuid: uuid.into_bytes(),
            size_bytes: size_bytes.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn info(&self) -> GcmInfo {
        let name = self.writer.get(..self.writer_len.get() as usize).unwrap_or(&self.writer);
        let is_format_1 = self.version == 1;
        let last_writer = (!name.is_empty()).then(|| match String::from_utf8_lossy(name).into() {
            name if is_format_1 => Writer::of_format_1(name),
            name => Writer { service_id: Uuid::from_bytes(self.writer_id), name },
        });
        GcmInfo {
            uuid: Uuid::from_bytes(self.uuid),
            size_bytes: self.size_bytes.get(),
            writer: last_writer.clone().filter(|_| is_format_1 || self.is_held != 0),
            last_writer,
        }
    }

    /// This is all that it takes to migrate from format 1.
    pub fn hold(&mut self, writer: &Writer, tenure: [u8; 8]) {
        self.version.set(VERSION);
        self.writer.zero();
        self.writer[..writer.name.len()].copy_from_slice(writer.name.as_bytes());
        self.writer_len.set(writer.name.len() as u32);
        self.writer_id = writer.service_id.into_bytes();
        self.is_held.set(1);
        self.tenure = tenure;
    }

    pub fn release(&mut self) {
        self.is_held.set(0);
    }

    pub fn is_erased(&self) -> bool {
        !self.key_slots.iter().any(KeySlot::is_used)
    }

    pub fn is_reencrypting(&self) -> bool {
        self.retired[0].is_used()
    }

    pub fn is_signed_by(&self, keys: &VolumeKeys) -> bool {
        aws_lc::equal(&keys.mac(self.signed()), &self.mac)
    }

    /// The keys, if the header is authentic under `volume_key`.
    pub fn keyring(&self, volume_key: &[u8; 32]) -> Option<Keyring> {
        let uuid = Uuid::from_bytes(self.uuid);
        let current = VolumeKeys::new(volume_key, uuid);
        let unwrap = |slot: &KeySlot| Some(VolumeKeys::new(&*slot.unwrap(volume_key, &self.uuid)?, uuid));
        let retired: Vec<_> =
            self.retired.iter().filter(|slot| slot.is_used()).map(unwrap).collect::<Option<_>>()?;
        self.is_signed_by(&current).then(|| Keyring::new(current, &retired))
    }

    fn signed(&self) -> &[u8] {
        &self.as_bytes()[..offset_of!(Self, mac)]
    }

    fn sum(&self) -> [u8; 32] {
        let sum = digest(&SHA256, &self.as_bytes()[..offset_of!(Self, checksum)]);
        sum.as_ref().try_into().expect("32 bytes")
    }

    /// The next generation, ready to be stored. An erased volume has no keys to sign it with.
    pub fn next_generation(&mut self, keys: Option<&VolumeKeys>) -> IoBuf {
        self.generation.set(self.generation.get().saturating_add(1));
        self.mac = keys.map_or([0; 32], |keys| keys.mac(self.signed()));
        self.checksum = self.sum();
        IoBuf::copy_of(self.as_bytes())
    }

    /// Reads both places. One that cannot be read counts as damaged, if the other has a header.
    pub async fn read_copies(disk: &dyn Channel) -> Result<Vec<Found>, IoError> {
        let mut copies = Vec::with_capacity(2);
        let mut readable = Ok(());
        for offset in COPIES {
            let mut block = IoBuf::new(BLOCK_BYTES);
            let read = disk.read(offset, &mut block).await;
            readable = readable.and(read);
            copies.push(match (read, Self::ref_from_bytes(&block).expect("one block")) {
                (Ok(()), header) if header.magic != MAGIC => Found::Nothing,
                (Ok(()), header) if header.checksum == header.sum() => Found::Header(header.clone()),
                _ => Found::Damaged,
            });
        }
        if !copies.iter().any(|copy| matches!(copy, Found::Header(_))) {
            readable?;
        }
        Ok(copies)
    }

    /// The intact copies on a back end of this size, newest first. There is at least one.
    pub async fn load(disk: &dyn Channel, backend_bytes: u64) -> Result<Vec<Intact>, CipherError> {
        let mut if_none = CipherError::NotFormatted;
        if backend_bytes < FIRST_REGION {
            return Err(if_none);
        }
        let mut intact = Vec::new();
        for (copy, found) in Self::read_copies(disk).await?.into_iter().enumerate() {
            match found {
                Found::Header(header) if (1..=VERSION).contains(&header.version.get()) => {
                    intact.push(Intact { header, mirror: Mirror::relying_on(copy) })
                }
                Found::Header(header) => return Err(CipherError::UnknownVersion(header.version.get())),
                Found::Damaged => if_none = CipherError::DamagedHeader,
                Found::Nothing => {}
            }
        }
        intact.sort_by_key(|copy| std::cmp::Reverse(copy.header.generation.get()));
        if intact.is_empty() { Err(if_none) } else { Ok(intact) }
    }
}
