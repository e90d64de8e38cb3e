//! Turns the document's pools, limits and classes into the scheduler's.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_document::{Cipher, Document};
use forebay_qos::{Caps, Class, Limits, Pool, Rates, Share};
use forebay_volume::{Setting, Terms};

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

    pub fn get(&self, name: Option<&String>) -> &Arc<Pool> {
        name.map_or(&self.common, |name| &self.named[name])
    }

    pub fn setting_of(&self, volume: &forebay_document::Volume) -> Setting {
        Setting { pool: self.get(volume.pool.as_ref()).clone(), is_encrypted: volume.cipher != Cipher::None }
    }
}

fn rates(forebay_document::Rates { iops, bandwidth }: forebay_document::Rates) -> Rates {
    Rates { iops, bandwidth }
}

pub(super) fn terms(spec: forebay_document::Terms) -> Terms {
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

pub(super) fn limits(tenant: &forebay_document::Tenant) -> Limits {
    let forebay_document::Limit {
        iops,
        read_iops,
        write_iops,
        bandwidth,
        read_bandwidth,
        write_bandwidth,
        metadata_ops,
    } = tenant.limit;
    let burst = tenant.burst;
    Limits { iops, read_iops, write_iops, bandwidth, read_bandwidth, write_bandwidth, metadata_ops, burst }
}
