//! The client's end of the RDMA link: queue pairs that only the service ever posts to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay_control::v1::{RdmaLink, RemoteMemory, SetRegionRequest, StartRequest, WithdrawRequest};
use forebay_rdma_sys::{
    Access, Capacity, CompletionQueue, DeviceInfo, Endpoint, Event, MemoryRegion, ProtectionDomain,
    QueuePair, Route,
};
use parking_lot::Mutex;

use crate::control::Control;
use crate::{Error, Memory, OneSided, PATIENCE, Request, nic};

/// The protection domain is this attachment's alone, so no other peer can use its keys.
pub(crate) struct Rdma {
    connections: Vec<(QueuePair, Endpoint)>,
    regions: Mutex<BTreeMap<u32, MemoryRegion>>,
    domain: Arc<ProtectionDomain>,
    severed: AtomicBool,
    offer: Offer,
}

/// Unless it is started, it is given back, so that it does not count against the tenant's caps.
struct Offer {
    control: Control,
    id: u64,
    key: Vec<u8>,
    started: AtomicBool,
}

impl Drop for Offer {
    fn drop(&mut self) {
        if !*self.started.get_mut() {
            let _ = self.control.withdraw(WithdrawRequest { id: self.id, key: self.key.clone() });
        }
    }
}

impl Rdma {
    pub fn connect(control: &Control, id: u64, link: RdmaLink, request: &Request) -> Result<Self, Error> {
        let offer = Offer { control: control.clone(), id, key: link.key, started: false.into() };
        let peer =
            link.address.parse().map_err(|_| Error::Refused(format!("{:?} is no address", link.address)))?;
        let (route, first) = find_route(peer, request)?;
        let device = first.device()?;
        let (domain, completions) = (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, 1)?);
        let mut this =
            Self { connections: Vec::new(), regions: Mutex::default(), domain, severed: false.into(), offer };
        for endpoint in std::iter::once(Ok(first)).chain((1..link.connections).map(|_| resolve(peer, route)))
        {
            let endpoint = endpoint?;
            let queue_pair = QueuePair::new(&endpoint, &this.domain, &completions, Capacity::default())?;
            endpoint.connect(&link.token)?;
            this.connections.push((queue_pair, endpoint.clone()));
            expect(&endpoint, peer, |event| matches!(event, Event::Established(_)))?;
        }
        Ok(this)
    }

    fn announce(&self, region: u32, memory: Option<RemoteMemory>) -> Result<(), Error> {
        if self.severed.load(Ordering::Relaxed) {
            return Err(Error::Rdma("the RDMA link has ended; attach again".into()));
        }
        let Offer { control, id, key, .. } = &self.offer;
        control.set_region(SetRegionRequest { id: *id, key: key.clone(), region, memory })
    }
}

/// Through the device that was named; or else the one nearest to the GPU that can reach the peer; or else
/// as the routing table says.
fn find_route(peer: SocketAddr, request: &Request) -> Result<(Route, Endpoint), Error> {
    let from = |device: &DeviceInfo| {
        let source = nic::addresses(device).into_iter().find(|address| address.is_ipv4() == peer.is_ipv4());
        Route { source: source.map(|address| SocketAddr::new(address, 0)), tos: None }
    };
    let mut devices = nic::usable()?;
    if let Some(name) = request.nic {
        let unusable =
            |why| Error::Rdma(format!("RDMA device {name:?} {why}; `forebay check` lists the devices"));
        let route = from(
            devices
                .iter()
                .find(|device| device.name == name)
                .ok_or_else(|| unusable("does not exist or is down"))?,
        );
        let endpoint = resolve(peer, route)?;
        return if endpoint.device()?.name() == name {
            Ok((route, endpoint))
        } else {
            Err(unusable("is not on the route to the service"))
        };
    }
    let distance =
        |device: &DeviceInfo| request.near.map_or(nic::Distance::Unknown, |gpu| nic::distance(device, gpu));
    devices.retain(|device| distance(device) != nic::Distance::Unknown);
    devices.sort_by_key(distance);
    let nearest = devices
        .iter()
        .map(from)
        .filter(|route| route.source.is_some())
        .find_map(|route| Some((route, resolve(peer, route).ok()?)));
    nearest.map_or_else(|| Ok((Route::default(), resolve(peer, Route::default())?)), Ok)
}

fn resolve(peer: SocketAddr, route: Route) -> Result<Endpoint, Error> {
    let endpoint = Endpoint::resolve(peer, route)?;
    expect(&endpoint, peer, |event| matches!(event, Event::Resolved)).map(|()| endpoint)
}

fn expect(endpoint: &Endpoint, peer: SocketAddr, wanted: fn(&Event) -> bool) -> Result<(), Error> {
    let cause = match endpoint.wait_event(PATIENCE)? {
        Some(event) if wanted(&event) => return Ok(()),
        Some(Event::Failed(error)) => error.to_string(),
        Some(_) => "it refused the connection".into(),
        None => format!("it did not answer within {PATIENCE:?}"),
    };
    Err(Error::Rdma(format!("cannot reach the service over RDMA at {peer}: {cause}")))
}

impl OneSided for Rdma {
    fn name(&self) -> String {
        format!("RDMA on {}", self.domain.device().name())
    }

    unsafe fn register(
        &self,
        region: u32,
        Memory { address, len_bytes, dma_buf }: Memory,
    ) -> Result<(), Error> {
        // Never relaxed ordering, which would let a completion pass its payload.
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        // SAFETY: the caller's promise.
        let by_dma_buf = dma_buf.and_then(|(fd, offset)| unsafe {
            MemoryRegion::register_dmabuf(&self.domain, fd.as_fd(), offset, address, len_bytes, access).ok()
        });
        // SAFETY: the caller's promise. For GPU memory, this is the way through nvidia-peermem.
        let registered = by_dma_buf.map_or_else(
            || unsafe { MemoryRegion::register(&self.domain, address, len_bytes, access) },
            Ok,
        )?;
        self.announce(
            region,
            Some(RemoteMemory { address, length_bytes: len_bytes as u64, rkey: registered.rkey() }),
        )?;
        self.regions.lock().insert(region, registered);
        Ok(())
    }

    fn release(&self, region: u32) {
        let registered = self.regions.lock().remove(&region);
        // Told first, the service fails a command that names the region, rather than the whole link. One
        // that does not answer is not waited for again.
        if registered.is_some() && matches!(self.announce(region, None), Err(Error::NoAnswer)) {
            self.sever();
        }
    }

    fn start(&self, orders_writes: bool) -> Result<(), Error> {
        let Offer { control, id, key, started } = &self.offer;
        control.start(StartRequest { id: *id, key: key.clone(), orders_writes })?;
        // Relaxed, like `severed`: the flags announce no other memory.
        started.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn sever(&self) {
        if !self.severed.swap(true, Ordering::Relaxed) {
            self.connections.iter().for_each(|(_, endpoint)| endpoint.disconnect());
        }
    }
}

impl Drop for Rdma {
    fn drop(&mut self) {
        self.sever();
    }
}
