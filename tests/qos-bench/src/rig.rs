//! A running data path, and measurements of loads on it.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_qos::{Limits, Pool, Rates, Share};
use forebay_reactor::{Threads, allowed_cores, pin_to};
use forebay_rings::{Attachment, SharedMemory};
use forebay_volume::{Export, Setting, Tenant, Terms, Volume};

use crate::client::{self, Load, Mapping, Queue};

pub const KIB: u64 = 1024;
pub const MIB: u64 = 1024 * KIB;
/// Longer than any burst that a tenant has saved up lasts.
const WARM_UP: Duration = Duration::from_millis(700);

pub fn rates(iops: u64, bandwidth: u64) -> Rates {
    Rates { iops: NonZeroU64::new(iops), bandwidth: NonZeroU64::new(bandwidth) }
}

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
    pub threads: Threads,
    pub pool: Arc<Pool>,
    client_cores: Vec<usize>,
}

impl Rig {
    /// Starts up to `reactors`, on at most half of the cores. They never sleep, as with `--idle-poll 0`.
    pub fn start(reactors: usize, capacity: Rates) -> Result<Self> {
        let mut cores = allowed_cores()?;
        ensure!(cores.len() >= 2, "the benchmark needs 2 cores, and 12 to mean anything");
        // From the far end, since the first cores tend to take the interrupts.
        cores.reverse();
        let client_cores = cores.split_off(reactors.min(cores.len() / 2));
        let pool = Arc::<Pool>::default();
        pool.set_capacity(capacity);
        Ok(Self { threads: Threads::start(&cores, Duration::ZERO)?, pool, client_cores })
    }

    /// Writes all of a device, so that no read finds a hole and no write has to make room.
    pub fn fill(&self, device: Arc<dyn Device>) -> Result<Arc<dyn Device>> {
        self.threads.block_on(|reactor| async move {
            let (channel, mut buf) = (device.clone().channel(&reactor), IoBuf::new(MIB as usize));
            buf.iter_mut()
                .zip(0u32..)
                .for_each(|(byte, at)| *byte = (at.wrapping_mul(0x9e37_79b9) >> 24) as u8);
            for offset in (0..device.geometry().size_bytes / MIB).map(|index| index * MIB) {
                channel.write(offset, &mut buf, false).await?;
            }
            channel.flush().await?;
            Ok(device)
        })
    }

    pub fn ram(&self, size_bytes: u64) -> Result<Arc<dyn Device>> {
        self.fill(Ram::new(size_bytes)?)
    }

    /// A tenant with one volume in the rig's pool.
    pub fn tenant(&self, device: &Arc<dyn Device>, limit: Rates, share: Share) -> Arc<Tenant> {
        let burst = Duration::from_millis(100);
        let limits = Limits { iops: limit.iops, bandwidth: limit.bandwidth, burst, ..Limits::default() };
        let (tenant, volume) = (Tenant::new("tenant", limits), Volume::new("volume", uuid::Uuid::new_v4()));
        volume.set_setting(Setting { pool: self.pool.clone(), ..Setting::default() });
        volume.bring_online(device.clone());
        tenant.set_terms(Terms { share, ..Terms::default() });
        tenant.set_exports([(1, Export { volume, read_only: false })].into());
        tenant
    }

    /// Runs the loads side by side, each of another tenant, and measures `span` after a warm-up.
    pub fn measure(&self, loads: &[(&Arc<Tenant>, Load)], span: Duration) -> Result<Vec<Outcome>> {
        let commands = |tenant: &Tenant| tenant.stats().reads + tenant.stats().writes;
        let mut clients = Vec::new();
        for (index, &(tenant, load)) in loads.iter().enumerate() {
            let layout = load.layout()?;
            let (memory, fd) = SharedMemory::create(layout)?;
            let rings = Arc::new(Mapping::new(&fd, layout)?);
            let size_bytes = tenant.exports()[&1].volume.geometry().expect("it is online").size_bytes;
            let queue =
                |id| Queue::new(rings.clone(), id, load, size_bytes, (index as u64) << 16 | u64::from(id));
            let queues: Vec<_> = (0..load.queues).map(queue).collect();
            let attachment =
                Attachment::start(self.threads.handles(), tenant, layout, move |_| memory.link());
            clients.push((attachment, queues, commands(tenant)));
        }
        self.drive(clients.iter_mut().flat_map(|(_, queues, _)| queues), span)?;

        let mut outcomes = Vec::new();
        for ((attachment, queues, before), (tenant, _)) in clients.into_iter().zip(loads) {
            attachment.detach();
            self.threads.block_on(|_| async move { attachment.drained().await });
            let (sent, served) =
                (queues.iter().map(Queue::submitted).sum::<u64>(), commands(tenant) - before);
            ensure!(sent == served, "{sent} commands were sent, but the service counted {served}");
            let iops = queues.iter().map(|queue| queue.counted).sum::<u64>() as f64 / span.as_secs_f64();
            let mut latencies: Vec<_> = queues.into_iter().flat_map(|queue| queue.latencies).collect();
            latencies.sort_unstable();
            outcomes.push(Outcome { iops, latencies });
        }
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
