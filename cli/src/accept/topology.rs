//! What the test ran on: the versions, the machine, and each workload's way to its storage.

use anyhow::{Context, Result, ensure};
use forebay_control::v1::{AttachmentStatus, Limits, PathStatus};
use serde::Serialize;

use super::workload::{Role, Workload};
use crate::check::{self, Finding};
use crate::client::{Control, find_volume};
use crate::lanes::LaneOptions;
use crate::load::{Load, describe_lanes, describe_path};
use crate::status;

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
    pub workload: Role,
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
    pub fn survey(
        control: &Control,
        lanes: &LaneOptions,
        workloads: &[Workload],
        loads: &[Load],
        loopback: Option<&'static str>,
    ) -> Result<Self> {
        let status = control.status()?;
        let activity = control.activity()?;
        let route = |(Workload { role, tenant, attached, volume }, load): (&Workload, &Load)| {
            let client = &attached.client;
            let volume = find_volume(&status, volume.name())?.clone();
            let terms = activity.tenants.iter().find(|it| it.name == *tenant);
            let terms = terms.with_context(|| format!("the service has lost the tenant {tenant:?}"))?;
            Ok(Route {
                workload: *role,
                threads: load.threads(),
                threads_together: load.threads_together(),
                io_bytes: load.unit_bytes(),
                span_bytes: load.span_bytes(),
                gpu: client.gpu().map(|gpu| gpu.name.clone()),
                lanes_detail: describe_lanes(client),
                link: client.link_name(),
                path: client.data_path().to_string(),
                path_detail: describe_path(client),
                queues: client.queues(),
                depth: client.depth(),
                direct_bytes: None,
                staged_bytes: None,
                tenant: tenant.clone(),
                class: terms.service_class.clone(),
                weight: terms.weight,
                limits: terms.limits.unwrap_or_default(),
                fabric_paths: volume.paths.iter().map(fabric_path).collect(),
                volume: volume.name,
                nsid: volume.nsid,
                uuid: volume.uuid,
                cipher: volume.cipher,
                backend: volume.backend,
                engine: volume.engine,
            })
        };
        let kernel = |name| {
            let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
            text.map_or("unknown".into(), |text| text.trim().into())
        };
        Ok(Self {
            workloads: workloads.iter().zip(loads).map(route).collect::<Result<_>>()?,
            client: Machine {
                version: env!("CARGO_PKG_VERSION"),
                hostname: kernel("hostname"),
                linux: kernel("osrelease"),
                architecture: std::env::consts::ARCH,
                cores: std::thread::available_parallelism()?.get(),
                findings: check::survey(lanes).0,
            },
            service: Service {
                address: control.address()?.to_string(),
                loopback,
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
        let together = [Role::Dataset, Role::Kv].map(|role| self.workloads[role as usize].threads_together);
        timing(self.is_on_gpu().then_some(together))
    }

    /// What the workloads have in common, or else what each has.
    pub fn of_all(&self, part: impl Fn(&Route) -> String) -> String {
        let parts: Vec<_> = self.workloads.iter().map(part).collect();
        if parts.iter().all(|part| *part == parts[0]) {
            return parts[0].clone();
        }
        let named = self
            .workloads
            .iter()
            .zip(parts)
            .map(|(route, part)| format!("{}: {part}", route.workload.name()));
        named.collect::<Vec<_>>().join("; ")
    }
}

impl Route {
    /// Notes the bytes between two readings of its attachment, and gives their sum.
    pub fn count(&mut self, before: &AttachmentStatus, after: &AttachmentStatus) -> Result<u64> {
        let restarted = "the attachment was cut and resumed, so the service cannot confirm the count";
        ensure!(before.id == after.id, restarted);
        let direct = after.direct_bytes.checked_sub(before.direct_bytes).context(restarted)?;
        let staged = after.staged_bytes.checked_sub(before.staged_bytes).context(restarted)?;
        (self.direct_bytes, self.staged_bytes) = (Some(direct), Some(staged));
        Ok(direct + staged)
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
    let protection = path.protection.as_ref().map(|it| format!(", {}", status::protection(it)));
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
