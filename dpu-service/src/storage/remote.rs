//! Connects to a volume's NVMe-oF back end.

use std::sync::Arc;

use forebay_document::{Fabric, Volume};
use forebay_fabrics::{ConnectError, InitiatorOptions, PathAddress};
use forebay_net::Route;
use uuid::Uuid;

use super::Backends;
use super::backend::{BackendKey, Kind, OpenBackend};
use crate::problem::Problem;
use crate::secrets::SecretCache;

pub(crate) fn options(fabric: &Fabric) -> Result<InitiatorOptions, Problem> {
    let Fabric {
        keep_alive,
        io_timeout,
        reconnect_delay,
        fast_io_fail,
        controller_loss,
        header_digest,
        data_digest,
        discover,
        tos,
        ref host_iface,
        tls_key: _,
        dhchap_key: _,
        dhchap_ctrl_key: _,
    } = *fabric;
    let interface = host_iface.as_deref().map(str::parse).transpose();
    let default = InitiatorOptions::default();
    let options = InitiatorOptions {
        keep_alive: keep_alive.unwrap_or(default.keep_alive),
        io_timeout: io_timeout.unwrap_or(default.io_timeout),
        reconnect_delay: reconnect_delay.unwrap_or(default.reconnect_delay),
        fast_io_fail: fast_io_fail.or(default.fast_io_fail),
        controller_loss: controller_loss.unwrap_or(default.controller_loss),
        header_digest,
        data_digest,
        discover: discover.unwrap_or(default.discover),
        route: Route { tos, interface: interface.map_err(|reason| Problem::mistake("fabric", reason))? },
    };
    options.check().map(|()| options).map_err(|reason| Problem::mistake("fabric", reason))
}

impl Backends {
    /// With `cache_bytes`, the back end is known to be a shared cache of that size, and need not be reachable.
    pub async fn connect(
        &self,
        secrets: &SecretCache,
        paths: &[PathAddress],
        spec: &Volume,
        cache_bytes: Option<u64>,
    ) -> Result<Arc<OpenBackend>, Problem> {
        let credentials = secrets.credentials(&spec.fabric.keys()).await.map_err(Problem::in_fabric)?;
        let options = options(&spec.fabric)?;
        let mut opened =
            self.initiator.open_slice(spec.offset_bytes, paths, options, credentials.clone()).await;
        if let (Err(ConnectError::Unreachable(_)), Some(size_bytes)) = (&opened, cache_bytes) {
            opened = self.initiator.assume_cache(size_bytes, paths, options, credentials).await;
        }
        match opened {
            Ok(namespace) => {
                let key = BackendKey::Remote(name_of(namespace.identifier(), paths));
                Ok(OpenBackend::new(&self.reactors, key, Kind::Remote(namespace)))
            }
            Err(error @ ConnectError::Unreachable(_)) => Err(Problem::unreachable(error)),
            Err(error) => Err(Problem::mistake("backend", error)),
        }
    }
}

/// A namespace without an identifier goes by its addresses too: separate targets may share an NQN and a
/// serial number, and hosts would take volumes with equal UUIDs for paths to one.
fn name_of(identifier: Option<String>, paths: &[PathAddress]) -> Uuid {
    let name = identifier.unwrap_or_else(|| {
        let mut urls: Vec<_> = paths.iter().map(PathAddress::to_string).collect();
        urls.sort();
        urls.join(" ")
    });
    Uuid::new_v5(&Uuid::NAMESPACE_URL, name.as_bytes())
}
