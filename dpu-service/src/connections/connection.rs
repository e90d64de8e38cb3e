//! A control connection, over a Unix socket or TLS, and who is at its other end. Runs on Tokio.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use crate::Service;
use crate::access::caller::Caller;
use crate::api::authority::Mender;
use crate::support::limit::Seat;

/// For each [`Caller::party`].
// limit: connection.connections
pub(crate) const MAX_CONNECTIONS: usize = 256;

pub(crate) struct Connection<S = UnixStream> {
    pub stream: S,
    pub caller: Caller,
    /// Only on a Unix socket.
    mender: Option<Mender>,
    _seat: Seat,
}

impl<S> Connection<S> {
    pub fn admit(service: &Service, stream: S, caller: Caller) -> Option<Self> {
        let seat = service.connections.take(caller.party(&service.live().state.document));
        let _seat = seat.map_err(|full| service.audit.turned_away(&caller, "connect", &full.into())).ok()?;
        let mender = matches!(caller, Caller::User { .. } | Caller::Tenant { .. }).then(Mender::default);
        Some(Self { stream, caller, mender, _seat })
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
        if let Some(mender) = &mut self.mender {
            mender.mend(&mut buf.filled_mut()[before..]);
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
