//! The task of each path: it connects, follows the controller's events, has a lost controller fenced,
//! and connects again. All of a device's run on its home reactor.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_nvme::Command;
use forebay_nvme::admin::{AsyncEvent, Feature, Fence, GetLog, Notices};
use forebay_nvme::fabrics::DISCOVERY_NQN;
use forebay_nvme::log::LogId;
use forebay_reactor::{Instant, Reactor};

use super::admin::Admin;
use super::association::{Association, Facts};
use super::device::{Core, Life};
use super::namespace::{self, Description, History, Limits};
use super::options::DigestRequest;
use super::path::{Path, Role, State};
use super::{ConnectError, QueueSetup, discovery};
use crate::PathAddress;

const MAX_QUEUE_DEPTH: u16 = u8::MAX as u16;
/// The least time between two looks at the namespace, however many events or errors ask for one.
const REFRESH_PAUSE: Duration = Duration::from_millis(20);
/// How often the ANA log is read while the path is inaccessible, in case its event was missed.
const ANA_POLL: Duration = Duration::from_secs(2);
const LOST_PATH_SLOWDOWN: u32 = 10;

/// Why a controller is no longer in use.
pub(super) enum Failure {
    Down(String),
    Mismatch(String),
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self::Down(cause)
    }
}

/// What the tasks of one device's paths share.
pub(super) struct Home {
    pub reactor: Reactor,
    pub core: Arc<Core>,
    /// The admin queues of the live controllers.
    admins: RefCell<Vec<Rc<Admin>>>,
    history: RefCell<History>,
}

/// Starts the paths' tasks, and waits for each one's first attempt.
pub(super) async fn start(
    reactor: Reactor,
    core: Arc<Core>,
    addresses: Vec<PathAddress>,
) -> Result<(), ConnectError> {
    let role = if core.options.discover { Role::Discovery } else { Role::Listed };
    let (mut changes, reactors) = (core.watch(), 0..reactor.peers().len());
    let home = Rc::new(Home {
        reactor,
        core: core.clone(),
        admins: RefCell::default(),
        history: RefCell::default(),
    });
    addresses.into_iter().for_each(|address| home.add(Path::new(address, role, reactors.clone())));
    while core.is_open() && core.paths().iter().any(|path| matches!(path.record().state, State::Connecting)) {
        let _ = changes.changed().await;
    }
    let paths = core.paths();
    if let Some(refused) = paths.iter().find(|path| matches!(path.record().state, State::Refused(_))) {
        return Err(ConnectError::Mismatch(refused.trouble().unwrap_or_default()));
    }
    match (core.associations().is_empty(), core.troubles()) {
        (false, _) => Ok(()),
        (true, troubles) if troubles.is_empty() => {
            let (subsystem, host) = (&paths[0].address.nqn, &core.host.nqn);
            Err(ConnectError::Unreachable(format!(
                "discovery lists no path to {subsystem:?} for host {host:?}"
            )))
        }
        (true, troubles) => Err(ConnectError::Unreachable(troubles)),
    }
}

impl Home {
    pub fn add(self: &Rc<Self>, path: Arc<Path>) {
        self.core.paths.lock().push(path.clone());
        let (this, mut life) = (self.clone(), self.core.life.subscribe());
        self.reactor.spawn(async move {
            let admin = RefCell::new(None);
            tokio::select! {
                biased;
                _ = life.wait_for(|life| *life != Life::Open) => {}
                () = this.keep_connected(&path, &admin) => {}
            }
            if let Some(association) = path.association() {
                association.end(&this.core, "the device was closed");
            }
            this.core.paths.lock().retain(|other| !Arc::ptr_eq(other, &path));
            this.core.announce();
            let is_orderly = *life.borrow() == Life::Closing;
            if let Some(admin) = admin.take() {
                if is_orderly {
                    admin.shut_down().await;
                }
                admin.queue.close("the device was closed");
            }
        });
    }

    /// Returns only if the path is down and no longer wanted. `current` holds its admin queue.
    async fn keep_connected(self: &Rc<Self>, path: &Arc<Path>, current: &RefCell<Option<Rc<Admin>>>) {
        let Self { reactor, core, .. } = &**self;
        let nqn = if path.role == Role::Discovery { DISCOVERY_NQN } else { &path.address.nqn };
        let mut last_up = reactor.now();
        while self.is_wanted(path) {
            let began = reactor.now();
            let failure = match Admin::connect(reactor, core, &path.address.endpoint, nqn).await {
                Ok(admin) => {
                    let admin = Rc::new(admin);
                    current.replace(Some(admin.clone()));
                    let failure = self.use_controller(path, &admin, nqn).await;
                    current.take();
                    failure
                }
                Err(cause) => Failure::Down(cause),
            };
            if matches!(path.record().state, State::Live(_) | State::Watching) {
                last_up = reactor.now();
            }
            let lost = reactor.now() - last_up >= core.options.controller_loss;
            let (Failure::Down(cause) | Failure::Mismatch(cause)) = &failure;
            path.note(cause);
            path.record().state = match failure {
                Failure::Down(cause) => State::Down { cause, lost },
                Failure::Mismatch(cause) => State::Refused(cause),
            };
            core.announce();
            // Counted from the last attempt's start, so a path that had been up is tried again at once.
            reactor
                .sleep_until(began + core.options.reconnect_delay * if lost { LOST_PATH_SLOWDOWN } else { 1 })
                .await;
        }
    }

