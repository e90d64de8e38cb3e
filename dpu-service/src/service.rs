//! The running service, as the control plane's tasks share it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use forebay_control::v1::ConfigurationChanged;
use forebay_control::v1::watch_events_response::Event;
use forebay_fabrics::Initiator;
use forebay_net::Sockets;
use forebay_reactor::{Handle, Reactor};
use forebay_volume::{Archive, Tenant};
use tokio::sync::{Mutex, MutexGuard, watch};

use crate::Error;
use crate::access::caller::Caller;
use crate::access::policy::{self as guard, Need};
use crate::attach::Attachments;
use crate::audit::Audit;
use crate::connections::connection::MAX_CONNECTIONS;
use crate::connections::tenant_sockets::TenantSockets;
use crate::connections::tls::Tls;
use crate::error::clip;
use crate::live::snapshot::Live;
use crate::reconcile as apply;
use crate::state::saved::{State, StateDir};
use crate::support::limit::Seats;
use crate::support::locks::Locks;
use crate::target::Listeners;
use crate::telemetry::watch::{Watchers, announce};
use crate::volumes::Volumes;
use crate::volumes::records::Records;
use crate::volumes::takeover::this_process;

pub(crate) struct Service {
    pub(crate) state_dir: StateDir,
    pub(crate) records: Arc<dyn Archive>,
    pub(crate) audit: Audit,
    pub(crate) host_nqn: String,
    /// How GCM headers name this service as their writer. It always holds the service ID.
    pub(crate) writer_name: String,
    pub(crate) cores: Vec<usize>,
    pub(crate) started: Instant,
    pub(crate) listeners: Listeners,
    pub(crate) tenant_sockets: TenantSockets,
    pub(crate) initiator: Initiator,
    pub(crate) volumes: Volumes,
    pub(crate) arrivals: apply::Arrivals,
    /// Lets one at a time fetch each set of NVMe-oF secrets.
    pub(crate) fetches: Locks,
    pub(crate) attachments: Attachments,
    pub(crate) connections: Seats<String>,
    pub(crate) watchers: Watchers,
    /// Set at the start, if there is any.
    pub(crate) tls: OnceLock<Tls>,
    /// Set once the service listens.
    pub(crate) ports: OnceLock<Ports>,
    control_path: PathBuf,
    reactors: Arc<[Handle]>,
    live: watch::Sender<Arc<Live>>,
    applied: watch::Sender<u64>,
    /// Held for each change of the state.
    turn: Mutex<()>,
    /// Set within the last turn. Relaxed: only Tokio's thread looks.
    is_stopping: AtomicBool,
}

/// Where the control plane listens on TCP.
#[derive(Clone, Default)]
pub(crate) struct Ports {
    pub control: Vec<SocketAddr>,
    pub metrics: Option<SocketAddr>,
}

/// What a client that may attach gets.
pub(crate) struct Access {
    pub tenant: Arc<Tenant>,
    /// Those it owns and those it may read, online or not, in the order of their names.
    pub volumes: Vec<VisibleVolume>,
    pub requires_direct: bool,
}

pub(crate) struct VisibleVolume {
    pub name: String,
    pub nsid: u32,
    /// Whether this tenant's benchmarks may overwrite it.
    pub scratch: bool,
}

/// The sole right to change the service.
pub(crate) struct Turn<'a> {
    _guard: MutexGuard<'a, ()>,
    service: &'a Service,
}

