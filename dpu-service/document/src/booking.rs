//! The rules that limits, reservations and the capacities of pools must keep among each other.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use crate::error::child;
use crate::scheduling::show_ops;
use crate::table::suggestion;
use crate::units::format_bandwidth;
use crate::{Document, Fault, Limit, Rates, Tenant};

/// The least limits for each controller that a tenant's hosts may have. They drain in 10 s the one queue of
/// 128 commands of 8 KiB that a Linux host is left with after a reconnect.
// limit: document.host-floor-ops
const HOST_FLOOR_OPS: u64 = 16;
// limit: document.host-floor-bandwidth
const HOST_FLOOR_BANDWIDTH: u64 = 128 << 10;
/// How many reservations a refusal spells out.
const SHOWN: usize = 8;

/// One of the two rates, as the rules need it.
#[derive(Clone, Copy)]
struct Dimension {
    field: &'static str,
    of: fn(Rates) -> Option<NonZeroU64>,
    /// The other one.
    besides: fn(Rates) -> Option<NonZeroU64>,
    /// A limit's rates for both directions, for reads and for writes.
    limits: fn(&Limit) -> [Option<NonZeroU64>; 3],
    show: fn(u64) -> String,
}

const DIMENSIONS: [Dimension; 2] = [
    Dimension {
        field: "iops",
        of: |rates| rates.iops,
        besides: |rates| rates.bandwidth,
        limits: |it| [it.iops, it.read_iops, it.write_iops],
        show: show_ops,
    },
    Dimension {
        field: "bandwidth",
        of: |rates| rates.bandwidth,
        besides: |rates| rates.iops,
        limits: |it| [it.bandwidth, it.read_bandwidth, it.write_bandwidth],
        show: format_bandwidth,
    },
];

fn tenant_fault(name: &str, table: &str, field: &str, message: String) -> Fault {
    Fault::new(child(&child(&child("tenants", name), table), field), message)
}

impl Document {
    pub(crate) fn check_scheduling(&self) -> Result<(), Fault> {
        let mut members: BTreeMap<Option<&String>, BTreeSet<&String>> = BTreeMap::new();
        for (name, volume) in &self.volumes {
            if let Some(pool) = volume.pool.as_ref().filter(|pool| !self.pools.contains_key(*pool)) {
                let hint = suggestion(pool, self.pools.keys().map(String::as_str))
                    .unwrap_or_else(|| "define it in a [pools.NAME] table".into());
                return Err(Fault::in_volume(name, "pool", format!("there is no pool {pool:?}; {hint}")));
            }
            members.entry(volume.pool.as_ref()).or_default().extend(volume.tenants());
        }
        self.tenants
            .iter()
            .try_for_each(|(name, tenant)| check_limits(name, tenant, self.listeners.len()))?;
        for name in members.remove(&None).unwrap_or_default() {
            if self.tenants[name].terms.reserve != Rates::default()
                && !members.values().any(|tenants| tenants.contains(name))
            {
                let message = "is a part of a pool's capacity, but none of the tenant's volumes has a `pool`";
                return Err(Fault::in_tenant(name, "reserve", message));
            }
        }
        for (pool, tenants) in members.iter().filter_map(|(pool, tenants)| Some(((*pool)?, tenants))) {
            DIMENSIONS.iter().try_for_each(|dimension| self.check_promise(pool, tenants, dimension))?;
            DIMENSIONS.iter().try_for_each(|dimension| self.check_booking(pool, tenants, dimension))?;
        }
        Ok(())
    }

    fn check_promise(&self, pool: &str, tenants: &BTreeSet<&String>, rate: &Dimension) -> Result<(), Fault> {
        let Dimension { field, of, .. } = *rate;
        match tenants.iter().rfind(|name| of(self.tenants[**name].terms.reserve).is_some()) {
            Some(name) if of(self.pools[pool].capacity).is_none() => {
                let message =
                    format!("cannot be promised, since pool {pool:?} has no `{field}` in its `capacity`");
                Err(tenant_fault(name, "reserve", field, message))
            }
            _ => Ok(()),
        }
    }

