//! Weights and reservations get their shares of a pool that is overloaded.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use forebay_qos::{Class, Rates, Share};

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, MIB, Rig, rates};

const SPAN: Duration = Duration::from_secs(2);

fn weight(weight: u32) -> Share {
    Share { weight: NonZeroU32::new(weight).expect("not zero"), ..Share::default() }
}

/// What each tenant gets of `capacity`, which has one rate, in that rate's unit.
fn share_out(capacity: Rates, tenants: [(Share, Load); 3]) -> Result<Vec<f64>> {
    let rig = Rig::start(4, capacity)?;
    let ram = rig.ram(MIB)?;
    let tenants = tenants.map(|(share, load)| (rig.tenant(&ram, Rates::default(), share), load));
    let outcomes = rig.measure(&tenants.each_ref().map(|(tenant, load)| (tenant, *load)), SPAN)?;
    let unit = |load: &Load| if capacity.iops.is_some() { 1.0 } else { load.len_bytes as f64 / 1e6 };
    Ok(outcomes.iter().zip(&tenants).map(|(outcome, (_, load))| outcome.iops * unit(load)).collect())
}

pub fn run(report: &mut Report) -> Result<()> {
    // Whoever is owed the least pushes the hardest.
    let small = [Load::reads(4 * KIB, 16, 128), Load::reads(4 * KIB, 4, 256), Load::reads(4 * KIB, 2, 256)];
    let mixed = [Load::reads(MIB, 8, 4), Load::reads(4 * KIB, 4, 256), Load::reads(64 * KIB, 2, 64)];
    let of_iops: fn(u64) -> Rates = |amount| rates(amount, 0);
    let of_megabytes: fn(u64) -> Rates = |amount| rates(0, amount * 1_000_000);
    for (capacity, unit, rate, loads) in
        [(700_000, "IOPS", of_iops, small), (2100, "MB/s", of_megabytes, mixed)]
    {
        let weights = [1, 2, 4];
        let found = share_out(rate(capacity), [0, 1, 2].map(|it| (weight(weights[it]), loads[it])))?;
        for (weight, found) in weights.into_iter().zip(found) {
            let expected = capacity as f64 * f64::from(weight) / 7.0;
            let (case, detail) = (
                format!("weight {weight} of 7 in {capacity} {unit}"),
                format!("{found:.0} {unit} of {expected:.0}"),
            );
            report.add(Gate::Shares, &case, deviation(found, expected), Bound::Within(5.0), detail);
        }

        // Beside a weight of 10,000, the standard tenant gets nothing but its reservation. The bulk one
        // also gets its class's fifth of the rest.
        let reserved = [capacity / 5, capacity / 2];
        let reserving = |amount, class| Share { class, reserve: rate(amount), ..Share::default() };
        let shares =
            [weight(10_000), reserving(reserved[0], Class::Bulk), reserving(reserved[1], Class::Standard)];
        let found = share_out(rate(capacity), [0, 1, 2].map(|it| (shares[it], loads[it])))?;
        for ((reserved, class), found) in reserved.into_iter().zip(["bulk", "standard"]).zip(&found[1..]) {
            let (case, detail) =
                (format!("{reserved} {unit} reserved, {class}"), format!("{found:.0} {unit}"));
            report.add(Gate::Shares, &case, deviation(*found, reserved as f64), Bound::AtLeast(-5.0), detail);
        }
    }
    Ok(())
}
