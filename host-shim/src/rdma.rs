//! The client's end of the RDMA link: queue pairs that only the service ever posts to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use forebay_control::v1::{
    ProbeRequest, RdmaLink, RemoteMemory, SetRegionRequest, StartRequest, WithdrawRequest, attach_response,
};
use forebay_rdma_sys::{
    AccessFlags, Capacity, CompletionQueue, Endpoint, Event, MemoryRegion, ProtectionDomain, QueuePair, Route,
};
use parking_lot::Mutex;

use crate::control::{Control, retry_while_unreachable};
use crate::reconnector::Resumable;
use crate::route::{expect, find_route, resolve};
use crate::{Error, Memory, OneSided, Request};

/// The protection domain is this attachment's alone, so no other peer can use its keys. It and its regions
/// outlast the queue pairs, which each resumption makes anew.
pub(crate) struct Rdma {
    /// `None` once severed. It is never held across a call to the service.
    connections: Mutex<Option<Vec<(QueuePair, Endpoint)>>>,
    state: Mutex<LinkState>,
    domain: Arc<ProtectionDomain>,
    route: Route,
    control: Control,
}

/// What the service knows, or must be told when it resumes.
#[derive(Default)]
struct LinkState {
    regions: BTreeMap<u32, MemoryRegion>,
    /// `None` while there is no link.
    offer: Option<Offer>,
    /// Known from the first start on.
    orders_writes: Option<bool>,
}

/// Unless it is started, it is given back, so that it does not count against the tenant's caps.
struct Offer {
    control: Control,
    id: u64,
    key: Vec<u8>,
    started: bool,
}

impl Offer {
    fn announce(&self, region: u32, registered: Option<&MemoryRegion>) -> Result<(), Error> {
        let memory = registered.map(|registered| RemoteMemory {
            address: registered.address(),
            length_bytes: registered.len_bytes() as u64,
            rkey: registered.rkey(),
        });
        let request = SetRegionRequest { id: self.id, key: self.key.clone(), region, memory };
        self.control.call_on_attachment(async |mut client| client.set_region(request).await)
    }

    fn start(&mut self, orders_writes: bool) -> Result<(), Error> {
        let request = StartRequest { id: self.id, key: self.key.clone(), orders_writes };
        self.control.call_on_attachment(async |mut client| client.start(request).await)?;
        self.started = true;
        Ok(())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if !self.started {
            let request = WithdrawRequest { id: self.id, key: self.key.clone() };
            let _ = self.control.call_on_attachment(async |mut client| client.withdraw(request).await);
        }
    }
}

fn severed() -> Error {
    Error::Rdma("the RDMA link has ended; attach again".into())
}

fn accept_offer(control: &Control, id: u64, link: &RdmaLink) -> Result<(Offer, SocketAddr), Error> {
    let offer = Offer { control: control.clone(), id, key: link.key.clone(), started: false };
    let peer =
        link.address.parse().map_err(|_| Error::Refused(format!("{:?} is no address", link.address)))?;
    Ok((offer, peer))
}

impl Rdma {
    pub fn connect(control: &Control, id: u64, link: RdmaLink, request: &Request) -> Result<Self, Error> {
        let (offer, peer) = accept_offer(control, id, &link)?;
        let (route, device) = find_route(peer, request)?;
        let this = Self {
            connections: Some(Vec::new()).into(),
            state: LinkState { offer: Some(offer), ..LinkState::default() }.into(),
            domain: ProtectionDomain::new(&device)?,
            route,
            control: control.clone(),
        };
        this.connect_all(peer, &link).map(|()| this)
    }

    fn connect_all(&self, peer: SocketAddr, link: &RdmaLink) -> Result<(), Error> {
        let completions = CompletionQueue::new(self.domain.device(), 1)?;
        for _ in 0..link.connections {
            let endpoint = resolve(peer, self.route)?;
            let queue_pair = QueuePair::new(&endpoint, &self.domain, &completions, Capacity::default())?;
            endpoint.connect(&link.token)?;
            expect(&endpoint, peer, |event| matches!(event, Event::Established(_)))?;
            self.connections.lock().as_mut().ok_or_else(severed)?.push((queue_pair, endpoint));
        }
        Ok(())
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        self.connections.lock().iter().flatten().map(|(_, endpoint)| endpoint.clone()).collect()
    }

