//! Weights and reservations get their shares of a pool that is overloaded.

use std::time::Duration;

use anyhow::Result;

use crate::client::Load;
use crate::report::{Bound, Gate, Report, deviation};
use crate::rig::{KIB, MIB, Rig, SMALL, tenant};
use crate::service::Ram;

const SPAN: Duration = Duration::from_secs(2);

/// A pool whose capacity has one rate.
struct Pool {
    capacity: u64,
    is_iops: bool,
    /// Whoever is owed the least pushes the hardest.
    loads: [Load; 3],
}

impl Pool {
    fn unit(&self) -> &str {
        if self.is_iops { "IOPS" } else { "MB/s" }
    }

    fn rate(&self, amount: u64) -> String {
        if self.is_iops {
            format!("{{ iops = {amount} }}")
        } else {
            format!("{{ bandwidth = '{amount}MB/s' }}")
        }
    }

    /// What tenants with these terms and loads get, in the pool's unit.
    fn share_out(&self, rig: &Rig, tenants: &[(String, Load)]) -> Result<Vec<f64>> {
        let (mut document, mut loads) =
            (format!("[pools.p]\ncapacity = {}\n", self.rate(self.capacity)), Vec::new());
        for (index, (terms, load)) in tenants.iter().enumerate() {
            loads.push((format!("t{index}"), *load));
            document += &tenant(&loads[index].0, terms, &format!("{SMALL}\npool = 'p'"));
        }
        rig.service.apply(&document)?;
        loads.iter().try_for_each(|(tenant, _)| rig.fill(tenant))?;
        let unit = |load: &Load| if self.is_iops { 1.0 } else { load.len_bytes as f64 / 1e6 };
        Ok(rig
            .measure(&loads, SPAN)?
            .iter()
            .zip(tenants)
            .map(|(it, (_, load))| it.iops * unit(load))
            .collect())
    }
}

pub fn run(report: &mut Report, is_brief: bool) -> Result<()> {
    let small = [Load::reads(4 * KIB, 16, 128), Load::reads(4 * KIB, 4, 256), Load::reads(4 * KIB, 2, 256)];
    let mixed = [Load::reads(MIB, 8, 4), Load::reads(4 * KIB, 4, 256), Load::reads(64 * KIB, 2, 64)];
    for pool in [
        Pool { capacity: 700_000, is_iops: true, loads: small },
        Pool { capacity: 2100, is_iops: false, loads: mixed },
    ] {
        let (rig, unit, &Pool { capacity, loads, .. }) =
            (Rig::start(4, Ram::Itself, is_brief)?, pool.unit(), &pool);
        let weights = [1, 2, 4];
        let found =
            pool.share_out(&rig, &[0, 1, 2].map(|it| (format!("weight = {}", weights[it]), loads[it])))?;
        for (weight, found) in weights.into_iter().zip(found) {
            let expected = capacity as f64 * f64::from(weight) / 7.0;
            let (case, detail) = (
                format!("weight {weight} of 7 in {capacity} {unit}"),
                format!("{found:.0} {unit} of {expected:.0}"),
            );
            report.add(Gate::Shares, &case, deviation(found, expected), Bound::Within(5.0), detail);
        }

        // Each has a rival in its own class with a weight of 10,000, and so gets nothing but its reservation.
        let reserved = [(capacity / 5, "bulk", loads[1]), (capacity / 2, "standard", loads[2])];
        let reserving = reserved.map(|(amount, class, load)| {
            (format!("class = '{class}'\nreserve = {}", pool.rate(amount)), load)
        });
        let rivals = reserved.map(|(_, class, _)| (format!("class = '{class}'\nweight = 10000"), loads[0]));
        let found = pool.share_out(&rig, &[reserving, rivals].concat())?;
        // In a pool with room to spare, they would get their rates without any reservation.
        let total: f64 = found.iter().sum();
        let (case, detail) =
            (format!("all four, in a pool of {capacity} {unit}"), format!("{total:.0} {unit}"));
        report.add(Gate::Shares, &case, deviation(total, capacity as f64), Bound::Within(2.0), detail);
        for ((reserved, class, _), found) in reserved.into_iter().zip(found) {
            let (case, detail) =
                (format!("{reserved} {unit} reserved, {class}"), format!("{found:.0} {unit}"));
            report.add(Gate::Shares, &case, deviation(found, reserved as f64), Bound::AtLeast(-5.0), detail);
        }
    }
    Ok(())
}
