//! A running service, and measurements of loads on it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forebay_control::v1::Counters;
use forebay_reactor::{allowed_cores, pin_to};

use crate::client::{self, Load, Queue, Rings};
use crate::service::{Ram, Service};

pub const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;
/// Longer than any burst that a tenant has saved up lasts.
const WARM_UP: Duration = Duration::from_millis(500);

/// A document's text for a tenant with `terms`, and for its one volume.
pub fn tenant(name: &str, terms: &str, volume: &str) -> String {
    format!("[tenants.{name}]\n{terms}\n[volumes.{name}]\ntenant = '{name}'\n{volume}\n")
}

/// The fields of a small volume in memory.
pub const SMALL: &str = "backend = 'ram:'\nsize = '1MiB'\ncipher = 'none'";

pub fn describe_machine() -> Result<String> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    Ok(format!("{} cores of {model}, Linux {}", allowed_cores()?.len(), kernel.trim()))
}

/// What one load got.
pub struct Outcome {
    pub iops: f64,
    /// The part of its commands that the service says it throttled.
    pub throttled: f64,
    /// In ascending order; only of a load at depth 1.
    latencies: Vec<Duration>,
}

impl Outcome {
    pub fn quantile_us(&self, quantile: f64) -> f64 {
        let place = (self.latencies.len() as f64 * quantile) as usize;
        self.latencies.get(place).map_or(f64::INFINITY, |latency| latency.as_secs_f64() * 1e6)
    }
}

pub struct Rig {
    pub service: Service,
    pub reactors: usize,
    client_cores: Vec<usize>,
    is_brief: bool,
}

impl Rig {
    /// Starts a service with up to `reactors`, on at most half of the cores.
    pub fn start(reactors: usize, ram: Ram, is_brief: bool) -> Result<Self> {
        let mut cores = allowed_cores()?;
        ensure!(cores.len() >= 2, "the benchmark needs 2 cores, and 12 to mean anything");
        // From the far end, since the first cores tend to take the interrupts.
        cores.reverse();
        let client_cores = cores.split_off(reactors.min(cores.len() / 2));
        Ok(Self { service: Service::start(&cores, ram)?, reactors: cores.len(), client_cores, is_brief })
    }

    /// Writes all of a tenant's volume, so that no read finds a hole and no write has to make room.
    pub fn fill(&self, tenant: &str) -> Result<()> {
        let load = Load::writes(MIB, 1, 4);
        Queue::fill(Rings::attach(&self.service.address, tenant, load)?.into(), load)
    }

    fn counters(&self) -> Result<BTreeMap<String, Counters>> {
        let tenants = self.service.status()?.tenants.into_iter();
        Ok(tenants.map(|tenant| (tenant.name, tenant.counters.unwrap_or_default())).collect())
    }

    /// Runs the loads side by side, each of another tenant, and measures `span` after a warm-up. It fails
    /// unless the service has counted just these commands and bytes, for every tenant that it has.
    pub fn measure(&self, loads: &[(impl AsRef<str>, Load)], span: Duration) -> Result<Vec<Outcome>> {
        let (before, span) = (self.counters()?, if self.is_brief { span / 20 } else { span });
        let mut clients = Vec::new();
        for (index, (tenant, load)) in loads.iter().enumerate() {
            let rings = Arc::new(Rings::attach(&self.service.address, tenant.as_ref(), *load)?);
            let queue = |id| Queue::new(rings.clone(), id, *load, (index as u64) << 16 | u64::from(id));
            clients.push((0..load.queues).map(queue).collect::<Vec<_>>());
        }
        self.drive(clients.iter_mut().flatten(), span)?;

        let (mut after, mut outcomes) = (self.counters()?, Vec::new());
        for (queues, (tenant, load)) in clients.into_iter().zip(loads) {
            let (old, new) = (&before[tenant.as_ref()], after.remove(tenant.as_ref()).unwrap_or_default());
            let sent = queues.iter().map(Queue::submitted).sum::<u64>();
            let (served, bytes) = match load.is_write {
                true => (new.writes - old.writes, new.written_bytes - old.written_bytes),
                false => (new.reads - old.reads, new.read_bytes - old.read_bytes),
            };
            ensure!(
                (served, bytes) == (sent, sent * load.len_bytes),
                "{sent} commands were sent, but the service counted {served} with {bytes} bytes"
            );
            let iops = queues.iter().map(|queue| queue.counted).sum::<u64>() as f64 / span.as_secs_f64();
            let throttled = (new.throttled - old.throttled) as f64 / sent as f64;
            let mut latencies: Vec<_> = queues.into_iter().flat_map(|queue| queue.latencies).collect();
            latencies.sort_unstable();
            outcomes.push(Outcome { iops, throttled, latencies });
        }
        ensure!(after.iter().all(|(name, new)| *new == before[name]), "an idle tenant's counters have moved");
        Ok(outcomes)
    }

    fn drive<'a>(&self, queues: impl Iterator<Item = &'a mut Queue>, span: Duration) -> Result<()> {
        let mut shares: Vec<_> = self.client_cores.iter().take(8).map(|core| (*core, Vec::new())).collect();
        let count = shares.len();
        queues.enumerate().for_each(|(index, queue)| shares[index % count].1.push(queue));
        let start = Instant::now() + WARM_UP;
        let span = &(start..start + span);
        std::thread::scope(|scope| {
            let start = |(core, mut queues): (usize, Vec<_>)| {
                scope.spawn(move || {
                    pin_to(&[core])?;
                    client::drive(&mut queues, span, count == 1)
                })
            };
            let threads: Vec<_> = shares.into_iter().map(start).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a client thread panicked"))
        })
    }
}