impl Turn<'_> {
    /// Saves a state of a new generation, together with its entry in the audit log.
    pub async fn save_change(
        &self,
        state: &State,
        caller: &Caller,
        action: &str,
        details: serde_json::Value,
    ) -> Result<(), Error> {
        let entry = self.service.audit.prepare(caller, action, state.generation, details);
        self.service.state_dir.save(state).await?;
        entry.commit();
        Ok(())
    }

    pub fn publish(&self, live: Live) {
        let generation = live.state.generation;
        let before = self.service.live.send_replace(Arc::new(live));
        if before.state.generation != generation {
            announce(self.service, || {
                let changes = before.state.document.changes_to(&self.service.live().state.document);
                Event::Configuration(ConfigurationChanged {
                    changes: changes.iter().map(apply::describe).collect(),
                })
            });
        }
        self.service.applied.send_if_modified(|last| std::mem::replace(last, generation) != generation);
    }

    /// Makes this the last turn.
    pub fn stop(self) {
        self.service.is_stopping.store(true, Ordering::Relaxed);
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
        let process = this_process(state.service_id, state_dir.lock_file());
        let records = Records::open(state_dir.path());
        Arc::new(Self {
            audit: Audit::open(state_dir.path(), state.generation),
            initiator: Initiator::of_process(reactors.clone(), Arc::new(Sockets), host_nqn.clone(), process),
            state_dir,
            host_nqn,
            writer_name,
            cores,
            started: Instant::now(),
            listeners: Listeners::new(&reactors, &records),
            records,
            attachments: Attachments::new(&state.document),
            connections: Seats::new(MAX_CONNECTIONS, "connections for each party"),
            watchers: Watchers::default(),
            tls: OnceLock::new(),
            ports: OnceLock::new(),
            control_path,
            reactors,
            applied: watch::Sender::new(state.generation),
            live: watch::Sender::new(Arc::new(Live::closed(state))),
            volumes: Volumes::default(),
            arrivals: apply::Arrivals::default(),
            fetches: Locks::default(),
            tenant_sockets: TenantSockets::default(),
            turn: Mutex::default(),
            is_stopping: false.into(),
        })
    }

    /// Decides whether `caller` may attach as `tenant`.
    ///
    /// Ask again after each signal of [`Self::applied`]. A tenant that was dropped and added again is
    /// another `Arc`, and the old one has no volumes.
    pub(crate) fn authorize(&self, tenant: &str, caller: &Caller) -> Result<Access, Error> {
        let live = self.live();
        let document = &live.state.document;
        if !caller.may_attach(document, tenant) {
            // It does not tell a stranger whether the tenant exists.
            let list = match caller {
                Caller::User { .. } => "uids",
                Caller::Tenant { .. } => "socket",
                _ => "clients",
            };
            return Err(Error::Denied(format!(
                "{caller} may not attach as tenant {:?}; the tenant must exist and list it in `{list}`",
                clip(tenant)
            )));
        } else if !document.tenants.contains_key(tenant) {
            return Err(Error::NoTenant(clip(tenant)));
        }
        let visible =
            document.volumes.iter().filter(|(_, volume)| volume.tenants().any(|name| name == tenant));
        let volumes = visible.map(|(name, volume)| VisibleVolume {
            name: name.clone(),
            nsid: volume.nsid.expect("every saved volume has one"),
            scratch: volume.scratch && volume.tenant == tenant,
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

    /// The first Unix control socket's path, as it was given.
    pub fn control_path(&self) -> &Path {
        &self.control_path
    }

    pub(crate) fn live(&self) -> Arc<Live> {
        self.live.borrow().clone()
    }

    pub(crate) async fn turn(&self) -> Result<Turn<'_>, Error> {
        let _guard = self.turn.lock().await;
        if self.is_stopping() { Err(Error::Stopping) } else { Ok(Turn { _guard, service: self }) }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// The turn, if `caller` is still an admin after the changes that went before.
    pub(crate) async fn turn_for(&self, caller: &Caller) -> Result<Turn<'_>, Error> {
        let turn = self.turn().await?;
        guard::judge(self, caller, Need::Admin).map(|_| turn)
    }

    /// Runs a task of the data path's crates on the first reactor.
    pub(crate) async fn on_reactor<F>(&self, start: impl FnOnce(Reactor) -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        self.reactors[0].call(start).await.expect("the reactors outlive the control plane")
    }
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
    use crate::access::caller::own_uid;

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
        crate::reconcile::apply(&service, &Caller::own(), request, None).await.unwrap();
        assert!(applied.has_changed().unwrap());

        assert!(service.authorize("owner", &Caller::own()).unwrap().volumes[0].scratch);
        let guest = &Caller::User { uid: guest, pid: None };
        let access = service.authorize("reader", guest).unwrap();
        assert!(!access.volumes[0].scratch && access.tenant.exports()[&access.volumes[0].nsid].read_only);
        for tenant in ["owner", "nobody"] {
            assert!(matches!(service.authorize(tenant, guest), Err(Error::Denied(_))));
        }
    }
}