    fn is_wanted(&self, path: &Path) -> bool {
        match path.role {
            Role::Listed | Role::Discovery => true,
            Role::Discovered => !path.record().sources.is_empty(),
            Role::Extra => {
                let is_origin = |other: &Arc<Path>| {
                    matches!(other.role, Role::Listed | Role::Discovered) && other.address == path.address
                };
                self.core.paths().iter().any(is_origin)
            }
        }
    }

    async fn use_controller(self: &Rc<Self>, path: &Arc<Path>, admin: &Rc<Admin>, nqn: &str) -> Failure {
        path.record().protection = admin.protection.clone();
        let proved = |terms: String| {
            if !terms.is_empty() {
                path.note("authenticated again, with new secrets");
            }
            path.record().protection.dhchap = terms;
        };
        let work = async {
            match path.role {
                Role::Discovery => discovery::follow(self, path, admin).await.map_err(Failure::Down),
                _ => self.serve(path, admin).await,
            }
        };
        let failure = tokio::select! {
            biased;
            Err(failure) = work => failure,
            cause = admin.keep_alive() => Failure::Down(cause),
            cause = admin.follow_credentials(&self.core, nqn, proved) => Failure::Down(cause),
        };
        let (Failure::Down(cause) | Failure::Mismatch(cause)) = &failure;
        admin.queue.close(cause);
        self.admins.borrow_mut().retain(|other| !Rc::ptr_eq(other, admin));
        if let Some(association) = path.association() {
            association.end(&self.core, cause);
            self.reactor.spawn(self.clone().fence(path.clone(), association, admin.expiry()));
        }
        failure
    }

    /// Puts the controller to use, and keeps what is known of the namespace up to date.
    async fn serve(self: &Rc<Self>, path: &Arc<Path>, admin: &Rc<Admin>) -> Result<Infallible, Failure> {
        let notices = Notices::new().with_namespace_changed(true).with_ana_changed(true);
        let has_events = admin.enable_notices(notices).await?;
        let (description, group) = self.examine(path, admin).await?;
        admin.has_namespace.set(true);
        let facts = self.negotiate(path, admin, &description).await?;
        let association =
            Association::new(facts, path.meter.clone(), namespace::ana_state(admin, group).await?);
        *association.cache.lock() = description.cache;
        path.note(&format!("connected to controller {}, {}", admin.cntlid, association.ana_state().name()));
        self.outwait_crash(path, admin);
        path.record().state = State::Live(association.clone());
        self.admins.borrow_mut().push(admin.clone());
        self.core.counters.connects.fetch_add(1, Ordering::Relaxed);
        self.core.announce();
        tokio::select! {
            biased;
            cause = association.ended() => Err(cause.into()),
            failure = self.relay_events(path, admin, &association), if has_events => failure,
            failure = self.refresh(path, admin, &association, description) => failure,
        }
    }

    /// Fences the controllers of a process that crashed by time.
    fn outwait_crash(&self, path: &Path, admin: &Admin) {
        let expiry = self.core.host.crashed.get().map(|crashed| *crashed + admin.longest_life());
        let Some(expiry) = expiry.filter(|expiry| *expiry > self.reactor.now()) else { return };
        let mut crash_holds = self.core.crash_holds.lock();
        let Some(holds) = &mut *crash_holds else { return };
        path.note("writes wait until the controllers of the process that crashed are fenced");
        holds.push((expiry, self.core.holds.hold()));
        let (core, reactor) = (self.core.clone(), self.reactor.clone());
        self.reactor.spawn(async move {
            reactor.sleep_until(expiry).await;
            if let Some(holds) = &mut *core.crash_holds.lock() {
                holds.retain(|(until, _)| *until > expiry);
            }
        });
    }

    /// Reads the namespace's description and ANA group, and checks that it is the device's.
    async fn examine(&self, path: &Path, admin: &Admin) -> Result<(Description, u32), Failure> {
        let nsid = path.address.nsid;
        let found = Description::fetch(admin, nsid).await?;
        let has_watched = path.association().is_some();
        let seen = found.as_ref().map(|(description, _)| description);
        self.history.borrow_mut().check(seen, has_watched).map_err(Failure::Mismatch)?;
        let (description, group) = found.ok_or_else(|| format!("the subsystem has no namespace {nsid}"))?;
        self.core
            .namespace
            .get_or_init(|| description.clone())
            .check(&description)
            .map_err(Failure::Mismatch)?;
        Ok((description, group))
    }

