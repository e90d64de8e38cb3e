//! Keeps the scheduler's pools as the document describes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_document::{Cipher, Document};
use forebay_qos::{Pool, Rates};
use forebay_volume::Setting;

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
            pool.set_capacity(spec.capacity);
        }
    }

    pub fn get(&self, name: Option<&String>) -> &Arc<Pool> {
        name.map_or(&self.common, |name| &self.named[name])
    }

    pub fn setting_of(&self, volume: &forebay_document::Volume) -> Setting {
        Setting { pool: self.get(volume.pool.as_ref()).clone(), is_encrypted: volume.cipher != Cipher::None }
    }
}
