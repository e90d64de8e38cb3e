//! Limits hold within 1 % over 10 s, and a command under a limit waits no longer than it must.

use std::time::Duration;

use anyhow::Result;
use forebay_qos::{Rates, Share};
use forebay_volume::Direction;

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, MIB, Rig, rates};

const SPAN: Duration = Duration::from_secs(10);
const MB: u64 = 1_000_000;

pub fn run(report: &mut Report) -> Result<()> {
    let writes = |load| Load { direction: Direction::Write, ..load };
    let mut modest = Vec::new();
    for (queues, depth) in [(1, 32), (8, 4)] {
        let reads = |len_bytes| Load::reads(len_bytes, queues, depth);
        modest.extend([
            (rates(100, 0), reads(4 * KIB)),
            (rates(100, 0), writes(reads(MIB))),
            (rates(20_000, 0), writes(reads(4 * KIB))),
            (rates(0, 200 * MB), reads(4 * KIB)),
            (rates(0, 200 * MB), writes(reads(64 * KIB))),
            (rates(0, 200 * MB), reads(MIB)),
        ]);
    }
    let one_queue = vec![(rates(1_000_000, 0), Load::reads(4 * KIB, 1, 128))];
    let many_queues = vec![(rates(1_000_000, 0), Load::reads(4 * KIB, 32, 32))];

    let rig = Rig::start(4, Rates::default())?;
    let ram = rig.ram(MIB)?;
    // The cases of one round run side by side, each as a tenant.
    for round in [modest, one_queue, many_queues] {
        let tenants: Vec<_> =
            round.iter().map(|(limit, _)| rig.tenant(&ram, *limit, Share::default())).collect();
        let loads: Vec<_> = tenants.iter().zip(&round).map(|(tenant, (_, load))| (tenant, *load)).collect();
        for ((limit, load), outcome) in round.iter().zip(rig.measure(&loads, SPAN)?) {
            let (name, expected) = match (limit.iops, limit.bandwidth.map_or(0, u64::from)) {
                (Some(iops), _) => (format!("{iops} IOPS"), iops.get() as f64),
                (None, bytes) => (format!("{} MB/s", bytes / MB), bytes as f64 / load.len_bytes as f64),
            };
            let kind = if load.direction == Direction::Read { "reads" } else { "writes" };
            let case =
                format!("{name}, {} KiB {kind}, {} x {}", load.len_bytes / KIB, load.queues, load.depth);
            let detail = format!("{:.1} IOPS of {expected:.1}", outcome.iops);
            report.add(Gate::Limits, &case, deviation(outcome.iops, expected), Bound::Within(1.0), detail);
        }
    }

    let tenant = rig.tenant(&ram, rates(20_000, 0), Share::default());
    let outcome = &rig.measure(&[(&tenant, Load::reads(4 * KIB, 1, 1))], Duration::from_secs(3))?[0];
    let (p50, p99) = (outcome.quantile_us(0.5), outcome.quantile_us(0.99));
    let detail = format!("p50 {p50:.1} us, {:.0} IOPS", outcome.iops);
    report.add(Gate::Limits, "p99 at depth 1 under 20000 IOPS", (p99, "us"), Bound::AtMost(200.0), detail);
    Ok(())
}
