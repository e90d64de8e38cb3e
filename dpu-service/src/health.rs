//! Feeds the standard gRPC health service.

use std::sync::Arc;
use std::time::Duration;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::{Service, status};

/// Serves only while every volume and listener is healthy. The empty name serves while we run at all.
const STORAGE: &str = "storage";
/// Devices do not signal changes of their health, so it is sampled.
const PERIOD: Duration = Duration::from_secs(1);

pub(crate) async fn run(service: Arc<Service>, reporter: HealthReporter) {
    let mut last = None;
    loop {
        let healthy = status::is_healthy(&service);
        if last.replace(healthy) != Some(healthy) {
            let status = if healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
            reporter.set_service_status(STORAGE, status).await;
        }
        tokio::time::sleep(PERIOD).await;
    }
}
