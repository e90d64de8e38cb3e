//! One life of a service with one volume. It takes the steps of the control plane's `volumes` and `maintenance`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Slice;
use forebay_block::Device;
use forebay_cipher::{Gcm, GcmOptions, OpenAs, Writer};
use forebay_doubles::disk::ReadOnly;
use forebay_reactor::{Reactor, Simulation};
use forebay_stack::{Encryption, StackSpec};
use forebay_volume::{Export, Tenant, Volume, local_cache};
use uuid::Uuid;

use super::world::{BLOCK, World};
use crate::plan::{Cipher, ms};
use crate::world::key;

pub const NSID: u32 = 1;
const UUID: Uuid = Uuid::from_u128(1);
const IDLE_POLL: Duration = Duration::from_micros(500);

#[derive(Clone)]
pub struct Service {
    pub reactors: Vec<Reactor>,
    pub tenant: Arc<Tenant>,
    pub volume: Arc<Volume>,
}

pub fn format(simulation: &Simulation, world: &Rc<World>) {
    let (reactor, device) = (world.reactor.clone(), world.disk.clone() as Arc<dyn Device>);
    let size_bytes = Some(world.blocks.get() * BLOCK);
    if world.cipher == Cipher::Gcm {
        let format = async move { Gcm::format(&reactor, &device, &key(0), UUID, size_bytes).await };
        simulation.block_on(&world.reactor, format).unwrap();
    }
}

async fn open_device(
    world: &World,
    reactor: &Reactor,
    volume: &Volume,
    is_follower: bool,
) -> Option<Arc<dyn Device>> {
    let size_bytes = world.blocks.get() * BLOCK;
    let writer = Writer { service_id: UUID, name: "writer".into() };
    let options = GcmOptions::new(if is_follower { OpenAs::Reader } else { OpenAs::Writer(writer) });
    let (encryption, slice_bytes) = match world.cipher {
        Cipher::None => (Encryption::None, size_bytes),
        Cipher::Xts => (Encryption::Xts { key: key(0).into(), sector_size: 4096 }, size_bytes),
        Cipher::Gcm => {
            let options = GcmOptions { size_bytes: Some(size_bytes), ..options };
            (Encryption::Gcm { key: key(0).into(), options }, world.disk.geometry().size_bytes)
        }
    };
    let disk: Arc<dyn Device> =
        if is_follower { Arc::new(ReadOnly(world.disk.clone())) } else { world.disk.clone() };
    let slice = Slice::new(disk, 0, Some(slice_bytes)).unwrap();
    let spec = StackSpec { slice, loses_writes: false, encryption };
    let device = forebay_stack::build(reactor, volume, spec).await.ok()?.device;
    volume.recognize_store(reactor, &device).await.ok()?;
    Some(device)
}

impl Service {
    /// It returns once the volume is online.
    pub fn start(simulation: &Simulation, world: &Rc<World>, is_follower: bool) -> Self {
        let reactors = simulation.add_service_polling(if is_follower { 1 } else { 2 }, IDLE_POLL);
        let volume = Volume::new("v", UUID);
        let tenant = Tenant::new("t", Default::default());
        tenant.set_exports([(NSID, Export { volume: volume.clone(), read_only: is_follower })].into());
        let this = Self { reactors, tenant, volume };
        let (service, world) = (this.clone(), world.clone());
        simulation.block_on(&this.reactors[0], async move {
            let Self { reactors, volume, .. } = &service;
            let device = loop {
                match open_device(&world, &reactors[0], volume, is_follower).await {
                    Some(device) => break device,
                    None => assert!(world.is_troubled.get(), "the volume does not open"),
                }
            };
            if !is_follower {
                world.starts.update(|count| count + 1);
                let probe = local_cache(&(world.disk.clone() as Arc<dyn Device>), 0);
                volume.open_record(&world.archive.shared(), &*device, probe).await.unwrap();
            }
            volume.bring_online(device);
            service.reactors[0].spawn(service.clone().keep_store(world));
        });
        this
    }

    async fn keep_store(self, world: Rc<World>) {
        loop {
            self.reactors[0].sleep(world.random.up_to(ms(8))).await;
            self.volume.end_sessions(|session| world.ended_sessions.borrow().contains(session));
            while self.volume.needs_store_upkeep()
                && self.volume.keep_store(&self.reactors[0], &|| true).await == Ok(true)
            {}
            assert_eq!(self.volume.store_fault(), None);
        }
    }

    /// The orderly way, once its attachments have drained.
    pub fn stop(&self, simulation: &Simulation) {
        let (reactor, volume) = (self.reactors[0].clone(), self.volume.clone());
        simulation.block_on(&self.reactors[0], async move {
            let _ = volume.close_store(&reactor).await;
            let device = volume.take_offline().await.expect("it was online");
            let _ = volume.close_device(&reactor, device).await;
        });
        simulation.crash(&self.reactors[0]);
    }
}
