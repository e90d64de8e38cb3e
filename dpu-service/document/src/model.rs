//! What a document says.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use uuid::Uuid;

use crate::{Access, Backend, Endpoint, FabricKeys, Host, Pool, Secret, Terms};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Document {
    pub listeners: Vec<Endpoint>,
    pub target: Target,
    pub access: Access,
    pub pools: BTreeMap<String, Pool>,
    pub tenants: BTreeMap<String, Tenant>,
    pub volumes: BTreeMap<String, Volume>,
}

/// How this service stands among others that are paths to the same volumes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub ana_state: AnaState,
    pub controller_ids: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AnaState {
    #[default]
    Optimized,
    NonOptimized,
    Inaccessible,
}

impl AnaState {
    pub(crate) const ALL: [Self; 3] = [Self::Optimized, Self::NonOptimized, Self::Inaccessible];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Optimized => "optimized",
            Self::NonOptimized => "non-optimized",
            Self::Inaccessible => "inaccessible",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    /// Of its subsystem.
    pub nqn: String,
    pub hosts: Vec<Host>,
    /// Who may attach locally, besides the service's own user.
    pub uids: Vec<u32>,
    /// Whoever can open this socket may attach, and do nothing else.
    pub socket: Option<PathBuf>,
    /// Who may attach by certificate.
    pub clients: Vec<String>,
    /// Whether attachments whose path is staged are refused.
    pub requires_direct: bool,
    /// Whether hosts are refused without TLS, and so on NVMe/RDMA.
    pub requires_tls: bool,
    /// Whether each host must have a `dhchap_key`. One that has always has to prove it.
    pub requires_dhchap: bool,
    pub limit: Limit,
    /// How much unused quota may be saved up.
    pub burst: Duration,
    pub terms: Terms,
}

impl Tenant {
    pub(crate) const DEFAULT_BURST: Duration = Duration::from_millis(100);

    pub(crate) fn default_nqn(name: &str) -> String {
        format!("nqn.2026-12.io.forebay:{name}")
    }
}

/// Operations or bytes a second; `None` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit {
    pub iops: Option<NonZeroU64>,
    pub read_iops: Option<NonZeroU64>,
    pub write_iops: Option<NonZeroU64>,
    pub bandwidth: Option<NonZeroU64>,
    pub read_bandwidth: Option<NonZeroU64>,
    pub write_bandwidth: Option<NonZeroU64>,
    pub metadata_ops: Option<NonZeroU64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub tenant: String,
    /// Other tenants that may read it, under the same NSID.
    pub readers: Vec<String>,
    pub nsid: Option<u32>,
    pub uuid: Option<Uuid>,
    pub backend: Backend,
    /// Where the volume starts on its back end.
    pub offset_bytes: u64,
    /// What tenants see; a cipher's metadata comes on top. `None` takes the rest of the back end.
    pub size_bytes: Option<u64>,
    pub cipher: Cipher,
    /// Of an XTS volume's key, which nothing on its back end can tell to be wrong.
    pub key_fingerprint: Option<String>,
    pub read_only: bool,
    /// Whether benchmarks may overwrite it.
    pub scratch: bool,
    /// Whether other services that say so too may write to the same file, as further paths to it.
    pub shared: bool,
    /// A read-only file is kept in memory.
    pub resident: bool,
    pub fabric: Fabric,
    pub pool: Option<String>,
}

impl Volume {
    /// The owner, then the readers.
    pub fn tenants(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.tenant).chain(&self.readers)
    }

    /// Whether two versions of a volume spell the same bytes. Paths may come and go while one stays.
    pub fn has_same_storage(&self, other: &Self) -> bool {
        let has_same_backend = match (&self.backend, &other.backend) {
            (Backend::Remote(ours), Backend::Remote(theirs)) => ours.iter().any(|path| theirs.contains(path)),
            (ours, theirs) => ours == theirs,
        };
        has_same_backend && self.offset_bytes == other.offset_bytes
    }

    /// Whether `next` differs in more than who may use it, and its pool.
    pub fn must_reopen_for(&self, next: &Self) -> bool {
        let Self { tenant, readers, scratch, pool, .. } = self.clone();
        *self != Self { tenant, readers, scratch, pool, ..next.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cipher {
    None,
    /// Without `cache_bytes`, the metadata cache has its default size.
    Gcm {
        key: Secret,
        cache_bytes: Option<u64>,
    },
    Xts {
        key: Secret,
        sector_size: u32,
    },
}

impl Cipher {
    /// Whether it keeps a header and tags on the back end, and so needs formatting and has one writer.
    pub fn has_header(&self) -> bool {
        matches!(self, Self::Gcm { .. })
    }

    pub fn sector_size(&self) -> Option<u32> {
        match self {
            Self::Xts { sector_size, .. } => Some(*sector_size),
            _ => None,
        }
    }

    pub fn cache_bytes(&self) -> Option<u64> {
        match self {
            Self::Gcm { cache_bytes, .. } => *cache_bytes,
            _ => None,
        }
    }

    pub fn key(&self) -> Option<&Secret> {
        match self {
            Self::None => None,
            Self::Gcm { key, .. } | Self::Xts { key, .. } => Some(key),
        }
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Gcm { .. } => "aes-256-gcm",
            Self::Xts { .. } => "aes-256-xts",
        })
    }
}

/// How the initiator reaches a remote back end. `None` leaves the initiator's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fabric {
    pub keep_alive: Option<Duration>,
    pub io_timeout: Option<Duration>,
    pub reconnect_delay: Option<Duration>,
    pub fast_io_fail: Option<Duration>,
    pub controller_loss: Option<Duration>,
    pub header_digest: Option<bool>,
    pub data_digest: Option<bool>,
    /// Whether the addresses are those of discovery controllers, which list the paths.
    pub discover: Option<bool>,
    /// The IP traffic class.
    pub tos: Option<u8>,
    /// The network interface that connections leave by.
    pub host_iface: Option<String>,
    pub keys: FabricKeys,
}
