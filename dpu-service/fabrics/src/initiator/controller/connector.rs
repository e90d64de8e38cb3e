//! Opens a path's queues as one host, and sends their Connect. Runs on each queue's reactor.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use forebay_block::IoBuf;
use forebay_net::Network;
use forebay_nvme::fabrics::{ANY_CONTROLLER, BadParameter, Connect, ConnectData, Connected, DISCOVERY_NQN};
use forebay_nvme::{Status, Text};
use forebay_reactor::Reactor;
use tokio::sync::watch;
use uuid::Uuid;
use zerocopy::IntoBytes;

use crate::initiator::error::PathError;
use crate::initiator::options::InitiatorOptions;
use crate::security::psk::Psk;
use crate::security::{Credentials, Parties};
use crate::transport::{self, QueuePair, QueueSetup};

/// Who we are to a path's target, and how we reach it. All reactors share it.
pub(crate) struct Connector {
    pub network: Arc<dyn Network>,
    pub host_nqn: String,
    pub host_id: Uuid,
    pub options: InitiatorOptions,
    pub credentials: watch::Sender<Credentials>,
    /// Which way of deriving the TLS key last worked. Relaxed: it is only a hint.
    pub psk_hint: AtomicUsize,
}

impl Connector {
    /// Opens an admin queue, and also gives the key that its I/O queues are to use. A target looks at one
    /// identity only, so each way of deriving the key takes a connection; the last that worked goes first.
    pub async fn open_admin(
        &self,
        reactor: &Reactor,
        credentials: &Credentials,
        nqn: &str,
        setup: QueueSetup,
    ) -> Result<(QueuePair, Option<Arc<Psk>>), PathError> {
        let is_discovery = nqn == DISCOVERY_NQN;
        let parties = Parties { host: &self.host_nqn, subsystem: nqn };
        let mut psks: Vec<_> =
            credentials.tls.iter().flat_map(|key| Psk::derive(key, parties)).enumerate().collect();
        psks.sort_by_key(|(index, _)| *index != self.psk_hint.load(Ordering::Relaxed));
        let mut refusal = None;
        for (index, psk) in psks {
            let setup = QueueSetup { digests: self.options.digests(true), ..setup };
            match transport::open(reactor, &*self.network, setup, Some(&psk)).await {
                Err(cause) if matches!(*cause, transport::Error::Handshake(_)) => refusal = Some(cause),
                Err(cause) => return Err(cause.into()),
                Ok(queue) => {
                    if !is_discovery {
                        self.psk_hint.store(index, Ordering::Relaxed);
                    }
                    return Ok((queue, Some(psk.into())));
                }
            }
        }
        match refusal {
            // Discovery gives only addresses, and whatever answers there must then have the key.
            Some(cause) if !is_discovery => Err(PathError::TlsRefused { host: self.host_nqn.clone(), cause }),
            _ => Ok((transport::open(reactor, &*self.network, setup, None).await?, None)),
        }
    }

    /// Makes a queue part of a controller.
    pub async fn connect(&self, queue: &QueuePair, nqn: &str) -> Result<Connected, PathError> {
        let QueueSetup { qid, cntlid, depth, .. } = queue.setup;
        let is_admin = queue.is_admin();
        // One entry of a queue always stays empty.
        let entries = u32::from(depth) + 1;
        let keep_alive_ms = if is_admin { self.options.keep_alive.as_millis() as u32 } else { 0 };
        let connect = Connect { format: 0, qid, entries, no_flow_control: !is_admin, keep_alive_ms };
        let data = ConnectData {
            host_id: self.host_id.into_bytes(),
            cntlid: if is_admin { ANY_CONTROLLER } else { cntlid }.into(),
            subnqn: Text::terminated(nqn),
            hostnqn: Text::terminated(&self.host_nqn),
            ..Default::default()
        };
        let completion = queue.submit(connect.command(), &mut IoBuf::copy_of(data.as_bytes())).await?;
        let result = completion.result as u32;
        let connected = Connected::from_bits(result);
        match completion.status.kind() {
            Status::SUCCESS if connected.needs_secure_channel() => Err(PathError::NeedsConcatenation),
            Status::SUCCESS => Ok(connected),
            Status::CONNECT_INVALID_HOST => Err(PathError::HostRefused(self.host_nqn.clone())),
            Status::CONNECT_INVALID_PARAMETERS if BadParameter::from_bits(result) == BadParameter::SUBNQN => {
                Err(PathError::NoSubsystem(nqn.into()))
            }
            _ => Err(PathError::ConnectRefused(completion.status)),
        }
    }
}
