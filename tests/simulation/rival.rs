//! A second service that wants a remote volume too: a stranger, or a clone. Whatever it gets to write is
//! junk, which the oracle finds if it lands.

use std::error::Error;
use std::rc::Rc;
use std::sync::Arc;

use forebay_backends::Slice;
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, OpenAs, Writer};
use forebay_doubles::net::Route;
use forebay_fabrics::{
    Initiator, InitiatorOptions, PathAddress, Process, RegistrationRequest, RemoteNamespace,
};
use forebay_reactor::Reactor;
use uuid::Uuid;

use crate::plan::{BackEnd, Cipher, HONEST_VOLUMES, RIVALS_PATH, VolumePlan, ms};
use crate::stamps::BLOCK;
use crate::storage::{SERVICE_ID, SERVICE_NQN, Storage};
use crate::testbed::Testbed;
use crate::world::{World, rotated_key};

pub const EFFECTS: [&str; 4] = [
    "a clone that was refused",
    "a stranger that was refused",
    "a race for a free volume that the service won",
    "a delayed write of a writer that was replaced",
];

struct Rival {
    world: Rc<World>,
    reactor: Reactor,
    volume: usize,
    service_id: Uuid,
    initiator: Initiator,
}

/// What a rival that was admitted can write to.
struct Opened {
    slice: Arc<dyn Device>,
    gcm: Option<Arc<Gcm>>,
}

impl Rival {
    /// It meets a service that has just opened the volume, on a node that works.
    fn new(testbed: &Testbed, is_wanted: impl Fn(&VolumePlan) -> bool) -> Option<Rc<Self>> {
        let world = testbed.world.clone();
        let is_candidate = |volume: &usize| {
            let plan = world.plan.borrow().volumes[*volume];
            plan.back_end == BackEnd::Remote && is_wanted(&plan)
        };
        let candidates: Vec<_> = (0..HONEST_VOLUMES).filter(is_candidate).collect();
        let volume = (!candidates.is_empty()).then(|| world.random.pick(&candidates))?;
        testbed.mend();
        settle(testbed);
        testbed.service().reopen(volume, None);
        settle(testbed);

        let reactor = testbed.simulation.add_service(1).remove(0);
        let service_id = world.random.pick(&[SERVICE_ID, Uuid::max()]);
        let nonce = world.next_nonce();
        let process = Process { service_id, lock: nonce, nonce };
        let network = Arc::new(world.net.clone());
        let initiator = Initiator::of_process(reactor.peers().clone(), network, SERVICE_NQN.into(), process);
        Some(Rc::new(Self { world, reactor, volume, service_id, initiator }))
    }

    fn name(&self) -> &'static str {
        if self.service_id == SERVICE_ID { "clone" } else { "stranger" }
    }

    fn plan(&self) -> VolumePlan {
        self.world.plan.borrow().volumes[self.volume]
    }

    /// A stranger may share a headerless volume, so its slice starts a block later.
    fn start_bytes(&self) -> u64 {
        if self.plan().cipher == Cipher::Gcm || self.service_id == SERVICE_ID { 0 } else { BLOCK }
    }

    async fn connect(&self) -> RemoteNamespace {
        let [path, _] = Storage::paths(self.volume);
        let paths = [PathAddress { endpoint: RIVALS_PATH.into(), ..path }];
        // Its controller outlasts a takeover.
        let options =
            InitiatorOptions { keep_alive: ms(30_000), reconnect_delay: ms(10), ..Default::default() };
        self.initiator.open_slice(self.start_bytes(), &paths, options, Default::default()).await.unwrap()
    }

    async fn open(&self, namespace: &RemoteNamespace) -> Result<Opened, Box<dyn Error>> {
        let plan = self.plan();
        let extent = self.start_bytes()..plan.stored_bytes();
        namespace.register_writer(&self.reactor, &RegistrationRequest::new(extent, plan.contents())).await?;
        let slice: Arc<dyn Device> = Slice::new(namespace.device(), 0, Some(plan.stored_bytes()))?;
        if plan.cipher != Cipher::Gcm {
            return Ok(Opened { slice, gcm: None });
        }
        let options =
            GcmOptions::new(OpenAs::Writer(Writer { service_id: self.service_id, name: "rival".into() }));
        let key = rotated_key(self.volume, plan.rotations);
        let gcm = Gcm::open(&self.reactor, slice.clone(), &key, &options).await?;
        Ok(Opened { slice, gcm: Some(gcm) })
    }

    /// Starts writes to the volume, and straight to its last stored blocks.
    fn write_junk(&self, opened: Opened) {
        let volume = opened.gcm.map(|gcm| gcm as Arc<dyn Device>);
        for device in volume.into_iter().chain([opened.slice]) {
            for _ in 0..4 {
                let channel = device.clone().channel(&self.reactor);
                let offset = device.geometry().size_bytes - BLOCK * (1 + self.world.random.below(32));
                self.reactor.spawn(async move {
                    let _ = channel.write(offset, &mut IoBuf::copy_of(&[0x5a; BLOCK as usize]), true).await;
                });
            }
        }
    }
}

