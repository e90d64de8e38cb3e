//! Where the control plane listens: claimed before the first apply, and opened after it. Runs on Tokio.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use forebay_control::{HostPort, link_path};
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Service;
use crate::api::server::Api;
use crate::connections::tcp::{self, Port};
use crate::connections::tenant_sockets;
use crate::connections::unix::{self as socket, SocketPair};
use crate::service::Ports;
use crate::telemetry::metrics;

pub(crate) struct Doors {
    sockets: Vec<PathBuf>,
    control: Vec<Port>,
    metrics: Option<Port>,
}

/// Dropping it takes no more connections.
pub(crate) struct Open {
    service: Arc<Service>,
    sockets: Vec<SocketPair>,
    _tasks: JoinSet<()>,
}

impl Doors {
    pub async fn claim(
        sockets: Vec<PathBuf>,
        control: &[HostPort],
        metrics: Option<&HostPort>,
    ) -> Result<Self> {
        for path in &sockets {
            socket::clear(path).await?;
            socket::clear(&link_path(path)).await?;
        }
        let mut doors = Self { sockets, control: Vec::new(), metrics: None };
        for at in control {
            doors
                .control
                .push(Port::bind(at).await.with_context(|| format!("cannot listen on --control {at}"))?);
        }
        if let Some(at) = metrics {
            doors.metrics =
                Some(Port::bind(at).await.with_context(|| format!("cannot listen on --metrics {at}"))?);
        }
        Ok(doors)
    }

    /// The sockets come last, so that whoever waits for one finds the ports open.
    pub async fn open(self, service: &Arc<Service>) -> Result<Open> {
        let (api, mut tasks, mut ports) = (Api::start(service), JoinSet::new(), Ports::default());
        for port in self.control {
            let (address, listener) = port.listen().context("cannot listen on --control")?;
            let (admitted, mut connections) = mpsc::channel(1);
            tasks.spawn(tcp::accept(service.clone(), listener, admitted));
            let connections = stream::poll_fn(move |cx| connections.poll_recv(cx).map(|next| next.map(Ok)));
            tasks.spawn(api.clone().serve(connections, true));
            tracing::info!(%address, "taking control calls over TLS");
            ports.control.push(address);
        }
        if let Some(port) = self.metrics {
            let (address, listener) = port.listen().context("cannot listen on --metrics")?;
            tasks.spawn(metrics::serve(service.clone(), listener));
            tracing::info!(%address, "serving metrics");
            ports.metrics = Some(address);
        }
        tasks.spawn(tenant_sockets::retry(service.clone()));
        service.ports.get_or_init(|| ports);
        service.tenant_sockets.start(api.clone());
        let mut open = Open { service: service.clone(), sockets: Vec::new(), _tasks: tasks };
        tenant_sockets::update(service).await.iter().for_each(|warning| tracing::warn!("{warning}"));
        for path in &self.sockets {
            open.sockets.push(SocketPair::serve(service, &api, path, None)?);
        }
        Ok(open)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.service.tenant_sockets.stop();
    }
}
