//! Samples health, for the standard gRPC health service, the stream of events and the log.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_control::v1::HealthChanged;
use forebay_control::v1::watch_events_response::Event;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::Telemetry;

/// Serves only while every volume and listener is healthy. The empty name serves while we run at all.
const STORAGE: &str = "storage";
/// Devices do not signal changes of their health, so it is sampled.
const PERIOD: Duration = Duration::from_secs(1);

pub(crate) async fn run(telemetry: Arc<Telemetry>, reporter: HealthReporter) {
    let mut was_healthy = None;
    let mut unhealthy = HashMap::new();
    loop {
        let before = std::mem::take(&mut unhealthy);
        let mut objects = telemetry.health_of_all();
        objects.retain(|it| {
            let key = (it.kind.clone(), it.name.clone());
            let changed = before.get(&key).map_or("healthy", String::as_str) != it.health;
            unhealthy.extend((it.health != "healthy").then(|| (key, it.health.clone())));
            changed
        });
        for it in &objects {
            tracing::info!(kind = it.kind, name = it.name, reason = it.reason, "is now {}", it.health);
        }
        if !objects.is_empty() {
            telemetry.live.emit(|| Event::Health(HealthChanged { objects }));
        }
        let healthy = unhealthy.is_empty();
        if was_healthy.replace(healthy) != Some(healthy) {
            let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
            reporter.set_service_status(STORAGE, status).await;
        }
        tokio::time::sleep(PERIOD).await;
    }
}
