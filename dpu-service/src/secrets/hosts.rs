//! The secrets of NVMe-oF hosts, and of back ends that stay connected. Each apply fetches them again, so
//! that one which has been replaced under its old reference takes effect too. Runs on Tokio.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use forebay_document::{Document, FabricKeys, Fault, Host, Secret};
use forebay_fabrics::Credentials;
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use crate::Service;
use crate::live::snapshot::Live;
use crate::secrets::cache::{Keys, is_passing};
use crate::support::locks::Lock;
use crate::volumes::Problem;

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long a change waits for files that it leaves alone. They are on a file system that may hang.
const FILE_PATIENCE: Duration = Duration::from_secs(1);
/// So many results share one turn.
const BATCH: usize = 4096;
const NOT_YET: &str = "its secrets have not arrived yet";

/// A tenant's name and its host's NQN.
type HostName = (String, String);

#[derive(Clone, Default)]
pub(crate) struct Secrets {
    /// Only hosts that have secrets, each with its references and what they gave or why they did not.
    hosts: BTreeMap<HostName, (FabricKeys, Result<Credentials, String>)>,
}

/// The secrets of the hosts that a change adds, or gives other references.
pub(crate) struct Fetched(BTreeMap<HostName, Result<Credentials, String>>);

/// How long a change waits for the secrets whose references it leaves alone. The rest follow by themselves.
pub(crate) enum Patience {
    All,
    /// A command may hang, and the change may be an urgent revocation.
    Files,
    Until(Instant),
}

impl Secrets {
    /// `None` while they are unavailable.
    pub fn of(&self, tenant: &str, host: &Host) -> Option<Credentials> {
        match self.hosts.get(&(tenant.into(), host.nqn.clone())) {
            Some((_, credentials)) => credentials.clone().ok(),
            None => (host.keys == FabricKeys::default()).then(Credentials::default),
        }
    }

    /// Each host that has secrets, and why it is refused for want of them if it is.
    pub fn hosts(&self) -> impl Iterator<Item = (&HostName, Option<&String>)> {
        self.hosts.iter().map(|(name, (_, credentials))| (name, credentials.as_ref().err()))
    }

    /// Only those that are.
    pub fn locked(&self) -> impl Iterator<Item = (&HostName, &String)> {
        self.hosts().filter_map(|(name, reason)| Some((name, reason?)))
    }
}

/// Each with its place in its tenant's list.
fn hosts_with_secrets(document: &Document) -> impl Iterator<Item = (&String, usize, &Host)> {
    let tenants = document.tenants.iter();
    let hosts = tenants
        .flat_map(|(name, it)| it.hosts.iter().enumerate().map(move |(index, host)| (name, index, host)));
    hosts.filter(|(_, _, host)| host.keys != FabricKeys::default())
}

fn find_host<'a>(document: &'a Document, tenant: &str, nqn: &str) -> Option<&'a Host> {
    document.tenants.get(tenant)?.hosts.iter().find(|host| host.nqn == nqn)
}

/// Those with secrets that `before` does not have as they are.
pub(crate) fn changed_hosts(before: &Document, next: &Document) -> Vec<(String, usize, Host)> {
    let changed = hosts_with_secrets(next)
        .filter(|(tenant, _, host)| find_host(before, tenant, &host.nqn) != Some(host));
    changed.map(|(tenant, index, host)| (tenant.clone(), index, host.clone())).collect()
}

