//! One life of the service. It takes the steps of the control plane's `live` and `volumes`, on its first reactor.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Slice;
use forebay_block::{Device, Health};
use forebay_cipher::{CipherError, Gcm, GcmOptions, OpenAs, Writer};
use forebay_fabrics::{
    Credentials, Endpoint, Initiator, InitiatorOptions, Process, RegistrationRequest, RemoteNamespace,
    SubsystemConfig, Takeover, Target, TargetOptions,
};
use forebay_qos::Pool;
use forebay_reactor::{Reactor, Simulation};
use forebay_stack::{Encryption, Identity, StackSpec, StorageId};
use forebay_volume::{Background, Cache, CacheProbe, Export, Setting, Tenant, Volume, local_cache};
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::plan::{BackEnd, Cipher, ROGUE, SERVICE, VolumePlan, host_nqn, ms, nsid, subsystem_nqn};
use crate::stamps::BLOCK;
use crate::storage::{SERVICE_ID, SERVICE_NQN, Storage};
use crate::swap;
use crate::world::{World, key, rotated_key};

const RETRY: Duration = ms(20);

struct Slot {
    volume: Arc<Volume>,
    remote: RefCell<Option<RemoteNamespace>>,
    /// What it was last opened as, if that is GCM.
    gcm: RefCell<Option<Arc<Gcm>>>,
    /// For its next opening.
    takeover: Cell<Takeover>,
    turn: Mutex<()>,
}

pub struct Service {
    pub reactors: Vec<Reactor>,
    pub tenants: Vec<Arc<Tenant>>,
    pub target: Target,
    /// The local disk's count when this process started.
    pub local_losses: u64,
    world: Rc<World>,
    initiator: Initiator,
    pool: Arc<Pool>,
    slots: Vec<Slot>,
    target_turn: Mutex<()>,
    unfinished_changes: Cell<u32>,
}

impl Service {
    pub fn start(simulation: &Simulation, world: &Rc<World>, follows_crash: bool) -> Rc<Self> {
        let reactors = simulation.add_service_polling(2, world.reactor.idle_poll());
        let peers = reactors[0].peers();
        let net = Arc::new(world.net.clone());
        let pool = Arc::<Pool>::default();
        let nonce = world.next_nonce();
        // After a reboot it cannot tell its predecessor from a clone.
        let lock = if world.random.one_in(3) { nonce } else { 0 };
        let process = Process { service_id: SERVICE_ID, lock, nonce };
        let initiator = Initiator::of_process(peers.clone(), net.clone(), SERVICE_NQN.into(), process);
        if follows_crash {
            initiator.follow_crash(world.reactor.now());
        }
        let slot = |(index, plan): (usize, &VolumePlan)| {
            let volume = Volume::new(format!("volume-{index}"), Uuid::from_u128(index as u128 + 1));
            volume.set_setting(Setting {
                pool: pool.clone(),
                is_encrypted: plan.cipher != Cipher::None,
                ..Setting::default()
            });
            volume.set_opening(true);
            Slot {
                volume,
                remote: None.into(),
                gcm: None.into(),
                takeover: Cell::default(),
                turn: Mutex::new(()),
            }
        };
        let slots = world.plan.borrow().volumes.iter().enumerate().map(slot).collect();
        let options = TargetOptions {
            token: world.random.seed(),
            archive: Some(world.archive.shared()),
            ..TargetOptions::default()
        };
        let this = Rc::new(Self {
            tenants: (0..=ROGUE)
                .map(|index| Tenant::new(format!("tenant-{index}"), Default::default()))
                .collect(),
            target: Target::new(peers.clone(), net, options),
            local_losses: world.storage.local.loss_count(),
            world: world.clone(),
            reactors,
            initiator,
            pool,
            slots,
            target_turn: Mutex::new(()),
            unfinished_changes: Cell::new(0),
        });
        this.apply();
        (0..this.slots.len()).for_each(|volume| this.reopen(volume, None));
        this
    }

    /// Whether every change is through, and every path to the node is up.
    pub fn is_settled(&self) -> bool {
        let is_up = |remote: &RemoteNamespace| remote.device().report().paths.iter().all(|path| path.usable);
        self.unfinished_changes.get() == 0
            && self.slots.iter().all(|slot| slot.remote.borrow().iter().all(is_up))
    }

