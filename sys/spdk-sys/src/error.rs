//! Why a drive cannot be opened. The caller adds its address.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such PCI device; `lspci -D` lists them")]
    NoDevice,
    #[error("that PCI device is not an NVMe controller")]
    NotNvme,
    #[error("the drive is in no IOMMU group; turn the IOMMU on, which keeps it out of other memory")]
    NoIommu,
    #[error("the drive is bound to {0}; bind it to vfio-pci")]
    WrongDriver(String),
    #[error("cannot use {path:?}: {cause}; give it to the service's user")]
    Access { path: PathBuf, cause: io::Error },
    #[error("SPDK needs huge pages, and too few are free; raise vm.nr_hugepages")]
    NoHugePages,
    #[error("SPDK did not start, and cannot be tried twice; see the service's log, and restart it")]
    Environment,
    #[error(
        "SPDK cannot attach the drive; another process may hold it or a device of its IOMMU group, \
         or the limit on locked memory may be too low"
    )]
    Attach,
    #[error("the drive has no active namespace {0}")]
    NoNamespace(u32),
    #[error("the drive has no queue pair left, or huge pages have run out; each reactor takes one")]
    NoQueue,
    #[error("{0}")]
    GivenUp(String),
}
