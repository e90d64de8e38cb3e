//! Opens a device's queues as one host, and sends their Connect. Runs on each queue's reactor.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_block::IoBuf;
use forebay_net::Network;
use forebay_nvme::fabrics::{BadParameter, Connect, ConnectData, Connected, DISCOVERY_NQN};
use forebay_nvme::{Command, Completion, Status, Text};
use forebay_reactor::Reactor;
use tokio::sync::watch;
use uuid::Uuid;
use zerocopy::IntoBytes;

use crate::initiator::error::PathError;
use crate::initiator::options::InitiatorOptions;
use crate::security::psk::Psk;
use crate::security::{Credentials, Parties};
use crate::transport::{self, Opened, QueuePair, QueueSetup};

/// Who we are to a device's targets, and how we reach them. All reactors share it.
pub(crate) struct Connector {
    pub network: Arc<dyn Network>,
    pub host_nqn: String,
    pub host_id: Uuid,
    pub options: InitiatorOptions,
    pub credentials: watch::Sender<Credentials>,
    /// Which way of deriving the TLS key last worked. Relaxed: it is only a hint.
    pub psk_hint: AtomicUsize,
}

/// Runs a command to its completion, whatever the status.
pub(crate) async fn complete(
    queue: &dyn QueuePair,
    command: Command,
    buf: &mut IoBuf,
) -> Result<Completion, PathError> {
    match queue.submit(command, buf).await {
        Ok(completion) => Ok(completion),
        Err(_) => Err(queue.closed().await.into()),
    }
}

impl Connector {
    /// Opens an admin queue, and also gives the key that its I/O queues are to use. A target looks at one
    /// identity only, so each way of deriving the key takes a connection; the last that worked goes first.
    pub async fn open_admin(
        &self,
        reactor: &Reactor,
        credentials: &Credentials,
        address: SocketAddr,
        nqn: &str,
        setup: QueueSetup,
    ) -> Result<(Opened, Option<Arc<Psk>>), PathError> {
        let is_discovery = nqn == DISCOVERY_NQN;
        let parties = Parties { host: &self.host_nqn, subsystem: nqn };
        let mut psks: Vec<_> =
            credentials.tls.iter().flat_map(|key| Psk::derive(key, parties)).enumerate().collect();
        psks.sort_by_key(|(index, _)| *index != self.psk_hint.load(Ordering::Relaxed));
        let mut refusal = None;
        for (index, psk) in psks {
            let setup = QueueSetup { digests: self.options.digests(true), ..setup };
            match transport::open(reactor, &*self.network, address, setup, Some(&psk)).await {
                Err(cause) if matches!(*cause, transport::Error::Handshake(_)) => refusal = Some(cause),
                Err(cause) => return Err(cause.into()),
                Ok(opened) => {
                    if !is_discovery {
                        self.psk_hint.store(index, Ordering::Relaxed);
                    }
                    return Ok((opened, Some(psk.into())));
                }
            }
        }
        match refusal {
            // Discovery gives only addresses, and whatever answers there must then have the key.
            Some(cause) if !is_discovery => Err(PathError::TlsRefused { host: self.host_nqn.clone(), cause }),
            _ => Ok((transport::open(reactor, &*self.network, address, setup, None).await?, None)),
        }
    }

    /// Makes a queue part of a controller.
    pub async fn connect(
        &self,
        queue: &dyn QueuePair,
        connect: Connect,
        nqn: &str,
        cntlid: u16,
    ) -> Result<Connected, PathError> {
        let data = ConnectData {
            host_id: self.host_id.into_bytes(),
            cntlid: cntlid.into(),
            subnqn: Text::terminated(nqn),
            hostnqn: Text::terminated(&self.host_nqn),
            ..Default::default()
        };
        let completion = complete(queue, connect.command(), &mut IoBuf::copy_of(data.as_bytes())).await?;
        let result = completion.result.get() as u32;
        let connected = Connected::from_bits(result);
        match completion.status().kind() {
            Status::SUCCESS if connected.needs_secure_channel() => Err(PathError::NeedsConcatenation),
            Status::SUCCESS => Ok(connected),
            Status::CONNECT_INVALID_HOST => Err(PathError::HostRefused(self.host_nqn.clone())),
            Status::CONNECT_INVALID_PARAMETERS if BadParameter::from_bits(result) == BadParameter::SUBNQN => {
                Err(PathError::NoSubsystem(nqn.into()))
            }
            _ => Err(PathError::ConnectRefused(completion.status())),
        }
    }
}
