//! Finds a device's paths in a discovery controller's log, and follows its changes. Runs on the
//! device's home reactor.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use forebay_net::address::{Endpoint, PathAddress};
use forebay_nvme::admin::{GetLog, Notices};
use forebay_nvme::log::{DiscoveryEntry, DiscoveryHeader, LogId, SubsystemKind};
use forebay_reactor::Reactor;
use zerocopy::FromBytes;

use super::path::{Path, PathKind, State};
use super::state::DeviceState;
use crate::initiator::controller::Admin;
use crate::initiator::error::{MAX_PATHS, PathError};
use crate::transport;

// limit: discovery.records
const MAX_RECORDS: u64 = 16_384;
/// How often a log that changes while it is read is read again.
const READ_ATTEMPTS: usize = 10;
const EVENT_PAUSE: Duration = Duration::from_millis(100);
/// How often a controller without change events is asked.
const POLL: Duration = Duration::from_secs(30);
const RECORD_BYTES: u64 = size_of::<DiscoveryEntry>() as u64;

/// `add` puts a new path to use.
pub(crate) async fn follow(
    reactor: &Reactor,
    device: &DeviceState,
    source: &Path,
    admin: &Admin,
    add: impl Fn(PathAddress) -> Arc<Path>,
) -> Result<Infallible, PathError> {
    let has_events = admin.enable_notices(Notices::new().with_discovery_changed(true)).await?;
    loop {
        let log = read_log(admin).await?;
        let entries = <[DiscoveryEntry]>::ref_from_bytes(&log).expect("a whole number of records");
        let listed =
            entries.iter().filter_map(|entry| endpoint(entry, &source.address, admin.queue.setup.address));
        update_paths(device, source, listed.collect(), &add);
        source.record().state = State::Watching;
        device.announce();
        if has_events {
            admin.next_event().await?;
        }
        reactor.sleep(if has_events { EVENT_PAUSE } else { POLL }).await;
    }
}

async fn read_log(admin: &Admin) -> Result<Vec<u8>, PathError> {
    let read = |offset, len_bytes| {
        admin.log(GetLog { id: LogId::DISCOVERY, offset, len_bytes, ..GetLog::default() })
    };
    let header = async || {
        let header =
            DiscoveryHeader::read_from_bytes(&read(0, RECORD_BYTES).await?).expect("a header's size");
        Ok::<_, PathError>((header.genctr.get(), header.numrec.get()))
    };
    for _ in 0..READ_ATTEMPTS {
        let (generation, count) = header().await?;
        if count > MAX_RECORDS {
            return Err(PathError::LongDiscoveryLog { count, limit: MAX_RECORDS });
        }
        // A log that has shrunk meanwhile may refuse the read.
        let records = read(RECORD_BYTES, count * RECORD_BYTES).await;
        if header().await? == (generation, count) {
            return records;
        }
    }
    Err(PathError::UnstableDiscoveryLog)
}

/// Where a record says that a path's subsystem is, if it is about that and about the path's transport.
fn endpoint(entry: &DiscoveryEntry, path: &PathAddress, source: SocketAddr) -> Option<Endpoint> {
    let transport = path.endpoint.transport;
    let is_ours = entry.trtype == transport::kind(transport)
        && entry.subtype == SubsystemKind::NVM
        && entry.subnqn.as_str() == Some(&path.nqn);
    if !is_ours {
        return None;
    }
    let ip: IpAddr = entry.traddr.as_str()?.parse().ok()?;
    let ip = if ip.is_unspecified() { source.ip() } else { ip };
    Some(Endpoint { transport, host: ip.to_string(), port: entry.trsvcid.as_str()?.parse().ok()? })
}

/// A path that is no longer listed stays for as long as it works.
fn update_paths(
    device: &DeviceState,
    source: &Path,
    listed: Vec<Endpoint>,
    add: impl Fn(PathAddress) -> Arc<Path>,
) {
    let discovered = || device.paths().into_iter().filter(|path| path.kind == PathKind::Discovered);
    for path in discovered() {
        path.record().sources.remove(&source.address.endpoint);
    }
    for endpoint in listed {
        let address = PathAddress { endpoint, ..source.address.clone() };
        let path = match discovered().find(|path| path.address == address) {
            Some(path) => path,
            None if discovered().count() == MAX_PATHS => {
                source.note(&format!("it lists more paths than the {MAX_PATHS} that are used"));
                continue;
            }
            None => add(address),
        };
        path.record().sources.insert(source.address.endpoint.clone());
    }
}
