//! The link socket: hands a client its shared memory, and keeps the attachment while the client's end
//! stays open.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;

use forebay_control::v1::LinkKind;
use forebay_rings::{Attachment, SharedMemory};
use futures_util::{Stream, StreamExt};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::{Client, OFFER_TIME, Secret, check_right, supervise};
use crate::Service;
use crate::socket::Connection;

pub(crate) async fn accept(service: Arc<Service>, connections: impl Stream<Item = io::Result<Connection>>) {
    let mut connections = pin!(connections);
    while let Some(Ok(connection)) = connections.next().await {
        tokio::spawn(serve(service.clone(), connection));
    }
}

async fn serve(service: Arc<Service>, connection: Connection) {
    let claimed = claim(&service, &connection.stream).await;
    // From here on the limit on attachments bounds it, rather than that on a user's connections.
    let mut stream = { connection }.stream;
    let Some((client, brought)) = claimed else {
        let _ = stream.write_all(b"the offer of rings is unknown or has expired; attach again").await;
        return;
    };
    match start(&service, &client, brought) {
        Ok((attachment, memory)) => {
            let left = async {
                send_memory(&stream, memory).await?;
                stream.read_u8().await
            };
            supervise(&service, &client, &attachment, left).await;
        }
        Err(error) => {
            service.attachments.registry().entries.remove(&client.id);
            let _ = stream.write_all(format!("cannot set up the rings: {error}").as_bytes()).await;
        }
    }
}

/// Gives the client whose token this is, and the memory that came with it.
async fn claim(service: &Service, stream: &UnixStream) -> Option<(Client, Option<OwnedFd>)> {
    let (uid, mut token) = (stream.peer_cred().ok()?.uid(), Secret::default());
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut token)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        Ok(ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        }))
    };
    let brought =
        tokio::time::timeout(OFFER_TIME, stream.async_io(Interest::READABLE, receive)).await.ok()?.ok()?;
    let may_claim = |client: &Client| client.link == LinkKind::SharedMemory && client.caller.uid == uid;
    service.attachments.registry().claim(&token, may_claim).map(|entry| (entry.client.clone(), brought))
}

fn start(
    service: &Service,
    client: &Client,
    brought: Option<OwnedFd>,
) -> anyhow::Result<(Arc<Attachment>, OwnedFd)> {
    check_right(service, client)?;
    let (memory, fd) = match (&client.resumption, brought) {
        (None, None) => SharedMemory::create(client.layout)?,
        (Some(_), Some(fd)) => (SharedMemory::adopt(client.layout, &fd)?, fd),
        _ => anyhow::bail!("a client sends its memory when it resumes, and only then"),
    };
    Ok((service.attachments.registry().start(service, client.id, move |_| memory.link())?, fd))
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
