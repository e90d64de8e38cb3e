//! The rules that keep one caller from gaining another's rights.

use std::collections::HashMap;

use crate::fault::{Fault, child};
use crate::model::{Access, Backend, Document, Secret};

/// A certificate has one role.
pub(super) fn check_roles(document: &Document) -> Result<(), Fault> {
    let Access { admins, viewers } = &document.access;
    let lists = [("access.admins".into(), admins), ("access.viewers".into(), viewers)];
    let of_tenants =
        document.tenants.iter().map(|(name, it)| (child(&child("tenants", name), "clients"), &it.clients));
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

/// A container is given a socket's folder, so that must not hold a volume, a key or another tenant's socket.
pub(super) fn check_sockets(document: &Document) -> Result<(), Fault> {
    let folders =
        document.tenants.iter().filter_map(|(name, it)| Some((it.socket.as_ref()?.parent()?, name)));
    let mut folders: Vec<_> = folders.collect();
    folders.sort();
    let backends = document.volumes.values().filter_map(|volume| match &volume.backend {
        Backend::File(path) => Some(path),
        _ => None,
    });
    let key_files = document.secrets().filter_map(|secret| match secret {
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
    if let Some([(_, name), (_, other)]) =
        folders.array_windows().find(|[outer, inner]| inner.0.starts_with(outer.0))
    {
        let message =
            format!("its folder holds the socket of tenant {other:?} too; give each a folder of its own");
        return Err(Fault::in_tenant(name, "socket", message));
    }
    Ok(())
}
