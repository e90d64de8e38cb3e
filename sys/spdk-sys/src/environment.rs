//! What SPDK needs of the machine, and its start, which a process gets one try at.

use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{Access, access};

use crate::{Error, bindings};

/// Enough for the start itself, so that the one try is not spent on a machine that is not ready.
const START_KIB: u64 = 16 << 10;

static STARTED: OnceLock<bool> = OnceLock::new();

/// Makes the process ready to attach the drive at the PCI address `pci`.
pub(crate) fn prepare(pci: &str) -> Result<(), Error> {
    check_device(&Path::new("/sys/bus/pci/devices").join(pci))?;
    if STARTED.get().is_none() && free_huge_kib() < START_KIB {
        return Err(Error::NoHugePages);
    }
    // DPDK pins the thread that starts it.
    let started = STARTED.get_or_init(|| std::thread::spawn(start).join().unwrap_or(false));
    started.then_some(()).ok_or(Error::Environment)
}

fn check_device(device: &Path) -> Result<(), Error> {
    const NVME_CLASS: &str = "0x010802";
    let link = |name| Some(fs::read_link(device.join(name)).ok()?.file_name()?.to_str()?.to_owned());
    if fs::read_to_string(device.join("class")).map_err(|_| Error::NoDevice)?.trim() != NVME_CLASS {
        return Err(Error::NotNvme);
    }
    let is_fake = fs::read(device.join("iommu_group/name")).is_ok_and(|it| it.starts_with(b"vfio-noiommu"));
    let group = link("iommu_group").ok_or(Error::NoIommu)?;
    if is_fake {
        return Err(Error::NoIommu);
    }
    match link("driver") {
        Some(driver) if driver == "vfio-pci" => {}
        other => return Err(Error::WrongDriver(other.unwrap_or("no driver".into()))),
    }
    ["vfio", &group].into_iter().map(|name| PathBuf::from("/dev/vfio").join(name)).try_for_each(|path| {
        access(&path, Access::READ_OK | Access::WRITE_OK)
            .map_err(|cause| Error::Access { path, cause: cause.into() })
    })
}

fn free_huge_kib() -> u64 {
    let free_kib = |size: fs::DirEntry| {
        let name = size.file_name().into_string().ok()?;
        let page_kib: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let pages: u64 = fs::read_to_string(size.path().join("free_hugepages")).ok()?.trim().parse().ok()?;
        Some(page_kib * pages)
    };
    fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten().filter_map(free_kib).sum()
}

/// Starts DPDK itself, as SPDK allows: its flags have changed less than SPDK's options have.
fn start() -> bool {
    let core = rustix::thread::sched_getcpu();
    // `--in-memory` needs no mounted hugetlbfs, and a killed process leaves no file behind. `--lcores`
    // names this thread alone, so DPDK starts no workers.
    let line = format!(
        "forebayd --lcores=0@{core} --in-memory --iova-mode=va --match-allocations --no-telemetry \
         --log-level=lib.eal:warning"
    );
    let words = line.split(' ').map(|word| CString::new(word).expect("no NUL").into_raw());
    let arguments = Vec::leak(words.chain([std::ptr::null_mut()]).collect());
    // SAFETY: this runs once, and the arguments, which DPDK may reorder and keep, are never freed.
    unsafe {
        bindings::rte_eal_init(arguments.len() as i32 - 1, arguments.as_mut_ptr()) >= 0
            && bindings::spdk_env_dpdk_post_init(false) == 0
    }
}
