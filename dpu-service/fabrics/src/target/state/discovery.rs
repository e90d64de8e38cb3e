//! The records of the discovery log, and their wire format. A host sees only the subsystems that list it.

use std::net::SocketAddr;

use forebay_block::IoBuf;
use forebay_net::address::Transport;
use forebay_nvme::Text;
use forebay_nvme::admin::GetLog;
use forebay_nvme::fabrics::ANY_CONTROLLER;
use forebay_nvme::log::{AddressFamily, DiscoveryEntry, DiscoveryHeader, SubsystemKind};
use forebay_nvme::rdma::ADDRESS_SUBTYPE;
use zerocopy::IntoBytes;

use crate::transport::{self, MAX_QUEUE_ENTRIES};

/// The size of the header too.
const RECORD_BYTES: usize = size_of::<DiscoveryEntry>();
/// How much longer than the log a read may be. Anyone may ask, so the answer must be cheap.
// limit: discovery.overread-bytes
pub(crate) const MAX_OVERREAD_BYTES: u64 = 128 << 10;

#[derive(PartialEq, Eq)]
pub(crate) struct Listing {
    pub nqn: String,
    pub port_id: u16,
    pub transport: Transport,
    pub address: SocketAddr,
    pub requires_tls: bool,
}

/// Reads part of the log, unless that lies too far beyond its end.
pub(crate) fn read(listings: &[Listing], generation: u64, get: GetLog) -> Option<IoBuf> {
    let log_bytes = ((1 + listings.len()) * RECORD_BYTES) as u64;
    if get.offset > log_bytes || get.len_bytes > log_bytes + MAX_OVERREAD_BYTES {
        return None;
    }
    let genctr = generation.into();
    let numrec = (listings.len() as u64).into();
    let start = get.offset as usize;
    let len = get.len_bytes as usize;
    let mut window = Vec::new();
    for record in start / RECORD_BYTES..(start + len).div_ceil(RECORD_BYTES) {
        match record.checked_sub(1).map(|index| listings.get(index)) {
            None => window.extend(DiscoveryHeader { genctr, numrec, ..Default::default() }.as_bytes()),
            Some(Some(listing)) => window.extend(listing.entry().as_bytes()),
            Some(None) => window.extend([0; RECORD_BYTES]),
        }
    }
    Some(IoBuf::copy_of(&window[start % RECORD_BYTES..][..len]))
}

impl Listing {
    fn entry(&self) -> DiscoveryEntry {
        let mut tsas = [0; 256];
        if self.transport == Transport::Rdma {
            tsas[..ADDRESS_SUBTYPE.len()].copy_from_slice(&ADDRESS_SUBTYPE);
        } else if self.requires_tls {
            tsas[0] = DiscoveryEntry::TLS_1_3;
        }
        let channel = match self.requires_tls {
            true => DiscoveryEntry::SECURE_CHANNEL_REQUIRED,
            false => DiscoveryEntry::SECURE_CHANNEL_NOT_REQUIRED,
        };
        DiscoveryEntry {
            trtype: transport::kind(self.transport),
            tsas,
            adrfam: if self.address.is_ipv4() { AddressFamily::IPV4 } else { AddressFamily::IPV6 },
            subtype: SubsystemKind::NVM,
            treq: channel | DiscoveryEntry::FLOW_CONTROL_OPTIONAL,
            portid: self.port_id.into(),
            cntlid: ANY_CONTROLLER.into(),
            asqsz: (MAX_QUEUE_ENTRIES as u16).into(),
            trsvcid: Text::padded(&self.address.port().to_string()),
            subnqn: Text::terminated(&self.nqn),
            traddr: Text::padded(&self.address.ip().to_string()),
            ..Default::default()
        }
    }
}