    /// A reservation that names only the other rate books the same part of this one.
    fn check_booking(&self, pool: &str, tenants: &BTreeSet<&String>, rate: &Dimension) -> Result<(), Fault> {
        let (Dimension { field, of, besides, show, .. }, rates) = (*rate, self.pools[pool].capacity);
        let Some(capacity) = of(rates).map(u64::from) else { return Ok(()) };
        let booking = |reserve| {
            let implied = || {
                let (part, whole) = (besides(reserve)?.get(), besides(rates)?.get());
                Some((u128::from(part.min(whole)) * u128::from(capacity) / u128::from(whole)) as u64)
            };
            of(reserve).map(u64::from).or_else(implied)
        };
        let booked =
            tenants.iter().filter_map(|name| Some((*name, booking(self.tenants[*name].terms.reserve)?)));
        let booked: Vec<_> = booked.collect();
        let sum: u64 = booked.iter().map(|(_, rate)| rate).sum();
        if sum <= capacity {
            return Ok(());
        }
        let mut parts: Vec<_> =
            booked.iter().take(SHOWN).map(|(name, rate)| format!("{} for {name:?}", show(*rate))).collect();
        parts.extend((booked.len() > SHOWN).then(|| format!("{} more", booked.len() - SHOWN)));
        let (parts, sum, capacity) = (parts.join(" + "), show(sum), show(capacity));
        let mut message =
            format!("is over-booked: the reservations are {parts} = {sum}, and the capacity is {capacity}");
        if let Some((name, _)) =
            booked.iter().find(|(name, _)| of(self.tenants[*name].terms.reserve).is_none())
        {
            message += &format!(
                "; {name:?} books the same part of both rates, unless its `reserve` has `{field}` too"
            );
        }
        Err(Fault::new(child(&child(&child("pools", pool), "capacity"), field), message))
    }
}

fn check_limits(name: &str, tenant: &Tenant, listeners: usize) -> Result<(), Fault> {
    let limit = &tenant.limit;
    for Dimension { field, of, limits, show, .. } in DIMENSIONS {
        let [both, reads, writes] = limits(limit).map(|rate| rate.map_or(u64::MAX, u64::from));
        let most = both.min(reads.saturating_add(writes));
        if of(tenant.terms.reserve).is_some_and(|reserved| reserved.get() > most) {
            let which = if most < both { " for reads and writes together" } else { "" };
            let message = format!("is more than the tenant's limit of {}{which}", show(most));
            return Err(tenant_fault(name, "reserve", field, message));
        }
    }
    let cap = tenant.terms.caps.connections.map_or(u64::MAX, u64::from);
    let controllers = ((tenant.hosts.len() * listeners.max(1)) as u64).min(cap);
    let ops = (HOST_FLOOR_OPS, show_ops as fn(u64) -> String);
    let bytes = (HOST_FLOOR_BANDWIDTH, format_bandwidth as fn(u64) -> String);
    for (field, rate, (floor, show)) in [
        ("iops", limit.iops, ops),
        ("read_iops", limit.read_iops, ops),
        ("write_iops", limit.write_iops, ops),
        ("metadata_ops", limit.metadata_ops, ops),
        ("bandwidth", limit.bandwidth, bytes),
        ("read_bandwidth", limit.read_bandwidth, bytes),
        ("write_bandwidth", limit.write_bandwidth, bytes),
    ] {
        if rate.is_some_and(|rate| rate.get() < floor * controllers) {
            let mut message = format!(
                "must be at least {} for a tenant with `hosts`, whose commands would else time out",
                show(floor * controllers)
            );
            if controllers > 1 {
                message += &format!(
                    ": {} for each of {controllers} connections, which `connections` in `caps` can make fewer",
                    show(floor)
                );
            }
            return Err(tenant_fault(name, "limit", field, message));
        }
    }
    Ok(())
}