    fn change(self: &Rc<Self>, steps: impl AsyncFnOnce(&Self) + 'static) {
        let this = self.clone();
        this.unfinished_changes.update(|count| count + 1);
        self.reactors[0].spawn(async move {
            steps(&this).await;
            this.unfinished_changes.update(|count| count - 1);
        });
    }

    /// Makes the pool and the tenants match the plan at once, and the target soon.
    pub fn apply(self: &Rc<Self>) {
        let plan = self.world.plan.borrow();
        self.restart_quotas();
        self.pool.set_capacity(plan.capacity);
        let mut subsystems = Vec::new();
        for (index, (tenant, spec)) in self.tenants.iter().zip(plan.tenants).enumerate() {
            tenant.set_limits(spec.limits);
            tenant.set_terms(spec.terms);
            let export = |(volume, spec): (usize, &VolumePlan)| {
                let export =
                    Export { volume: self.slots[volume].volume.clone(), read_only: spec.owner != index };
                (spec.owner == index || (spec.is_shared && index != ROGUE)).then_some((nsid(volume), export))
            };
            let exports: std::collections::BTreeMap<_, _> =
                plan.volumes.iter().enumerate().filter_map(export).collect();
            if !tenant.exports().keys().eq(exports.keys()) {
                tenant.set_exports(exports);
            }
            let hosts = spec.lists_host.then(|| host_nqn(index).as_str().into()).into_iter().collect();
            subsystems.push(SubsystemConfig { nqn: subsystem_nqn(index), tenant: tenant.clone(), hosts });
        }
        let listeners =
            SERVICE[..plan.listeners].iter().map(|address| Endpoint::from(*address).into()).collect();
        self.change(async move |this| {
            let _turn = this.target_turn.lock().await;
            this.restart_quotas();
            this.target.set_subsystems(subsystems).await;
            this.target.set_listeners(listeners).await;
        });
    }

    fn restart_quotas(&self) {
        self.world.oracle.borrow_mut().restart_quotas(&self.world.plan.borrow(), self.world.reactor.now());
    }

    /// Closes a volume and opens it as the plan has it: under a pause, or with a time `offline` in between.
    pub fn reopen(self: &Rc<Self>, index: usize, offline: Option<Duration>) {
        self.change(async move |this| {
            let Slot { volume, turn, .. } = &this.slots[index];
            let world = &this.world;
            let turn = turn.lock().await;
            let old = if offline.is_some() { volume.take_offline().await } else { volume.pause().await };
            let mut is_paused = old.is_some() && offline.is_none();
            if let Some(old) = old {
                this.inspect(index, &*old);
                let closed = volume.close_device(&this.reactors[0], old).await;
                if let Err(error) = closed {
                    world.oracle.borrow_mut().accounts[index].model.doubt();
                    this.excuse(index, &format!("closing it failed: {error}"));
                }
            }
            if let Some(span) = offline {
                this.disconnect(index).await;
                this.reactors[0].sleep(span).await;
            }
            let device = loop {
                match this.open(index).await {
                    Ok(device) => break device,
                    Err(error) => this.excuse(index, &format!("opening it failed: {error}")),
                }
                volume.take_offline().await;
                volume.set_opening(false);
                is_paused = false;
                this.disconnect(index).await;
                this.reactors[0].sleep(RETRY).await;
            };
            this.slots[index].takeover.take();
            this.open_record(index, &*device).await;
            let blocks = device.geometry().size_bytes / BLOCK;
            if is_paused {
                volume.resume(device)
            } else {
                volume.bring_online(device)
            }
            let known = std::mem::replace(&mut world.oracle.borrow_mut().accounts[index].blocks, blocks);
            world.trace.saw_if(is_paused && blocks > known, "a volume that grew under a pause");
            world.trace.log(format!("volume {index} is online with {blocks} blocks"));
            this.tenants.iter().for_each(|tenant| tenant.announce());
            drop(turn);
            this.work_in_background(index).await;
        });
    }

    /// Lets the volume's next opening replace another writer.
    pub fn allow_takeover(&self, index: usize) {
        self.slots[index].takeover.set(Takeover::Fenced);
    }

