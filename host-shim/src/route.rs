//! Finds the way to a service's RDMA link.

use std::net::SocketAddr;

use forebay_rdma_sys::{DeviceInfo, Endpoint, Event, Route};

use crate::error::{Error, STEP_TIME_OUT};
use crate::{Request, nic};

/// Through the device that was named; or else the one nearest to the GPU that can reach the peer; or else
/// as the routing table says.
pub(crate) fn find_route(peer: SocketAddr, request: &Request) -> Result<(Route, Endpoint), Error> {
    let from = |device: &DeviceInfo| {
        let source = nic::addresses(device).into_iter().find(|address| address.is_ipv4() == peer.is_ipv4());
        Route { source: source.map(|address| SocketAddr::new(address, 0)), tos: None }
    };
    let mut devices = nic::usable()?;
    if let Some(name) = request.nic {
        let unusable =
            |why| Error::Rdma(format!("RDMA device {name:?} {why}; `forebay check` lists the devices"));
        let named = devices.iter().find(|device| device.name == name);
        let route = from(named.ok_or_else(|| unusable("does not exist or is down"))?);
        let endpoint = resolve(peer, route)?;
        if endpoint.device()?.name() != name {
            return Err(unusable("is not on the route to the service"));
        }
        return Ok((route, endpoint));
    }
    let distance =
        |device: &DeviceInfo| request.near.map_or(nic::Distance::Unknown, |gpu| nic::distance(device, gpu));
    devices.retain(|device| distance(device) != nic::Distance::Unknown);
    devices.sort_by_key(distance);
    let mut routes = devices.iter().map(from).filter(|route| route.source.is_some());
    let nearest = routes.find_map(|route| Some((route, resolve(peer, route).ok()?)));
    nearest.map_or_else(|| Ok((Route::default(), resolve(peer, Route::default())?)), Ok)
}

pub(crate) fn resolve(peer: SocketAddr, route: Route) -> Result<Endpoint, Error> {
    let endpoint = Endpoint::resolve(peer, route)?;
    expect(&endpoint, peer, |event| matches!(event, Event::Resolved)).map(|()| endpoint)
}

pub(crate) fn expect(endpoint: &Endpoint, peer: SocketAddr, wanted: fn(&Event) -> bool) -> Result<(), Error> {
    let cause = match endpoint.wait_event(STEP_TIME_OUT)? {
        Some(event) if wanted(&event) => return Ok(()),
        Some(Event::Failed(error)) => error.to_string(),
        Some(_) => "it refused the connection".into(),
        None => format!("it did not answer within {STEP_TIME_OUT:?}"),
    };
    Err(Error::Rdma(format!("cannot reach the service over RDMA at {peer}: {cause}")))
}
