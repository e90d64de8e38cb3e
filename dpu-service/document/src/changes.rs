//! The difference between two documents.

use std::collections::{BTreeMap, BTreeSet};

use crate::Document;
use crate::export::{Fields, assignments, exec_dir, target_fields, tenant_fields, volume_fields};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Add,
    Update,
    Remove,
}

/// What happens to one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub action: Action,
    /// `listener`, `pool`, `tenant`, `volume`, `access` or `target`.
    pub kind: &'static str,
    pub name: String,
    /// For an update, a line such as `size: "1GiB" -> "2GiB"` for each field that differs.
    pub details: Vec<String>,
    /// For an addition, a line such as `size = "1GiB"` for each field that is set.
    pub fields: Vec<String>,
}

impl Document {
    /// What turns this document into `next`. The order of listeners does not count.
    pub fn changes_to(&self, next: &Self) -> Vec<Change> {
        let (old, new) = (self.objects(), next.objects());
        let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let change = |key: &(&'static str, String)| {
            let (action, details) = match (old.get(key), new.get(key)) {
                (old, new) if old == new => return None,
                (Some(old), Some(new)) => (Action::Update, differences(old, new)),
                (None, _) => (Action::Add, Vec::new()),
                (_, None) => (Action::Remove, Vec::new()),
            };
            let added = new.get(key).filter(|_| action == Action::Add);
            let fields = assignments(added.cloned().unwrap_or_default()).collect();
            Some(Change { action, kind: key.0, name: key.1.clone(), details, fields })
        };
        keys.into_iter().filter_map(change).collect()
    }

    fn objects(&self) -> BTreeMap<(&'static str, String), Fields> {
        let listeners = self.listeners.iter().map(|it| (("listener", it.to_string()), Fields::new()));
        let pools = self.pools.iter().map(|(name, it)| (("pool", name.clone()), it.fields()));
        let tenants = self.tenants.iter().map(|(name, it)| {
            (
                ("tenant", name.clone()),
                [tenant_fields(name, it), vec![("exec_dir", exec_dir(it.secrets()))]].concat(),
            )
        });
        let volumes = self.volumes.iter().map(|(name, it)| {
            (
                ("volume", name.clone()),
                [volume_fields(it), vec![("exec_dir", exec_dir(it.secrets()))]].concat(),
            )
        });
        let target = (("target", "settings".into()), target_fields(&self.target));
        let access = (("access", "settings".into()), self.access.fields());
        listeners.chain([target, access]).chain(pools).chain(tenants).chain(volumes).collect()
    }
}

fn differences(old: &Fields, new: &Fields) -> Vec<String> {
    let show = |value: &Option<String>| value.clone().unwrap_or_else(|| "(default)".into());
    let changed = old.iter().zip(new).filter(|(old, new)| old != new);
    changed.map(|((field, old), (_, new))| format!("{field}: {} -> {}", show(old), show(new))).collect()
}
