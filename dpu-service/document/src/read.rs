//! From a TOML tree to the model: each field's name, type and range.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use toml::de::DeTable;
use uuid::Uuid;

use crate::address::resolve;
use crate::table::{Fields, Table, Value};
use crate::units::{
    format_bandwidth, format_duration, format_size, parse_bandwidth, parse_count, parse_duration, parse_size,
};
use crate::*;

const DOCUMENT: Fields =
    Fields { known: &["listeners", "target", "exec_dir", "access", "pools", "tenants", "volumes"] };
const TARGET: Fields = Fields { known: &["ana_state", "controller_ids"] };
const TENANT: Fields = Fields {
    known: &[
        "nqn", "hosts", "uids", "socket", "clients", "require", "limit", "burst", "class", "weight",
        "reserve", "caps",
    ],
};
const LIMIT: Fields = Fields {
    known: &[
        "iops",
        "read_iops",
        "write_iops",
        "bandwidth",
        "read_bandwidth",
        "write_bandwidth",
        "metadata_ops",
    ],
};
const VOLUME: Fields = Fields {
    known: &[
        "tenant",
        "readers",
        "nsid",
        "uuid",
        "backend",
        "offset",
        "size",
        "cipher",
        "sector_size",
        "metadata_cache",
        "key",
        "key_fingerprint",
        "read_only",
        "scratch",
        "shared",
        "resident",
        "fabric",
        "pool",
    ],
};
const FABRIC: Fields = Fields {
    known: &[
        "keep_alive",
        "io_timeout",
        "reconnect_delay",
        "fast_io_fail",
        "controller_loss",
        "header_digest",
        "data_digest",
        "discover",
        "tos",
        "host_iface",
        "tls_key",
        "dhchap_key",
        "dhchap_ctrl_key",
    ],
};

/// Those that NVMe allows.
// limit: document.controller-ids
const CONTROLLER_IDS: RangeInclusive<u32> = 1..=0xffef;
// limit: document.ops
pub(crate) const OPS: RangeInclusive<u64> = 1..=1_000_000_000;
/// The floor is one block a second. It also catches a `200` that was meant as megabytes.
// limit: document.bandwidth
pub(crate) const BANDWIDTH: RangeInclusive<u64> = 4096..=10_000_000_000_000;
// limit: document.burst
const BURST: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(3600);
// limit: document.time-out
const TIME_OUT: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);

pub(crate) fn document(tree: &DeTable, folder: &Path) -> Result<Document, Fault> {
    let table = Table::new("", tree, &DOCUMENT)?;
    let exec_dir = table.optional("exec_dir", |value| value.parse(|path| resolve(path, folder)))?;
    let exec_dir = exec_dir.as_deref().unwrap_or(if folder.is_absolute() { folder } else { Path::new("/") });
    let listener = |value: &Value| value.parse(Endpoint::parse_listener);
    Ok(Document {
        listeners: table.or_default("listeners", |value| value.list(MAX_LISTENERS, listener))?,
        target: table.or_default("target", target)?,
        access: table.or_default("access", Access::read)?,
        pools: table.or_default("pools", |value| named(value, MAX_POOLS, |_, value| Pool::read(value)))?,
        tenants: table.or_default("tenants", |value| {
            named(value, MAX_TENANTS, |name, value| tenant(name, value, folder, exec_dir))
        })?,
        volumes: table.or_default("volumes", |value| {
            named(value, MAX_VOLUMES, |_, value| volume(value, folder, exec_dir))
        })?,
    })
}

fn target(value: &Value) -> Result<Target, Fault> {
    let table = value.table(&TARGET)?;
    let ana_state = |text: &str| {
        let known = AnaState::ALL.into_iter().find(|state| state.name().eq_ignore_ascii_case(text));
        known.ok_or("must be \"optimized\", \"non-optimized\" or \"inaccessible\"")
    };
    let controller_ids = |value: &Value| match value.list(2, |id| id.integer(CONTROLLER_IDS))?[..] {
        [first, last] if first < last => Ok(first as u16..=last as u16),
        _ => Err(value.fault("must be the lowest and the highest ID, as in [1, 1000]")),
    };
    Ok(Target {
        ana_state: table.or_default("ana_state", |value| value.parse(ana_state))?,
        controller_ids: table.optional("controller_ids", controller_ids)?,
    })
}

