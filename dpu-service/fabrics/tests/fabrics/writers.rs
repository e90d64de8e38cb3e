//! What the tests of several writers set up: services that register for slices, and a target of another make.

use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Device, IoError};
use forebay_fabrics::{
    Contents, Initiator, InitiatorOptions, Process, RegistrationError, RegistrationRequest, RemoteNamespace,
    Takeover,
};
use forebay_net::{Network, Stream};
use forebay_nvme::identify::VendorData;
use forebay_reactor::Reactor;
use uuid::Uuid;

use crate::raw::{read_pdu, write_all};
use crate::world::*;

pub const MIB: u64 = 1 << 20;
/// Two addresses of a node, and two more behind which it does not look like Forebay.
pub const FOREBAY: [u8; 2] = [1, 2];
pub const OTHER_MAKE: [u8; 2] = [8, 9];

/// A node with all four addresses.
pub fn node_of_both_makes(world: &World, store: Arc<dyn Device>) -> Node {
    let reactor = world.sim.add_service(1).remove(0);
    for index in OTHER_MAKE {
        let listener = world.net.listen(&reactor, address(index)).unwrap();
        let net = world.net.clone();
        let relay = reactor.clone();
        reactor.spawn(async move {
            loop {
                let near = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap().attach(&relay).unwrap();
                let Ok(far) = net.connect(&relay, address(3), Default::default()).await else { continue };
                let [near, far] = [near, far].map(Rc::<dyn Stream>::from);
                hide_signature(&relay, near.clone(), far.clone());
                hide_signature(&relay, far, near);
            }
        });
    }
    world.node(store, &[1, 2, 3])
}

fn hide_signature(reactor: &Reactor, from: Rc<dyn Stream>, to: Rc<dyn Stream>) {
    let signature = zerocopy::IntoBytes::as_bytes(&VendorData::SIGNATURE).to_vec();
    reactor.spawn(async move {
        while let Some(mut pdu) = read_pdu(&*from).await {
            if let Some(at) = pdu.windows(signature.len()).position(|bytes| bytes == signature) {
                pdu[at] = 0;
            }
            write_all(&*to, &pdu).await;
        }
        to.finish();
    });
}

/// Run `nonce` of a service on machine `lock`. All have one NQN, as a spare or a clone may.
pub fn process(world: &World, service: u8, lock: u32, nonce: u32) -> Arc<Initiator> {
    let process = Process { service_id: Uuid::from_bytes([service; 16]), lock, nonce };
    let reactors = world.reactors[0].peers().clone();
    Arc::new(Initiator::of_process(reactors, Arc::new(world.net.clone()), HOST.into(), process))
}

/// The first run of a service, on a machine of its own.
pub fn service(world: &World, service: u8) -> Arc<Initiator> {
    process(world, service, service.into(), 0)
}

pub struct Slice<'w> {
    world: &'w World,
    pub namespace: RemoteNamespace,
    pub request: RegistrationRequest,
}

impl<'w> Slice<'w> {
    pub fn open(
        world: &'w World,
        host: &Arc<Initiator>,
        addresses: &[u8],
        extent: Range<u64>,
        contents: Contents,
    ) -> Self {
        let paths: Vec<_> = addresses.iter().copied().map(path).collect();
        // The relay mends no digests.
        let options =
            InitiatorOptions { header_digest: Some(false), data_digest: Some(false), ..Default::default() };
        let host = host.clone();
        let start = extent.start;
        let opening = async move { host.open_slice(start, &paths, options, Default::default()).await };
        Self {
            world,
            namespace: world.run(opening).unwrap(),
            request: RegistrationRequest::new(extent, contents),
        }
    }

    /// A GCM volume on the whole namespace.
    pub fn whole(world: &'w World, host: &Arc<Initiator>, address: u8) -> Self {
        Self::open(world, host, &[address], 0..SIZE, Contents::Gcm)
    }

    pub fn start_registering(&self, takeover: Takeover) -> Task<Result<(), RegistrationError>> {
        let namespace = self.namespace.clone();
        let reactor = self.world.reactors[0].clone();
        let request = RegistrationRequest { takeover, ..self.request.clone() };
        self.world.start(async move { namespace.register_writer(&reactor, &request).await })
    }

    pub fn try_register(&self, takeover: Takeover) -> Result<(), RegistrationError> {
        self.world.finish(self.start_registering(takeover))
    }

    pub fn registered(self) -> Self {
        self.try_register(Takeover::Refused).unwrap();
        self
    }

    pub fn start_write(&self, stamp: u64) -> Task<Result<(), IoError>> {
        let channel = self.namespace.device().channel(&self.world.reactors[0]);
        let offset = self.request.extent.start;
        self.world.start(async move {
            // A sole writer is handed a write back twice after a lost registration, and finds its header
            // unchanged.
            for _ in 0..2 {
                match channel.write(offset, &mut pattern(stamp, BLOCK), true).await {
                    Err(IoError::LostWrites) => {}
                    outcome => return outcome,
                }
            }
            channel.write(offset, &mut pattern(stamp, BLOCK), true).await
        })
    }

    pub fn write(&self, stamp: u64) -> Result<(), IoError> {
        self.world.finish(self.start_write(stamp))
    }

    pub fn release(&self) {
        let namespace = self.namespace.clone();
        let reactor = self.world.reactors[0].clone();
        self.world.run(async move { namespace.unregister_writer(&reactor).await });
    }

    pub fn stop(self) {
        self.world.run(self.namespace.device().close(&self.world.reactors[0])).unwrap();
    }

    pub fn crash(self) {
        drop(self.namespace);
        self.world.sim.run_for(ms(10));
    }
}

pub fn holds(world: &World, store: &Arc<dyn Device>, stamp: u64) -> bool {
    world.read(store, 0, BLOCK).unwrap() == *pattern(stamp, BLOCK)
}

/// Gives a target that has forgotten its registrations, and has been reconnected to.
pub fn restart(world: &World, node: Node, store: Arc<dyn Device>, addresses: &[u8]) -> Node {
    world.set_listeners(&node, Vec::new());
    drop(node);
    let node = world.node(store, addresses);
    world.sim.run_for(ms(3000));
    node
}
