//! Which protection a host must have, and whether a connection has it. Any thread may ask.

use std::sync::Arc;

use crate::security::TlsKey;
use crate::security::psk::parties_of;
use crate::target::config::HostConfig;

/// What a connection's TLS handshake has shown.
#[derive(Clone)]
pub(crate) struct Tls {
    pub identity: String,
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
pub(crate) struct Protection {
    pub tls: Option<Tls>,
    /// Whether its host was asked to authenticate.
    pub authenticates: bool,
}

impl HostConfig {
    pub(crate) fn tls_key(&self) -> Option<&Arc<TlsKey>> {
        self.credentials.as_ref()?.tls.as_ref()
    }

    pub(crate) fn must_use_tls(&self) -> bool {
        self.requires_tls || self.tls_key().is_some()
    }

    pub(crate) fn must_authenticate(&self) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| credentials.host.is_some())
    }

    /// Why the host may not use a connection, if it may not.
    pub(crate) fn check_tls(&self, tls: Option<&Tls>) -> Result<(), &'static str> {
        match tls {
            Some(tls) if Some(&tls.key) != self.tls_key() => Err("its TLS key has changed"),
            None if self.requires_tls => Err("its tenant requires TLS"),
            None if self.must_use_tls() => Err("it has a `tls_key`, and must use TLS"),
            _ => Ok(()),
        }
    }

    /// Whether a controller that the host got earlier may go on.
    pub(crate) fn accepts(&self, protection: &Protection) -> bool {
        self.credentials.is_some()
            && self.check_tls(protection.tls.as_ref()).is_ok()
            && (protection.authenticates || !self.must_authenticate())
    }
}
