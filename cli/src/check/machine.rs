//! What this machine has, of all that a data path depends on.

use std::fs;
use std::path::Path;

use forebay_gpu_client::GpuInfo;
use forebay_host_shim::nic::{self, Distance};
use forebay_rdma_sys::{DeviceInfo, PortState};
use indicatif::BinaryBytes;
use rustix::process::{Resource, getrlimit};

use super::Finding;

/// Enough for default rings and staging, and for the service's buffer pools.
const MEMLOCK_BYTES: u64 = 1 << 30;

/// The findings for the GPU `ordinal` or for CPU lanes, and the best path in words.
pub(super) fn survey(ordinal: Option<u32>) -> (Vec<Finding>, String) {
    let mut findings = Vec::new();
    let gpu = ordinal.and_then(|ordinal| gpu(ordinal, &mut findings));
    let devices = rdma(&mut findings);
    if let Some((info, _)) = &gpu {
        findings.extend(placement(info, &devices));
    }
    findings.extend([memlock(), page_size(), io_uring(), aes()]);
    let best = match (&gpu, devices.is_empty()) {
        (None, true) => "CPU lanes, staged over shared memory, with a service on this machine",
        (None, false) => "CPU lanes, direct over RDMA",
        (Some(_), true) => "GPU, staged over shared memory, with a service on this machine",
        (Some((_, false)), false) => "GPU, staged over RDMA",
        (Some((_, true)), false) => {
            "GPU, direct over RDMA, if the NIC takes GPU memory; only a read through a service shows that"
        }
    };
    (findings, best.into())
}

/// Also says whether there is a way to give its memory to a NIC.
fn gpu(ordinal: u32, findings: &mut Vec<Finding>) -> Option<(GpuInfo, bool)> {
    let fix =
        "kernels run on CPU lanes until the NVIDIA driver and NVRTC can be loaded; give a container the GPU";
    let (info, exports) = GpuInfo::probe(ordinal)
        .map_err(|error| findings.push(Finding::amiss("GPU", error.to_string(), fix)))
        .ok()?;
    let GpuInfo { name, capability, driver_version: driver, pci_address, .. } = &info;
    findings.push(Finding::good(
        "GPU",
        format!(
            "{name} at {pci_address}, compute capability {}.{}, driver for CUDA {}.{}",
            capability / 10,
            capability % 10,
            driver / 1000,
            driver % 1000 / 10
        ),
    ));
    findings.push(match info.gpudirect_rdma {
        true => Finding::good("GPUDirect RDMA", "the GPU supports it"),
        false => Finding::amiss(
            "GPUDirect RDMA",
            "the GPU does not support it",
            "a direct path needs a data-centre GPU",
        ),
    });
    let peermem = Path::new("/sys/module/nvidia_peermem").exists();
    let dma_buf = exports && forebay_rdma_sys::supports_dmabuf();
    let state = match (exports, dma_buf) {
        (true, true) => "GPU memory exports as a dma-buf",
        (true, false) => {
            "GPU memory exports as a dma-buf, but no rdma-core of version 34 or later is there to take it"
        }
        (false, _) => "GPU memory does not export as a dma-buf",
    };
    let found = format!("{state}; nvidia-peermem is {}loaded", if peermem { "" } else { "not " });
    let fix = if exports {
        "install rdma-core 34 or later"
    } else {
        "use NVIDIA's open kernel modules on Linux 5.12 or later, or `modprobe nvidia-peermem`"
    };
    findings.push(if dma_buf || peermem {
        Finding::good("dma-buf", found)
    } else {
        Finding::amiss("dma-buf", found, fix)
    });
    findings.push(Finding::good(
        "write ordering",
        match info.orders_writes {
            true => "kernels see a NIC's writes in order",
            false => "not promised, so the service reads back before each batch of completions",
        },
    ));
    let reachable = info.gpudirect_rdma && (dma_buf || peermem);
    Some((info, reachable))
}

/// Gives the devices that can be used.
fn rdma(findings: &mut Vec<Finding>) -> Vec<DeviceInfo> {
    let in_kernel = fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    let no_access = "give this user or container the files in /dev/infiniband, and install the device's provider (ibverbs-providers)";
    let devices = match forebay_rdma_sys::devices() {
        Err(error) => vec![Finding::amiss(
            "RDMA",
            error.to_string(),
            "without rdma-core there is no RDMA link and no NVMe/RDMA",
        )],
        Ok(devices) if devices.len() < in_kernel => {
            let found =
                format!("the kernel has {in_kernel} devices, and this process sees {}", devices.len());
            [Finding::amiss("RDMA", found, no_access)]
                .into_iter()
                .chain(devices.iter().flat_map(ports))
                .collect()
        }
        Ok(devices) if devices.is_empty() => {
            vec![Finding::amiss("RDMA", "there is no device", "load the NIC's driver, such as mlx5_ib")]
        }
        Ok(devices) => devices.iter().flat_map(ports).collect(),
    };
    findings.extend(devices);
    if in_kernel > 0
        && let Err(error) = fs::File::options().read(true).write(true).open("/dev/infiniband/rdma_cm")
    {
        let fix = "`modprobe rdma_ucm`, and give this user or container the files in /dev/infiniband";
        findings.push(Finding::amiss("RDMA", format!("cannot open /dev/infiniband/rdma_cm: {error}"), fix));
        return Vec::new();
    }
    nic::usable().unwrap_or_default()
}

