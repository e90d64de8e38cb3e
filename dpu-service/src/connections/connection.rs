//! A control connection, over a Unix socket or TLS, and who is at its other end. Runs on Tokio.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use super::authority::AuthorityRewriter;
use crate::access::Caller;
use crate::support::Permit;

pub(crate) struct Connection<S = UnixStream> {
    pub stream: S,
    pub caller: Caller,
    /// Only on a Unix socket.
    rewriter: Option<AuthorityRewriter>,
    _permit: Permit,
}

impl<S> Connection<S> {
    pub(super) fn new(stream: S, caller: Caller, _permit: Permit) -> Self {
        let is_unix = matches!(caller, Caller::User { .. } | Caller::Tenant { .. });
        Self { stream, caller, rewriter: is_unix.then(AuthorityRewriter::default), _permit }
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
