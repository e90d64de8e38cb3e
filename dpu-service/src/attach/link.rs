//! The link socket: hands a client its shared memory, and keeps the attachment while the client's end
//! stays open.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;

use forebay_rings::{Attachment, End, SharedMemory};
use futures_util::{FutureExt, Stream, StreamExt};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::{Client, OFFER_TIME, Token};
use crate::Service;
use crate::service::blocking;
use crate::socket::Connection;

pub(crate) async fn accept(service: Arc<Service>, connections: impl Stream<Item = io::Result<Connection>>) {
    let mut connections = pin!(connections);
    while let Some(Ok(connection)) = connections.next().await {
        tokio::spawn(serve(service.clone(), connection));
    }
}

async fn serve(service: Arc<Service>, mut connection: Connection) {
    let claimed = claim(&service, &mut connection.stream).await;
    // From here on the limit on attachments bounds it, rather than that on a user's connections.
    let mut stream = { connection }.stream;
    let refusal = match claimed {
        None => "the offer of rings is unknown or has expired; attach again".into(),
        Some(client) => {
            let result = run(&service, &client, &mut stream).await;
            service.attachments.remove(&client);
            let Err(error) = result else { return };
            format!("cannot set up the rings: {error}")
        }
    };
    let _ = stream.write_all(refusal.as_bytes()).await;
}

async fn claim(service: &Service, stream: &mut UnixStream) -> Option<Client> {
    // Anybody may connect, but a stranger does not get to hold a descriptor.
    let uid = stream
        .peer_cred()
        .ok()
        .map(|peer| peer.uid())
        .filter(|uid| service.attachments.has_offer_for(*uid))?;
    let mut token = Token::default();
    tokio::time::timeout(OFFER_TIME, stream.read_exact(&mut token)).await.ok()?.ok()?;
    service.attachments.claim(uid, token)
}

async fn run(service: &Service, client: &Client, stream: &mut UnixStream) -> io::Result<()> {
    let &Client { id, caller, ref tenant, layout, .. } = client;
    let (memory, fd) = blocking(move || SharedMemory::create(layout)).await?;
    let mut applied = service.applied();
    let mut revoked = pin!(async {
        let allowed =
            || service.authorize(tenant.name(), caller.uid).is_ok_and(|now| Arc::ptr_eq(&now.tenant, tenant));
        while allowed() && applied.changed().await.is_ok() {}
    });
    if revoked.as_mut().now_or_never().is_some() {
        return Err(io::Error::other("the tenant has changed since the offer"));
    }
    send_memory(stream, fd).await?;
    let attachment = Arc::new(Attachment::start(service.reactors(), tenant, layout, move |_| memory.link()));
    service.attachments.set_running(client, attachment.clone());
    tracing::debug!(id, tenant = ?tenant.name(), uid = caller.uid, "attached");
    tokio::select! {
        _ = stream.read_u8() => {}
        _ = attachment.drained() => {}
        () = revoked => tracing::info!(id, tenant = ?tenant.name(), "detaching a client that is no longer listed"),
    }
    attachment.detach();
    match attachment.drained().await {
        End::Detached => tracing::debug!(id, "detached"),
        end => tracing::warn!(id, tenant = ?tenant.name(), "an attachment has ended: {end}"),
    }
    Ok(())
}

async fn send_memory(stream: &UnixStream, fd: OwnedFd) -> io::Result<()> {
    let send = || {
        let fds = [fd.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&fds));
        Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, send).await.map(drop)
}
