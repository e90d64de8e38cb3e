//! Limits hold within 1 % over 10 s, and a command under a limit waits no longer than it must.

use std::time::Duration;

use anyhow::Result;

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, MIB, Outcome, Rig, SMALL, tenant};
use crate::service::Ram;

const SPAN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Limit {
    Iops(u64),
    Megabytes(u64),
}

/// Runs the cases side by side, each as a tenant.
fn measure(rig: &Rig, cases: &[(Limit, Load)], span: Duration) -> Result<Vec<Outcome>> {
    let (mut document, mut loads) = (String::new(), Vec::new());
    for (index, &(limit, load)) in cases.iter().enumerate() {
        let terms = match limit {
            Limit::Iops(iops) => format!("limit = {{ iops = {iops} }}"),
            Limit::Megabytes(count) => format!("limit = {{ bandwidth = '{count}MB/s' }}"),
        };
        loads.push((format!("t{index}"), load));
        document += &tenant(&loads[index].0, &terms, SMALL);
    }
    rig.service.apply(&document)?;
    loads.iter().try_for_each(|(tenant, _)| rig.fill(tenant))?;
    rig.measure(&loads, span)
}

pub fn run(report: &mut Report, is_brief: bool) -> Result<()> {
    let mut modest = Vec::new();
    for (queues, depth) in [(1, 32), (8, 4)] {
        let [reads, writes] = [Load::reads, Load::writes].map(|load| move |len| load(len, queues, depth));
        modest.extend([
            (Limit::Iops(100), reads(4 * KIB)),
            (Limit::Iops(100), writes(MIB)),
            (Limit::Iops(20_000), writes(4 * KIB)),
            (Limit::Megabytes(200), reads(4 * KIB)),
            (Limit::Megabytes(200), writes(64 * KIB)),
            (Limit::Megabytes(200), reads(MIB)),
        ]);
    }
    let one_queue = vec![(Limit::Iops(1_000_000), Load::reads(4 * KIB, 1, 128))];
    let many_queues = vec![(Limit::Iops(1_000_000), Load::reads(4 * KIB, 32, 32))];

    let rig = Rig::start(4, Ram::Itself, is_brief)?;
    for round in [modest, one_queue, many_queues] {
        for ((limit, load), outcome) in round.iter().zip(measure(&rig, &round, SPAN)?) {
            let (name, expected) = match *limit {
                Limit::Iops(iops) => (format!("{iops} IOPS"), iops as f64),
                Limit::Megabytes(count) => {
                    (format!("{count} MB/s"), count as f64 * 1e6 / load.len_bytes as f64)
                }
            };
            let kind = if load.is_write { "writes" } else { "reads" };
            let case =
                format!("{name}, {} KiB {kind}, {} x {}", load.len_bytes / KIB, load.queues, load.depth);
            let detail = format!("{:.1} IOPS of {expected:.1}", outcome.iops);
            report.add(Gate::Limits, &case, deviation(outcome.iops, expected), Bound::Within(1.0), detail);
        }
    }

    let case = (Limit::Iops(20_000), Load::reads(4 * KIB, 1, 1));
    let outcome = &measure(&rig, &[case], Duration::from_secs(2))?[0];
    let (p50, p99) = (outcome.quantile_us(0.5), outcome.quantile_us(0.99));
    let detail = format!("p50 {p50:.1} us, {:.0} IOPS", outcome.iops);
    report.add(Gate::Limits, "p99 at depth 1 under 20000 IOPS", (p99, "us"), Bound::AtMost(200.0), detail);
    Ok(())
}
