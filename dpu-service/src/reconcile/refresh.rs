//! Fetches the secrets of hosts and of connected back ends again, after each apply, so that one which has been
//! replaced under its old reference takes effect too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use forebay_document::{FabricKeys, Secret};
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use crate::live::{Live, Snapshot};
use crate::problem::Problem;
use crate::secrets::{Outcome, SecretCache};
use crate::support::{Locks, until};
use crate::target::NvmeTarget;
use crate::volumes::Volumes;

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long a change waits for files that it leaves alone. They are on a file system that may hang.
const FILE_WAIT: Duration = Duration::from_secs(1);
/// So many results share one commit.
const BATCH: usize = 4096;

pub(crate) struct SecretRefresher {
    live: Arc<Live>,
    target: Arc<NvmeTarget>,
    volumes: Arc<Volumes>,
    /// Lets one task at a time fetch each set of references.
    fetches: Locks,
}

/// How long a change waits for the secrets whose references it leaves alone. The rest follow by themselves.
pub(super) enum Wait {
    ForAll,
    /// A command may hang, and the change may be an urgent revocation.
    ForFiles,
    Until(Instant),
}

type Outcomes<'a> = BTreeMap<&'a FabricKeys, &'a Outcome>;

impl SecretRefresher {
    pub fn new(volumes: Arc<Volumes>, target: Arc<NvmeTarget>) -> Self {
        Self { live: volumes.live.clone(), target, volumes, fetches: Locks::default() }
    }

    /// Gives the warnings of those that it waits for.
    pub(super) async fn refresh(self: &Arc<Self>, wait: Wait) -> Vec<String> {
        let snapshot = self.live.snapshot();
        let of_hosts = snapshot.secrets.hosts.values().map(|(references, _)| references);
        let specs = snapshot.state.document.volumes.iter();
        let online = specs.filter(|(name, _)| snapshot.volumes[*name].is_online());
        let all: BTreeSet<_> = of_hosts.cloned().chain(online.map(|(_, spec)| spec.fabric.keys())).collect();
        let all = all.into_iter().filter(|references| *references != FabricKeys::default());
        let (files, commands) = all.partition(|it| it.secrets().all(|it| matches!(it, Secret::File(_))));

        let is_awaited = matches!(wait, Wait::ForAll);
        let files = tokio::spawn(self.clone().fetch(files, is_awaited));
        let commands = tokio::spawn(self.clone().fetch(commands, is_awaited));
        let (awaited, deadline) = match wait {
            Wait::ForAll => (vec![files, commands], None),
            Wait::ForFiles => (vec![files], Some(Instant::now() + FILE_WAIT)),
            Wait::Until(deadline) => (vec![files, commands], Some(deadline)),
        };
        let results = until(deadline, join_all(awaited)).await.unwrap_or_default();
        results.into_iter().flatten().flatten().collect()
    }

    /// Lets in the hosts that are locked, once their secrets have arrived.
    pub async fn retry(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY_PAUSE).await;
            let secrets = self.live.snapshot().secrets.clone();
            let locked: BTreeSet<_> =
                secrets.locked().map(|(name, _)| secrets.hosts[name].0.clone()).collect();
            let idle =
                locked.into_iter().filter(|references| self.fetches.users(&lock_name(references)) == 0);
            tokio::spawn(self.clone().fetch(idle.collect(), false));
        }
    }

    /// Unless it `is_awaited`, it leaves out references whose next fetch is queued already, and so is as fresh.
    async fn fetch(self: Arc<Self>, all: Vec<FabricKeys>, is_awaited: bool) -> Vec<String> {
        let shared = &SecretCache::default();
        let locks = &self.fetches;
        let fetches = FuturesUnordered::new();
        for references in all {
            let name = lock_name(&references);
            let ahead = locks.users(&name);
            if is_awaited || ahead < 2 {
                fetches.push(async move {
                    // It is held until the outcome has taken effect, so that an older one never follows a newer.
                    let lock = locks.lock(&name).await;
                    // What others have fetched in this round may be older than the wait.
                    let own = SecretCache::default();
                    let outcome = if ahead == 0 { shared } else { &own }.credentials(&references).await;
                    (references, outcome, lock)
                });
            }
        }
        let mut batches = fetches.ready_chunks(BATCH);
        let mut warnings = Vec::new();
        while let Some(batch) = batches.next().await {
            let outcomes = batch.iter().map(|(references, outcome, _)| (references, outcome)).collect();
            self.update_hosts(&outcomes, &mut warnings).await;
            self.update_back_ends(&outcomes, &mut warnings);
        }
        warnings
    }

    async fn update_hosts(&self, outcomes: &Outcomes<'_>, warnings: &mut Vec<String>) {
        if self.live.snapshot().secrets.updated(outcomes, warnings).is_none() {
            return;
        }
        let Ok(commit) = self.live.lock().await else { return };
        let mut reasons = Vec::new();
        if let Some(secrets) = self.live.snapshot().secrets.updated(outcomes, &mut reasons) {
            reasons.iter().for_each(|reason| tracing::warn!("{reason}"));
            let after = Snapshot { secrets: Arc::new(secrets), ..commit.draft() };
            // The hosts are cut off at once. Nobody needs to wait for their last commands.
            drop(self.target.set_subsystems(&after));
            commit.publish(after);
        }
    }

    fn update_back_ends(&self, outcomes: &Outcomes<'_>, warnings: &mut Vec<String>) {
        let snapshot = self.live.snapshot();
        for (name, spec) in &snapshot.state.document.volumes {
            let references = &spec.fabric.keys();
            let Some(outcome) = outcomes.get(references) else { continue };
            let Some(backend) = snapshot.volumes[name].backend() else { continue };
            match outcome {
                Ok(credentials) => {
                    backend.namespace().inspect(|namespace| namespace.set_credentials(credentials.clone()));
                }
                Err(problem) if problem.is_transient => {
                    let problem = problem.clone().in_fabric();
                    warnings.push(format!("volume {name:?} keeps the secrets that it had: {problem}"));
                }
                Err(problem) => {
                    let problem = problem.clone().in_fabric();
                    warnings.push(format!("volume {name:?} is locked: {problem}"));
                    tokio::spawn(disconnect(self.volumes.clone(), name.clone(), references.clone(), problem));
                }
            }
        }
    }
}

fn lock_name(references: &FabricKeys) -> String {
    format!("{references:?}")
}

/// Ends the connections that an old secret protects.
async fn disconnect(volumes: Arc<Volumes>, name: String, references: FabricKeys, problem: Problem) {
    let _lock = volumes.locks.lock(&name).await;
    let snapshot = volumes.live.snapshot();
    if snapshot.state.document.volumes.get(&name).is_some_and(|spec| spec.fabric.keys() == references) {
        volumes.close_for_retry(&snapshot.volumes[&name], problem).await;
    }
}
