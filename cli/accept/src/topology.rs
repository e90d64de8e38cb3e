//! What the test ran on: the versions, the machine, and each workload's way to its storage.

use forebay_admin::{Control, describe};
use forebay_check::Finding;
use forebay_control::v1::{Limits, PathStatus};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::workload::{ByteCounts, Kind, Plan, Workload};

#[derive(Serialize)]
pub struct Topology {
    pub client: Machine,
    pub service: Service,
    pub workloads: Vec<Route>,
}

#[derive(Serialize)]
pub struct Machine {
    pub version: &'static str,
    pub hostname: String,
    pub linux: String,
    pub architecture: &'static str,
    pub cores: usize,
    /// Those of `forebay check`.
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Service {
    pub version: String,
    pub address: String,
    /// For a private service, where it keeps its data.
    pub loopback: Option<&'static str>,
    pub health: String,
    pub cores: usize,
    /// A tenant is not told.
    pub generation: Option<u64>,
}

#[derive(Serialize)]
pub struct Route {
    pub workload: Kind,
    pub threads: u32,
    /// How many of them return together, each timed as the slowest.
    pub threads_together: u32,
    pub io_bytes: u64,
    pub span_bytes: u64,
    /// None on CPU lanes.
    pub gpu: Option<String>,
    pub lanes_detail: String,
    pub link: String,
    pub path: String,
    pub path_detail: String,
    pub queues: u32,
    pub depth: u32,
    /// What the service counted during the mix.
    pub direct_bytes: Option<u64>,
    pub staged_bytes: Option<u64>,
    pub tenant: String,
    pub class: String,
    pub weight: u32,
    pub limits: Limits,
    pub volume: String,
    pub nsid: u32,
    pub uuid: String,
    pub cipher: String,
    pub backend: String,
    pub engine: String,
    pub fabric_paths: Vec<String>,
}

impl Topology {
    pub(crate) fn survey(control: &Control, plan: &Plan, workloads: &[Workload]) -> Result<Self> {
        let status = control.status()?;
        let kernel = |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
        let kernel = |name| kernel(name).map_or("unknown".into(), |text| text.trim().into());
        Ok(Self {
            workloads: workloads.iter().map(|it| Route::new(control, it)).collect::<Result<_>>()?,
            client: Machine {
                version: env!("CARGO_PKG_VERSION"),
                hostname: kernel("hostname"),
                linux: kernel("osrelease"),
                architecture: std::env::consts::ARCH,
                cores: std::thread::available_parallelism().map_or(1, usize::from),
                findings: forebay_check::survey(plan.gpu).0,
            },
            service: Service {
                address: control.address.to_string(),
                loopback: plan.loopback,
                cores: status.cores.len(),
                generation: (status.generation > 0).then_some(status.generation),
                version: status.version,
                health: status.health,
            },
        })
    }

    pub fn is_on_gpu(&self) -> bool {
        self.workloads.iter().any(|route| route.gpu.is_some())
    }

    /// How the readers' latency was taken, in words.
    pub fn timing(&self) -> String {
        let together = [Kind::Dataset, Kind::Kv].map(|kind| self.workloads[kind as usize].threads_together);
        timing(self.is_on_gpu().then_some(together))
    }

    /// What the workloads have in common, or else what each has.
    pub fn of_all(&self, part: impl Fn(&Route) -> &str) -> String {
        let first = part(&self.workloads[0]);
        if self.workloads.iter().all(|route| part(route) == first) {
            return first.into();
        }
        let named = self.workloads.iter().map(|route| format!("{}: {}", route.workload.name(), part(route)));
        named.collect::<Vec<_>>().join("; ")
    }
}

impl Route {
    fn new(control: &Control, Workload { kind, attached, load, .. }: &Workload) -> Result<Self> {
        let client = &load.client;
        let volume = control.volume(load.volume.name())?;
        let tenant = control.tenant_activity(&attached.tenant)?;
        Ok(Self {
            workload: *kind,
            threads: load.threads(),
            threads_together: load.threads_together(),
            io_bytes: load.io_bytes(),
            span_bytes: load.span_bytes(),
            gpu: client.gpu().map(|gpu| gpu.name.clone()),
            lanes_detail: describe::lanes(client),
            link: client.link_name(),
            path: client.data_path().to_string(),
            path_detail: describe::data_path(client),
            queues: client.queues(),
            depth: client.depth(),
            direct_bytes: None,
            staged_bytes: None,
            tenant: tenant.name,
            class: tenant.service_class,
            weight: tenant.weight,
            limits: tenant.limits.unwrap_or_default(),
            fabric_paths: volume.paths.iter().map(fabric_path).collect(),
            volume: volume.name,
            nsid: volume.nsid,
            uuid: volume.uuid,
            cipher: volume.cipher,
            backend: volume.backend,
            engine: volume.engine,
        })
    }

    /// Notes the bytes that the service counted between two readings, which must be as many as the kernels'.
    pub(crate) fn count(&mut self, before: &ByteCounts, after: &ByteCounts) -> Result<()> {
        let direct = after.service.direct_bytes.checked_sub(before.service.direct_bytes);
        let staged = after.service.staged_bytes.checked_sub(before.service.staged_bytes);
        let served = match (direct, staged) {
            (Some(direct), Some(staged)) if before.service.id == after.service.id => direct + staged,
            _ => return Err(Error::Reattached),
        };
        self.direct_bytes = direct;
        self.staged_bytes = staged;
        Ok(forebay_load::confirm_count(after.kernels - before.kernels, served)?)
    }
}

fn timing(together_on_gpu: Option<[u32; 2]>) -> String {
    let warps = together_on_gpu.map(|[dataset, kv]| {
        format!(
            "; a warp's lanes return together, so each sample is the slowest of up to {dataset} for the dataset and {kv} for KV"
        )
    });
    format!("timed inside the kernel, and weighted by time in flight{}", warps.unwrap_or_default())
}

fn fabric_path(path: &PathStatus) -> String {
    let protection = path.protection.as_ref().map(|it| format!(", {}", describe::security(it)));
    format!("{}: {}{}", path.address, path.state, protection.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::timing;

    #[test]
    fn only_on_a_gpu_is_a_sample_said_to_be_the_slowest_of_several() {
        assert!(timing(Some([1, 8])).ends_with("the slowest of up to 1 for the dataset and 8 for KV"));
        assert!(!timing(None).contains("slowest"));
    }
}
