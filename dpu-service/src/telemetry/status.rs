//! The reply to `Status`. It reads a snapshot and counters, and waits for nothing.

use forebay_block::{Health, Protection, Report};
use forebay_control::v1::{self, StatusResponse};
use forebay_document::{Endpoint, Volume};
use forebay_fabrics::ControllerReport;
use forebay_volume::{Stats, Tenant};

use crate::Service;
use crate::access::view::{Scope, covers};
use crate::live::snapshot::Live;
use crate::volumes::Slot;

/// Within a scope, [`crate::access::view::status`] completes it.
pub(crate) fn status(service: &Service, scope: Scope<'_>) -> StatusResponse {
    let live = service.live();
    let document = &live.state.document;
    let controllers = service.listeners.controllers();
    let ports = service.ports.get().cloned().unwrap_or_default();
    StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        uptime_seconds: service.started.elapsed().as_secs(),
        generation: live.state.generation,
        health: if scope.is_none() && is_healthy(service) { "healthy" } else { "degraded" }.into(),
        host_nqn: service.host_nqn.clone(),
        cores: service.cores.iter().map(|core| *core as u32).collect(),
        busy_nanos: (service.reactors().iter().filter(|_| scope.is_none()))
            .map(|reactor| reactor.busy_time().as_nanos() as u64)
            .collect(),
        listeners: service.listeners.report(&live.state).into_iter().map(listener).collect(),
        tenants: document
            .tenants
            .iter()
            .filter(|(name, _)| covers(scope, name))
            .map(|(name, spec)| tenant(&spec.nqn, &live.tenants[name], &controllers))
            .collect(),
        volumes: volumes(&live, scope),
        buffers_in_use: forebay_block::buffers_in_use() as u64,
        attachments: service.attachments.report(document, scope),
        control_addresses: ports.control.iter().map(ToString::to_string).collect(),
        metrics_address: ports.metrics.map(|address| address.to_string()).unwrap_or_default(),
        locked_hosts: live.secrets.locked().map(locked_host).collect(),
    }
}

pub(crate) fn volumes(live: &Live, scope: Scope<'_>) -> Vec<v1::VolumeStatus> {
    let volumes = live.state.document.volumes.iter();
    volumes
        .filter(|(_, spec)| spec.tenants().any(|tenant| covers(scope, tenant)))
        .map(|(name, spec)| volume(spec, &live.volumes[name]))
        .collect()
}

pub(crate) fn health_of_all(service: &Service) -> Vec<v1::ObjectHealth> {
    let live = service.live();
    let listeners = service.listeners.report(&live.state).into_iter();
    let listeners = listeners.map(|(endpoint, _, health)| ("listener", endpoint.to_string(), health));
    let volumes = live.volumes.iter().map(|(name, slot)| ("volume", name.clone(), report(slot).health));
    let hosts = live.secrets.hosts().map(|((tenant, nqn), locked)| {
        ("host", format!("{tenant} {nqn}"), locked.cloned().map_or(Health::Healthy, Health::Failed))
    });
    let object = |(kind, name, health): (&str, String, Health)| {
        let (health, reason) = words(health);
        v1::ObjectHealth { kind: kind.into(), name, health, reason }
    };
    let sockets =
        service.tenant_sockets.report().into_iter().map(|(tenant, health)| ("socket", tenant, health));
    listeners.chain(volumes).chain(hosts).chain(sockets).map(object).collect()
}

pub(crate) fn is_healthy(service: &Service) -> bool {
    health_of_all(service).iter().all(|it| it.health == "healthy")
}

fn locked_host(((tenant, nqn), reason): (&(String, String), &String)) -> v1::LockedHost {
    v1::LockedHost { tenant: tenant.clone(), nqn: nqn.clone(), reason: reason.clone() }
}

fn protection(Protection { tls, dhchap }: Protection) -> v1::Protection {
    v1::Protection { tls, dhchap }
}

fn listener((endpoint, bound, health): (&Endpoint, String, Health)) -> v1::ListenerStatus {
    let (health, reason) = words(health);
    v1::ListenerStatus { address: endpoint.to_string(), bound, health, reason }
}