    /// Gives a GCM volume its next key, as `upkeep` does.
    pub fn rotate(self: &Rc<Self>, index: usize) {
        self.change(async move |this| {
            let slot = &this.slots[index];
            let reactor = &this.reactors[0];
            let turn = slot.turn.lock().await;
            let Some(gcm) = slot.gcm.borrow().clone() else { return };
            let next = rotated_key(index, this.world.plan.borrow().volumes[index].rotations + 1);
            let rotating = async {
                gcm.add_key(reactor, &next).await?;
                this.world.plan.borrow_mut().volumes[index].rotations += 1;
                gcm.switch_key(reactor, &next).await
            };
            match rotating.await {
                Ok(()) | Err(CipherError::TooManyRotations) => {}
                Err(error) => this.excuse(index, &format!("rotating its key failed: {error}")),
            }
            drop(turn);
            this.work_in_background(index).await;
        });
    }

    /// Re-encrypts and recovers, until that is done or the volume is closed.
    async fn work_in_background(&self, index: usize) {
        let slot = &self.slots[index];
        let reactor = &self.reactors[0];
        let background = Background::new(reactor, &slot.volume);
        let Some(gcm) = slot.gcm.borrow().clone() else { return };
        let is_open = || slot.gcm.borrow().as_ref().is_some_and(|open| Arc::ptr_eq(open, &gcm));
        let mut recovered_bytes = 0;
        while is_open()
            && let Some(hold) = background.hold()
        {
            let throttle = async |len_bytes| hold.chunk(len_bytes).await;
            let (work, step) = match gcm.reencrypted_bytes() {
                Some(_) => ("a re-encryption", gcm.reencrypt_step(reactor, throttle).await),
                None if gcm.needs_recovery() => {
                    ("a recovery", gcm.recover_step(reactor, &mut recovered_bytes, throttle).await)
                }
                None => return,
            };
            drop(hold);
            match step {
                Ok(moved_bytes) => self.world.trace.saw_if(moved_bytes > 0, work),
                Err(error) => {
                    self.excuse(index, &format!("{work} failed: {error}"));
                    reactor.sleep(RETRY).await;
                }
            }
        }
    }

    async fn open_record(&self, index: usize, device: &dyn Device) {
        let Slot { volume, remote, .. } = &self.slots[index];
        let remote = remote.borrow().clone();
        let back_end = self.world.plan.borrow().volumes[index].back_end;
        let probe: CacheProbe = match (&remote, back_end) {
            (Some(remote), _) => remote.cache_probe(),
            (None, BackEnd::Disk) => local_cache(&(self.world.storage.local.clone() as _), self.local_losses),
            (None, _) => Arc::new(|| Cache::Absent),
        };
        if volume.open_record(&self.world.archive.shared(), device, probe).await.unwrap() {
            remote.iter().for_each(RemoteNamespace::inherit_unflushed);
            self.world.trace.saw(match volume.losses() {
                0 => "unflushed writes that outlasted a crash",
                _ => "a loss that was counted after a crash",
            });
        }
    }

    fn excuse(&self, index: usize, what: &str) {
        assert!(
            self.world.oracle.borrow().accounts[index].is_troubled,
            "volume {index} had no fault, and {what}"
        );
        self.world.trace.log(format!("volume {index}: {what}"));
    }

    async fn disconnect(&self, index: usize) {
        if let Some(remote) = self.slots[index].remote.take() {
            // The volume's own close has reported any loss.
            let _ = remote.device().close(&self.reactors[0]).await;
        }
    }

    async fn connect(&self, index: usize) -> Result<RemoteNamespace, Box<dyn std::error::Error>> {
        if let Some(remote) = self.slots[index].remote.borrow().clone() {
            return Ok(remote);
        }
        let options = InitiatorOptions {
            keep_alive: ms(100),
            io_timeout: ms(250),
            reconnect_delay: RETRY,
            fast_io_fail: Some(ms(100)),
            header_digest: Some(self.world.random.one_in(2)),
            data_digest: Some(self.world.random.one_in(2)),
            ..InitiatorOptions::default()
        };
        let remote =
            self.initiator.open_slice(0, &Storage::paths(index), options, Credentials::default()).await?;
        self.slots[index].remote.replace(Some(remote.clone()));
        Ok(remote)
    }

