//! The task of each path: it connects, follows the controller's events, has a lost controller fenced,
//! and connects again. All of a device's run on its home reactor.

use std::cell::RefCell;
use std::convert::Infallible;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_net::address::PathAddress;
use forebay_nvme::admin::Notices;
use forebay_nvme::fabrics::DISCOVERY_NQN;
use forebay_reactor::Reactor;
use tokio::sync::watch;

use super::discovery;
use super::lost_controllers::LostControllers;
use super::namespace_watch::NamespaceWatch;
use super::path::{Path, PathKind, State};
use super::state::DeviceState;
use crate::initiator::controller::{Admin, Association, Authenticator, ControllerInfo, History, namespace};
use crate::initiator::error::{ConnectError, PathError};
use crate::initiator::life::Life;

const LOST_PATH_SLOWDOWN: u32 = 10;

/// What the tasks of one device's paths share.
struct Supervisor {
    reactor: Reactor,
    device: Arc<DeviceState>,
    lost: LostControllers,
    history: RefCell<History>,
}

/// Starts the paths' tasks. Unless the namespace is known already, it waits for each one's first attempt.
pub(crate) async fn start(
    reactor: Reactor,
    device: Arc<DeviceState>,
    addresses: Vec<PathAddress>,
) -> Result<(), ConnectError> {
    let kind = if device.options.discover { PathKind::Discovery } else { PathKind::Listed };
    let is_known = device.namespace.get().is_some();
    let mut changes = device.watch();
    let lost =
        LostControllers { reactor: reactor.clone(), device: device.clone(), admins: RefCell::default() };
    let supervisor =
        Rc::new(Supervisor { reactor, device: device.clone(), lost, history: RefCell::default() });
    for address in &addresses {
        supervisor.add(address.clone(), kind, 0..supervisor.reactor.peers().len());
    }
    if is_known {
        return Ok(());
    }
    while device.is_open()
        && device.paths().iter().any(|path| matches!(path.record().state, State::Connecting))
    {
        let _ = changes.changed().await;
    }
    // The caller may have given up, and then the paths take themselves off the list.
    if !device.is_open() {
        return Err(ConnectError::Unreachable(PathError::DeviceClosed.to_string()));
    }
    let paths = device.paths();
    let is_refused = |state: &State| matches!(state, State::Down { cause: PathError::Mismatch(_), .. });
    if let Some(refused) = paths.iter().find(|path| is_refused(&path.record().state)) {
        return Err(ConnectError::Mismatch(refused.trouble().unwrap_or_default()));
    }
    if !device.associations().is_empty() {
        return Ok(());
    }
    let mut cause = device.troubles();
    if cause.is_empty() {
        cause = format!("discovery lists no path to {:?} for host {:?}", addresses[0].nqn, device.host.nqn);
    }
    Err(ConnectError::Unreachable(cause))
}

impl Supervisor {
    /// Adds a path that carries I/O for `reactors`, and starts its task.
    fn add(self: &Rc<Self>, address: PathAddress, kind: PathKind, reactors: Range<usize>) -> Arc<Path> {
        let path = Path::new(address, kind, reactors);
        self.device.paths.lock().push(path.clone());
        self.reactor.spawn(self.clone().run(path.clone(), self.device.life.subscribe()));
        path
    }

    async fn run(self: Rc<Self>, path: Arc<Path>, mut life: watch::Receiver<Life>) {
        let admin = RefCell::new(None);
        tokio::select! {
            biased;
            _ = life.wait_for(|life| *life != Life::Open) => {}
            () = self.keep_connected(&path, &admin) => {}
        }
        if let Some(association) = path.association() {
            self.device.end(&association, PathError::DeviceClosed);
        }
        self.device.paths.lock().retain(|other| !Arc::ptr_eq(other, &path));
        self.device.announce();
        let is_orderly = *life.borrow() == Life::Closing;
        if let Some(admin) = admin.take() {
            if is_orderly {
                admin.shut_down().await;
            }
            admin.queue.close();
        }
    }

    /// Returns only if the path is down and no longer wanted. `current` holds its admin queue.
    async fn keep_connected(self: &Rc<Self>, path: &Arc<Path>, current: &RefCell<Option<Rc<Admin>>>) {
        let Self { reactor, device, .. } = &**self;
        let nqn = if path.kind == PathKind::Discovery { DISCOVERY_NQN } else { &path.address.nqn };
        let mut last_up = reactor.now();
        while self.is_wanted(path) {
            let began = reactor.now();
            let failure = match Admin::connect(reactor, &device.connector, &path.address.endpoint, nqn).await
            {
                Ok(admin) => {
                    let admin = Rc::new(admin);
                    current.replace(Some(admin.clone()));
                    let failure = self.use_controller(path, &admin, nqn).await;
                    current.take();
                    failure
                }
                Err(cause) => cause,
            };
            if matches!(path.record().state, State::Live(_) | State::Watching) {
                last_up = reactor.now();
            }
            let lost = reactor.now() - last_up >= device.options.controller_loss;
            path.note(&failure.to_string());
            path.record().state = State::Down { cause: failure, lost };
            device.announce();
            // Counted from the last attempt's start, so a path that had been up is tried again at once.
            let delay = device.options.reconnect_delay * if lost { LOST_PATH_SLOWDOWN } else { 1 };
            reactor.sleep_until(began + delay).await;
        }
    }