fn ports(device: &DeviceInfo) -> Vec<Finding> {
    let ports = match &device.ports {
        Ok(ports) => ports,
        Err(error) => {
            return vec![Finding::amiss(
                "RDMA",
                format!("{}: {error}", device.name),
                "give this user or container the files in /dev/infiniband",
            )];
        }
    };
    let addresses: String = nic::addresses(device).iter().map(|address| format!(", {address}")).collect();
    let finding = |port: &forebay_rdma_sys::PortInfo| {
        let found = format!(
            "{} port {}: {}, {}, MTU {}{addresses}",
            device.name, port.number, port.state, port.link_layer, port.mtu_bytes
        );
        match port.state {
            PortState::Active => Finding::good("RDMA", found),
            PortState::Initializing => Finding::amiss("RDMA", found, "start a subnet manager"),
            PortState::Down => {
                Finding::amiss("RDMA", found, "check the cable, and bring its network interface up")
            }
        }
    };
    ports.iter().map(finding).collect()
}

fn placement(gpu: &GpuInfo, devices: &[DeviceInfo]) -> Option<Finding> {
    let (distance, name) =
        devices.iter().map(|device| (nic::distance(device, &gpu.pci_address), &device.name)).min()?;
    let found = |place| format!("the nearest NIC, {name}, {place}");
    let fix = "peer-to-peer transfers may be slow or refused; use a GPU and a NIC beneath one PCIe switch";
    Some(match distance {
        Distance::Switch(_) => Finding::good("placement", found("shares a PCIe switch with the GPU")),
        Distance::RootComplex => {
            Finding::amiss("placement", found("shares only a root complex with the GPU"), fix)
        }
        Distance::NumaNode => Finding::amiss("placement", found("shares only a NUMA node with the GPU"), fix),
        Distance::AcrossSockets => {
            Finding::amiss("placement", found("is on another NUMA node than the GPU"), fix)
        }
        Distance::Unknown => Finding::amiss(
            "placement",
            found("or the GPU is not in the PCI tree"),
            "a software device cannot reach GPU memory",
        ),
    })
}

fn memlock() -> Finding {
    use rustix::thread::{CapabilitySet, capabilities};
    // The capability counts only in the first user namespace, which maps every user.
    let uncontained = fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let exempt =
        uncontained && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !exempt) {
        None => Finding::good("locked memory", "unlimited"),
        Some(limit) if limit >= MEMLOCK_BYTES => {
            Finding::good("locked memory", BinaryBytes(limit).to_string())
        }
        Some(limit) => Finding::amiss(
            "locked memory",
            format!("{}, too little for RDMA", BinaryBytes(limit)),
            "`ulimit -l unlimited`, LimitMEMLOCK=infinity in a unit, or `--ulimit memlock=-1` for a container",
        ),
    }
}

fn page_size() -> Finding {
    let size = BinaryBytes(rustix::param::page_size() as u64);
    match size.0 <= 64 << 10 {
        true => Finding::good("page size", size.to_string()),
        false => Finding::amiss("page size", size.to_string(), "use a kernel with pages of at most 64 KiB"),
    }
}

fn io_uring() -> Finding {
    match io_uring::IoUring::new(2) {
        Ok(_) => Finding::good("io_uring", "available"),
        Err(error) => Finding::amiss(
            "io_uring",
            error.to_string(),
            "files use a thread pool; check kernel.io_uring_disabled and the seccomp profile",
        ),
    }
}

fn aes() -> Finding {
    #[cfg(target_arch = "x86_64")]
    let (present, name) = (
        is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq"),
        if is_x86_feature_detected!("vaes") { "AES-NI, PCLMULQDQ and VAES" } else { "AES-NI and PCLMULQDQ" },
    );
    #[cfg(target_arch = "aarch64")]
    let (present, name) = (std::arch::is_aarch64_feature_detected!("aes"), "AES and PMULL");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let (present, name) = (false, "");
    match present {
        true => Finding::good("AES", name),
        false => Finding::amiss(
            "AES",
            "the CPU shows no AES instructions",
            "ciphers are many times slower; let a virtual machine see the host's CPU",
        ),
    }
}
