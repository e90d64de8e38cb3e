//! A hundred active tenants of a thousand, against one tenant with the same hundred queues.

use std::time::Duration;

use anyhow::Result;
use forebay_qos::{Rates, Share};

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, MIB, Rig, rates};

const DEFINED: usize = 1000;
const ACTIVE: u32 = 100;
const DEPTH: u32 = 32;
const SPAN: Duration = Duration::from_secs(1);
const ROUNDS: usize = 3;

pub fn run(report: &mut Report) -> Result<()> {
    let rig = Rig::start(4, Rates::default())?;
    let ram = rig.ram(256 * MIB)?;
    // Rates that are never reached, so that every command is accounted for and none is delayed.
    let (limit, capacity) = (rates(1_000_000_000, 0), rates(1_000_000_000, 0));
    let tenants: Vec<_> = (0..DEFINED).map(|_| rig.tenant(&ram, limit, Share::default())).collect();
    let one = [(&tenants[0], Load::reads(4 * KIB, ACTIVE, DEPTH))];
    let active = tenants.iter().step_by(DEFINED / ACTIVE as usize);
    let many: Vec<_> = active.map(|tenant| (tenant, Load::reads(4 * KIB, 1, DEPTH))).collect();

    // The cases take turns and give their medians, which evens out what else the machine does.
    let mut totals = [[0.0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        let cases = [(&one[..], Rates::default()), (&many, Rates::default()), (&many, capacity)];
        for (totals, (loads, capacity)) in totals.iter_mut().zip(cases) {
            rig.pool.set_capacity(capacity);
            totals[round] = rig.measure(loads, SPAN)?.iter().map(|outcome| outcome.iops).sum();
        }
    }
    let [one, many, pooled] = totals.map(|mut totals| {
        totals.sort_by(f64::total_cmp);
        totals[ROUNDS / 2]
    });
    for (case, total) in [("100 tenants of 1,000", many), ("the same in a pool with a capacity", pooled)] {
        let detail =
            format!("{total:.0} IOPS, one tenant {one:.0}, on {} reactors", rig.threads.handles().len());
        report.add(Gate::Scale, case, deviation(total, one), Bound::AtLeast(-15.0), detail);
    }
    Ok(())
}
