//! Where each kind of object lies in a document. No I/O.

use std::collections::BTreeSet;

use forebay_control::v1::{Listener, Pool, Tenant, Volume};
use forebay_document::{self as model, Document, Endpoint};
use toml::{Table, Value};

use super::{describe, tables};
use crate::access::view;
use crate::error::{Error, clip};

pub(super) trait Kind: Clone {
    const KIND: &'static str;

    fn name(&self) -> &str;

    fn names(document: &Document) -> BTreeSet<String>;

    fn find(document: &Document, name: &str) -> Option<Self>;

    /// Puts `new` in the place of `name` in a document's tree.
    fn store(tree: &mut Table, name: &str, new: Option<Self>);

    /// The name as a document spells it.
    fn canonical(name: &str) -> Result<String, Error> {
        Ok(name.into())
    }

    /// Takes from `old` the fields that are later than 0.1 and that an update leaves out.
    fn inherit(&mut self, _old: &Self) {}

    /// As much of it as these tenants may see.
    fn for_tenants(self, _: &BTreeSet<String>) -> Option<Self> {
        None
    }

    fn is_needed_by(&self, _: &model::Volume) -> bool {
        false
    }
}

fn store_named(tree: &mut Table, section: &str, name: &str, new: Option<Value>) {
    let section = tree.entry(section).or_insert_with(|| Table::new().into());
    tables::set(section.as_table_mut().expect("an export has it so"), name, new);
}

impl Kind for Tenant {
    const KIND: &'static str = "tenant";

    fn name(&self) -> &str {
        &self.name
    }

    fn names(document: &Document) -> BTreeSet<String> {
        document.tenants.keys().cloned().collect()
    }

    fn find(document: &Document, name: &str) -> Option<Self> {
        Some(describe::tenant(name, document.tenants.get(name)?))
    }

    fn store(tree: &mut Table, name: &str, new: Option<Self>) {
        store_named(tree, "tenants", name, new.map(tables::tenant));
    }

    fn inherit(&mut self, old: &Self) {
        self.socket = self.socket.take().or_else(|| old.socket.clone());
    }

    fn for_tenants(self, own: &BTreeSet<String>) -> Option<Self> {
        view::tenant(self, own)
    }

    fn is_needed_by(&self, volume: &model::Volume) -> bool {
        volume.tenants().any(|tenant| *tenant == self.name)
    }
}

impl Kind for Volume {
    const KIND: &'static str = "volume";

    fn name(&self) -> &str {
        &self.name
    }

    fn names(document: &Document) -> BTreeSet<String> {
        document.volumes.keys().cloned().collect()
    }

    fn find(document: &Document, name: &str) -> Option<Self> {
        Some(describe::volume(name, document.volumes.get(name)?))
    }

    fn store(tree: &mut Table, name: &str, new: Option<Self>) {
        store_named(tree, "volumes", name, new.map(tables::volume));
    }

    fn for_tenants(self, own: &BTreeSet<String>) -> Option<Self> {
        view::volume(self, own)
    }
}

impl Kind for Pool {
    const KIND: &'static str = "pool";

    fn name(&self) -> &str {
        &self.name
    }

    fn names(document: &Document) -> BTreeSet<String> {
        document.pools.keys().cloned().collect()
    }

    fn find(document: &Document, name: &str) -> Option<Self> {
        Some(describe::pool(name, document.pools.get(name)?))
    }

    fn store(tree: &mut Table, name: &str, new: Option<Self>) {
        store_named(tree, "pools", name, new.map(tables::pool));
    }

    fn is_needed_by(&self, volume: &model::Volume) -> bool {
        volume.pool.as_ref() == Some(&self.name)
    }
}

impl Kind for Listener {
    const KIND: &'static str = "listener";

    fn name(&self) -> &str {
        &self.address
    }

    fn names(document: &Document) -> BTreeSet<String> {
        document.listeners.iter().map(Endpoint::to_string).collect()
    }

    fn find(document: &Document, name: &str) -> Option<Self> {
        Self::names(document).take(name).map(|address| Self { address })
    }

    fn store(tree: &mut Table, name: &str, new: Option<Self>) {
        let all = tree.get_mut("listeners").and_then(Value::as_array_mut).expect("an export has them");
        let place = all.iter().position(|listener| listener.as_str() == Some(name));
        let place = place.map_or(all.len()..all.len(), |index| index..index + 1);
        all.splice(place, new.map(|Self { address }| address.into()));
    }

    fn canonical(name: &str) -> Result<String, Error> {
        let parsed = Endpoint::parse_listener(name.trim());
        parsed
            .map(|it| it.to_string())
            .map_err(|reason| Error::Invalid(format!("{:?}: {reason}", clip(name))))
    }
}