    async fn open(&self, index: usize) -> Result<Arc<dyn Device>, Box<dyn std::error::Error>> {
        let reactor = &self.reactors[0];
        let world = &self.world;
        let plan = world.plan.borrow().volumes[index];
        let remote = match plan.back_end {
            BackEnd::Remote => Some(self.connect(index).await?),
            _ => None,
        };
        let (store, identifier) = match &remote {
            Some(remote) => (remote.device(), remote.identifier().expect("the node gives UUIDs")),
            None => {
                let place = world.storage.resolve(index, plan.back_end);
                (world.storage.extent(place, plan.back_end), format!("place {place}"))
            }
        };
        let slice: Arc<dyn Device> = Slice::new(store, 0, Some(plan.stored_bytes()))?;
        let encryption = self.encryption(index, plan);

        let header = forebay_stack::examine(reactor, slice.clone(), &encryption).await?;
        let found = Identity {
            storage: StorageId::Device { identifier },
            offset_bytes: 0,
            format: encryption.format(),
            header: header.map(|header| header.uuid),
        };
        if !world.identities.borrow_mut().entry(index).or_insert(found.clone()).is_same_data(&found) {
            world.trace.saw(swap::REFUSED);
            return Err(format!("it holds {found}").into());
        }

        if let Some(remote) = &remote {
            let takeover = self.slots[index].takeover.get();
            remote
                .register_writer(
                    reactor,
                    &RegistrationRequest {
                        takeover,
                        ..RegistrationRequest::new(0..plan.stored_bytes(), plan.contents())
                    },
                )
                .await?;
        }
        let spec = StackSpec { slice, loses_writes: remote.is_some(), encryption };
        let stack = forebay_stack::build(reactor, &self.slots[index].volume, spec).await?;
        if let Some(gcm) = stack.gcm {
            world.trace.saw_if(gcm.reencrypted_bytes().is_some(), "a re-encryption that was resumed");
            self.slots[index].gcm.replace(Some(gcm));
        }
        Ok(stack.device)
    }

    fn encryption(&self, index: usize, plan: VolumePlan) -> Encryption {
        match plan.cipher {
            Cipher::None => Encryption::None,
            Cipher::Xts => Encryption::Xts {
                key: key(index).into(),
                sector_size: if index.is_multiple_of(2) { 512 } else { 4096 },
            },
            Cipher::Gcm => {
                let us = Writer { service_id: SERVICE_ID, name: SERVICE_NQN.into() };
                let takes_over = self.slots[index].takeover.get() != Takeover::Refused;
                let options = GcmOptions {
                    mode: if takes_over { OpenAs::Takeover(us) } else { OpenAs::Writer(us) },
                    size_bytes: Some(plan.blocks * BLOCK),
                    cache_bytes: self.world.random.pick(&[4096, 1 << 20]),
                    cache_memory: None,
                    replay_bytes: self.world.random.pick(&[65536, 32 << 20]),
                    is_shared_storage: false,
                    pacer: None,
                };
                Encryption::Gcm { key: rotated_key(index, plan.rotations).into(), options }
            }
        }
    }

    /// Notes what the devices' counters show of faults. With `is_calm`, none may have failed.
    pub fn inspect_all(&self, is_calm: bool) {
        for (index, slot) in self.slots.iter().enumerate() {
            let Some(device) = slot.volume.device() else { continue };
            let health = self.inspect(index, &*device);
            assert!(!(is_calm && matches!(health, Health::Failed(_))), "volume {index} stays {health:?}");
        }
    }

    fn inspect(&self, index: usize, device: &dyn Device) -> Health {
        let report = device.report();
        let account = &self.world.oracle.borrow().accounts[index];
        let is_torn = (0..account.blocks).any(|block| account.has_torn(block));
        for (name, count) in report.counters {
            assert!(
                name != "tag_failures" || count == 0 || is_torn,
                "volume {index} found damage that nobody did"
            );
            self.world.trace.saw_if(count > 0, name);
        }
        report.health
    }
}
