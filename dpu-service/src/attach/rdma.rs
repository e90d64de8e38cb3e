//! Setting up the RDMA link: takes a client's queue pairs and regions, and starts its attachment.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use forebay_control::v1::{LinkKind, SetRegionRequest, StartRequest};
use forebay_queue::{RINGS_REGION, STAGING_REGION};
use forebay_rdma_sys::{Listener, Request};
use forebay_rings::Attachment;
use forebay_rings::rdma::{Connection, Region};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Client, Entry, Registry, check_right, same_secret, supervise};
use crate::{Error, Service};

/// Takes connections for as long as the runtime lives.
pub(crate) fn listen(service: &Arc<Service>, address: SocketAddr) -> anyhow::Result<()> {
    ensure!(
        !address.ip().is_unspecified(),
        "clients are given this address, so it must be that of one device"
    );
    let listener = Listener::bind(address)?;
    let descriptor = listener.as_fd().try_clone_to_owned()?;
    // SAFETY: an owned descriptor stays open, and the same, for as long as it is registered.
    let readable = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
        .map_err(io::Error::from)?;
    service.attachments.rdma_address.get_or_init(|| listener.local_addr());
    let service = service.clone();
    tokio::spawn(async move {
        loop {
            let next = |_: &_| listener.try_request()?.ok_or(io::ErrorKind::WouldBlock.into());
            match readable
                .async_io(Interest::READABLE, next)
                .await
                .and_then(|request| accept(&service, request))
            {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                    return tracing::error!("the RDMA link takes no more clients until a restart: {error}");
                }
                Err(error) => tracing::warn!("cannot accept an RDMA connection: {error}"),
            }
        }
    });
    Ok(())
}

/// Only the holder of a token gets a queue pair, and only as many as it was offered.
fn accept(service: &Service, Request { endpoint, private_data }: Request) -> io::Result<()> {
    let mut registry = service.attachments.registry();
    let token = private_data.get(..16).unwrap_or_default();
    let Some(entry) = registry.claim(token, |client| client.link == LinkKind::Rdma) else {
        let _ = endpoint.reject(&[]);
        return Ok(());
    };
    let connection = Connection::accept(endpoint)?;
    entry.regions.push(connection.regions().clone());
    entry.connections.push(connection);
    Ok(())
}

/// The caller's own entry, once all its queue pairs are there.
fn connected<'a>(registry: &'a mut Registry, uid: u32, id: u64, key: &[u8]) -> Result<&'a mut Entry, Error> {
    let owns = |client: &Client| {
        client.link == LinkKind::Rdma && client.caller.uid == uid && same_secret(&client.key, key)
    };
    let entry =
        registry.entries.get_mut(&id).filter(|entry| owns(&entry.client)).ok_or(Error::NoAttachment)?;
    if entry.claims_left > 0 || entry.regions.is_empty() {
        Err(Error::CannotLink("connect the queue pairs first"))
    } else {
        Ok(entry)
    }
}

pub(super) fn set_region(service: &Service, uid: u32, request: SetRegionRequest) -> Result<(), Error> {
    let mut registry = service.attachments.registry();
    let entry = connected(&mut registry, uid, request.id, &request.key)?;
    if entry.running.is_some() && matches!(request.region, RINGS_REGION | STAGING_REGION) {
        return Err(Error::CannotLink("the rings and the staging memory cannot change after the start"));
    }
    let memory = request.memory.map(|memory| Region {
        address: memory.address,
        len_bytes: memory.length_bytes,
        rkey: memory.rkey,
    });
    match entry.regions.iter().all(|regions| regions.set(request.region, memory)) {
        true => Ok(()),
        false => Err(Error::CannotLink("buffers are the regions from 1 to 255")),
    }
}

pub(super) fn start(service: &Arc<Service>, uid: u32, request: StartRequest) -> Result<(), Error> {
    let mut registry = service.attachments.registry();
    let entry = connected(&mut registry, uid, request.id, &request.key)?;
    let layout = entry.client.layout;
    if entry.connections.len() != Attachment::shares(service.reactors().len(), layout) as usize {
        return Err(Error::CannotLink(
            "the attachment has been started, or one of its queue pairs has failed",
        ));
    }
    if entry.regions[0].get(RINGS_REGION).is_none_or(|rings| rings.len_bytes < layout.ring_bytes()) {
        return Err(Error::CannotLink("register all of the rings first"));
    }
    entry.client.staged = entry.regions[0].get(STAGING_REGION).is_some();
    if let Err(refusal) = check_right(service, &entry.client) {
        registry.entries.remove(&request.id);
        return Err(refusal);
    }
    let connections = Mutex::new(std::mem::take(&mut entry.connections));
    let attachment =
        Arc::new(Attachment::start(service.reactors(), &entry.client.tenant, layout, move |reactor| {
            let connection =
                connections.lock().expect("nothing panics here").pop().expect("there is one for each share");
            connection.link(reactor, request.orders_writes)
        }));
    entry.running = Some(attachment.clone());
    let (service, client) = (service.clone(), entry.client.clone());
    tokio::spawn(
        async move { supervise(&service, &client, &attachment, std::future::pending::<()>()).await },
    );
    Ok(())
}