    fn is_wanted(&self, path: &Path) -> bool {
        match path.kind {
            PathKind::Listed | PathKind::Discovery => true,
            PathKind::Discovered => !path.record().sources.is_empty(),
            PathKind::Extra => {
                let is_origin = |other: &Arc<Path>| {
                    matches!(other.kind, PathKind::Listed | PathKind::Discovered)
                        && other.address == path.address
                };
                self.device.paths().iter().any(is_origin)
            }
        }
    }

    async fn use_controller(self: &Rc<Self>, path: &Arc<Path>, admin: &Rc<Admin>, nqn: &str) -> PathError {
        let reactor = &self.reactor;
        let connector = &self.device.connector;
        let authenticates = !admin.protection.dhchap.is_empty();
        let authenticator = Authenticator { reactor, connector, queue: &admin.queue, nqn, authenticates };
        path.record().protection = admin.protection.clone();
        let proved = |terms: String| {
            if !terms.is_empty() {
                path.note("authenticated again, with new secrets");
            }
            path.record().protection.dhchap = terms;
        };
        let add = |address| self.add(address, PathKind::Discovered, 0..self.reactor.peers().len());
        let work = async {
            match path.kind {
                PathKind::Discovery => discovery::follow(&self.reactor, &self.device, path, admin, add).await,
                _ => self.serve(path, admin).await,
            }
        };
        let failure = tokio::select! {
            biased;
            Err(cause) = work => cause,
            cause = admin.keep_alive() => cause,
            cause = authenticator.follow(admin.credentials.clone(), proved) => cause,
        };
        admin.queue.close();
        path.record().shared_cache = None;
        self.lost.admins.borrow_mut().retain(|other| !Rc::ptr_eq(other, admin));
        if let Some(association) = path.association() {
            self.device.end(&association, failure.clone());
            let this = self.clone();
            let path = path.clone();
            let expiry = admin.expiry();
            self.reactor.spawn(async move { this.lost.fence(&path, &association, expiry).await });
        }
        failure
    }

    /// Puts the controller to use, until it fails.
    async fn serve(self: &Rc<Self>, path: &Path, admin: &Rc<Admin>) -> Result<Infallible, PathError> {
        let Self { reactor, device, lost, history } = &**self;
        let watch = NamespaceWatch { reactor, device, history, path, admin };
        let notices = Notices::new().with_namespace_changed(true).with_ana_changed(true);
        let has_events = admin.enable_notices(notices).await?;
        let (description, group) = watch.examine().await?;
        let reactors = self.assign_queues(path, admin).await?;
        let io_timeout = device.options.io_timeout;
        let info = ControllerInfo::fetch(admin, &path.address, &description, reactors, io_timeout).await;
        let ana_state = namespace::ana_state(admin, group).await?;
        let association = Association::new(info, path.meter.clone(), ana_state);
        *association.cache.lock() = description.cache;
        path.note(&format!("connected to controller {}, {}", admin.cntlid, ana_state.name()));
        if !description.is_shared_cache {
            lost.outwait_crash(path, admin);
        }
        path.record().state = State::Live(association.clone());
        lost.admins.borrow_mut().push(admin.clone());
        device.counters.connects.fetch_add(1, Ordering::Relaxed);
        device.announce();
        tokio::select! {
            biased;
            cause = association.ended() => Err(cause),
            failure = watch.relay_events(&association), if has_events => failure,
            failure = watch.refresh(&association, description.geometry.size_bytes) => failure,
        }
    }

    /// Gives the reactors that the controller grants a queue for. The rest get a controller of their own.
    async fn assign_queues(self: &Rc<Self>, path: &Path, admin: &Admin) -> Result<Range<usize>, PathError> {
        let Range { start, end } = path.record().reactors.clone();
        let granted_end = end.min(start + admin.request_queues(end - start).await?);
        if granted_end < end {
            self.add(path.address.clone(), PathKind::Extra, granted_end..end);
            path.record().reactors.end = granted_end;
        }
        Ok(start..granted_end)
    }
}
