//! A volume's keys: the one that seals, and those that a re-encryption has yet to replace. All reactors
//! share them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_locked::Locked;
use parking_lot::Mutex;
use uuid::Uuid;
use zeroize::Zeroizing;

use super::slot::{Salt, TagSlot};
use crate::aws_lc::{self, Aes, Secret};

/// How many rotations may start before a re-encryption has finished.
// limit: rotate.retired-keys
pub const MAX_RETIRED_KEYS: usize = 8;

/// A volume key, and the keys that derive from it.
pub struct VolumeKeys {
    uuid: Uuid,
    volume: Locked<[u8; 32]>,
    data: Aes,
    /// CMAC's first subkey under `data`.
    k1: Locked<u128>,
    marker: Aes,
    mac: Locked<[u8; 32]>,
}

impl VolumeKeys {
    pub fn new(volume: &[u8; 32], uuid: Uuid) -> Arc<Self> {
        let derive = |label: &[u8]| aws_lc::hmac_sha256(volume, &[label, uuid.as_bytes()].concat());
        let data = Aes::new(&derive(b"forebay data"));
        let l = Zeroizing::new(u128::from_be_bytes(data.encrypt([0; 16])));
        Arc::new(Self {
            uuid,
            volume: Locked::copy_of(volume),
            data,
            k1: Locked::copy_of(&((*l << 1) ^ ((*l >> 127) * 0x87))),
            marker: Aes::new(&derive(b"forebay marker")),
            mac: Locked::copy_of(&*derive(b"forebay mac")),
        })
    }

    pub fn generate(uuid: Uuid) -> Arc<Self> {
        Self::new(&Secret::new(aws_lc::random()), uuid)
    }

    pub fn volume_key(&self) -> &[u8; 32] {
        &self.volume
    }

    /// Authenticates a header or a page of the map.
    pub fn mac(&self, bytes: &[u8]) -> [u8; 32] {
        *aws_lc::hmac_sha256(&*self.mac, bytes)
    }

    pub fn marker(&self, block: u64) -> TagSlot {
        TagSlot::marker(self.marker.encrypt(u128::from(block).to_le_bytes()))
    }

    /// The key derivation of XAES-256-GCM (c2sp.org/XAES-256-GCM); the salt is its nonce's first half.
    pub fn subkey(&self, salt: &Salt) -> Secret {
        let mut key = Secret::default();
        for (half, number) in key.chunks_exact_mut(16).zip(1..) {
            let mut message = [0, number, b'X', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            message[4..].copy_from_slice(salt);
            half.copy_from_slice(&self.data.encrypt((u128::from_be_bytes(message) ^ *self.k1).to_be_bytes()));
        }
        key
    }

    pub fn associated_data(&self, block: u64) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(self.uuid.as_bytes());
        bytes[16..].copy_from_slice(&block.to_le_bytes());
        bytes
    }
}

/// The current key, and then the retired ones, newest first. Nothing stored says which of them it is under.
#[derive(Clone)]
pub struct Keyring(Arc<[Arc<VolumeKeys>]>);

impl Keyring {
    pub fn new(current: Arc<VolumeKeys>, retired: &[Arc<VolumeKeys>]) -> Self {
        Self([current].into_iter().chain(retired.iter().cloned()).collect())
    }

    pub fn current(&self) -> &Arc<VolumeKeys> {
        &self.0[0]
    }

    pub fn retired(&self) -> &[Arc<VolumeKeys>] {
        &self.0[1..]
    }

    pub fn all(&self) -> &[Arc<VolumeKeys>] {
        &self.0
    }

    pub fn without_retired(&self) -> Self {
        Self::new(self.current().clone(), &[])
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_marker(&self, block: u64, slot: &TagSlot) -> bool {
        slot.has_no_data() && self.0.iter().any(|keys| slot.matches(&keys.marker(block)))
    }
}

/// The keyring that I/O uses. Each reactor keeps a copy, and looks only at the version.
pub struct SharedKeyring {
    ring: Mutex<Keyring>,
    /// Relaxed: whoever sees a new number takes the lock next.
    version: AtomicU64,
}

impl SharedKeyring {
    pub fn new(ring: Keyring) -> Arc<Self> {
        Arc::new(Self { ring: Mutex::new(ring), version: AtomicU64::new(0) })
    }

    pub fn get(&self) -> Keyring {
        self.ring.lock().clone()
    }

    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    pub fn set(&self, new: &Keyring) {
        let mut ring = self.ring.lock();
        if !ring.is_same(new) {
            *ring = new.clone();
            self.version.fetch_add(1, Ordering::Relaxed);
        }
    }
}
