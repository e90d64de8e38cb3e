//! The secrets of NVMe-oF hosts, and of back ends that stay connected. Each apply fetches them again, so
//! that one which has been replaced under its old reference takes effect too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_document::{Document, FabricKeys, Fault, Host};
use forebay_fabrics::Credentials;
use futures_util::future::join_all;

use crate::Service;
use crate::keys::Keys;
use crate::live::Live;
use crate::volumes::Problem;

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long a change waits for secrets whose references it leaves alone. It may be an urgent revocation.
const BYSTANDER_PATIENCE: Duration = Duration::from_secs(2);

/// A tenant's name and its host's NQN.
type HostName = (String, String);

#[derive(Clone, Default)]
pub(crate) struct Secrets {
    /// Only hosts that have secrets, each with its references and what they gave or why they did not.
    hosts: BTreeMap<HostName, (FabricKeys, Result<Credentials, String>)>,
}

/// What an apply has fetched.
pub(crate) struct Fetched {
    pub secrets: Arc<Secrets>,
    pub warnings: Vec<String>,
    volumes: BTreeMap<String, Credentials>,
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

impl Fetched {
    pub async fn new(live: &Live, document: &Document) -> Result<Self, Fault> {
        let keys = &Keys::default();
        let tenants = document.tenants.iter();
        let mut hosts: Vec<_> = tenants
            .flat_map(|(name, tenant)| tenant.hosts.iter().enumerate().map(move |host| (name, host)))
            .collect();
        hosts.retain(|(_, (_, host))| host.keys != FabricKeys::default());
        // The others connect anew, and fetch their secrets for that.
        let mut volumes: Vec<_> =
            document.volumes.iter().map(|(name, volume)| (name, &volume.fabric.keys)).collect();
        volumes.retain(|&(name, references)| {
            *references != FabricKeys::default()
                && live.volumes.get(name).is_some_and(|slot| slot.problem().is_none())
                && live.state.document.volumes[name].fabric.keys == *references
        });
        let is_change = live.state.document != *document;
        let fetch = async |references: &FabricKeys, is_left_alone: bool| {
            if !(is_change && is_left_alone) {
                return keys.credentials(references).await;
            }
            let late =
                format!("they did not arrive within {BYSTANDER_PATIENCE:?}; apply again to wait longer");
            let fetched = tokio::time::timeout(BYSTANDER_PATIENCE, keys.credentials(references)).await;
            fetched.unwrap_or_else(|_| Err(Problem::key_unavailable(late)))
        };
        let mut fetches = Vec::new();
        for (tenant, (_, host)) in &hosts {
            let had = live.secrets.hosts.get(&((*tenant).clone(), host.nqn.clone()));
            fetches.push(fetch(&host.keys, had.is_some_and(|(references, _)| *references == host.keys)));
        }
        for (_, references) in &volumes {
            fetches.push(fetch(references, true));
        }
        let mut results = join_all(fetches).await;
        let of_volumes = results.split_off(hosts.len());

        let (mut secrets, mut warnings) = (Secrets::default(), Vec::new());
        for ((tenant, (index, host)), result) in hosts.into_iter().zip(results) {
            let name = (tenant.clone(), host.nqn.clone());
            let result = result.map_or_else(
                |problem| {
                    let kept = fall_back(live, &name, host, &problem)
                        .ok_or_else(|| Fault::in_host(tenant, index, Some(problem.field), &problem.reason))?;
                    let effect =
                        if kept.is_ok() { "keeps the secrets that it had" } else { "is refused for now" };
                    warnings.push(format!(
                        "host {:?} of tenant {tenant:?} {effect}: {}",
                        host.nqn, problem.reason
                    ));
                    Ok(kept)
                },
                |credentials| Ok(Ok(credentials)),
            )?;
            secrets.hosts.insert(name, (host.keys.clone(), result));
        }
        let mut fetched = Self { secrets: Arc::new(secrets), warnings, volumes: BTreeMap::new() };
        for ((name, _), result) in volumes.into_iter().zip(of_volumes) {
            match result.map_err(Problem::in_fabric) {
                Ok(credentials) => drop(fetched.volumes.insert(name.clone(), credentials)),
                Err(problem) => fetched
                    .warnings
                    .push(format!("volume {name:?} keeps the secrets that it had: {}", problem.reason)),
            }
        }
        Ok(fetched)
    }

    pub fn give_to_back_ends(&self, live: &Live) {
        for (name, credentials) in &self.volumes {
            if let Some(namespace) = live.volumes[name].placement().and_then(|it| it.store.namespace()) {
                namespace.set_credentials(credentials.clone());
            }
        }
    }
}

/// What a host has if its secrets cannot be fetched, unless the document is to be refused for that. It
/// never is for a host that it leaves alone, and a host that works is not given up for references that do not.
fn fall_back(
    live: &Live,
    name: &HostName,
    host: &Host,
    problem: &Problem,
) -> Option<Result<Credentials, String>> {
    let saved =
        live.state.document.tenants.get(&name.0).and_then(|it| it.hosts.iter().find(|it| it.nqn == name.1));
    let (is_same, locked) = (saved == Some(host), Err(problem.reason.clone()));
    match live.secrets.hosts.get(name) {
        Some((_, Ok(credentials))) if is_same => Some(Ok(credentials.clone())),
        _ if is_same => Some(locked),
        _ if problem.refuses => None,
        Some((_, Ok(_))) => None,
        None if saved.is_some() => None,
        _ => Some(locked),
    }
}

/// Lets in the hosts that are locked, once their secrets have arrived.
pub(crate) async fn retry(service: Arc<Service>) {
    loop {
        tokio::time::sleep(RETRY_PAUSE).await;
        let (before, keys) = (service.live().secrets.clone(), Keys::default());
        let fetch = async |name: &HostName| (name.clone(), keys.credentials(&before.hosts[name].0).await);
        let mut fetches = Vec::new();
        for (name, _) in before.locked() {
            fetches.push(fetch(name));
        }
        let mut results = join_all(fetches).await;
        results.retain(|(name, result)| {
            result.as_ref().err().map(|it| &it.reason) != before.hosts[name].1.as_ref().err()
        });
        if results.is_empty() {
            continue;
        }
        let Ok(turn) = service.turn().await else { return };
        let mut after = Live::clone(&service.live());
        // Otherwise an apply has come in between, and has fetched them itself.
        if Arc::ptr_eq(&after.secrets, &before) {
            for (name, result) in results {
                let entry = Arc::make_mut(&mut after.secrets).hosts.get_mut(&name).expect("it was locked");
                entry.1 = result.map_err(|problem| problem.reason);
            }
            service.listeners.set_subsystems(&after).await;
            turn.publish(after);
        }
    }
}
