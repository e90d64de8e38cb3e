//! Setting up the RDMA link: takes a client's queue pairs and regions, and starts its attachment.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use forebay_control::v1::{LinkKind, ProbeRequest, SetRegionRequest, StartRequest, WithdrawRequest};
use forebay_queue::{RINGS_REGION, STAGING_REGION};
use forebay_rdma_sys::{Listener, Request};
use forebay_rings::Attachment;
use forebay_rings::rdma::{Connection, Region};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Client, Entry, Registry, check_right, note_bad_token, same_secret, supervise};
use crate::access::caller::Caller;
use crate::{Error, Service};

/// Takes connections for as long as the runtime lives.
pub(crate) fn listen(service: &Arc<Service>, address: SocketAddr) -> anyhow::Result<()> {
    ensure!(
        !address.ip().is_unspecified(),
        "clients are given this address, so it must be that of one device"
    );
    let (first, service) = (bind(service, address)?, service.clone());
    tokio::spawn(async move {
        let mut listener = first;
        loop {
            let error = take_requests(&service, listener).await;
            tracing::error!("the RDMA link takes no clients until its address is back: {error}");
            service.attachments.registry().rdma_address = None;
            listener = loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                if let Ok(listener) = bind(&service, address) {
                    break listener;
                }
            };
        }
    });
    Ok(())
}

fn bind(service: &Service, address: SocketAddr) -> io::Result<Listener> {
    let listener = Listener::bind(address)?;
    service.attachments.registry().rdma_address = Some(listener.local_addr());
    Ok(listener)
}

/// Ends when the listener has lost its device or its address.
async fn take_requests(service: &Service, listener: Listener) -> io::Error {
    let register = |descriptor| {
        // SAFETY: an owned descriptor stays open, and the same, for as long as it is registered.
        unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }.map_err(io::Error::from)
    };
    let readable = match listener.as_fd().try_clone_to_owned().and_then(register) {
        Ok(readable) => readable,
        Err(error) => return error,
    };
    loop {
        let next = |_: &_| listener.try_request()?.ok_or(io::ErrorKind::WouldBlock.into());
        match readable.async_io(Interest::READABLE, next).await.and_then(|request| accept(service, request)) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return error,
            Err(error) => tracing::warn!("cannot accept an RDMA connection: {error}"),
        }
    }
}

/// Only the holder of a token gets a queue pair, and only as many as it was offered.
fn accept(service: &Service, Request { endpoint, private_data }: Request) -> io::Result<()> {
    let mut registry = service.attachments.registry();
    let token = private_data.get(..16).unwrap_or_default();
    let Some(entry) = registry.claim(token, |client| client.link == LinkKind::Rdma) else {
        drop(registry);
        note_bad_token(service, &Caller::Unknown(endpoint.peer_addr().unwrap_or(([0; 4], 0).into())));
        let _ = endpoint.reject(&[]);
        return Ok(());
    };
    let connection = Connection::accept(endpoint)?;
    entry.regions.push(connection.regions().clone());
    entry.connections.push(connection);
    Ok(())
}

fn owned<'a>(
    registry: &'a mut Registry,
    caller: &Caller,
    id: u64,
    key: &[u8],
) -> Result<&'a mut Entry, Error> {
    let owns = |client: &Client| {
        client.link == LinkKind::Rdma && client.caller.is(caller) && same_secret(&client.key, key)
    };
    registry.entries.get_mut(&id).filter(|entry| owns(&entry.client)).ok_or(Error::NoAttachment)
}

pub(super) fn withdraw(service: &Service, caller: &Caller, request: WithdrawRequest) -> Result<(), Error> {
    let mut registry = service.attachments.registry();
    if owned(&mut registry, caller, request.id, &request.key)?.running.is_none() {
        registry.entries.remove(&request.id);
    }
    Ok(())
}

pub(super) fn probe(service: &Service, caller: &Caller, request: ProbeRequest) -> Result<(), Error> {
    owned(&mut service.attachments.registry(), caller, request.id, &request.key).map(drop)
}

/// The caller's own entry, once all its queue pairs are there.
fn connected<'a>(
    registry: &'a mut Registry,
    caller: &Caller,
    id: u64,
    key: &[u8],
) -> Result<&'a mut Entry, Error> {
    let entry = owned(registry, caller, id, key)?;
    if entry.claims_left > 0 || entry.regions.is_empty() {
        Err(Error::CannotLink("connect the queue pairs first"))
    } else {
        Ok(entry)
    }
}

pub(super) fn set_region(service: &Service, caller: &Caller, request: SetRegionRequest) -> Result<(), Error> {
    let mut registry = service.attachments.registry();
    let entry = connected(&mut registry, caller, request.id, &request.key)?;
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

pub(super) fn start(service: &Arc<Service>, caller: &Caller, request: StartRequest) -> Result<(), Error> {
    let mut registry = service.attachments.registry();
    let entry = connected(&mut registry, caller, request.id, &request.key)?;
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
    let (connections, client) = (Mutex::new(std::mem::take(&mut entry.connections)), entry.client.clone());
    let attachment = registry.start(service, request.id, move |reactor| {
        let connection =
            connections.lock().expect("nothing panics here").pop().expect("there is one for each share");
        connection.link(reactor, request.orders_writes)
    })?;
    let service = service.clone();
    tokio::spawn(
        async move { supervise(&service, &client, &attachment, std::future::pending::<()>()).await },
    );
    Ok(())
}
