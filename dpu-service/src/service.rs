//! The running service, as the control plane's tasks share it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use forebay_fabrics::Initiator;
use forebay_net::Sockets;
use forebay_reactor::{Handle, Reactor};
use forebay_volume::Tenant;
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::Error;
use crate::attach::Attachments;
use crate::audit::{Audit, Caller};
use crate::listeners::Listeners;
use crate::live::Live;
use crate::state::{State, StateDir};

pub struct Service {
    pub(crate) state_dir: StateDir,
    pub(crate) audit: Audit,
    pub(crate) host_nqn: String,
    /// How GCM headers name this service as their writer. It always holds the service ID.
    pub(crate) writer_name: String,
    pub(crate) cores: Vec<usize>,
    pub(crate) started: Instant,
    pub(crate) listeners: Listeners,
    pub(crate) initiator: Initiator,
    pub(crate) attachments: Attachments,
    control_path: PathBuf,
    reactors: Arc<[Handle]>,
    live: watch::Sender<Arc<Live>>,
    applied: watch::Sender<u64>,
    /// Held for each change. It holds whether the service has stopped.
    turn: Mutex<bool>,
}

/// What a local client that may attach gets.
pub struct Access {
    pub tenant: Arc<Tenant>,
    /// Those it owns and those it may read, online or not, in the order of their names.
    pub volumes: Vec<VisibleVolume>,
    pub requires_direct: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VisibleVolume {
    pub name: String,
    pub nsid: u32,
    /// Whether this tenant's benchmarks may overwrite it.
    pub scratch: bool,
    /// Why it is not online.
    pub problem: Option<String>,
}

/// The sole right to change the service.
pub(crate) struct Turn<'a> {
    stopped: MutexGuard<'a, bool>,
    service: &'a Service,
}

impl Turn<'_> {
    pub fn publish(&self, live: Live) {
        let generation = live.state.generation;
        self.service.live.send_replace(Arc::new(live));
        self.service.applied.send_if_modified(|last| std::mem::replace(last, generation) != generation);
    }

    /// Makes this the last turn.
    pub fn stop(&mut self) {
        *self.stopped = true;
    }
}

impl Service {
    /// Nothing is open or listening until the first apply.
    pub(crate) fn new(
        state_dir: StateDir,
        state: State,
        host_nqn: Option<String>,
        control_path: PathBuf,
        cores: Vec<usize>,
        reactors: Arc<[Handle]>,
    ) -> Arc<Self> {
        let own_nqn = format!("nqn.2014-08.org.nvmexpress:uuid:{}", state.service_id);
        let writer_name = match &host_nqn {
            Some(given) => format!("{} ({})", &given[..given.floor_char_boundary(200)], state.service_id),
            None => own_nqn.clone(),
        };
        let host_nqn = host_nqn.unwrap_or(own_nqn);
        Arc::new(Self {
            audit: Audit::new(state_dir.path()),
            state_dir,
            initiator: Initiator::new(reactors.clone(), Arc::new(Sockets), host_nqn.clone()),
            host_nqn,
            writer_name,
            cores,
            started: Instant::now(),
            listeners: Listeners::new(&reactors),
            attachments: Attachments::default(),
            control_path,
            reactors,
            applied: watch::Sender::new(state.generation),
            live: watch::Sender::new(Arc::new(Live::closed(state))),
            turn: Mutex::new(false),
        })
    }

    /// Decides whether the local user `uid` may attach as `tenant`.
    ///
    /// Ask again after each signal of [`Self::applied`]. A tenant that was dropped and added again is
    /// another `Arc`, and the old one has no volumes.
    pub fn authorize(&self, tenant: &str, uid: u32) -> Result<Access, Error> {
        let live = self.live();
        let document = &live.state.document;
        let name: String = tenant.chars().take(2 * forebay_document::MAX_NAME_BYTES).collect();
        match document.tenants.get(tenant) {
            Some(listed) if uid == own_uid() || listed.uids.contains(&uid) => {}
            None if uid == own_uid() => return Err(Error::NoTenant(name)),
            _ => {
                let error = Error::NotListed { tenant: name, uid };
                self.audit.denied(Caller { uid, pid: None }, "attach", &error);
                return Err(error);
            }
        }
        let visible =
            document.volumes.iter().filter(|(_, volume)| volume.tenants().any(|name| name == tenant));
        let volumes = visible.map(|(name, volume)| VisibleVolume {
            name: name.clone(),
            nsid: volume.nsid.expect("every saved volume has one"),
            scratch: volume.scratch && volume.tenant == tenant,
            // The reason may name paths and hosts, which are not a tenant's business.
            problem: live.volumes[name].problem().map(|problem| problem.state.to_string()),
        });
        let requires_direct = document.tenants[tenant].requires_direct;
        Ok(Access { tenant: live.tenants[tenant].clone(), volumes: volumes.collect(), requires_direct })
    }

    /// Holds the generation, and so signals each apply that has changed something.
    pub fn applied(&self) -> watch::Receiver<u64> {
        self.applied.subscribe()
    }

    pub fn reactors(&self) -> &Arc<[Handle]> {
        &self.reactors
    }

    /// The first control socket's path, as it was given.
    pub fn control_path(&self) -> &Path {
        &self.control_path
    }

    pub(crate) fn live(&self) -> Arc<Live> {
        self.live.borrow().clone()
    }

    pub(crate) async fn turn(&self) -> Result<Turn<'_>, Error> {
        let stopped = self.turn.lock().await;
        if *stopped { Err(Error::Stopping) } else { Ok(Turn { stopped, service: self }) }
    }

    /// Runs a task of the data path's crates on the first reactor.
    pub(crate) async fn on_reactor<F>(&self, start: impl FnOnce(Reactor) -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        self.reactors[0].call(start).await.expect("the reactors outlive the control plane")
    }
}

pub(crate) fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Runs blocking work off the control plane's thread.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("the runtime outlives its callers")
}

#[cfg(test)]
mod tests {
    use forebay_control::v1::ApplyRequest;
    use forebay_reactor::{Threads, allowed_cores};

    use super::*;

    #[tokio::test]
    async fn only_listed_users_attach_and_only_owners_get_scratch() {
        let (folder, cores) = (tempfile::tempdir().unwrap(), allowed_cores().unwrap()[..1].to_vec());
        let threads = Threads::start(&cores, std::time::Duration::from_millis(1)).unwrap();
        let state_dir = StateDir::lock(folder.path()).unwrap();
        let service =
            Service::new(state_dir, State::new(), None, "unused".into(), cores, threads.handles().clone());
        let (guest, applied) = (own_uid() + 1, service.applied());
        let document = format!(
            "[tenants.owner]\n[tenants.reader]\nuids = [{guest}]\n[volumes.v]\ntenant = 'owner'\n\
             readers = ['reader']\nbackend = 'ram:'\nsize = '1MiB'\ncipher = 'none'\nscratch = true"
        );
        let request = ApplyRequest { document: document.into(), folder: "/".into(), ..Default::default() };
        crate::apply::apply(&service, Caller { uid: own_uid(), pid: None }, request).await.unwrap();
        assert!(applied.has_changed().unwrap());

        assert!(service.authorize("owner", own_uid()).unwrap().volumes[0].scratch);
        let access = service.authorize("reader", guest).unwrap();
        assert!(!access.volumes[0].scratch && access.tenant.exports()[&access.volumes[0].nsid].read_only);
        for tenant in ["owner", "nobody"] {
            assert!(matches!(service.authorize(tenant, guest), Err(Error::NotListed { .. })));
        }
    }
}
