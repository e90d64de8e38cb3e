//! What all control sockets and ports share: the limit on each caller's connections.

use std::io;
use std::time::Duration;

use super::Connection;
use crate::access::{Authorizer, Caller};
use crate::error::Error;
use crate::support::PerCallerLimit;

/// For each [`Caller::principal`].
// limit: connection.connections
const MAX_CONNECTIONS: usize = 256;

pub(crate) struct Acceptor {
    authorizer: Authorizer,
    limit: PerCallerLimit<String>,
}

impl Acceptor {
    pub fn new(authorizer: Authorizer) -> Self {
        Self { authorizer, limit: PerCallerLimit::new(MAX_CONNECTIONS, "connections for each party") }
    }

    pub(super) fn admit<S>(&self, stream: S, caller: Caller) -> Option<Connection<S>> {
        let permit = self.limit.take(self.authorizer.principal(&caller));
        let permit = permit.map_err(|reached| self.log_refusal(&caller, reached.into())).ok()?;
        Some(Connection::new(stream, caller, permit))
    }

    pub(super) fn log_refusal(&self, caller: &Caller, error: Error) {
        self.authorizer.audit.rejected(caller, "connect", &error);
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
