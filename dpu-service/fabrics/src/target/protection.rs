//! Which protection a host must have, and whether a connection has it. Any thread may ask.

use std::sync::Arc;

use forebay_nvme::fabrics::DISCOVERY_NQN;

use super::{HostConfig, Queue};
use crate::TlsKey;
use crate::security::psk::{Psk, parties_of};

/// What a connection's TLS handshake has shown.
#[derive(Clone)]
pub(super) struct Tls {
    identity: String,
    pub key: Arc<TlsKey>,
    pub cipher_suite: String,
}

impl Tls {
    /// Whether its key was derived for this host and this subsystem.
    pub fn names(&self, host: &str, subsystem: Option<&str>) -> bool {
        parties_of(&self.identity).is_some_and(|it| it.host == host && Some(it.subsystem) == subsystem)
    }
}

/// How a controller's admin queue is protected.
#[derive(Clone)]
pub(super) struct Protection {
    pub tls: Option<Tls>,
    /// Whether its host was asked to authenticate.
    pub authenticates: bool,
}

impl HostConfig {
    pub(super) fn tls_key(&self) -> Option<&Arc<TlsKey>> {
        self.credentials.as_ref()?.tls.as_ref()
    }

    pub(super) fn must_use_tls(&self) -> bool {
        self.requires_tls || self.tls_key().is_some()
    }

    pub(super) fn must_authenticate(&self) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| credentials.host.is_some())
    }

    /// Why the host may not use a connection, if it may not.
    pub(super) fn check_tls(&self, tls: Option<&Tls>) -> Result<(), &'static str> {
        match tls {
            Some(tls) if Some(&tls.key) != self.tls_key() => Err("its TLS key has changed"),
            None if self.requires_tls => Err("its tenant requires TLS"),
            None if self.must_use_tls() => Err("it has a `tls_key`, and must use TLS"),
            _ => Ok(()),
        }
    }

    /// Whether a controller that the host got earlier may go on.
    pub(super) fn accepts(&self, protection: &Protection) -> bool {
        self.credentials.is_some()
            && self.check_tls(protection.tls.as_ref()).is_ok()
            && (protection.authenticates || !self.must_authenticate())
    }
}

impl Queue {
    /// The TLS PSKs with this identity. For discovery, a host may use its key of any subsystem.
    pub fn find_psks(&self, identity: &str) -> Vec<Psk> {
        const MAX_KEYS: usize = 8;
        let Some(parties) = parties_of(identity) else { return Vec::new() };
        let mut keys = Vec::new();
        let registry = self.connection.shared.registry.lock();
        let named: Vec<_> = match parties.subsystem {
            DISCOVERY_NQN => registry.subsystems.values().collect(),
            nqn => registry.subsystems.get(nqn).into_iter().collect(),
        };
        for key in named.iter().filter_map(|subsystem| subsystem.host(parties.host)?.tls_key().cloned()) {
            if keys.len() < MAX_KEYS && !keys.contains(&key) {
                keys.push(key);
            }
        }
        drop(registry);
        keys.iter().flat_map(|key| Psk::derive(key, parties)).filter(|psk| psk.identity == identity).collect()
    }

    /// Records that the connection runs under TLS, before its first command.
    pub fn secured_by(&self, psk: Psk, cipher_suite: String) {
        self.tls.get_or_init(|| Tls { identity: psk.identity, key: psk.source, cipher_suite });
    }
}
