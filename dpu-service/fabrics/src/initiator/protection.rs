//! Protects one queue to a controller: the choice of a TLS key, DH-HMAC-CHAP, and following changes of
//! the secrets. Runs on the queue's reactor. Errors are sentences for the path's record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_block::IoBuf;
use forebay_nvme::auth;
use forebay_nvme::fabrics::DISCOVERY_NQN;
use forebay_reactor::Reactor;

use super::admin::complete;
use super::device::Core;
use super::{OpenError, Opened, QueuePair, QueueSetup};
use crate::Credentials;
use crate::security::Parties;
use crate::security::chap::MAX_MESSAGE_BYTES;
use crate::security::chap::host::{self, Messages};
use crate::security::psk::Psk;

/// Opens an admin queue, and also gives the key that its I/O queues are to use. A target looks at one
/// identity only, so each way of deriving the key takes a connection; the last that worked goes first.
pub(super) async fn open_admin(
    reactor: &Reactor,
    core: &Core,
    credentials: &Credentials,
    (address, nqn): (SocketAddr, &str),
    setup: QueueSetup,
) -> Result<(Opened, Option<Arc<Psk>>), String> {
    let (is_discovery, parties) = (nqn == DISCOVERY_NQN, Parties { host: &core.host.nqn, subsystem: nqn });
    let derived = credentials.tls.iter().flat_map(|key| Psk::derive(key, parties));
    let mut ways: Vec<_> = derived.map(Arc::new).map(Some).enumerate().collect();
    // Relaxed: it is only a hint.
    ways.sort_by_key(|(index, _)| *index != core.psk_hint.load(Ordering::Relaxed));
    // Discovery gives only addresses, and whatever answers there must then have the key.
    if ways.is_empty() || is_discovery {
        ways.push((0, None));
    }
    let mut last_cause = String::new();
    for (index, psk) in ways {
        let setup = QueueSetup { digests: core.options.digests(psk.is_some()), ..setup };
        match core.host.open_queue(reactor, address, setup, psk.as_deref()).await {
            Ok(opened) => {
                if !is_discovery {
                    core.psk_hint.store(index, Ordering::Relaxed);
                }
                return Ok((opened, psk));
            }
            Err(OpenError::Handshake(cause)) => last_cause = cause,
            Err(OpenError::Other(cause)) => return Err(cause),
        }
    }
    Err(format!("the target has no TLS, or not this `tls_key` for host {:?} ({last_cause})", parties.host))
}

/// A queue whose Connect has succeeded.
pub(super) struct Guard<'a> {
    pub reactor: &'a Reactor,
    pub core: &'a Core,
    pub queue: &'a dyn QueuePair,
    pub nqn: &'a str,
    pub is_admin: bool,
    /// Whether the controller has asked for DH-HMAC-CHAP.
    pub authenticates: bool,
}

impl Guard<'_> {
    /// Authenticates if the controller has asked for that, and gives the terms in words.
    pub async fn prove(&self, credentials: &Credentials) -> Result<String, String> {
        if self.authenticates {
            let parties = Parties { host: &self.core.host.nqn, subsystem: self.nqn };
            return host::authenticate(self.reactor, self, parties, credentials).await;
        }
        // Some targets ask only on the admin queue, and most never for discovery.
        match credentials.controller.is_some() && self.is_admin && self.nqn != DISCOVERY_NQN {
            true => Err("the target does not authenticate, though `fabric` has a `dhchap_ctrl_key`".into()),
            false => Ok(String::new()),
        }
    }

    /// Proves each new secret, until the queue must be connected again. `proved` gets the new terms.
    pub async fn follow(&self, mut used: Credentials, proved: impl Fn(String)) -> String {
        let mut changes = self.core.credentials.subscribe();
        loop {
            let new = changes.wait_for(|new| *new != used).await.expect("the sender is in `core`").clone();
            if new.tls != used.tls {
                return "the TLS key has changed".into();
            }
            match self.prove(&new).await {
                Ok(terms) => proved(terms),
                Err(cause) => return cause,
            }
            used = new;
        }
    }

    async fn run(&self, command: fn(u32) -> forebay_nvme::Command, buf: &mut IoBuf) -> Result<(), String> {
        match complete(self.queue, command(buf.len() as u32), buf).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the target refused DH-HMAC-CHAP: {status}")),
        }
    }
}

impl Messages for Guard<'_> {
    async fn send(&self, message: &[u8]) -> Result<(), String> {
        self.run(auth::send, &mut IoBuf::copy_of(message)).await
    }

    async fn receive(&self) -> Result<Vec<u8>, String> {
        let mut buf = IoBuf::zeroed(MAX_MESSAGE_BYTES);
        self.run(auth::receive, &mut buf).await.map(|()| buf.to_vec())
    }
}
