//! What all control sockets and ports share: the limit on each caller's connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Connection;
use crate::access::{Audit, Authorizer, Caller};
use crate::support::limit::PerCallerLimit;

/// For each [`Caller::principal`].
// limit: connection.connections
const MAX_CONNECTIONS: usize = 256;

pub(crate) struct Acceptor {
    authorizer: Authorizer,
    pub(super) audit: Arc<Audit>,
    limit: PerCallerLimit<String>,
}

impl Acceptor {
    pub fn new(authorizer: Authorizer, audit: Arc<Audit>) -> Self {
        Self { authorizer, audit, limit: PerCallerLimit::new(MAX_CONNECTIONS, "connections for each party") }
    }

    pub(super) fn admit<S>(&self, stream: S, caller: Caller) -> Option<Connection<S>> {
        let permit = self.limit.take(self.authorizer.principal(&caller));
        let permit = self.audit.log_failure(&caller, "connect", permit.map_err(Into::into)).ok()?;
        Some(Connection::new(stream, caller, permit))
    }
}

/// Repeats `accept` until it succeeds.
pub(crate) async fn next_client<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(client) => return client,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors, most likely, and trying again at once would spin.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
