//! From the model to text. Each struct is taken apart whole, so that a new field cannot be forgotten.

use std::fmt::{self, Display};
use std::num::NonZeroU64;
use std::time::Duration;

use crate::error::child;
use crate::security::export_requirements;
use crate::units::{format_bandwidth, format_duration, format_size};
use crate::{Access, AnaState, Backend, Document, Fabric, Host, Limit, Secret, Target, Tenant, Volume};

/// Each field's name and its value in TOML, or `None` where it has its default.
pub(crate) type Fields = Vec<(&'static str, Option<String>)>;

impl Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { listeners, target, access, pools, tenants, volumes } = self;
        writeln!(f, "listeners = {}", list(listeners.iter().map(quoted)).as_deref().unwrap_or("[]"))?;
        if let Some(target) = inline(target_fields(target)) {
            writeln!(f, "target = {target}")?;
        }
        if let Some(folder) = exec_dir(self.secrets()) {
            writeln!(f, "exec_dir = {folder}")?;
        }
        let access = (*access != Access::default()).then(|| ("access".into(), access.fields()));
        let pools = pools.iter().map(|(name, it)| (child("pools", name), it.fields()));
        let tenants = tenants.iter().map(|(name, it)| (child("tenants", name), tenant_fields(name, it)));
        let volumes = volumes.iter().map(|(name, it)| (child("volumes", name), volume_fields(it)));
        for (path, fields) in access.into_iter().chain(pools).chain(tenants).chain(volumes) {
            writeln!(f, "\n[{path}]")?;
            assignments(fields).try_for_each(|line| writeln!(f, "{line}"))?;
        }
        Ok(())
    }
}

/// Where the secrets' commands run, in TOML. All commands of one document share the folder.
pub(crate) fn exec_dir<'a>(mut secrets: impl Iterator<Item = &'a Secret>) -> Option<String> {
    secrets.find_map(Secret::exec_dir).map(|folder| quoted(folder.display()))
}

pub(crate) fn target_fields(Target { ana_state, controller_ids }: &Target) -> Fields {
    vec![
        ("ana_state", (*ana_state != AnaState::default()).then(|| quoted(ana_state.name()))),
        ("controller_ids", controller_ids.as_ref().map(|ids| format!("[{}, {}]", ids.start(), ids.end()))),
    ]
}

pub(crate) fn tenant_fields(name: &str, tenant: &Tenant) -> Fields {
    let Tenant {
        nqn,
        hosts,
        uids,
        socket,
        clients,
        requires_direct,
        requires_tls,
        requires_dhchap,
        limit,
        burst,
        terms,
    } = tenant;
    let fields = vec![
        ("nqn", (*nqn != Tenant::default_nqn(name)).then(|| quoted(nqn))),
        ("hosts", list(hosts.iter().map(Host::export))),
        ("uids", list(uids.iter().map(u32::to_string))),
        ("socket", socket.as_ref().map(|path| quoted(path.display()))),
        ("clients", list(clients.iter().map(quoted))),
        ("require", list(export_requirements([*requires_direct, *requires_tls, *requires_dhchap]))),
        ("limit", inline(limit_fields(limit))),
        ("burst", (*burst != Tenant::DEFAULT_BURST).then(|| time(*burst))),
    ];
    [fields, terms.fields()].concat()
}

fn limit_fields(limit: &Limit) -> Fields {
    let Limit { iops, read_iops, write_iops, bandwidth, read_bandwidth, write_bandwidth, metadata_ops } =
        *limit;
    let ops = |rate: NonZeroU64| rate.to_string();
    let bytes = |rate: NonZeroU64| quoted(format_bandwidth(rate.get()));
    vec![
        ("iops", iops.map(ops)),
        ("read_iops", read_iops.map(ops)),
        ("write_iops", write_iops.map(ops)),
        ("bandwidth", bandwidth.map(bytes)),
        ("read_bandwidth", read_bandwidth.map(bytes)),
        ("write_bandwidth", write_bandwidth.map(bytes)),
        ("metadata_ops", metadata_ops.map(ops)),
    ]
}

pub(crate) fn volume_fields(volume: &Volume) -> Fields {
    let Volume {
        tenant,
        readers,
        nsid,
        uuid,
        backend,
        offset_bytes,
        size_bytes,
        cipher,
        key_fingerprint,
        read_only,
        scratch,
        shared,
        resident,
        fabric,
        pool,
    } = volume;
    let backend = match backend {
        Backend::Remote(paths) if paths.len() > 1 => list(paths.iter().map(quoted)),
        _ => Some(quoted(backend)),
    };
    vec![
        ("tenant", Some(quoted(tenant))),
        ("readers", list(readers.iter().map(quoted))),
        ("nsid", nsid.map(|nsid| nsid.to_string())),
        ("uuid", uuid.map(quoted)),
        ("backend", backend),
        ("offset", (*offset_bytes > 0).then(|| quoted(format_size(*offset_bytes)))),
        ("size", size_bytes.map(|size| quoted(format_size(size)))),
        ("cipher", Some(quoted(cipher))),
        ("sector_size", cipher.sector_size().map(|size| size.to_string())),
        ("metadata_cache", cipher.cache_bytes().map(|size| quoted(format_size(size)))),
        ("key", cipher.key().map(quoted)),
        ("key_fingerprint", key_fingerprint.as_ref().map(quoted)),
        ("read_only", read_only.then(|| "true".into())),
        ("scratch", scratch.then(|| "true".into())),
        ("shared", shared.then(|| "true".into())),
        ("resident", resident.then(|| "true".into())),
        ("fabric", inline(fabric_fields(fabric))),
        ("pool", pool.as_ref().map(quoted)),
    ]
}

fn fabric_fields(fabric: &Fabric) -> Fields {
    let Fabric {
        keep_alive,
        io_timeout,
        reconnect_delay,
        fast_io_fail,
        controller_loss,
        header_digest,
        data_digest,
        discover,
        tos,
        host_iface,
        keys,
    } = fabric;
    let fields = vec![
        ("keep_alive", keep_alive.map(time)),
        ("io_timeout", io_timeout.map(time)),
        ("reconnect_delay", reconnect_delay.map(time)),
        ("fast_io_fail", fast_io_fail.map(time)),
        ("controller_loss", controller_loss.map(time)),
        ("header_digest", header_digest.map(|on| on.to_string())),
        ("data_digest", data_digest.map(|on| on.to_string())),
        ("discover", discover.map(|on| on.to_string())),
        ("tos", tos.map(|tos| tos.to_string())),
        ("host_iface", host_iface.as_ref().map(quoted)),
    ];
    [fields, keys.fields()].concat()
}

pub(crate) fn quoted(text: impl Display) -> String {
    toml::Value::String(text.to_string()).to_string()
}

fn time(time: Duration) -> String {
    quoted(format_duration(time))
}

pub(crate) fn assignments(fields: Fields) -> impl Iterator<Item = String> {
    fields.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}", value?)))
}

fn joined(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

pub(crate) fn list(items: impl Iterator<Item = String>) -> Option<String> {
    joined(items).map(|items| format!("[{items}]"))
}

pub(crate) fn inline(fields: Fields) -> Option<String> {
    joined(assignments(fields)).map(|fields| format!("{{ {fields} }}"))
}
