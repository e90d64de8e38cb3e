//! What the private services are: a DPU service, perhaps a storage target behind it, and their documents.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use forebay_control::v1::FormatRequest;
use forebay_host_shim::nic;

use crate::error::{Error, Result};
use crate::supervisor::{KEY_FILE, Service, Supervisor};

/// The storage target's tenant, and the names in [`ScratchVolume::sole`].
pub const TENANT: &str = "demo";
pub const VOLUME: &str = "data";

/// Where the volumes keep their data.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Storage {
    /// In the service's RAM
    Ram,
    /// In the RAM of a second service, over NVMe/TCP
    Tcp,
    /// The same, over NVMe/RDMA
    Rdma,
}

impl Storage {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Ram => "in RAM",
            Self::Tcp => "over NVMe/TCP on loopback, in the RAM of a target with as many cores",
            Self::Rdma => "over NVMe/RDMA, in the RAM of a target with as many cores",
        }
    }
}

/// A volume, and a tenant that has only that.
pub struct ScratchVolume {
    pub name: &'static str,
    pub tenant: &'static str,
    pub class: &'static str,
    pub size_bytes: u64,
}

impl ScratchVolume {
    pub fn sole(size_bytes: u64) -> [Self; 1] {
        [Self { name: VOLUME, tenant: TENANT, class: "standard", size_bytes }]
    }
}

/// What the DPU service serves.
pub struct Setup<'a> {
    pub storage: Storage,
    /// Their NSIDs count from 1, in both services.
    pub volumes: &'a [ScratchVolume],
    pub is_encrypted: bool,
    /// Further lines for the last volume's table, and any tables after it.
    pub document_tail: &'a str,
    /// How many cores each service gets, or else a share of the machine.
    pub cores: Option<usize>,
    pub offers_rdma_link: bool,
}

/// Dropping it ends the services.
pub struct Loopback {
    pub dpu: Service,
    /// There is none for [`Storage::Ram`].
    pub target: Option<Service>,
    _supervisor: Supervisor,
}

impl Loopback {
    /// `relaunch` holds the words that start `forebay`, and is empty if that is this executable.
    pub fn start(relaunch: &[OsString], setup: &Setup) -> Result<Self> {
        // Random, since it is all that keeps others out of the storage target.
        let host_nqn = format!("nqn.2014-08.org.nvmexpress:uuid:{}", uuid::Uuid::new_v4());
        let mut flags = vec![format!("--host-nqn={host_nqn}")];
        if setup.offers_rdma_link {
            flags.push(format!("--rdma-link={}", SocketAddr::new(roce_address()?, 0)));
        }
        let [dpu_cores, target_cores] = share_cores(setup)?;
        let supervisor = Supervisor::new(relaunch)?;
        let (scheme, ip) = match setup.storage {
            Storage::Ram => {
                let dpu =
                    supervisor.start("dpu", &dpu_document(setup, |_| "ram:".into()), &dpu_cores, &flags)?;
                return Ok(Self { dpu, target: None, _supervisor: supervisor });
            }
            Storage::Tcp => ("nvme+tcp", Ipv4Addr::LOCALHOST.into()),
            Storage::Rdma => ("nvme+rdma", roce_address()?),
        };

        let document =
            target_document(setup.volumes, &format!("{scheme}://{}", SocketAddr::new(ip, 0)), &host_nqn);
        let target = supervisor.start("storage", &document, &target_cores, &[])?;
        let status = target.control.status()?;
        let listener = &status.listeners[0];
        if listener.bound.is_empty() {
            return Err(Error::NotListening(listener.reason.clone()));
        }
        let backend = |nsid| format!("{scheme}://{}/{}/{nsid}", listener.bound, status.tenants[0].nqn);
        let dpu = supervisor.start("dpu", &dpu_document(setup, backend), &dpu_cores, &flags)?;
        if setup.is_encrypted {
            for volume in setup.volumes {
                let request = FormatRequest { volume: volume.name.into(), ..FormatRequest::default() };
                dpu.control.call(async |client| client.format(request).await)?;
            }
        }
        Ok(Self { dpu, target: Some(target), _supervisor: supervisor })
    }
}

fn target_document(volumes: &[ScratchVolume], listener: &str, host_nqn: &str) -> String {
    let mut document = format!("listeners = ['{listener}']\n[tenants.{TENANT}]\nhosts = ['{host_nqn}']\n");
    for (nsid, ScratchVolume { name, size_bytes, .. }) in (1..).zip(volumes) {
        // Room for the cipher's header and metadata.
        let size = (size_bytes + size_bytes / 50 + (8 << 20)).next_multiple_of(4096);
        document += &format!("[volumes.{name}]\ntenant = '{TENANT}'\nnsid = {nsid}\nsize = {size}\n");
        document += "backend = 'ram:'\ncipher = 'none'\n";
    }
    document
}

fn dpu_document(setup: &Setup, backend_of_nsid: impl Fn(u32) -> String) -> String {
    let cipher = if setup.is_encrypted { &format!("key = 'file:{KEY_FILE}'") } else { "cipher = 'none'" };
    let mut document = String::new();
    for (nsid, ScratchVolume { name, tenant, class, size_bytes }) in (1..).zip(setup.volumes) {
        let size = size_bytes.next_multiple_of(4096);
        document += &format!("[tenants.{tenant}]\nclass = '{class}'\n");
        // Limits that no machine reaches, so that every command is accounted for and none is delayed.
        document += "limit = { iops = 1000000000, bandwidth = '1TB/s' }\n";
        document += &format!("[volumes.{name}]\ntenant = '{tenant}'\nnsid = {nsid}\nsize = {size}\n");
        document += &format!("backend = '{}'\nscratch = true\n{cipher}\n", backend_of_nsid(nsid));
    }
    document + setup.document_tail
}

fn roce_address() -> Result<IpAddr> {
    nic::usable()?.iter().flat_map(nic::addresses).next().ok_or(Error::NoRoce)
}

/// The cores of the DPU service and of the storage target. On a larger machine, two stay free for all else.
fn share_cores(setup: &Setup) -> Result<[Vec<usize>; 2]> {
    let allowed = forebay_reactor::allowed_cores()?;
    // Unlike the affinity mask, this heeds a container's CPU quota.
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let services = if setup.storage == Storage::Ram { 1 } else { 2 };
    let each = setup.cores.unwrap_or((usable.saturating_sub(2).min(14) / services).max(1));
    if !(1..=allowed.len()).contains(&each) {
        return Err(Error::Cores { wanted: each, most: allowed.len() });
    }
    let from_the_top = allowed.into_iter().rev().cycle();
    Ok([0, each].map(|skipped| from_the_top.clone().skip(skipped).take(each).collect()))
}
