//! When a queue authenticates with DH-HMAC-CHAP, and what a change of the secrets does to it. Runs on the
//! queue's reactor.

use forebay_block::IoBuf;
use forebay_nvme::auth;
use forebay_nvme::fabrics::DISCOVERY_NQN;
use forebay_reactor::Reactor;

use super::connector::Connector;
use crate::initiator::error::PathError;
use crate::security::chap::host::{ChapError, Messages};
use crate::security::chap::{self, End, MAX_MESSAGE_BYTES};
use crate::security::{Credentials, Parties};
use crate::transport::QueuePair;

/// A queue whose Connect has succeeded.
pub(crate) struct Authenticator<'a> {
    pub reactor: &'a Reactor,
    pub connector: &'a Connector,
    pub queue: &'a QueuePair,
    pub nqn: &'a str,
    /// Whether the controller has asked for DH-HMAC-CHAP.
    pub authenticates: bool,
}

impl Authenticator<'_> {
    /// Authenticates if the controller has asked for that, and gives the terms in words.
    pub async fn prove(&self, credentials: &Credentials) -> Result<String, PathError> {
        if self.authenticates {
            let parties = Parties { host: &self.connector.host_nqn, subsystem: self.nqn };
            let end = End { reactor: self.reactor, parties, credentials };
            return match chap::host::authenticate(end, self).await {
                Err(ChapError::Closed) => Err(self.queue.closed().await.into()),
                result => Ok(result?),
            };
        }
        // Some targets ask only on the admin queue, and most never for discovery.
        match credentials.controller.is_some() && self.queue.is_admin() && self.nqn != DISCOVERY_NQN {
            true => Err(PathError::NoAuthentication),
            false => Ok(String::new()),
        }
    }

    /// Proves each new secret, until the queue must be connected again. `proved` gets the new terms.
    pub async fn follow(&self, mut used: Credentials, proved: impl Fn(String)) -> PathError {
        let mut changes = self.connector.credentials.subscribe();
        loop {
            let new =
                changes.wait_for(|new| *new != used).await.expect("the sender is in `connector`").clone();
            if new.tls != used.tls {
                return PathError::TlsKeyChanged;
            }
            match self.prove(&new).await {
                Ok(terms) => proved(terms),
                Err(cause) => return cause,
            }
            used = new;
        }
    }

    async fn run(&self, command: fn(u32) -> forebay_nvme::Command, buf: &mut IoBuf) -> Result<(), ChapError> {
        let completion = self.queue.submit(command(buf.len() as u32), buf).await;
        let status = completion.map_err(|_| ChapError::Closed)?.status;
        status.is_success().then_some(()).ok_or(ChapError::Status(status))
    }
}

impl Messages for Authenticator<'_> {
    async fn send(&self, message: &[u8]) -> Result<(), ChapError> {
        self.run(auth::send, &mut IoBuf::copy_of(message)).await
    }

    async fn receive(&self) -> Result<Vec<u8>, ChapError> {
        let mut buf = IoBuf::zeroed(MAX_MESSAGE_BYTES);
        self.run(auth::receive, &mut buf).await.map(|()| buf.to_vec())
    }
}
