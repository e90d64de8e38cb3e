//! Where the control plane listens: claimed before the first apply, and opened after it. Runs on Tokio.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use forebay_control::{HostPort, link_path};
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::rpc::Api;
use crate::service::Ports;
use crate::socket::{self, SocketFile};
use crate::tcp::{self, Port};
use crate::{Service, attach, metrics};

pub(crate) struct Doors {
    sockets: Vec<PathBuf>,
    control: Vec<Port>,
    metrics: Option<Port>,
}

/// Dropping it takes no more connections.
pub(crate) struct Open {
    _files: Vec<SocketFile>,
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
    pub fn open(self, service: &Arc<Service>) -> Result<Open> {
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
        service.ports.get_or_init(|| ports);
        let mut files = Vec::new();
        for path in &self.sockets {
            let (file, connections) = socket::bind(service, &link_path(path))?;
            tasks.spawn(attach::shared_memory::accept(service.clone(), connections));
            files.push(file);
            let (file, connections) = socket::bind(service, path)?;
            tasks.spawn(api.clone().serve(connections, false));
            files.push(file);
        }
        Ok(Open { _files: files, _tasks: tasks })
    }
}
