//! `forebay status`.

use std::time::Duration;

use anyhow::Result;
use forebay_control::v1::{Counters, Limits, Protection, StatusResponse, VolumeStatus};
use forebay_document::units::format_bandwidth;
use indicatif::{HumanBytes, HumanDuration};

use crate::client::Control;
use crate::output::{print_json, print_lines, table};

#[derive(clap::Args)]
pub struct Args {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> Result<()> {
    let status = args.control.status()?;
    if args.json { print_json(&status) } else { print_lines(lines(&status)) }
}

fn lines(status: &StatusResponse) -> Vec<String> {
    let StatusResponse { version, health, generation, pid, cores, host_nqn, .. } = status;
    let uptime = HumanDuration(Duration::from_secs(status.uptime_seconds));
    // A tenant is told neither the generation nor the addresses.
    let generation = if host_nqn.is_empty() { String::new() } else { format!("generation {generation}, ") };
    let mut lines =
        vec![format!("Forebay {version} is {health}: {generation}pid {pid}, up {uptime}, cores {cores:?}")];
    let control = status.control_addresses.join(", ");
    for (label, text) in
        [("Host NQN", host_nqn), ("Control over TCP", &control), ("Metrics", &status.metrics_address)]
    {
        lines.extend((!text.is_empty()).then(|| format!("{label}: {text}")));
    }
    lines.extend(table(
        ["LISTENER", "HEALTH", "BOUND"],
        status.listeners.iter().map(|it| {
            let detail = if it.bound.is_empty() { &it.reason } else { &it.bound };
            [it.address.clone(), it.health.clone(), detail.clone()]
        }),
    ));
    lines.extend(table(
        ["TENANT", "READS", "WRITES", "ERRORS", "THROTTLED", "LIMITS"],
        status.tenants.iter().map(|it| {
            let counters = it.counters.unwrap_or_default();
            let [reads, writes, errors] = traffic(counters);
            [
                it.name.clone(),
                reads,
                writes,
                errors,
                counters.throttled.to_string(),
                limits(it.limits.unwrap_or_default()),
            ]
        }),
    ));
    lines.extend(table(
        ["VOLUME", "TENANT", "NSID", "STATE", "HEALTH", "SIZE", "CIPHER", "READS", "WRITES", "ERRORS"],
        status.volumes.iter().map(|it| {
            let [reads, writes, errors] = traffic(it.counters.unwrap_or_default());
            let size = if it.size_bytes == 0 { "-".into() } else { HumanBytes(it.size_bytes).to_string() };
            let VolumeStatus { name, tenant, nsid, state, health, cipher, .. } = it.clone();
            [name, tenant, nsid.to_string(), state, health, size, cipher, reads, writes, errors]
        }),
    ));
    lines.extend(status.volumes.iter().filter(|it| !it.backend.is_empty()).flat_map(details));
    lines.extend(table(
        ["CONTROLLER", "TENANT", "HOST", "PEER", "I/O QUEUES", "PROTECTION"],
        status.tenants.iter().flat_map(|tenant| {
            tenant.controllers.iter().map(|it| {
                [
                    it.id.to_string(),
                    tenant.name.clone(),
                    it.host_nqn.clone(),
                    it.peer.clone(),
                    it.io_queues.to_string(),
                    it.protection.as_ref().map(protection).unwrap_or_default(),
                ]
            })
        }),
    ));
    lines.extend(table(
        ["LOCKED HOST", "TENANT", "REASON"],
        status.locked_hosts.iter().map(|it| [it.nqn.clone(), it.tenant.clone(), it.reason.clone()]),
    ));
    lines.extend(table(
        ["ATTACHMENT", "TENANT", "CLIENT", "LINK", "PATH", "QUEUES", "COMMANDS", "DIRECT", "STAGED"],
        status.attachments.iter().map(|it| {
            [
                it.id.to_string(),
                it.tenant.clone(),
                it.client_names.first().cloned().unwrap_or_else(|| format!("uid {}, pid {}", it.uid, it.pid)),
                it.link.clone(),
                it.path.clone(),
                format!("{} x {}", it.queues, it.depth),
                it.commands.to_string(),
                HumanBytes(it.direct_bytes).to_string(),
                HumanBytes(it.staged_bytes).to_string(),
            ]
        }),
    ));
    lines
}

pub fn protection(Protection { tls, dhchap }: &Protection) -> String {
    let channel = if tls.is_empty() { "plaintext".into() } else { format!("TLS 1.3 ({tls})") };
    if dhchap.is_empty() { channel } else { format!("{channel}, DH-HMAC-CHAP ({dhchap})") }
}

fn traffic(counters: Counters) -> [String; 3] {
    [
        format!("{} ({})", counters.reads, HumanBytes(counters.read_bytes)),
        format!("{} ({})", counters.writes, HumanBytes(counters.written_bytes)),
        counters.errors.to_string(),
    ]
}

pub fn limits(limits: Limits) -> String {
    let ops = |rate: u64| rate.to_string();
    let all = [
        ("iops", limits.iops.map(ops)),
        ("read_iops", limits.read_iops.map(ops)),
        ("write_iops", limits.write_iops.map(ops)),
        ("bandwidth", limits.bandwidth.map(format_bandwidth)),
        ("read_bandwidth", limits.read_bandwidth.map(format_bandwidth)),
        ("write_bandwidth", limits.write_bandwidth.map(format_bandwidth)),
        ("metadata_ops", limits.metadata_ops.map(ops)),
    ];
    let set: Vec<_> = all.into_iter().filter_map(|(name, rate)| Some(format!("{name} {}", rate?))).collect();
    if set.is_empty() { "none".into() } else { set.join(", ") }
}

fn details(volume: &VolumeStatus) -> Vec<String> {
    let read_only = if volume.read_only { " (read-only)" } else { "" };
    let mut lines = vec![String::new(), format!("{}: {}{read_only}", volume.name, volume.backend)];
    for (label, text) in [("problem", &volume.reason), ("engine", &volume.engine)] {
        lines.extend((!text.is_empty()).then(|| format!("  {label}: {text}")));
    }
    if let Some(done_bytes) = volume.reencrypted_bytes {
        lines.push(format!(
            "  re-encrypted: {} of {}",
            HumanBytes(done_bytes),
            HumanBytes(volume.size_bytes)
        ));
    }
    for path in &volume.paths {
        lines.push(format!("  path {}: {}", path.address, path.state));
        lines.extend(path.protection.iter().map(|it| format!("    protection: {}", protection(it))));
        lines.extend(path.events.iter().map(|event| format!("    {event}")));
    }
    lines
}
