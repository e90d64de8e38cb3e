//! The header's bytes: what the volume is, who writes to it, and its wrapped keys. It is stored twice.

use std::mem::offset_of;

use aws_lc_rs::digest::{SHA256, digest};
use forebay_block::{Channel, IoBuf, IoError};
use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::key_slot::KeySlot;
use super::writer::Writer;
use crate::gcm::crypto::{Keyring, MAX_RETIRED_KEYS, VolumeKeys};
use crate::gcm::layout::{BLOCK_BYTES, COPIES, FIRST_REGION};
use crate::gcm::mirror::Mirror;
use crate::{CipherError, aws_lc};

const MAGIC: [u8; 16] = *b"forebay-gcm\0\0\0\0\0";
const VERSION: u32 = 2;

/// What a volume's header says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GcmInfo {
    pub uuid: Uuid,
    pub size_bytes: u64,
    /// The service that has it open for writing, or crashed while it had.
    pub writer: Option<Writer>,
    /// That service, or else the last one that had it.
    pub last_writer: Option<Writer>,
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
    /// The writer epoch. It is drawn at every open for writing, so that a writer can tell when it has been replaced.
    pub epoch: [u8; 8],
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
    pub retired: [KeySlot; MAX_RETIRED_KEYS],
    /// One from the open after a crash until its recovery has finished, and else zero.
    pub needs_recovery: U64,
    reserved: [u8; 2872],
    mac: [u8; 32],
    /// Needs no key, and so tells damage from a wrong key.
    checksum: [u8; 32],
}
const _: () = assert!(size_of::<Header>() == BLOCK_BYTES && offset_of!(Header, retired) == 512);

/// A copy whose checksum is right.
pub struct IntactCopy {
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
        let is_held = is_format_1 || self.is_held != 0;
        GcmInfo {
            uuid: Uuid::from_bytes(self.uuid),
            size_bytes: self.size_bytes.get(),
            writer: if is_held { last_writer.clone() } else { None },
            last_writer,
        }
    }

    /// This is all that it takes to migrate from format 1.
    pub fn hold(&mut self, writer: &Writer, epoch: [u8; 8]) {
        if self.info().writer.is_some() {
            self.needs_recovery.set(1);
        }
        self.version.set(VERSION);
        self.writer.zero();
        self.writer[..writer.name.len()].copy_from_slice(writer.name.as_bytes());
        self.writer_len.set(writer.name.len() as u32);
        self.writer_id = writer.service_id.into_bytes();
        self.is_held.set(1);
        self.epoch = epoch;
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

    /// Reads both places, each of which has a header or a reason why not. One that cannot be read counts as
    /// damaged, if the other has a header.
    pub async fn read_copies(disk: &dyn Channel) -> Result<Vec<Result<Self, CipherError>>, IoError> {
        let mut copies = Vec::with_capacity(2);
        let mut readable = Ok(());
        for offset in COPIES {
            let mut block = IoBuf::new(BLOCK_BYTES);
            let read = disk.read(offset, &mut block).await;
            readable = readable.and(read);
            copies.push(match (read, Self::ref_from_bytes(&block).expect("one block")) {
                (Ok(()), header) if header.magic != MAGIC => Err(CipherError::NotFormatted),
                (Ok(()), header) if header.checksum == header.sum() => Ok(header.clone()),
                _ => Err(CipherError::DamagedHeader),
            });
        }
        if copies.iter().all(Result::is_err) {
            readable?;
        }
        Ok(copies)
    }

    /// The intact copies on a back end of this size, newest first. There is at least one.
    pub async fn load(disk: &dyn Channel, backend_bytes: u64) -> Result<Vec<IntactCopy>, CipherError> {
        let mut if_none = CipherError::NotFormatted;
        if backend_bytes < FIRST_REGION {
            return Err(if_none);
        }
        let mut intact = Vec::new();
        for (copy, found) in Self::read_copies(disk).await?.into_iter().enumerate() {
            match found {
                Ok(header) if (1..=VERSION).contains(&header.version.get()) => {
                    intact.push(IntactCopy { header, mirror: Mirror::relying_on(copy) })
                }
                Ok(header) => return Err(CipherError::UnknownVersion(header.version.get())),
                Err(CipherError::NotFormatted) => {}
                Err(damage) => if_none = damage,
            }
        }
        intact.sort_by_key(|copy| std::cmp::Reverse(copy.header.generation.get()));
        if intact.is_empty() { Err(if_none) } else { Ok(intact) }
    }
}