fn named<T>(
    value: &Value,
    max_count: usize,
    read: impl Fn(&str, &Value) -> Result<T, Fault>,
) -> Result<BTreeMap<String, T>, Fault> {
    let entries = value.entries()?;
    if let Some((_, extra)) = entries.get(max_count) {
        return Err(extra.fault(format!("is one more than the limit of {max_count}")));
    }
    let read = |(name, value): &(&str, Value)| {
        let valid = name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !valid {
            return Err(value.fault(format!(
                "a name is up to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_` and `.`, \
                 and starts with a letter or digit"
            )));
        }
        Ok((name.to_string(), read(name, value)?))
    };
    entries.iter().map(read).collect()
}

fn tenant(name: &str, value: &Value, folder: &Path, exec_dir: &Path) -> Result<Tenant, Fault> {
    let table = value.table(&TENANT)?;
    let burst = table.optional("burst", |value| value.quantity(parse_duration, BURST, format_duration))?;
    let host = |value: &Value| Host::read(value, folder, exec_dir);
    let [requires_direct, requires_tls, requires_dhchap] = security::read_requirements(&table)?;
    Ok(Tenant {
        nqn: table.optional("nqn", nqn)?.unwrap_or_else(|| Tenant::default_nqn(name)),
        hosts: table.or_default("hosts", |value| value.list(MAX_LIST_LEN, host))?,
        uids: table
            .or_default("uids", |value| value.list(MAX_LIST_LEN, |uid| uid.integer(0..=u32::MAX - 1)))?,
        socket: table.optional("socket", |value| value.parse(|text| access::socket(text, folder)))?,
        clients: table.or_default("clients", access::clients)?,
        requires_direct,
        requires_tls,
        requires_dhchap,
        limit: table.or_default("limit", limit)?,
        burst: burst.unwrap_or(Tenant::DEFAULT_BURST),
        terms: Terms::read(&table)?,
    })
}

fn nqn(value: &Value) -> Result<String, Fault> {
    value.parse(|text| check_nqn(text).map(|()| text.into()))
}

fn limit(value: &Value) -> Result<Limit, Fault> {
    let table = value.table(&LIMIT)?;
    let ops = |field| {
        table.or_default(field, |value| {
            value.quantity(parse_count, OPS, |ops| ops.to_string()).map(NonZeroU64::new)
        })
    };
    let bytes = |field| {
        table.or_default(field, |value| {
            value.quantity(parse_bandwidth, BANDWIDTH, format_bandwidth).map(NonZeroU64::new)
        })
    };
    Ok(Limit {
        iops: ops("iops")?,
        read_iops: ops("read_iops")?,
        write_iops: ops("write_iops")?,
        bandwidth: bytes("bandwidth")?,
        read_bandwidth: bytes("read_bandwidth")?,
        write_bandwidth: bytes("write_bandwidth")?,
        metadata_ops: ops("metadata_ops")?,
    })
}

fn volume(value: &Value, folder: &Path, exec_dir: &Path) -> Result<Volume, Fault> {
    let table = value.table(&VOLUME)?;
    let name = |value: &Value| value.string().map(String::from);
    let bytes =
        |least| move |value: &Value| value.quantity(parse_size, least..=MAX_VOLUME_BYTES, format_size);
    Ok(Volume {
        tenant: name(table.required("tenant", "name the tenant that owns the volume")?)?,
        readers: table.or_default("readers", |value| value.list(MAX_LIST_LEN, name))?,
        nsid: table.optional("nsid", |value| value.integer(1..=MAX_NSID))?,
        uuid: table.optional("uuid", uuid)?,
        backend: backend(
            table.required("backend", "say where the data is kept, as in \"file:data.img\"")?,
            folder,
        )?,
        offset_bytes: table.or_default("offset", bytes(0))?,
        size_bytes: table.optional("size", bytes(4096))?,
        cipher: cipher(&table, folder, exec_dir)?,
        key_fingerprint: table.optional("key_fingerprint", fingerprint)?,
        read_only: table.or_default("read_only", Value::boolean)?,
        scratch: table.or_default("scratch", Value::boolean)?,
        shared: table.or_default("shared", Value::boolean)?,
        resident: table.or_default("resident", Value::boolean)?,
        fabric: table.or_default("fabric", |value| fabric(value, folder, exec_dir))?,
        pool: table.optional("pool", name)?,
    })
}

