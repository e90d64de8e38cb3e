//! The discovery log, which shows a host only the subsystems that list it.

use std::net::SocketAddr;

use forebay_block::IoBuf;
use forebay_nvme::admin::GetLog;
use forebay_nvme::fabrics::ANY_CONTROLLER;
use forebay_nvme::log::{AddressFamily, DiscoveryEntry, DiscoveryHeader, SubsystemKind};
use forebay_nvme::rdma::ADDRESS_SUBTYPE;
use forebay_nvme::{Status, Text};
use zerocopy::IntoBytes;

use super::admin::INVALID_FIELD;
use super::controller::{Controller, Role};
use super::events::Event;
use super::registry::Registry;
use super::request::Reply;
use super::{MAX_QUEUE_ENTRIES, Shared};
use crate::Transport;

/// The size of the header too.
const RECORD_BYTES: usize = size_of::<DiscoveryEntry>();
/// How much longer than the log a read may be. Anyone may ask, so the answer must be cheap.
// limit: discovery.overread-bytes
pub(super) const MAX_OVERREAD_BYTES: u64 = 128 << 10;

#[derive(PartialEq, Eq)]
pub(super) struct Listing {
    nqn: String,
    port_id: u16,
    transport: Transport,
    address: SocketAddr,
    requires_tls: bool,
}

/// The log's records for a host that reached us at `local`.
pub(super) fn listings(registry: &Registry, host_nqn: &str, local: SocketAddr) -> Vec<Listing> {
    let mut addresses = Vec::new();
    for port in &registry.ports {
        for address in port.report().bound.unwrap_or_default() {
            // Of a wildcard's many addresses we know one that works for this host, in one family.
            if !address.ip().is_unspecified() {
                addresses.push((port, address));
            } else if address.is_ipv4() == local.is_ipv4() {
                addresses.push((port, SocketAddr::new(local.ip(), address.port())));
            }
        }
    }
    let visible = registry.subsystems.values().filter_map(|it| Some((it, it.host(host_nqn)?)));
    visible
        .flat_map(|(subsystem, host)| {
            addresses.iter().map(move |&(port, address)| Listing {
                nqn: subsystem.nqn.clone(),
                port_id: port.id,
                transport: port.endpoint.transport,
                address,
                requires_tls: host.must_use_tls(),
            })
        })
        .filter(|listing| !(listing.requires_tls && listing.transport == Transport::Rdma))
        .collect()
}

/// Brings a discovery controller's records up to date, with an event if they were not.
pub(super) fn announce(registry: &Registry, controller: &Controller) {
    let Role::Discovery(known) = &controller.role else { return };
    let (current, mut known) = (listings(registry, &controller.host_nqn, controller.local), known.lock());
    if *known != current {
        *known = current;
        controller.events.raise(Event::Discovery);
    }
}

pub(super) fn log(shared: &Shared, controller: &Controller, get: GetLog) -> Result<Reply, Status> {
    let Role::Discovery(listings) = &controller.role else {
        return Err(Status::INVALID_LOG_PAGE.do_not_retry());
    };
    // The records change only under this lock, together with the generation.
    let registry = shared.registry.lock();
    let listings = listings.lock();
    let log_bytes = ((1 + listings.len()) * RECORD_BYTES) as u64;
    if get.offset > log_bytes || get.len_bytes > log_bytes + MAX_OVERREAD_BYTES {
        return Err(INVALID_FIELD);
    }
    let (genctr, numrec) = (registry.generation.into(), (listings.len() as u64).into());
    let (start, len) = (get.offset as usize, get.len_bytes as usize);
    let mut window = Vec::new();
    for record in start / RECORD_BYTES..(start + len).div_ceil(RECORD_BYTES) {
        match record.checked_sub(1).map(|index| listings.get(index)) {
            None => window.extend(DiscoveryHeader { genctr, numrec, ..Default::default() }.as_bytes()),
            Some(Some(listing)) => window.extend(listing.entry().as_bytes()),
            Some(None) => window.extend([0; RECORD_BYTES]),
        }
    }
    Ok(Reply { result: 0, data: IoBuf::copy_of(&window[start % RECORD_BYTES..][..len]) })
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
            trtype: crate::transport::kind(self.transport),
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