fn settle(testbed: &Testbed) {
    testbed.wait_until("the service has settled", || testbed.service().is_settled());
}

/// A rival tries to open a volume that the service is writing.
pub fn intrude(testbed: &Testbed) -> String {
    let Some(rival) = Rival::new(testbed, |_| true) else { return "no volume is remote".into() };
    let intruder = rival.clone();
    testbed.simulation.block_on(&rival.reactor, async move {
        match intruder.open(&intruder.connect().await).await {
            Ok(opened) => intruder.write_junk(opened),
            Err(_) => intruder.world.trace.saw(&format!("a {} that was refused", intruder.name())),
        }
    });
    testbed.simulation.run_for(ms(3));
    testbed.simulation.crash(&rival.reactor);
    format!("a {} has tried to open volume {}", rival.name(), rival.volume)
}

/// The service lets a GCM volume go, and a rival races it to open that again. If the rival wins, its writes
/// stay in the network until the service has taken the volume over.
pub fn race(testbed: &Testbed) -> String {
    let Some(rival) = Rival::new(testbed, |plan| plan.cipher == Cipher::Gcm) else {
        return "no GCM volume is remote".into();
    };
    let World { random, trace, net, oracle, storage, .. } = &*testbed.world;
    let contender = rival.clone();
    let service = testbed.service();
    oracle.borrow_mut().accounts[rival.volume].is_troubled = true;
    service.reopen(rival.volume, Some(random.up_to(ms(2))));
    let has_won = testbed.simulation.block_on(&rival.reactor, async move {
        let namespace = contender.connect().await;
        while !service.is_settled() {
            if let Ok(opened) = contender.open(&namespace).await {
                contender.world.net.set_route(RIVALS_PATH, Route::BlackHole);
                contender.write_junk(opened);
                service.allow_takeover(contender.volume);
                return true;
            }
            namespace.unregister_writer(&contender.reactor).await;
            contender.reactor.sleep(contender.world.random.up_to(ms(12))).await;
        }
        false
    });
    settle(testbed);
    trace.saw(EFFECTS[if has_won { 3 } else { 2 }]);
    if random.one_in(2) {
        testbed.service().reopen(rival.volume, Some(ms(20)));
        testbed.simulation.run_for(ms(10));
    }
    if random.one_in(4) {
        oracle.borrow_mut().trouble(|volume| volume.back_end == BackEnd::Remote);
        storage.crash_node(&testbed.simulation);
        storage.start_node(&testbed.simulation, net, random);
    }
    net.set_route(RIVALS_PATH, Route::Open);
    testbed.simulation.run_for(ms(30));
    testbed.simulation.crash(&rival.reactor);
    format!("a {} has raced for volume {}; it won: {}", rival.name(), rival.volume, has_won)
}
