//! The roles of client certificates: the model, its reader, its export and its rule.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::address::resolve;
use crate::error::child;
use crate::export::{self, list, quoted};
use crate::table::{Fields, Value};
use crate::{Backend, Document, Fault, MAX_LIST_LEN, Secret};

/// Linux takes 107, and the socket beside it may add `.link`.
// limit: document.socket-bytes
const MAX_SOCKET_BYTES: usize = 102;
const ACCESS: Fields = Fields { known: &["admins", "viewers"] };
// limit: document.client-bytes
const MAX_CLIENT_BYTES: usize = 2048;

/// Names in client certificates, as [`client_name`] gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub admins: Vec<String>,
    pub viewers: Vec<String>,
}

/// The form in which names are compared: a URI as it is, and any other in lower case.
pub fn client_name(name: &str) -> String {
    if name.contains("://") { name.into() } else { name.to_ascii_lowercase() }
}

pub(crate) fn clients(value: &Value) -> Result<Vec<String>, Fault> {
    let name = |text: &str| match text.split_once(['=', ':']) {
        _ if !(1..=MAX_CLIENT_BYTES).contains(&text.len()) => {
            Err(format!("a certificate's name has 1 to {MAX_CLIENT_BYTES} bytes"))
        }
        _ if text.contains('*') => Err("wildcards are not expanded; list each name".into()),
        Some(("CN" | "/CN" | "DNS" | "URI", bare)) => Err(format!("give the name alone: {:?}", bare.trim())),
        _ => Ok(client_name(text)),
    };
    value.list(MAX_LIST_LEN, |value| value.parse(name))
}

/// The path of a tenant's own socket, with or without `unix:`.
pub(crate) fn socket(text: &str, folder: &Path) -> Result<PathBuf, String> {
    let path = resolve(text.strip_prefix("unix:").unwrap_or(text), folder)?;
    if path.as_os_str().len() > MAX_SOCKET_BYTES {
        return Err(format!(
            "written out in full, the path is longer than the limit of {MAX_SOCKET_BYTES} bytes"
        ));
    }
    Ok(path)
}

impl Access {
    pub(crate) fn read(value: &Value) -> Result<Self, Fault> {
        let table = value.table(&ACCESS)?;
        Ok(Self {
            admins: table.or_default("admins", clients)?,
            viewers: table.or_default("viewers", clients)?,
        })
    }

    pub(crate) fn fields(&self) -> export::Fields {
        let Self { admins, viewers } = self;
        vec![("admins", list(admins.iter().map(quoted))), ("viewers", list(viewers.iter().map(quoted)))]
    }
}

impl Document {
    /// A container is given a socket's folder, so that must not hold a volume, a key or another tenant's socket.
    pub(crate) fn check_sockets(&self) -> Result<(), Fault> {
        let folders =
            self.tenants.iter().filter_map(|(name, it)| Some((it.socket.as_ref()?.parent()?, name)));
        let mut folders: Vec<_> = folders.collect();
        folders.sort();
        let backends = self.volumes.values().filter_map(|volume| match &volume.backend {
            Backend::File(path) => Some(path),
            _ => None,
        });
        let key_files = self.secrets().filter_map(|secret| match secret {
            Secret::File(path) => Some(path),
            Secret::Exec { .. } => None,
        });
        for path in backends.chain(key_files) {
            let before = folders.partition_point(|(folder, _)| *folder <= path.as_path());
            if let Some((_, name)) = folders[..before].last().filter(|(folder, _)| path.starts_with(folder)) {
                let message = format!("its folder holds {path:?} too; give it a folder of its own");
                return Err(Fault::in_tenant(name, "socket", message));
            }
        }
        match folders.array_windows().find(|[outer, inner]| inner.0.starts_with(outer.0)) {
            Some([(_, name), (_, other)]) => {
                let message = format!(
                    "its folder holds the socket of tenant {other:?} too; give each a folder of its own"
                );
                Err(Fault::in_tenant(name, "socket", message))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_access(&self) -> Result<(), Fault> {
        let Access { admins, viewers } = &self.access;
        let lists = [("access.admins".into(), admins), ("access.viewers".into(), viewers)];
        let of_tenants =
            self.tenants.iter().map(|(name, it)| (child(&child("tenants", name), "clients"), &it.clients));
        let mut places = HashMap::new();
        for (path, names) in lists.into_iter().chain(of_tenants) {
            for (index, name) in names.iter().enumerate() {
                if let Some(other) = places.insert(name, path.clone()) {
                    let message = format!("{name:?} is also in {other}, and a certificate has one role");
                    return Err(Fault::new(format!("{path}[{index}]"), message));
                }
            }
        }
        Ok(())
    }
}
