//! From the model to typed messages. Each struct is taken apart whole, so that no field is forgotten.

use std::time::Duration;

use forebay_control::v1::*;
use forebay_document::{self as model, Backend, Document, FabricKeys, Secret};

use crate::telemetry::activity::describe_rates;

fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

pub(super) fn tenant(name: &str, tenant: &model::Tenant) -> Tenant {
    let model::Tenant {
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
    } = tenant.clone();
    let model::Terms { class, weight, reserve, caps } = terms;
    let model::Caps { connections, queues, pinned_bytes, pooled_bytes } = caps;
    let require = [
        (requires_direct, Requirement::Direct),
        (requires_tls, Requirement::Tls),
        (requires_dhchap, Requirement::Dhchap),
    ];
    let class = match class {
        model::Class::Latency => ServiceClass::Latency,
        model::Class::Standard => ServiceClass::Standard,
        model::Class::Bulk => ServiceClass::Bulk,
    };
    Tenant {
        name: name.into(),
        nqn,
        hosts: hosts.into_iter().map(host).collect(),
        uids,
        socket: socket.map(|path| path.display().to_string()),
        clients,
        require: require.into_iter().filter_map(|(holds, it)| holds.then_some(it.into())).collect(),
        limit: Some(rate_limit(limit)),
        burst_nanos: Some(nanos(burst)),
        service_class: class.into(),
        weight: Some(weight.get()),
        reserve: Some(describe_rates(reserve)),
        caps: Some(Caps {
            connections,
            queues,
            pinned_memory_bytes: pinned_bytes,
            pooled_memory_bytes: pooled_bytes,
        }),
    }
}

fn keys(FabricKeys { tls_key, dhchap_key, dhchap_ctrl_key }: FabricKeys) -> [String; 3] {
    [tls_key, dhchap_key, dhchap_ctrl_key].map(text)
}

fn host(model::Host { nqn, keys }: model::Host) -> Host {
    let [tls_key, dhchap_key, dhchap_ctrl_key] = self::keys(keys);
    Host { nqn, tls_key, dhchap_key, dhchap_ctrl_key }
}

fn rate_limit(limit: model::Limit) -> RateLimit {
    let model::Limit {
        iops,
        read_iops,
        write_iops,
        bandwidth,
        read_bandwidth,
        write_bandwidth,
        metadata_ops,
    } = limit;
    RateLimit {
        iops: iops.map(u64::from),
        read_iops: read_iops.map(u64::from),
        write_iops: write_iops.map(u64::from),
        bandwidth: bandwidth.map(u64::from),
        read_bandwidth: read_bandwidth.map(u64::from),
        write_bandwidth: write_bandwidth.map(u64::from),
        metadata_ops: metadata_ops.map(u64::from),
    }
}

pub(super) fn volume(name: &str, volume: &model::Volume) -> Volume {
    let model::Volume {
        tenant,
        readers,
        nsid,
        uuid,
        backend,
        offset_bytes,
        size_bytes,
        cipher,
        read_only,
        scratch,
        shared,
        resident,
        fabric,
        pool,
        key_fingerprint,
    } = volume.clone();
    let (cipher, key, sector_size, metadata_cache_bytes) = match cipher {
        model::Cipher::None => (Cipher::None, None, None, None),
        model::Cipher::Gcm { key, cache_bytes } => (Cipher::Aes256Gcm, Some(key), None, cache_bytes),
        model::Cipher::Xts { key, sector_size } => (Cipher::Aes256Xts, Some(key), Some(sector_size), None),
    };
    Volume {
        name: name.into(),
        tenant,
        readers,
        nsid,
        uuid: text(uuid),
        backend: match backend {
            Backend::Remote(paths) => paths.iter().map(ToString::to_string).collect(),
            local => vec![local.to_string()],
        },
        offset_bytes,
        size_bytes,
        cipher: cipher.into(),
        key: text(key),
        sector_size,
        metadata_cache_bytes,
        read_only,
        scratch,
        shared,
        resident,
        fabric: (fabric != model::Fabric::default()).then(|| self::fabric(fabric)),
        pool: text(pool),
        key_fingerprint,
    }
}

fn fabric(fabric: model::Fabric) -> Fabric {
    let model::Fabric {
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
    let [tls_key, dhchap_key, dhchap_ctrl_key] = self::keys(keys);
    Fabric {
        keep_alive_nanos: keep_alive.map(nanos),
        io_timeout_nanos: io_timeout.map(nanos),
        reconnect_delay_nanos: reconnect_delay.map(nanos),
        fast_io_fail_nanos: fast_io_fail.map(nanos),
        controller_loss_nanos: controller_loss.map(nanos),
        header_digest,
        data_digest,
        discover,
        tos: tos.map(u32::from),
        host_iface: text(host_iface),
        tls_key,
        dhchap_key,
        dhchap_ctrl_key,
    }
}

pub(super) fn pool(name: &str, &model::Pool { capacity }: &model::Pool) -> Pool {
    Pool { name: name.into(), capacity: Some(describe_rates(capacity)) }
}

pub(super) fn settings(document: &Document) -> Settings {
    let Document { access, target, listeners: _, pools: _, tenants: _, volumes: _ } = document;
    let (model::Access { admins, viewers }, model::Target { ana_state, controller_ids }) =
        (access.clone(), target.clone());
    let ana_state = match ana_state {
        model::AnaState::Optimized => AnaState::Optimized,
        model::AnaState::NonOptimized => AnaState::NonOptimized,
        model::AnaState::Inaccessible => AnaState::Inaccessible,
    };
    let controller_ids =
        controller_ids.map(|ids| ControllerIds { first: (*ids.start()).into(), last: (*ids.end()).into() });
    Settings {
        access: Some(AccessSettings { admins, viewers }),
        target: Some(TargetSettings { ana_state: ana_state.into(), controller_ids }),
        exec_dir: text(document.secrets().find_map(Secret::exec_dir).map(|folder| folder.display())),
    }
}