impl Fetched {
    /// Refuses a malformed secret. A host that works is not given up for references that do not.
    pub async fn new(live: &Live, next: &Document, deadline: Option<Instant>) -> Result<Self, Fault> {
        let keys = Keys::default();
        let hosts = changed_hosts(&live.state.document, next);
        let mut fetches = Vec::new();
        for (_, _, host) in &hosts {
            fetches.push(async {
                let fetching = keys.credentials(&host.keys);
                let Some(deadline) = deadline else { return fetching.await };
                tokio::time::timeout_at(deadline, fetching)
                    .await
                    .unwrap_or(Err(Problem::key_unavailable(NOT_YET)))
            });
        }
        let mut fetched = BTreeMap::new();
        for ((tenant, index, host), result) in hosts.iter().zip(join_all(fetches).await) {
            let saved = find_host(&live.state.document, tenant, &host.nqn);
            let works =
                saved.is_some_and(|saved| live.secrets.of(tenant, saved).is_some()) && deadline.is_none();
            if let Err(problem) = &result
                && (problem.refuses || works)
            {
                return Err(Fault::in_host(tenant, *index, Some(problem.field), &problem.reason));
            }
            fetched.insert((tenant.clone(), host.nqn.clone()), result.map_err(|problem| problem.reason));
        }
        Ok(Self(fetched))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, result)| Some(is_refused(name, result.as_ref().err()?)))
    }

    /// Those of all hosts of `next`. The others keep what they have in `live`.
    pub fn into_secrets(mut self, live: &Live, next: &Document) -> Arc<Secrets> {
        let mut secrets = Secrets::default();
        for (tenant, _, host) in hosts_with_secrets(next) {
            let name = (tenant.clone(), host.nqn.clone());
            let kept = || live.secrets.hosts.get(&name).map_or(Err(NOT_YET.into()), |(_, had)| had.clone());
            let credentials = self.0.remove(&name).unwrap_or_else(kept);
            secrets.hosts.insert(name, (host.keys.clone(), credentials));
        }
        Arc::new(secrets)
    }
}

fn is_refused((tenant, nqn): &HostName, reason: &str) -> String {
    format!("host {nqn:?} of tenant {tenant:?} is refused for now: {reason}")
}

/// Fetches the secrets of all hosts and connected back ends again. Gives the warnings of those that it waits for.
pub(crate) async fn refresh(service: &Arc<Service>, patience: Patience) -> Vec<String> {
    let live = service.live();
    let of_hosts = live.secrets.hosts.values().map(|(references, _)| references);
    let online = live.state.document.volumes.iter().filter(|(name, _)| live.volumes[*name].is_online());
    let all: BTreeSet<_> = of_hosts.chain(online.map(|(_, spec)| &spec.fabric.keys)).cloned().collect();
    let all = all.into_iter().filter(|references| *references != FabricKeys::default());
    let (files, commands) =
        all.partition(|references| references.secrets().all(|it| matches!(it, Secret::File(_))));

    let waits = matches!(patience, Patience::All);
    let files = tokio::spawn(fetch_again(service.clone(), files, waits));
    let commands = tokio::spawn(fetch_again(service.clone(), commands, waits));
    let (awaited, deadline) = match patience {
        Patience::All => (vec![files, commands], None),
        Patience::Files => (vec![files], Some(Instant::now() + FILE_PATIENCE)),
        Patience::Until(deadline) => (vec![files, commands], Some(deadline)),
    };
    let results = match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, join_all(awaited)).await.unwrap_or_default(),
        None => join_all(awaited).await,
    };
    results.into_iter().flatten().flatten().collect()
}

/// Lets in the hosts that are locked, once their secrets have arrived.
pub(crate) async fn retry(service: Arc<Service>) {
    loop {
        tokio::time::sleep(RETRY_PAUSE).await;
        let secrets = service.live().secrets.clone();
        let locked: BTreeSet<_> = secrets.locked().map(|(name, _)| secrets.hosts[name].0.clone()).collect();
        let idle = locked.into_iter().filter(|references| service.fetches.users(&lock_name(references)) == 0);
        tokio::spawn(fetch_again(service.clone(), idle.collect(), false));
    }
}

fn lock_name(references: &FabricKeys) -> String {
    format!("{references:?}")
}

struct Outcome {
    references: FabricKeys,
    credentials: Result<Credentials, Problem>,
    /// Held until the outcome has taken effect, so that an older one never follows a newer.
    _lock: Lock,
}