fn uuid(value: &Value) -> Result<Uuid, Fault> {
    value.parse(|text| match Uuid::try_parse(text) {
        Ok(uuid) if !uuid.is_nil() => Ok(uuid),
        _ => Err("must be a UUID other than zero, such as `uuidgen` prints"),
    })
}

fn fingerprint(value: &Value) -> Result<String, Fault> {
    value.parse(|text| match text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(text.to_ascii_lowercase()),
        false => Err("must be the 32 hex digits that `forebay export` prints; it is not the key"),
    })
}

fn backend(value: &Value, folder: &Path) -> Result<Backend, Fault> {
    if !value.is_list() {
        return value.parse(|text| Backend::parse(text, folder));
    }
    let paths = value.list(MAX_PATHS, |path| path.parse(RemotePath::parse))?;
    if paths.is_empty() {
        return Err(value.fault("needs at least one path"));
    }
    Ok(Backend::Remote(paths))
}

fn cipher(volume: &Table, folder: &Path, exec_dir: &Path) -> Result<Cipher, Fault> {
    let name = volume
        .optional("cipher", |value| Ok(value.string()?.to_ascii_lowercase().replace(['-', '_', ' '], "")))?;
    let key = || {
        let remedy = "make one with `forebay key new`, or write `cipher = \"none\"` to store plaintext";
        volume.required("key", remedy)?.parse(|text| Secret::parse(text, folder, exec_dir))
    };
    let sector_size = volume.optional("sector_size", |value| {
        match value.quantity(parse_size, 0..=u64::MAX, format_size)? {
            size @ (512 | 4096) => Ok(size as u32),
            _ => Err(value.fault("must be 512 or 4096")),
        }
    })?;
    let cache_bytes = volume
        // limit: document.metadata-cache
        .optional("metadata_cache", |value| value.quantity(parse_size, 4096..=64 << 30, format_size))?;
    let cipher = match name.as_deref() {
        None | Some("aes256gcm") => Cipher::Gcm { key: key()?, cache_bytes },
        Some("aes256xts") => Cipher::Xts { key: key()?, sector_size: sector_size.unwrap_or(512) },
        Some("none") => Cipher::None,
        Some(_) => return Err(volume.fault("cipher", "must be \"aes-256-gcm\", \"aes-256-xts\" or \"none\"")),
    };
    if cipher == Cipher::None && volume.get("key").is_some() {
        return Err(volume.fault("key", "would not be used with `cipher = \"none\"`; remove one of the two"));
    }
    if sector_size.is_some() && cipher.sector_size().is_none() {
        return Err(volume.fault("sector_size", "applies only to aes-256-xts"));
    }
    if cache_bytes != cipher.cache_bytes() {
        return Err(volume.fault("metadata_cache", "applies only to aes-256-gcm"));
    }
    Ok(cipher)
}

fn fabric(value: &Value, folder: &Path, exec_dir: &Path) -> Result<Fabric, Fault> {
    let table = value.table(&FABRIC)?;
    let time =
        |field| table.optional(field, |value| value.quantity(parse_duration, TIME_OUT, format_duration));
    Ok(Fabric {
        keep_alive: time("keep_alive")?,
        io_timeout: time("io_timeout")?,
        reconnect_delay: time("reconnect_delay")?,
        fast_io_fail: time("fast_io_fail")?,
        controller_loss: time("controller_loss")?,
        header_digest: table.optional("header_digest", Value::boolean)?,
        data_digest: table.optional("data_digest", Value::boolean)?,
        discover: table.optional("discover", Value::boolean)?,
        // limit: document.tos
        tos: table.optional("tos", |value| value.integer(0..=255))?.map(|tos| tos as u8),
        host_iface: table.optional("host_iface", |value| value.parse(crate::address::parse_interface))?,
        keys: FabricKeys::read(&table, folder, exec_dir)?,
    })
}