pub(crate) fn tenant(nqn: &str, tenant: &Tenant, controllers: &[ControllerReport]) -> v1::TenantStatus {
    let limits = tenant.limits();
    let limits = v1::Limits {
        iops: limits.iops.map(u64::from),
        read_iops: limits.read_iops.map(u64::from),
        write_iops: limits.write_iops.map(u64::from),
        bandwidth: limits.bandwidth.map(u64::from),
        read_bandwidth: limits.read_bandwidth.map(u64::from),
        write_bandwidth: limits.write_bandwidth.map(u64::from),
        metadata_ops: limits.metadata_ops.map(u64::from),
        burst_nanos: limits.burst.as_nanos() as u64,
    };
    v1::TenantStatus {
        name: tenant.name().into(),
        nqn: nqn.into(),
        limits: Some(limits),
        counters: Some(counters(tenant.stats())),
        controllers: controllers.iter().filter(|it| it.subsystem_nqn == nqn).map(controller).collect(),
    }
}

fn controller(report: &ControllerReport) -> v1::ControllerStatus {
    v1::ControllerStatus {
        id: report.id.into(),
        host_nqn: report.host_nqn.clone(),
        peer: report.peer.to_string(),
        io_queues: report.io_queues as u32,
        protection: Some(protection(report.protection.clone())),
    }
}

fn report(slot: &Slot) -> Report {
    let Some(device) = slot.volume.device() else {
        let reason = slot.problem().map_or("it is being reconfigured".into(), |problem| problem.reason);
        return Report { health: Health::Failed(reason), ..Report::default() };
    };
    let report = device.report();
    let health = match (slot.volume.health(report.health), slot.outlook()) {
        (Health::Healthy, Some(outlook)) => Health::Degraded(outlook),
        (health, _) => health,
    };
    Report { health, ..report }
}

fn volume(spec: &Volume, slot: &Slot) -> v1::VolumeStatus {
    let (report, geometry) = (report(slot), slot.volume.geometry());
    let (health, reason) = words(report.health);
    let path = |path: forebay_block::PathReport| v1::PathStatus {
        address: path.address,
        state: path.state,
        protection: path.protection.map(protection),
        events: path.events,
        usable: path.usable,
        read_bytes: path.read_bytes,
        written_bytes: path.written_bytes,
        errors: path.errors,
    };
    let (backend_read_bytes, backend_written_bytes) = slot.volume.back_end_bytes();
    v1::VolumeStatus {
        name: slot.volume.name().into(),
        tenant: spec.tenant.clone(),
        nsid: spec.nsid.unwrap_or_default(),
        uuid: slot.uuid().or(spec.uuid).map(String::from).unwrap_or_default(),
        backend: spec.backend.to_string(),
        cipher: spec.cipher.to_string(),
        state: if geometry.is_some() { "online" } else { slot.problem().map_or("offline", |it| it.state) }
            .into(),
        health,
        reason,
        size_bytes: geometry.map_or(0, |geometry| geometry.size_bytes),
        block_size: geometry.map_or(0, |geometry| geometry.block_size),
        read_only: spec.read_only,
        scratch: spec.scratch,
        engine: report.engine,
        paths: report.paths.into_iter().map(path).collect(),
        counters: Some(counters(slot.volume.stats())),
        device_counters: report.counters.into_iter().map(|(name, count)| (name.into(), count)).collect(),
        backend_read_bytes,
        backend_written_bytes,
        reencrypted_bytes: slot.gcm().and_then(|gcm| gcm.reencrypted_bytes()),
    }
}

fn words(health: Health) -> (String, String) {
    match health {
        Health::Healthy => ("healthy".into(), String::new()),
        Health::Degraded(reason) => ("degraded".into(), reason),
        Health::Failed(reason) => ("failed".into(), reason),
    }
}

fn counters(stats: Stats) -> v1::Counters {
    let Stats {
        reads,
        writes,
        read_bytes,
        written_bytes,
        metadata_ops,
        errors,
        media_errors,
        throttled,
        throttled_nanos,
    } = stats;
    v1::Counters {
        reads,
        writes,
        read_bytes,
        written_bytes,
        metadata_ops,
        errors,
        media_errors,
        throttled,
        throttled_nanos,
    }
}
