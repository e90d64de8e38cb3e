//! The service's configuration, which outlives its crashes as the saved document does.

use std::net::SocketAddr;
use std::time::Duration;

use forebay_cipher::Gcm;
use forebay_fabrics::Contents;
use forebay_qos::{Caps, Limits, Rates};
use forebay_volume::Terms;

use crate::stamps::BLOCK;

/// Tenants 0 and 1 keep to the protocols. Each owns two volumes, and may be let read the other's.
pub const HONEST: usize = 2;
pub const HONEST_VOLUMES: usize = 2 * HONEST;
/// The last tenant, with the last volume.
pub const ROGUE: usize = HONEST;
pub const ROGUE_VOLUME: usize = HONEST_VOLUMES;

/// More than one of GCM's metadata pages covers.
pub const FIRST_BLOCKS: u64 = 80;
pub const MOST_BLOCKS: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cipher {
    Gcm,
    Xts,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackEnd {
    Remote,
    Disk,
    /// It outlives the service here, which spares the model a case.
    Ram,
}

#[derive(Clone, Copy, Debug)]
pub struct VolumePlan {
    pub owner: usize,
    pub cipher: Cipher,
    pub back_end: BackEnd,
    pub blocks: u64,
    /// Whether the other honest tenant may read it.
    pub is_shared: bool,
    /// How many keys it has had before its present one.
    pub rotations: usize,
}

impl VolumePlan {
    /// How much of its back end it takes.
    pub fn stored_bytes(&self) -> u64 {
        let size_bytes = self.blocks * BLOCK;
        if self.cipher == Cipher::Gcm { Gcm::backend_bytes(size_bytes).unwrap() } else { size_bytes }
    }

    pub fn contents(&self) -> Contents {
        match self.cipher {
            Cipher::Gcm => Contents::Gcm,
            Cipher::Xts => Contents::Xts,
            Cipher::None => Contents::Plain,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TenantPlan {
    pub limits: Limits,
    pub terms: Terms,
    pub lists_host: bool,
}

pub struct Plan {
    pub volumes: Vec<VolumePlan>,
    pub tenants: [TenantPlan; HONEST + 1],
    pub capacity: Rates,
    /// The service listens on the first address, or on both.
    pub listeners: usize,
}

/// Each cipher on each back end.
pub fn stacks() -> impl Iterator<Item = (Cipher, BackEnd)> + Clone {
    let on = |back_end| [Cipher::Gcm, Cipher::Xts, Cipher::None].map(|cipher| (cipher, back_end));
    [BackEnd::Remote, BackEnd::Disk, BackEnd::Remote, BackEnd::Ram].into_iter().flat_map(on)
}

impl Plan {
    /// Seeds in a row take the stacks in turn.
    pub fn new(seed: u64) -> Self {
        let stacks = stacks().cycle().skip((seed % stacks().count() as u64) as usize).step_by(5);
        let volume = |(index, (cipher, back_end))| VolumePlan {
            owner: index / 2,
            cipher,
            back_end,
            blocks: FIRST_BLOCKS,
            is_shared: index % 2 == 1,
            rotations: 0,
        };
        // The least memory, so that a tenant can use all of its own.
        let terms =
            Terms { caps: Caps { pooled_bytes: Some(2 << 20), ..Caps::default() }, ..Terms::default() };
        Self {
            volumes: (0..=ROGUE_VOLUME).zip(stacks).map(volume).collect(),
            tenants: [TenantPlan { limits: Limits::default(), terms, lists_host: true }; HONEST + 1],
            capacity: Rates::default(),
            listeners: 2,
        }
    }
}

pub fn nsid(volume: usize) -> u32 {
    volume as u32 + 1
}

pub fn subsystem_nqn(tenant: usize) -> String {
    format!("nqn.2026-12.io.forebay:tenant-{tenant}")
}

pub fn host_nqn(tenant: usize) -> String {
    format!("nqn.2020-01.com.example:host-{tenant}")
}

/// Addresses on the simulated network, for hosts and for the service's two paths to the storage node.
pub const SERVICE: [SocketAddr; 2] = [address(1), address(2)];
pub const NODE: [SocketAddr; 2] = [address(11), address(12)];

/// The node's address for a second service.
pub const RIVALS_PATH: SocketAddr = address(13);

const fn address(last: u8) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, last)), 4420)
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
