//! The link socket: hands a client its shared memory, and keeps the attachment while the client's end
//! stays open.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;

use forebay_control::v1::LinkKind;
use forebay_rings::{Attachment, SharedMemory};
use futures_util::{Stream, StreamExt};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::{Client, OFFER_TIME, Secret, check_right, supervise};
use crate::socket::Connection;
use crate::{Error, Service};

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
    let Some(client) = claimed else {
        let _ = stream.write_all(b"the offer of rings is unknown or has expired; attach again").await;
        return;
    };
    match start(&service, &client, &stream).await {
        Ok(attachment) => supervise(&service, &client, &attachment, stream.read_u8()).await,
        Err(error) => {
            service.attachments.registry().entries.remove(&client.id);
            let _ = stream.write_all(format!("cannot set up the rings: {error}").as_bytes()).await;
        }
    }
}

async fn claim(service: &Service, stream: &mut UnixStream) -> Option<Client> {
    let (uid, mut token) = (stream.peer_cred().ok()?.uid(), Secret::default());
    tokio::time::timeout(OFFER_TIME, stream.read_exact(&mut token)).await.ok()?.ok()?;
    let may_claim = |client: &Client| client.link == LinkKind::SharedMemory && client.caller.uid == uid;
    service.attachments.registry().claim(&token, may_claim).map(|entry| entry.client.clone())
}

async fn start(service: &Service, client: &Client, stream: &UnixStream) -> anyhow::Result<Arc<Attachment>> {
    check_right(service, client)?;
    let (memory, fd) = SharedMemory::create(client.layout)?;
    send_memory(stream, fd).await?;
    let attachment =
        Arc::new(Attachment::start(service.reactors(), &client.tenant, client.layout, move |_| {
            memory.link()
        }));
    service.attachments.registry().entries.get_mut(&client.id).ok_or(Error::NoAttachment)?.running =
        Some(attachment.clone());
    Ok(attachment)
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
