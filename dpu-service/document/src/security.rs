//! What protects NVMe-oF connections: the hosts' and back ends' secrets, and what a tenant requires.

use std::path::Path;

use crate::export::{Fields as Exported, inline, quoted};
use crate::table::{Fields, Table, Value};
use crate::{Backend, Document, Fault, MAX_LIST_LEN, Secret, Tenant, Transport, Volume, check_nqn};

const HOST: Fields = Fields { known: &["nqn", "tls_key", "dhchap_key", "dhchap_ctrl_key"] };

/// What one host and one subsystem share.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FabricKeys {
    pub tls_key: Option<Secret>,
    /// With which the host proves itself.
    pub dhchap_key: Option<Secret>,
    /// With which the controller does.
    pub dhchap_ctrl_key: Option<Secret>,
}

impl FabricKeys {
    pub(crate) fn read(table: &Table, folder: &Path, exec_dir: &Path) -> Result<Self, Fault> {
        let secret =
            |field| table.optional(field, |value| value.parse(|text| Secret::parse(text, folder, exec_dir)));
        let keys = Self {
            tls_key: secret("tls_key")?,
            dhchap_key: secret("dhchap_key")?,
            dhchap_ctrl_key: secret("dhchap_ctrl_key")?,
        };
        if keys.dhchap_ctrl_key.is_some() && keys.dhchap_key.is_none() {
            let message = "needs a `dhchap_key` too: a controller proves itself only to a host that has";
            return Err(table.fault("dhchap_ctrl_key", message));
        }
        Ok(keys)
    }

    fn named(&self) -> [(&'static str, Option<&Secret>); 3] {
        let Self { tls_key, dhchap_key, dhchap_ctrl_key } = self;
        [("tls_key", tls_key), ("dhchap_key", dhchap_key), ("dhchap_ctrl_key", dhchap_ctrl_key)]
            .map(|(field, secret)| (field, secret.as_ref()))
    }

    pub(crate) fn fields(&self) -> Exported {
        self.named().map(|(field, secret)| (field, secret.map(quoted))).into()
    }

    /// By its field's name.
    pub fn get(&self, field: &str) -> Option<&Secret> {
        self.named().into_iter().find(|(name, _)| *name == field)?.1
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.named().into_iter().filter_map(|(_, secret)| secret)
    }
}

/// A host that may connect over NVMe-oF.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub nqn: String,
    pub keys: FabricKeys,
}

impl Host {
    pub(crate) fn read(value: &Value, folder: &Path, exec_dir: &Path) -> Result<Self, Fault> {
        let nqn = |value: &Value| value.parse(|text| check_nqn(text).map(|()| text.to_owned()));
        if !value.is_table() {
            return Ok(Self { nqn: nqn(value)?, keys: FabricKeys::default() });
        }
        let table = value.table(&HOST)?;
        Ok(Self {
            nqn: nqn(table.required("nqn", "a Linux host has its own in /etc/nvme/hostnqn")?)?,
            keys: FabricKeys::read(&table, folder, exec_dir)?,
        })
    }

    /// In TOML.
    pub(crate) fn export(&self) -> String {
        let table = inline([vec![("nqn", Some(quoted(&self.nqn)))], self.keys.fields()].concat());
        table.filter(|_| self.keys != FabricKeys::default()).unwrap_or_else(|| quoted(&self.nqn))
    }
}

/// The words of `require`, in the order of [`read_requirements`].
const REQUIREMENTS: [&str; 3] = ["direct", "tls", "dhchap"];

/// Whether the tenant requires the direct path, TLS and DH-HMAC-CHAP.
pub(crate) fn read_requirements(tenant: &Table) -> Result<[bool; 3], Fault> {
    let word = |text: &str| {
        let known = REQUIREMENTS.into_iter().find(|word| word.eq_ignore_ascii_case(text));
        known.ok_or_else(|| format!("{text:?} cannot be required; \"direct\", \"tls\" and \"dhchap\" can"))
    };
    let words = tenant.or_default("require", |value| value.list(MAX_LIST_LEN, |item| item.parse(word)))?;
    Ok(REQUIREMENTS.map(|word| words.contains(&word)))
}

/// The entries of `require`, in TOML.
pub(crate) fn export_requirements(required: [bool; 3]) -> impl Iterator<Item = String> {
    REQUIREMENTS
        .into_iter()
        .zip(required)
        .filter(|(_, is_required)| *is_required)
        .map(|(word, _)| quoted(word))
}

impl Tenant {
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.hosts.iter().flat_map(|host| host.keys.secrets())
    }
}

impl Volume {
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.cipher.key().into_iter().chain(self.fabric.keys.secrets())
    }
}

impl Document {
    /// Every reference to a secret, with repeats.
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.tenants.values().flat_map(Tenant::secrets).chain(self.volumes.values().flat_map(Volume::secrets))
    }

    /// Refuses a reference that holds its own secret, unless `saved` has it already: that state must still open,
    /// and take other changes.
    pub fn check_new_secrets(&self, saved: &Self) -> Result<(), Fault> {
        let check = |secret: &Secret| match secret.check_holds_no_key() {
            Err(_) if saved.secrets().any(|known| known == secret) => Ok(()),
            result => result,
        };
        for (name, tenant) in &self.tenants {
            for (index, host) in tenant.hosts.iter().enumerate() {
                host.keys
                    .secrets()
                    .try_for_each(check)
                    .map_err(|why| Fault::in_host(name, index, None, why))?;
            }
        }
        for (name, volume) in &self.volumes {
            volume.cipher.key().map_or(Ok(()), check).map_err(|why| Fault::in_volume(name, "key", why))?;
            volume
                .fabric
                .keys
                .secrets()
                .try_for_each(check)
                .map_err(|why| Fault::in_volume(name, "fabric", why))?;
        }
        Ok(())
    }

    pub(crate) fn check_security(&self) -> Result<(), Fault> {
        for (name, tenant) in &self.tenants {
            for (index, Host { nqn, keys }) in tenant.hosts.iter().enumerate() {
                let fault = |message: &str| Err(Fault::in_host(name, index, None, message));
                if tenant.hosts[..index].iter().any(|other| other.nqn == *nqn) {
                    return fault("is listed twice");
                } else if tenant.requires_tls && keys.tls_key.is_none() {
                    return fault("has no `tls_key`, and the tenant requires TLS; write { nqn, tls_key }");
                } else if tenant.requires_dhchap && keys.dhchap_key.is_none() {
                    return fault(
                        "has no `dhchap_key`, and the tenant requires DH-HMAC-CHAP; write { nqn, dhchap_key }",
                    );
                }
            }
        }
        for (name, volume) in self.volumes.iter().filter(|(_, volume)| volume.fabric.keys.tls_key.is_some()) {
            if let Backend::Remote(paths) = &volume.backend
                && paths.iter().any(|path| path.endpoint.transport == Transport::Rdma)
            {
                let message = "has a `tls_key`, but NVMe/RDMA has no encryption; use only nvme+tcp:// paths";
                return Err(Fault::in_volume(name, "fabric", message));
            }
        }
        Ok(())
    }
}
