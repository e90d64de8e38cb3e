//! Sets the scheduler up as the document says, and reports what it does.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_control::v1::{self, ActivityResponse};
use forebay_document::{Cipher, Document};
use forebay_qos::{Caps, Class, Pool, Rates, Share};
use forebay_volume::{Latencies, Setting, Terms};

use crate::Service;
use crate::access::view::{Scope, covers};
use crate::telemetry::status;

#[derive(Clone, Default)]
pub(crate) struct Pools {
    /// For the volumes that name none. It has no capacity, but classes hold in it.
    common: Arc<Pool>,
    named: BTreeMap<String, Arc<Pool>>,
}

impl Pools {
    pub fn update(&mut self, document: &Document) {
        for (_, dropped) in self.named.extract_if(.., |name, _| !document.pools.contains_key(name)) {
            // Commands may still be waiting in it.
            dropped.set_capacity(Rates::default());
        }
        for (name, spec) in &document.pools {
            let pool = self.named.entry(name.clone()).or_insert_with(|| self.common.sibling().into());
            pool.set_capacity(rates(spec.capacity));
        }
    }

    pub fn setting_of(&self, volume: &forebay_document::Volume) -> Setting {
        let pool = volume.pool.as_ref().map_or(&self.common, |name| &self.named[name]);
        Setting { pool: pool.clone(), is_encrypted: volume.cipher != Cipher::None }
    }
}

fn rates(forebay_document::Rates { iops, bandwidth }: forebay_document::Rates) -> Rates {
    Rates { iops, bandwidth }
}

pub(crate) fn terms(spec: forebay_document::Terms) -> Terms {
    let forebay_document::Terms { class, weight, reserve, caps } = spec;
    let forebay_document::Caps { connections, queues, pinned_bytes, pooled_bytes } = caps;
    let class = match class {
        forebay_document::Class::Latency => Class::Latency,
        forebay_document::Class::Standard => Class::Standard,
        forebay_document::Class::Bulk => Class::Bulk,
    };
    let default = Terms::default();
    let pinned_bytes = pinned_bytes.or(default.caps.pinned_bytes);
    Terms {
        share: Share { class, weight, reserve: rates(reserve) },
        caps: Caps { connections: connections.map(u64::from), queues: queues.map(u64::from), pinned_bytes },
        pooled_bytes: pooled_bytes.map_or(default.pooled_bytes, |bytes| bytes as u32),
    }
}

pub(crate) fn describe_rates(
    forebay_document::Rates { iops, bandwidth }: forebay_document::Rates,
) -> v1::Rates {
    v1::Rates { iops: iops.map(u64::from), bandwidth: bandwidth.map(u64::from) }
}

/// Reads a snapshot and counters, and waits for nothing.
pub(crate) fn activity(service: &Service, scope: Scope<'_>) -> ActivityResponse {
    let live = service.live();
    let document = &live.state.document;
    let tenants = document.tenants.iter().filter(|(name, _)| covers(scope, name)).map(|(name, spec)| {
        let tenant = &live.tenants[name];
        let (Latencies { total, throttle, cipher, back_end }, held) =
            (tenant.latencies(), tenant.ledger().held());
        let v1::TenantStatus { name, limits, counters, .. } = status::tenant(&spec.nqn, tenant, &[]);
        v1::TenantActivity {
            name,
            limits,
            counters,
            service_class: spec.terms.class.name().into(),
            weight: spec.terms.weight.get(),
            reserve: Some(describe_rates(spec.terms.reserve)),
            connections: held.connections,
            queues: held.queues,
            pinned_bytes: held.pinned_bytes,
            total,
            throttle,
            cipher,
            backend: back_end,
        }
    });
    let mut totals: BTreeMap<Option<&String>, (u64, u64)> = BTreeMap::new();
    // Tenants see no pools.
    for (name, spec) in document.volumes.iter().filter(|_| scope.is_none()) {
        let (stats, total) =
            (live.volumes[name].volume.stats(), totals.entry(spec.pool.as_ref()).or_default());
        *total = (total.0 + stats.reads + stats.writes, total.1 + stats.read_bytes + stats.written_bytes);
    }
    let pools = totals.into_iter().map(|(name, (operations, bytes))| v1::PoolActivity {
        name: name.cloned().unwrap_or_default(),
        capacity: name.map(|name| describe_rates(document.pools[name].capacity)),
        operations,
        bytes,
        window_bytes: name.map_or(&live.pools.common, |name| &live.pools.named[name]).window_bytes(),
    });
    ActivityResponse {
        pid: std::process::id(),
        uptime_nanos: service.started.elapsed().as_nanos() as u64,
        tenants: tenants.collect(),
        pools: pools.collect(),
    }
}
