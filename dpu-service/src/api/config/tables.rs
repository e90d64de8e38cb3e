//! From typed messages to the TOML that says the same. Nothing is checked here: what is wrong stays wrong,
//! for the document's reader to refuse. Each message is taken apart whole, so that no field is forgotten.

use forebay_control::v1::*;
use toml::{Table, Value};

type Field = (&'static str, Option<Value>);

pub(super) fn set(table: &mut Table, name: &str, value: Option<Value>) {
    match value {
        Some(value) => table.insert(name.into(), value),
        None => table.remove(name),
    };
}

fn table(fields: impl IntoIterator<Item = Field>) -> Value {
    Value::Table(fields.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}

fn text(text: String) -> Option<Value> {
    (!text.is_empty()).then_some(text.into())
}

/// In quotes, since TOML's integers end at 63 bits.
fn number(number: Option<impl ToString>) -> Option<Value> {
    number.map(|number| number.to_string().into())
}

fn time(nanos: Option<u64>) -> Option<Value> {
    nanos.map(|nanos| format!("{nanos}ns").into())
}

fn list(items: impl IntoIterator<Item: Into<Value>>) -> Option<Value> {
    let items: Vec<Value> = items.into_iter().map(Into::into).collect();
    (!items.is_empty()).then_some(Value::Array(items))
}

/// `words` are those of an enum's values from 1 on.
fn word(value: i32, words: &[&str]) -> Value {
    let known = usize::try_from(value).ok().and_then(|value| words.get(value.checked_sub(1)?));
    known.map_or_else(|| value.to_string().into(), |word| (*word).into())
}

fn choice(value: i32, words: &[&str]) -> Option<Value> {
    (value != 0).then(|| word(value, words))
}

pub(super) fn tenant(tenant: Tenant) -> Value {
    let Tenant {
        name: _,
        nqn,
        hosts,
        uids,
        clients,
        require,
        limit,
        burst_nanos,
        service_class,
        weight,
        reserve,
        caps,
        socket,
    } = tenant;
    table([
        ("nqn", text(nqn)),
        ("hosts", list(hosts.into_iter().map(host))),
        ("uids", list(uids)),
        ("socket", socket.and_then(text)),
        ("clients", list(clients)),
        ("require", list(require.into_iter().map(|it| word(it, &["direct", "tls", "dhchap"])))),
        ("limit", limit.map(rate_limit)),
        ("burst", time(burst_nanos)),
        ("class", choice(service_class, &["latency", "standard", "bulk"])),
        ("weight", number(weight)),
        ("reserve", reserve.map(rates)),
        ("caps", caps.map(self::caps)),
    ])
}

fn keys(tls_key: String, dhchap_key: String, dhchap_ctrl_key: String) -> [Field; 3] {
    [("tls_key", text(tls_key)), ("dhchap_key", text(dhchap_key)), ("dhchap_ctrl_key", text(dhchap_ctrl_key))]
}

fn host(Host { nqn, tls_key, dhchap_key, dhchap_ctrl_key }: Host) -> Value {
    table(keys(tls_key, dhchap_key, dhchap_ctrl_key).into_iter().chain([("nqn", text(nqn))]))
}

fn rate_limit(limit: RateLimit) -> Value {
    let RateLimit { iops, read_iops, write_iops, bandwidth, read_bandwidth, write_bandwidth, metadata_ops } =
        limit;
    table([
        ("iops", number(iops)),
        ("read_iops", number(read_iops)),
        ("write_iops", number(write_iops)),
        ("bandwidth", number(bandwidth)),
        ("read_bandwidth", number(read_bandwidth)),
        ("write_bandwidth", number(write_bandwidth)),
        ("metadata_ops", number(metadata_ops)),
    ])
}

fn rates(Rates { iops, bandwidth }: Rates) -> Value {
    table([("iops", number(iops)), ("bandwidth", number(bandwidth))])
}

fn caps(Caps { connections, queues, pinned_memory_bytes, pooled_memory_bytes }: Caps) -> Value {
    table([
        ("connections", number(connections)),
        ("queues", number(queues)),
        ("pinned_memory", number(pinned_memory_bytes)),
        ("pooled_memory", number(pooled_memory_bytes)),
    ])
}

pub(super) fn volume(volume: Volume) -> Value {
    let Volume {
        name: _,
        tenant,
        readers,
        nsid,
        uuid,
        mut backend,
        offset_bytes,
        size_bytes,
        cipher,
        key,
        sector_size,
        metadata_cache_bytes,
        read_only,
        scratch,
        shared,
        resident,
        fabric,
        pool,
        key_fingerprint,
    } = volume;
    table([
        ("tenant", text(tenant)),
        ("readers", list(readers)),
        ("nsid", number(nsid)),
        ("uuid", text(uuid)),
        ("backend", if backend.len() == 1 { text(backend.remove(0)) } else { list(backend) }),
        ("offset", number(Some(offset_bytes))),
        ("size", number(size_bytes)),
        ("cipher", choice(cipher, &["aes-256-gcm", "aes-256-xts", "none"])),
        ("key", text(key)),
        ("key_fingerprint", key_fingerprint.and_then(text)),
        ("sector_size", number(sector_size)),
        ("metadata_cache", number(metadata_cache_bytes)),
        ("read_only", Some(read_only.into())),
        ("scratch", Some(scratch.into())),
        ("shared", Some(shared.into())),
        ("resident", Some(resident.into())),
        ("fabric", fabric.map(self::fabric)),
        ("pool", text(pool)),
    ])
}

fn fabric(fabric: Fabric) -> Value {
    let Fabric {
        keep_alive_nanos,
        io_timeout_nanos,
        reconnect_delay_nanos,
        fast_io_fail_nanos,
        controller_loss_nanos,
        header_digest,
        data_digest,
        discover,
        tos,
        host_iface,
        tls_key,
        dhchap_key,
        dhchap_ctrl_key,
    } = fabric;
    let fields = [
        ("keep_alive", time(keep_alive_nanos)),
        ("io_timeout", time(io_timeout_nanos)),
        ("reconnect_delay", time(reconnect_delay_nanos)),
        ("fast_io_fail", time(fast_io_fail_nanos)),
        ("controller_loss", time(controller_loss_nanos)),
        ("header_digest", header_digest.map(Value::from)),
        ("data_digest", data_digest.map(Value::from)),
        ("discover", discover.map(Value::from)),
        ("tos", number(tos)),
        ("host_iface", text(host_iface)),
    ];
    table(fields.into_iter().chain(keys(tls_key, dhchap_key, dhchap_ctrl_key)))
}

pub(super) fn pool(Pool { name: _, capacity }: Pool) -> Value {
    table([("capacity", capacity.map(rates))])
}

/// The fields of the document's top level that it replaces.
pub(super) fn settings(Settings { access, target, exec_dir }: Settings) -> impl Iterator<Item = Field> {
    let access = access.map(|AccessSettings { admins, viewers }| {
        table([("admins", list(admins)), ("viewers", list(viewers))])
    });
    let target = target.map(|TargetSettings { ana_state, controller_ids }| {
        table([
            ("ana_state", choice(ana_state, &["optimized", "non-optimized", "inaccessible"])),
            ("controller_ids", controller_ids.and_then(|ControllerIds { first, last }| list([first, last]))),
        ])
    });
    let exec_dir = text(exec_dir).map(|folder| ("exec_dir", Some(folder)));
    [("access", access), ("target", target)].into_iter().chain(exec_dir)
}
