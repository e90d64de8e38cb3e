//! The volume that a host means by each NSID. Shared by all reactors.
//!
//! A host sends its queued commands as soon as it has reconnected, before it looks at its namespaces again.
//! So what it knows outlives its controllers and the service, and changes only when it identifies a
//! namespace.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use forebay_volume::{Archive, Tenant, Volume};
use parking_lot::Mutex;
use tokio::sync::{MappedMutexGuard, MutexGuard, OnceCell};
use uuid::Uuid;

use crate::security::Parties;

type Uuids = BTreeMap<u32, Uuid>;

/// What one host of one subsystem knows.
pub(crate) struct HostNsidMap {
    archive: Option<Arc<dyn Archive>>,
    name: String,
    tenant: Arc<Tenant>,
    /// Loaded at first use.
    uuids: tokio::sync::Mutex<Option<Uuids>>,
}

impl HostNsidMap {
    pub fn new(archive: Option<Arc<dyn Archive>>, tenant: &Arc<Tenant>, parties: Parties<'_>) -> Arc<Self> {
        let Parties { host, subsystem } = parties;
        let id = Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{subsystem}\n{host}").as_bytes());
        let name = format!("host-{id}.json");
        Arc::new(Self { archive, name, tenant: tenant.clone(), uuids: tokio::sync::Mutex::default() })
    }

    async fn lock(&self) -> MappedMutexGuard<'_, Uuids> {
        let mut uuids = self.uuids.lock().await;
        if uuids.is_none() {
            *uuids = Some(self.load().await.unwrap_or_else(|error| {
                tracing::error!(record = self.name, "a host must identify its namespaces anew: {error}");
                self.tenant.exports().keys().map(|nsid| (*nsid, Uuid::nil())).collect()
            }));
        }
        MutexGuard::map(uuids, Option::get_or_insert_default)
    }

    async fn load(&self) -> io::Result<Uuids> {
        let Some(archive) = &self.archive else { return Ok(Uuids::new()) };
        match archive.load(&self.name).await? {
            Some(bytes) => Ok(serde_json::from_slice(&bytes)?),
            None => Ok(Uuids::new()),
        }
    }

    async fn save(&self, uuids: &Uuids) {
        let Some(archive) = &self.archive else { return };
        let bytes = serde_json::to_vec(uuids).expect("numbers and UUIDs");
        if let Err(error) = archive.save(&self.name, bytes).await {
            tracing::error!(record = self.name, "cannot save which volumes a host knows: {error}");
        }
    }

    /// What `nsid` means to the host, which is `volume` if it meant nothing or the host `identifies` it.
    async fn bind(&self, nsid: u32, volume: &Volume, identifies: bool) -> Uuid {
        let mut uuids = self.lock().await;
        match uuids.get(&nsid) {
            Some(known) if *known == volume.uuid() || !identifies => return *known,
            // The next start gives such a volume another UUID, so what is saved serves as well.
            Some(_) if volume.geometry().is_some() && !volume.has_record() => {
                uuids.insert(nsid, volume.uuid());
                return volume.uuid();
            }
            _ => uuids.insert(nsid, volume.uuid()),
        };
        // One save serves a whole scan.
        for (other, export) in self.tenant.exports().iter().filter(|(_, it)| it.volume.geometry().is_some()) {
            uuids.entry(*other).or_insert(export.volume.uuid());
        }
        self.save(&uuids).await;
        volume.uuid()
    }
}

/// What one controller knows: what its host did when it was first used, and what it has identified since.
pub(crate) struct NsidMap {
    host: Arc<HostNsidMap>,
    uuids: OnceCell<Mutex<Uuids>>,
}

impl NsidMap {
    pub fn new(host: Arc<HostNsidMap>) -> Self {
        Self { host, uuids: OnceCell::new() }
    }

    /// From now on, what the host's other controllers identify does not count here.
    pub async fn start(&self) -> &Mutex<Uuids> {
        self.uuids.get_or_init(async || Mutex::new(self.host.lock().await.clone())).await
    }

    /// Whether the host means `volume` by `nsid`. It does if it has never known that NSID.
    pub async fn means(&self, nsid: u32, volume: &Volume) -> bool {
        let uuids = self.start().await;
        if !uuids.lock().contains_key(&nsid) {
            let known = self.host.bind(nsid, volume, false).await;
            uuids.lock().entry(nsid).or_insert(known);
        }
        uuids.lock().get(&nsid) == Some(&volume.uuid())
    }

    /// Records that the host is told the identifiers of `volume`.
    pub async fn identify(&self, nsid: u32, volume: &Volume) {
        let uuids = self.start().await;
        self.host.bind(nsid, volume, true).await;
        uuids.lock().insert(nsid, volume.uuid());
    }
}
