//! A hundred active tenants of a thousand, against a service's only tenant with the same hundred queues.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, Rig, SMALL, tenant};
use crate::service::Ram;

const DEFINED: usize = 1000;
const ACTIVE: usize = 100;
const DEPTH: u32 = 32;
const SPAN: Duration = Duration::from_millis(700);
const ROUNDS: usize = 3;
/// The pool's capacity, as a part of what one tenant gets without.
const CAPACITY: f64 = 0.75;
/// It is never reached, so every command is accounted for and none is delayed.
const LIMIT: &str = "limit = { iops = 1000000000 }";

/// All read one volume, which belongs to the first, so that their number does not change what is in the cache.
fn document(tenants: usize, capacity: Option<u64>) -> String {
    let readers: Vec<_> = (1..tenants).map(|index| format!("t{index}")).collect();
    let shared =
        format!("backend = 'ram:'\nsize = '256MiB'\ncipher = 'none'\npool = 'p'\nreaders = {readers:?}");
    let capacity = capacity.map_or(String::new(), |iops| format!("capacity = {{ iops = {iops} }}"));
    let others: String = readers.iter().map(|name| tenant(name, LIMIT, SMALL)).collect();
    format!("[pools.p]\n{capacity}\n{}{others}", tenant("t0", LIMIT, &shared))
}

/// The total IOPS of `active` tenants of `defined`, and the part of their commands that was throttled.
fn measure(rig: &Rig, (active, defined): (usize, usize), capacity: Option<u64>) -> Result<(f64, f64)> {
    rig.service.apply(&document(defined, capacity))?;
    ensure!(rig.service.status()?.tenants.len() == defined, "the service does not have {defined} tenants");
    let load = Load::reads(4 * KIB, (ACTIVE / active) as u32, DEPTH);
    let loads: Vec<_> =
        (0..defined).step_by(defined / active).map(|index| (format!("t{index}"), load)).collect();
    let outcomes = rig.measure(&loads, SPAN)?;
    let throttled = outcomes.iter().map(|outcome| outcome.throttled).sum::<f64>() / active as f64;
    Ok((outcomes.iter().map(|outcome| outcome.iops).sum(), throttled))
}

/// Of one tenant and of many. They take turns and give their medians, which evens out what else the machine does.
fn compare(rig: &Rig, capacity: Option<u64>, rounds: usize) -> Result<[(f64, f64); 2]> {
    let mut found = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (found, tenants) in found.iter_mut().zip([(1, 1), (ACTIVE, DEFINED)]) {
            found.push(measure(rig, tenants, capacity)?);
        }
    }
    Ok(found.map(|mut found| {
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        found[rounds / 2]
    }))
}

pub fn run(report: &mut Report, is_brief: bool) -> Result<()> {
    let rig = Rig::start(4, Ram::Itself, is_brief)?;
    rig.service.apply(&document(1, None))?;
    rig.fill("t0")?;
    let [(one, _), (many, _)] = compare(&rig, None, if is_brief { 1 } else { ROUNDS })?;
    let detail = format!("{many:.0} IOPS, one tenant {one:.0}, on {} reactors", rig.reactors);
    report.add(Gate::Scale, "100 tenants of 1,000", deviation(many, one), Bound::AtLeast(-15.0), detail);

    let capacity = ((one * CAPACITY) as u64).max(1);
    let [(one, _), (many, throttled)] = compare(&rig, Some(capacity), 1)?;
    ensure!(is_brief || throttled > 0.0, "the pool's capacity held no command back");
    let detail = format!(
        "{many:.0} IOPS, one tenant {one:.0}, capacity {capacity}; {:.0} % throttled",
        100.0 * throttled
    );
    report.add(
        Gate::Scale,
        "the same in an overloaded pool",
        deviation(many, one),
        Bound::AtLeast(-15.0),
        detail,
    );
    Ok(())
}