    fn is_severed(&self) -> bool {
        self.connections.lock().is_none()
    }
}

impl OneSided for Rdma {
    fn name(&self) -> String {
        format!("RDMA on {}", self.domain.device().name())
    }

    unsafe fn register(&self, region: u32, memory: Memory) -> Result<(), Error> {
        let Memory { address, len_bytes, dma_buf } = memory;
        // Never relaxed ordering, which would let a completion pass its payload.
        let access = AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
        // SAFETY: the caller's promise.
        let by_dma_buf = dma_buf.and_then(|(fd, offset)| unsafe {
            MemoryRegion::register_dmabuf(&self.domain, fd.as_fd(), offset, address, len_bytes, access).ok()
        });
        let registered = match by_dma_buf {
            Some(registered) => registered,
            // SAFETY: the caller's promise. For GPU memory, this is the way through nvidia-peermem.
            None => unsafe { MemoryRegion::register(&self.domain, address, len_bytes, access)? },
        };
        self.state.lock().regions.insert(region, registered);
        let announce = || {
            let state = self.state.lock();
            if self.is_severed() {
                return Err(severed());
            }
            // Without a link, or with one whose end has yet to be noticed, the resumption announces it.
            let Some(offer) = &state.offer else { return Ok(()) };
            match offer.announce(region, state.regions.get(&region)) {
                Err(Error::Gone) if offer.started => Ok(()),
                announced => announced,
            }
        };
        retry_while_unreachable(announce).inspect_err(|_| drop(self.state.lock().regions.remove(&region)))
    }

    fn release(&self, region: u32) {
        let mut state = self.state.lock();
        let Some(_registered) = state.regions.remove(&region) else { return };
        // Told first, the service fails a command that names the region, rather than the whole link. One
        // that does not answer is not waited for again.
        if let Some(offer) = &state.offer
            && !self.is_severed()
            && matches!(offer.announce(region, None), Err(Error::NoAnswer))
        {
            state.offer = None;
            self.endpoints().iter().for_each(Endpoint::disconnect);
        }
    }

    fn start(&self, orders_writes: bool) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.orders_writes = Some(orders_writes);
        state.offer.as_mut().ok_or(Error::Gone)?.start(orders_writes)
    }

    fn sever(&self) {
        self.connections.lock().take().iter().flatten().for_each(|(_, endpoint)| endpoint.disconnect());
    }
}

impl Resumable for Rdma {
    fn signals(&self) -> Vec<Arc<dyn AsFd>> {
        self.endpoints().into_iter().map(|endpoint| Arc::new(endpoint) as _).collect()
    }

    fn has_ended(&self, probe: bool) -> bool {
        // After it is established, an endpoint hears only of its end.
        let has_news = |endpoint: &Endpoint| !matches!(endpoint.try_event(), Ok(None));
        if self.is_severed() || self.endpoints().iter().any(has_news) {
            return true;
        }
        let request_for = |offer: &Offer| ProbeRequest { id: offer.id, key: offer.key.clone() };
        let Some(request) = self.state.lock().offer.as_ref().map(request_for) else { return true };
        let ask = || self.control.call_on_attachment(async |mut client| client.probe(request).await);
        probe && matches!(ask(), Err(Error::Gone))
    }

    fn disconnect(&self) -> bool {
        let connections = self.connections.lock().as_mut().map(std::mem::take);
        connections.into_iter().flatten().for_each(|(_queue_pair, endpoint)| endpoint.disconnect());
        self.state.lock().offer = None;
        !self.is_severed()
    }

    fn resume(&self, id: u64, link: attach_response::Link) -> Result<(), Error> {
        let attach_response::Link::Rdma(link) = link else { return Err(Error::unusable()) };
        let (mut offer, peer) = accept_offer(&self.control, id, &link)?;
        self.connect_all(peer, &link)?;
        let mut state = self.state.lock();
        for (region, registered) in &state.regions {
            offer.announce(*region, Some(registered))?;
        }
        offer.start(state.orders_writes.unwrap_or(false))?;
        state.offer = Some(offer);
        Ok(())
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.sever();
    }
}
