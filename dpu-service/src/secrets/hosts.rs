//! The secrets with which NVMe-oF hosts authenticate to the target. Runs on Tokio.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_document::{Document, FabricKeys, Fault, Host};
use forebay_fabrics::Credentials;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::cache::SecretCache;
use crate::problem::Problem;
use crate::support::until;

/// A tenant's name and its host's NQN.
pub(crate) type HostName = (String, String);
/// What a host's or a back end's references gave.
pub(crate) type Outcome = Result<Credentials, Problem>;

#[derive(Clone, Default)]
pub(crate) struct HostSecrets {
    /// Only the hosts that have secrets, each with its references and their outcome.
    pub hosts: BTreeMap<HostName, (FabricKeys, Outcome)>,
}

/// The secrets of the hosts that a change adds, or gives other references.
pub(crate) struct NewHostSecrets(BTreeMap<HostName, Outcome>);

impl HostSecrets {
    /// `None` while they are unavailable.
    pub fn of(&self, tenant: &str, host: &Host) -> Option<Credentials> {
        match self.hosts.get(&(tenant.into(), host.nqn.clone())) {
            Some((_, credentials)) => credentials.clone().ok(),
            None => (!host.has_secrets()).then(Credentials::default),
        }
    }

    /// The hosts that are refused for want of their secrets.
    pub fn locked(&self) -> impl Iterator<Item = (&HostName, &Problem)> {
        self.hosts.iter().filter_map(|(name, (_, outcome))| Some((name, outcome.as_ref().err()?)))
    }

    /// The secrets as fresh `outcomes` leave them, if that is any different.
    pub fn updated(
        &self,
        outcomes: &BTreeMap<&FabricKeys, &Outcome>,
        warnings: &mut Vec<String>,
    ) -> Option<Self> {
        let mut next = None;
        for (name @ (tenant, nqn), (references, had)) in &self.hosts {
            let Some(&outcome) = outcomes.get(references) else { continue };
            if let Err(problem) = outcome {
                if had.is_ok() && problem.is_transient {
                    warnings.push(format!(
                        "host {nqn:?} of tenant {tenant:?} keeps the secrets that it had: {problem}"
                    ));
                    continue;
                }
                warnings.push(refusal(name, problem));
            }
            if outcome != had {
                let next = next.get_or_insert_with(|| self.clone());
                next.hosts.insert(name.clone(), (references.clone(), outcome.clone()));
            }
        }
        next
    }
}

/// Each with its place in its tenant's list.
fn hosts_with_secrets(document: &Document) -> impl Iterator<Item = (&String, usize, &Host)> {
    let tenants = document.tenants.iter();
    let hosts = tenants
        .flat_map(|(name, it)| it.hosts.iter().enumerate().map(move |(index, host)| (name, index, host)));
    hosts.filter(|(_, _, host)| host.has_secrets())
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

impl NewHostSecrets {
    /// Refuses a malformed secret. A host that works with what it `had` is not given up for references that do not.
    pub async fn fetch(
        had: &HostSecrets,
        before: &Document,
        next: &Document,
        deadline: Option<Instant>,
    ) -> Result<Self, Fault> {
        let cache = SecretCache::default();
        let hosts = changed_hosts(before, next);
        let mut fetches = Vec::new();
        for (_, _, host) in &hosts {
            fetches.push(until(deadline, async { cache.credentials(&host.keys()).await }));
        }
        let mut fetched = BTreeMap::new();
        for ((tenant, index, host), outcome) in hosts.iter().zip(join_all(fetches).await) {
            let outcome = outcome.unwrap_or_else(not_yet);
            let saved = find_host(before, tenant, &host.nqn);
            let works = saved.is_some_and(|saved| had.of(tenant, saved).is_some()) && deadline.is_none();
            if let Err(problem) = &outcome
                && (problem.is_mistake || works)
            {
                return Err(Fault::in_host(tenant, *index, Some(problem.field), &problem.reason));
            }
            fetched.insert((tenant.clone(), host.nqn.clone()), outcome);
        }
        Ok(Self(fetched))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(name, outcome)| Some(refusal(name, outcome.as_ref().err()?)))
    }

    /// Gives the secrets of all hosts of `next`. Those that were not fetched keep what they `had`.
    pub fn merge(mut self, had: &HostSecrets, next: &Document) -> Arc<HostSecrets> {
        let mut secrets = HostSecrets::default();
        for (tenant, _, host) in hosts_with_secrets(next) {
            let name = (tenant.clone(), host.nqn.clone());
            let kept = || had.hosts.get(&name).map_or_else(not_yet, |(_, outcome)| outcome.clone());
            let outcome = self.0.remove(&name).unwrap_or_else(kept);
            secrets.hosts.insert(name, (host.keys(), outcome));
        }
        Arc::new(secrets)
    }
}

fn not_yet() -> Outcome {
    Err(Problem::key_unavailable("its secrets have not arrived yet"))
}

fn refusal((tenant, nqn): &HostName, problem: &Problem) -> String {
    format!("host {nqn:?} of tenant {tenant:?} is refused for now: {problem}")
}
