//! The header: what the volume is, who writes to it, and its wrapped key. It is stored twice.

use std::mem::offset_of;
use std::sync::Arc;

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use aws_lc_rs::digest::{SHA256, digest};
use forebay_block::{Channel, IoBuf, IoError};
use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::layout::{BLOCK_BYTES, COPIES};
use super::seal::VolumeKeys;
use super::{GcmInfo, GcmOptions};
use crate::aws_lc::{self, Secret};
use crate::{CipherError, Key};

const MAGIC: [u8; 16] = *b"forebay-gcm\0\0\0\0\0";
const VERSION: u32 = 1;

/// The volume key under one operator's key. Unused, it is all zeros.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct KeySlot {
    salt: [u8; 32],
    wrapped: [u8; 32],
    tag: [u8; 16],
}

impl KeySlot {
    pub fn wrap(key: &Key, uuid: &[u8; 16], volume_key: &Secret) -> Self {
        let (salt, mut wrapped) = (aws_lc::random(), **volume_key);
        let tag =
            Self::cipher(key, &salt).encrypt_inout_detached(&[0; 12].into(), uuid, (&mut wrapped[..]).into());
        Self { salt, wrapped, tag: tag.expect("GCM seals 32 bytes").into() }
    }

    pub fn unwrap(&self, key: &Key, uuid: &[u8; 16]) -> Option<Secret> {
        let mut volume_key = Secret::new(self.wrapped);
        Self::cipher(key, &self.salt)
            .decrypt_inout_detached(&[0; 12].into(), uuid, (&mut volume_key[..]).into(), &self.tag.into())
            .ok()?;
        Some(volume_key)
    }

    /// Each salt gives a key that is used once, so the nonce can be zero.
    fn cipher(key: &Key, salt: &[u8; 32]) -> Aes256Gcm {
        Aes256Gcm::new((&*aws_lc::hmac_sha256(key.bytes(), &[&b"forebay wrap"[..], salt].concat())).into())
    }
}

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
    writer: [u8; GcmOptions::MAX_WRITER_BYTES],
    /// The second is used only while a key is being rotated.
    pub key_slots: [KeySlot; 2],
    reserved: [u8; 3552],
    mac: [u8; 32],
    /// Needs no key, and so tells damage from a wrong key.
    checksum: [u8; 32],
}
const _: () = assert!(size_of::<Header>() == BLOCK_BYTES);

/// What one of the header's two places holds.
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum Found {
    Header(Header),
    Damaged,
    Nothing,
}

impl Header {
    pub fn new(uuid: Uuid, size_bytes: u64) -> Self {
        let (uuid, size_bytes) = (uuid.into_bytes(), size_bytes.into());
        Self { magic: MAGIC, version: VERSION.into(), uuid, size_bytes, ..Self::new_zeroed() }
    }

    pub fn info(&self) -> GcmInfo {
        let writer = self.writer.get(..self.writer_len.get() as usize).unwrap_or(&self.writer);
        GcmInfo {
            uuid: Uuid::from_bytes(self.uuid),
            size_bytes: self.size_bytes.get(),
            writer: (!writer.is_empty()).then(|| String::from_utf8_lossy(writer).into()),
        }
    }

    /// An empty name means that nobody writes.
    pub fn set_writer(&mut self, name: &str) {
        self.writer.zero();
        self.writer[..name.len()].copy_from_slice(name.as_bytes());
        self.writer_len.set(name.len() as u32);
    }

    pub fn keep_key(&mut self, index: usize) {
        self.key_slots = [self.key_slots[index], KeySlot::new_zeroed()];
    }

    pub fn is_erased(&self) -> bool {
        self.key_slots == [KeySlot::new_zeroed(); 2]
    }

    fn signed(&self) -> &[u8] {
        &self.as_bytes()[..offset_of!(Self, mac)]
    }

    fn sum(&self) -> [u8; 32] {
        let sum = digest(&SHA256, &self.as_bytes()[..offset_of!(Self, checksum)]);
        sum.as_ref().try_into().expect("32 bytes")
    }

    /// Writes the next generation to both places, one after the other.
    pub async fn store(&mut self, disk: &dyn Channel, keys: &VolumeKeys) -> Result<(), IoError> {
        self.generation.set(self.generation.get().saturating_add(1));
        self.mac = keys.mac(self.signed());
        self.checksum = self.sum();
        let mut block = IoBuf::copy_of(self.as_bytes());
        for offset in COPIES {
            disk.write(offset, &mut block, true).await?;
        }
        Ok(())
    }

    /// Reads both places. One that cannot be read counts as damaged, if the other has a header.
    pub async fn read_copies(disk: &dyn Channel) -> Result<Vec<Found>, IoError> {
        let (mut copies, mut readable) = (Vec::with_capacity(2), Ok(()));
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

    /// The intact copies, newest first. There is at least one.
    pub async fn load(disk: &dyn Channel) -> Result<Vec<Self>, CipherError> {
        let (mut intact, mut if_none) = (Vec::new(), CipherError::NotFormatted);
        for copy in Self::read_copies(disk).await? {
            match copy {
                Found::Header(header) if header.version == VERSION => intact.push(header),
                Found::Header(header) => return Err(CipherError::UnknownVersion(header.version.get())),
                Found::Damaged => if_none = CipherError::DamagedHeader,
                Found::Nothing => {}
            }
        }
        intact.sort_by_key(|header| std::cmp::Reverse(header.generation.get()));
        match intact.first() {
            None => Err(if_none),
            Some(newest) if newest.is_erased() => Err(CipherError::Erased),
            Some(_) => Ok(intact),
        }
    }

    /// The newest of `copies` that `key` opens and that is authentic, less any other key.
    pub fn unlock(copies: Vec<Self>, key: &Key) -> Result<(Self, Arc<VolumeKeys>), CipherError> {
        let mut refusal = CipherError::WrongKey;
        for mut header in copies {
            let unwrap = |index: usize| Some((index, header.key_slots[index].unwrap(key, &header.uuid)?));
            if let Some((index, volume_key)) = (0..2).find_map(unwrap) {
                let keys = VolumeKeys::new(volume_key, Uuid::from_bytes(header.uuid));
                if aws_lc::equal(&keys.mac(header.signed()), &header.mac) {
                    header.keep_key(index);
                    return Ok((header, keys));
                }
                refusal = CipherError::DamagedHeader;
            }
        }
        Err(refusal)
    }
}