/// Unless it `insists`, it leaves out references whose next fetch is queued already, and so is as fresh.
async fn fetch_again(service: Arc<Service>, all: Vec<FabricKeys>, insists: bool) -> Vec<String> {
    let keys = Keys::default();
    let fetches = FuturesUnordered::new();
    for references in all {
        let name = lock_name(&references);
        let ahead = service.fetches.users(&name);
        if insists || ahead < 2 {
            let (service, keys) = (&service, &keys);
            fetches.push(async move {
                let _lock = service.fetches.lock(&name).await;
                // What others have fetched in this round may be older than the wait.
                let own = Keys::default();
                let credentials = if ahead == 0 { keys } else { &own }.credentials(&references).await;
                Outcome { references, credentials, _lock }
            });
        }
    }
    let mut batches = fetches.ready_chunks(BATCH);
    let mut warnings = Vec::new();
    while let Some(batch) = batches.next().await {
        let outcomes = batch.iter().map(|outcome| (&outcome.references, &outcome.credentials)).collect();
        give_to_hosts(&service, &outcomes, &mut warnings).await;
        give_to_back_ends(&service, &outcomes, &mut warnings);
    }
    warnings
}

type Outcomes<'a> = BTreeMap<&'a FabricKeys, &'a Result<Credentials, Problem>>;

/// The secrets as `outcomes` leave them, if that is any different.
fn updated(secrets: &Secrets, outcomes: &Outcomes<'_>, warnings: &mut Vec<String>) -> Option<Secrets> {
    let mut next = None;
    for (name, (references, had)) in &secrets.hosts {
        let credentials = match outcomes.get(references) {
            None => continue,
            Some(Ok(credentials)) => Ok(credentials.clone()),
            Some(Err(problem)) if had.is_ok() && is_passing(references, problem) => {
                let (tenant, nqn) = name;
                warnings.push(format!(
                    "host {nqn:?} of tenant {tenant:?} keeps the secrets that it had: {}",
                    problem.reason
                ));
                continue;
            }
            Some(Err(problem)) => {
                warnings.push(is_refused(name, &problem.reason));
                Err(problem.reason.clone())
            }
        };
        if credentials != *had {
            let next = next.get_or_insert_with(|| secrets.clone());
            next.hosts.insert(name.clone(), (references.clone(), credentials));
        }
    }
    next
}

async fn give_to_hosts(service: &Service, outcomes: &Outcomes<'_>, warnings: &mut Vec<String>) {
    if updated(&service.live().secrets, outcomes, warnings).is_none() {
        return;
    }
    let Ok(turn) = service.turn().await else { return };
    let live = service.live();
    let mut reasons = Vec::new();
    if let Some(secrets) = updated(&live.secrets, outcomes, &mut reasons) {
        reasons.iter().for_each(|reason| tracing::warn!("{reason}"));
        let after = Live { secrets: Arc::new(secrets), ..Live::clone(&live) };
        // The hosts are cut off at once. Nobody needs to wait for their last commands.
        drop(service.listeners.set_subsystems(&after));
        turn.publish(after);
    }
}

fn give_to_back_ends(service: &Arc<Service>, outcomes: &Outcomes<'_>, warnings: &mut Vec<String>) {
    let live = service.live();
    for (name, spec) in &live.state.document.volumes {
        let references = &spec.fabric.keys;
        let (Some(outcome), Some(store)) = (outcomes.get(references), live.volumes[name].store()) else {
            continue;
        };
        match outcome {
            Ok(credentials) => {
                store.namespace().into_iter().for_each(|it| it.set_credentials(credentials.clone()))
            }
            Err(problem) if is_passing(references, problem) => {
                let reason = problem.clone().in_fabric().reason;
                warnings.push(format!("volume {name:?} keeps the secrets that it had: {reason}"));
            }
            Err(problem) => {
                let problem = problem.clone().in_fabric();
                warnings.push(format!("volume {name:?} is locked: {}", problem.reason));
                tokio::spawn(lock_volume(service.clone(), name.clone(), references.clone(), problem));
            }
        }
    }
}

/// Ends the connections that an old secret protects. The volume is tried again like any that waits.
async fn lock_volume(service: Arc<Service>, name: String, references: FabricKeys, problem: Problem) {
    let _lock = service.volumes.locks.lock(&name).await;
    let live = service.live();
    if live.state.document.volumes.get(&name).is_some_and(|spec| spec.fabric.keys == references) {
        // A failure to flush is logged, and its writers hear of it.
        let _ = live.volumes[&name].close(&service, problem).await;
        service.live().announce(&name);
    }
}