    async fn negotiate(
        self: &Rc<Self>,
        path: &Path,
        admin: &Admin,
        description: &Description,
    ) -> Result<Facts, String> {
        let (controller, mut reactors) = (&admin.identity, path.record().reactors.clone());
        let request = Feature::NUMBER_OF_QUEUES.set((reactors.len() as u32 - 1) * 0x1_0001);
        let counts = admin.run("asking for queues", request).await?;
        let granted = usize::from((counts as u16).min((counts >> 16) as u16)) + 1;
        if granted < reactors.len() {
            self.add(Path::new(path.address.clone(), Role::Extra, reactors.start + granted..reactors.end));
            reactors.end = reactors.start + granted;
            path.record().reactors = reactors.clone();
        }
        let depths = [admin.capabilities.mqes(), controller.maxcmd.get(), MAX_QUEUE_DEPTH];
        let capsule_bytes =
            if controller.icdoff.get() == 0 { controller.ioccsz.get() as usize * 16 } else { 0 };
        let queue = QueueSetup {
            transport: path.address.endpoint.transport,
            route: self.core.options.route,
            is_admin: false,
            // Each lane has its own.
            qid: 0,
            cntlid: admin.cntlid,
            depth: depths.into_iter().filter(|depth| *depth > 0).min().unwrap_or(1) as u8,
            in_capsule_bytes: capsule_bytes.saturating_sub(size_of::<Command>()),
            digests: DigestRequest::exactly(admin.digests),
            timeout: self.core.options.io_timeout,
        };
        let fence = admin.vendor_data().map(|vendor| Fence {
            target_token: vendor.target_token.get(),
            controller_token: vendor.controller_token.get(),
        });
        let PathAddress { nqn, nsid, .. } = path.address.clone();
        let limits = Limits::fetch(admin, description).await;
        let (address, cntlid, psk) = (admin.address, admin.cntlid, admin.psk.clone());
        Ok(Facts {
            address,
            nqn,
            nsid,
            cntlid,
            reactors,
            queue,
            psk,
            limits,
            fence,
            longest_life: admin.longest_life(),
        })
    }

    async fn relay_events(
        &self,
        path: &Path,
        admin: &Admin,
        association: &Association,
    ) -> Result<Infallible, Failure> {
        loop {
            if admin.next_event().await? == AsyncEvent::NAMESPACE_CHANGED {
                // No write goes out until the NSID is known to name the same namespace.
                let _hold = self.core.holds.hold();
                let changes = GetLog { id: LogId::CHANGED_NAMESPACES, len_bytes: 4096, ..GetLog::default() };
                admin.log(changes).await?;
                self.examine(path, admin).await.inspect_err(
                    |(Failure::Down(cause) | Failure::Mismatch(cause))| {
                        association.end(&self.core, cause);
                    },
                )?;
            }
            association.in_doubt.notify_one();
            self.reactor.sleep(REFRESH_PAUSE).await;
        }
    }

    async fn refresh(
        &self,
        path: &Path,
        admin: &Admin,
        association: &Association,
        mut known: Description,
    ) -> Result<Infallible, Failure> {
        loop {
            match association.is_usable() {
                true => association.in_doubt.notified().await,
                false => drop(self.reactor.timeout(ANA_POLL, association.in_doubt.notified()).await),
            }
            let (description, group) = self.examine(path, admin).await?;
            if description.geometry.size_bytes != known.geometry.size_bytes {
                path.note(&format!("the namespace now has {} bytes", description.geometry.size_bytes));
            }
            *association.cache.lock() = description.cache;
            known = description;
            let state = namespace::ana_state(admin, group).await?;
            if association.set_ana_state(state) {
                path.note(&format!("ANA state changed to {}", state.name()));
                self.core.announce();
            }
            self.reactor.sleep(REFRESH_PAUSE).await;
        }
    }

    /// Lets writes go on once a lost controller can change no more data: when its target confirms that,
    /// or at `expiry`.
    async fn fence(self: Rc<Self>, path: Arc<Path>, lost: Arc<Association>, expiry: Instant) {
        let counters = &self.core.counters;
        let (counter, how) =
            match self.reactor.timeout(expiry - self.reactor.now(), self.ask_to_fence(&lost)).await {
                Ok(()) => (&counters.fenced_by_command, "its target has fenced it"),
                Err(_) => (&counters.fenced_by_time, "its keep-alive time has run out"),
            };
        if lost.note_fenced() {
            counter.fetch_add(1, Ordering::Relaxed);
            path.note(&format!("writes go on after the loss of controller {}: {how}", lost.facts.cntlid));
        }
    }

    async fn ask_to_fence(&self, lost: &Association) {
        let Some(fence) = lost.facts.fence else { return std::future::pending().await };
        let mut changes = self.core.watch();
        loop {
            let is_sibling = |admin: &&Rc<Admin>| {
                admin.vendor_data().is_some_and(|vendor| vendor.target_token == fence.target_token)
            };
            let siblings: Vec<_> = self.admins.borrow().iter().filter(is_sibling).cloned().collect();
            // All at once, since any of them may be on a path that has died unnoticed.
            let attempts = siblings.iter().map(|admin| Box::pin(admin.run("Fence", fence.command())));
            if !siblings.is_empty() && futures_util::future::select_ok(attempts).await.is_ok() {
                return;
            }
            let _ = changes.changed().await;
        }
    }
}
