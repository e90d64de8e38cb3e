//! Keeps the tenants' own sockets in step with the document. Whoever connects to one is that tenant's client,
//! whatever its uid. Runs on Tokio.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forebay_block::Health;
use forebay_control::link_path;
use forebay_document::{Document, Fault};
use rustix::fs::{Access, access};

use crate::Service;
use crate::api::server::Api;
use crate::connections::unix::{self as socket, SocketPair};

const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct TenantSockets {
    /// It is there for as long as the service listens.
    listening: Mutex<Option<Listening>>,
    updating: tokio::sync::Mutex<()>,
    /// Set at the start. No tenant's folder may hold one.
    pub control_sockets: OnceLock<Vec<PathBuf>>,
}

struct Listening {
    api: Api,
    /// By tenant and path: each socket, or why there is none.
    sockets: BTreeMap<(String, PathBuf), Result<SocketPair, String>>,
}

impl TenantSockets {
    fn listening(&self) -> MutexGuard<'_, Option<Listening>> {
        self.listening.lock().expect("nothing panics under it")
    }

    pub fn start(&self, api: Api) {
        *self.listening() = Some(Listening { api, sockets: BTreeMap::new() });
    }

    pub fn stop(&self) {
        self.listening().take();
    }

    /// Each tenant that has a socket, with its health.
    pub fn report(&self) -> Vec<(String, Health)> {
        let listening = self.listening();
        let sockets = listening.iter().flat_map(|listening| &listening.sockets);
        let health =
            |made: &Result<_, String>| made.as_ref().err().cloned().map_or(Health::Healthy, Health::Failed);
        sockets.map(|((tenant, _), made)| (tenant.clone(), health(made))).collect()
    }
}

fn sockets_of(document: &Document) -> impl Iterator<Item = (String, PathBuf)> {
    document.tenants.iter().filter_map(|(name, tenant)| Some((name.clone(), tenant.socket.clone()?)))
}

/// Refuses a new socket that cannot be made, or whose folder would give a container more than the socket.
pub(crate) async fn check_new(service: &Service, before: &Document, next: &Document) -> Result<(), Fault> {
    for (tenant, path) in
        sockets_of(next).filter(|(_, path)| sockets_of(before).all(|(_, known)| known != *path))
    {
        let checked = check(service, &path).await;
        checked.map_err(|error| Fault::in_tenant(&tenant, "socket", format!("{error:#}")))?;
    }
    Ok(())
}

async fn check(service: &Service, path: &Path) -> Result<()> {
    let folder = path.parent().context("it names no file")?;
    let Ok(real) = folder.canonicalize() else {
        let existing = folder.ancestors().find(|it| it.exists()).context("it is not absolute")?;
        return access(existing, Access::WRITE_OK | Access::EXEC_OK)
            .with_context(|| format!("cannot make {folder:?}"));
    };
    let control = service.tenant_sockets.control_sockets.get().into_iter().flatten();
    for private in control.map(PathBuf::as_path).chain([service.state_dir.path()]) {
        let private = private
            .parent()
            .zip(private.file_name())
            .map(|(folder, name)| Path::new(".").join(folder).canonicalize().unwrap_or_default().join(name));
        ensure!(
            !private.is_some_and(|private| private.starts_with(&real)),
            "its folder holds the service's state or control socket too; give it a folder of its own"
        );
    }
    socket::clear(path).await?;
    socket::clear(&link_path(path)).await
}

/// Makes the sockets that the document has, and removes the others. Gives a warning for each that fails.
pub(crate) async fn update(service: &Arc<Service>) -> Vec<String> {
    let all = &service.tenant_sockets;
    let _one_at_a_time = all.updating.lock().await;
    let mut wanted: Vec<_> = sockets_of(&service.live().state.document).collect();
    let api = {
        let mut listening = all.listening();
        let Some(Listening { api, sockets }) = &mut *listening else { return Vec::new() };
        sockets.retain(|key, _| wanted.contains(key));
        wanted.retain(|key| !matches!(sockets.get(key), Some(Ok(_))));
        api.clone()
    };
    let mut warnings = Vec::new();
    for (tenant, path) in wanted {
        let made = make(service, &api, &tenant, &path).await.map_err(|error| format!("{error:#}"));
        warnings
            .extend(made.as_ref().err().map(|reason| format!("tenant {tenant:?} has no socket: {reason}")));
        if let Some(listening) = &mut *all.listening() {
            listening.sockets.insert((tenant, path), made);
        }
    }
    warnings
}

/// Tries again the sockets that could not be made.
pub(crate) async fn retry(service: Arc<Service>) {
    loop {
        tokio::time::sleep(RETRY_PAUSE).await;
        update(&service).await;
    }
}

async fn make(service: &Arc<Service>, api: &Api, tenant: &str, path: &Path) -> Result<SocketPair> {
    let folder = path.parent().context("it names no file")?;
    // The folder's mode is all that keeps other local users out.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot make {folder:?}"))?;
    socket::clear(path).await?;
    socket::clear(&link_path(path)).await?;
    SocketPair::serve(service, api, path, Some(tenant))
}
