//! A header together with the keys that it holds, and the changes to those. Any reactor may use it.

use forebay_block::{Channel, IoError};
use uuid::Uuid;
use zerocopy::FromZeros;

use super::key_slot::KeySlot;
use super::stored::{Header, IntactCopy};
use crate::gcm::crypto::{Keyring, VolumeKeys};
use crate::gcm::mirror::Mirror;
use crate::{CipherError, Key};

pub struct UnlockedHeader {
    pub header: Header,
    pub keys: Keyring,
    pub mirror: Mirror,
}

impl UnlockedHeader {
    pub fn create(uuid: Uuid, size_bytes: u64, key: &Key) -> Self {
        let keys = Keyring::new(VolumeKeys::generate(uuid), &[]);
        let mut this = Self { header: Header::new(uuid, size_bytes), keys, mirror: Mirror::default() };
        this.header.key_slots[0] = this.wrap_under(key);
        this
    }

    /// The newest of `copies` that is authentic.
    pub fn new(copies: Vec<IntactCopy>, key: &Key) -> Result<Self, CipherError> {
        if copies[0].header.is_erased() {
            return Err(CipherError::Erased);
        }
        for IntactCopy { header, mirror } in copies {
            // An older copy is no way round this. It would undo a rotation, and lose what was written since.
            let unwrap = |slot: &KeySlot| slot.unwrap(key.bytes(), &header.uuid);
            let volume_key = header.key_slots.iter().find_map(unwrap).ok_or(CipherError::WrongKey)?;
            if let Some(keys) = header.keyring(&volume_key) {
                return Ok(Self { header, keys, mirror });
            }
        }
        Err(CipherError::DamagedHeader)
    }

    /// Writes the next generation to both places.
    pub async fn store(&mut self, disk: &dyn Channel) -> Result<(), IoError> {
        let mut block = self.header.next_generation(Some(self.keys.current()));
        self.mirror.store(disk, 0, &mut block).await
    }

    pub fn wrap_under(&self, key: &Key) -> KeySlot {
        KeySlot::wrap(key.bytes(), &self.header.uuid, self.keys.current().volume_key())
    }

    /// Finishes or undoes a rotation that was cut short, according to which of its two keys `key` is.
    pub fn keep_only(&mut self, key: &Key) {
        if self.header.key_slots[1].unwrap(key.bytes(), &self.header.uuid).is_some() {
            self.rotate(key);
        }
        self.header.key_slots[1].zero();
    }

    /// Retires the volume key for a fresh one, which only `key` opens.
    fn rotate(&mut self, key: &Key) {
        let fresh = VolumeKeys::generate(Uuid::from_bytes(self.header.uuid));
        self.keys = Keyring::new(fresh.clone(), self.keys.all());
        self.header.key_slots[0] = self.wrap_under(key);
        for (index, retired) in self.keys.retired().iter().enumerate() {
            self.header.retired[index] =
                KeySlot::wrap(fresh.volume_key(), &self.header.uuid, retired.volume_key());
        }
        self.header.reencrypted_bytes.set(0);
    }

    pub fn forget_retired(&mut self) {
        self.keys = self.keys.without_retired();
        self.header.retired.zero();
        self.header.reencrypted_bytes.set(0);
    }
}
