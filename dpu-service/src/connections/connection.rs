//! Admits a control connection, over a Unix socket or TLS, and keeps who is at its other end. Runs on Tokio.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use super::authority::AuthorityRewriter;
use crate::access::{Authorizer, Caller};
use crate::error::Error;
use crate::support::{PerCallerLimit, Permit};

/// For each [`Caller::principal`].
// limit: connection.connections
const MAX_CONNECTIONS: usize = 256;

/// What all control sockets and ports share: the limit on each caller's connections.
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
        let _permit = permit.map_err(|reached| self.log_refusal(&caller, reached.into())).ok()?;
        let is_unix = matches!(caller, Caller::User { .. } | Caller::Tenant { .. });
        Some(Connection { stream, caller, rewriter: is_unix.then(AuthorityRewriter::default), _permit })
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

pub(crate) struct Connection<S = UnixStream> {
    pub stream: S,
    pub caller: Caller,
    /// Only on a Unix socket.
    rewriter: Option<AuthorityRewriter>,
    _permit: Permit,
}

impl<S> Connected for Connection<S> {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Connection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        task::ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        if let Some(rewriter) = &mut self.rewriter {
            rewriter.rewrite(&mut buf.filled_mut()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Connection<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
