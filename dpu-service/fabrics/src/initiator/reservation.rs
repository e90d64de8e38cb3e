//! A writer's registration with its namespace, and replacing another writer by Preempt and Abort. Runs on
//! the caller's reactor. Errors are sentences for an operator.
//!
//! A writer only registers, which keeps nobody out but lets a successor abort its commands. The successor
//! then holds a Write Exclusive reservation, until it closes the namespace in good order.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use forebay_block::IoBuf;
use forebay_nvme::nvm::{
    Registrant, ReservationAction as Action, ReservationKeys, ReservationKind as Kind, ReservationStatus,
};
use forebay_nvme::{Command, Opcode};
use forebay_reactor::Reactor;
use uuid::Uuid;
use zerocopy::{FromBytes, IntoBytes};

use super::admin::complete;
use super::association::Facts;
use super::channel::is_path_fault;
use super::device::{Core, Remote};
use super::lanes::{Lane, Lanes};
use super::path::Role;
use super::{QueuePair, RemoteNamespace};

/// The top 16 bits of every Forebay service's key.
const SIGNATURE: u64 = 0xf0ba;
const MAX_REPORT_BYTES: usize = 32 << 10;

/// Services of other versions must arrive at the same key for an ID.
fn key_of(host_id: Uuid) -> u64 {
    SIGNATURE << 48 | (host_id.as_u128() as u64 & ((1 << 48) - 1))
}

fn is_forebay(key: u64) -> bool {
    key >> 48 == SIGNATURE
}

/// Shared by this host's devices that write to one namespace, since a target knows them as one.
#[derive(Default)]
pub(super) struct Registration {
    /// Whether the reservation was ours when it was last seen. Relaxed: the target has the last word.
    was_holder: AtomicBool,
    /// How often the key was found missing, so that a takeover may have come and gone. It rises before the
    /// key is registered again: whoever finds the key there also finds the lapse counted.
    lapses: AtomicU64,
}

/// Whether a reservation can keep another writer out of a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prospect {
    /// Why it cannot, or would also keep others out.
    pub obstacle: Option<String>,
    /// Whether another Forebay service holds one.
    pub is_reserved: bool,
}

struct Standing {
    keys: Vec<u64>,
    holder: Option<u64>,
    /// Whether all registrants hold the reservation, as they do halfway through a takeover.
    is_for_all: bool,
}

/// The reservation commands, on one I/O queue.
struct Registrar<'a> {
    queue: &'a dyn QueuePair,
    facts: &'a Facts,
    key: u64,
    /// Whether the last command failed for a reason that may pass.
    met_path_fault: Cell<bool>,
}

impl<'a> Registrar<'a> {
    fn new(core: &Core, queue: &'a dyn QueuePair, facts: &'a Facts) -> Self {
        Self { queue, facts, key: key_of(core.host.id), met_path_fault: false.into() }
    }

    async fn run(&self, command: Command, buf: &mut IoBuf) -> Result<(), String> {
        let status = complete(self.queue, command, buf).await.map(|completion| completion.status());
        self.met_path_fault.set(status.as_ref().map_or(true, |status| is_path_fault(*status)));
        match status? {
            status if status.is_success() => Ok(()),
            status => Err(format!("the target refused a reservation command: {status}")),
        }
    }

    async fn act(&self, opcode: Opcode, action: u8, kind: Kind, other_key: u64) -> Result<(), String> {
        let cdw10 = Action::new().with_action(action).with_kind(kind.0).into_bits().into();
        let keys = ReservationKeys { current: self.key.into(), other: other_key.into() };
        self.run(
            Command { cdw10, ..Command::new(opcode, self.facts.nsid) },
            &mut IoBuf::copy_of(keys.as_bytes()),
        )
        .await
    }

    async fn acquire(&self, action: u8, kind: Kind, victim_key: u64) -> Result<(), String> {
        self.act(Opcode::RESERVATION_ACQUIRE, action, kind, victim_key).await
    }

    async fn standing(&self) -> Result<Standing, String> {
        if !self.facts.limits.has_reservations {
            return Err("its target has no reservations".into());
        }
        let mut page = IoBuf::zeroed(MAX_REPORT_BYTES.min(self.facts.limits.transfer_bytes));
        let (cdw10, cdw11) = ((page.len() as u32 / 4 - 1).into(), 1.into());
        self.run(
            Command { cdw10, cdw11, ..Command::new(Opcode::RESERVATION_REPORT, self.facts.nsid) },
            &mut page,
        )
        .await?;
        let (status, rest) = ReservationStatus::ref_from_prefix(&page).expect("a page is longer");
        let (registrants, _) =
            <[Registrant]>::ref_from_prefix_with_elems(rest, status.registrants.get().into())
                .map_err(|_| "its namespace has too many registrants to list")?;
        // Of several holders, one that is not Forebay counts.
        let holders = registrants.iter().filter(|it| it.holds_reservation & 1 != 0).map(|it| it.key.get());
        let holder = holders.min_by_key(|key| is_forebay(*key));
        Ok(Standing {
            keys: registrants.iter().map(|it| it.key.get()).collect(),
            // A holder that is not shown counts as a stranger.
            holder: (status.kind.0 != 0).then_some(holder.unwrap_or(0)),
            is_for_all: status.kind == Kind::WRITE_EXCLUSIVE_ALL_REGISTRANTS,
        })
    }

    async fn register(&self, standing: &Standing) -> Result<(), String> {
        match standing.keys.contains(&self.key) {
            true => Ok(()),
            false => self.act(Opcode::RESERVATION_REGISTER, Action::REGISTER, Kind(0), self.key).await,
        }
    }

    /// Registers, and reserves again what a target that restarted has forgotten. Under another host's
    /// reservation it does neither: registering could be a way past that.
    async fn renew(&self, registration: &Registration) -> Result<(), String> {
        if !self.facts.limits.has_reservations {
            return Ok(());
        }
        let standing = self.standing().await?;
        if !standing.keys.contains(&self.key) {
            registration.lapses.fetch_add(1, Ordering::SeqCst);
        }
        if let Some(holder) = standing.holder {
            registration.was_holder.store(holder == self.key && !standing.is_for_all, Ordering::Relaxed);
            return Ok(());
        }
        self.register(&standing).await?;
        if registration.was_holder.load(Ordering::Relaxed) {
            self.acquire(Action::ACQUIRE, Kind::WRITE_EXCLUSIVE, 0).await?;
        }
        Ok(())
    }

    /// Without a holder to preempt, it makes every registrant one, and then preempts them all. Reserving
    /// for itself first would not do: Linux's target aborts nothing for a host that is the holder already.
    async fn preempt(&self) -> Result<(), String> {
        let standing = self.standing().await?;
        if standing.holder.is_some_and(|holder| !is_forebay(holder)) {
            return Err("a host that is not Forebay has reserved its namespace".into());
        }
        self.register(&standing).await?;
        let victim_key = match standing.holder {
            Some(_) if standing.is_for_all => 0,
            // That may be this host, if it gave up on an earlier attempt whose victims have yet to settle.
            Some(holder) => holder,
            None => {
                self.acquire(Action::ACQUIRE, Kind::WRITE_EXCLUSIVE_ALL_REGISTRANTS, 0).await.map(|()| 0)?
            }
        };
        self.acquire(Action::PREEMPT_AND_ABORT, Kind::WRITE_EXCLUSIVE, victim_key).await
    }
}

impl Lanes {
    /// Whether the lane must [`Self::renew`] before it carries a write.
    pub fn owes_renewal(&self, lane: &Lane) -> bool {
        !lane.has_renewed.get() && self.core.registers.load(Ordering::Relaxed)
    }

    /// Registers through the lane, so that a successor finds a registration to preempt. Says whether the
    /// lane may now carry writes, which a target that refuses for good does not prevent.
    pub async fn renew(&self, lane: &Lane) -> bool {
        let (core, facts, _turn) = (&self.core, &lane.association.facts, lane.renewal_turn.lock().await);
        let registration = core.registration.lock().clone().filter(|_| !lane.has_renewed.get());
        let Some(registration) = registration else { return true };
        let registrar = Registrar::new(core, &*lane.queue, facts);
        match registrar.renew(&registration).await {
            Ok(()) => {}
            Err(_) if registrar.met_path_fault.get() => return false,
            Err(cause) => tracing::warn!(target = %facts.address, "cannot register as a writer: {cause}"),
        }
        if core.is_sole_writer.load(Ordering::Relaxed) {
            let lapses = registration.lapses.load(Ordering::SeqCst);
            core.lapses.fetch_max(lapses, Ordering::SeqCst);
            self.lapses.set(lapses);
        }
        lane.has_renewed.set(true);
        true
    }
}

impl Remote {
    /// This reactor's queue to each controller that can be used. Separate targets for one namespace may
    /// each keep their own reservations, so every one is told.
    async fn usable_lanes(self: &Arc<Self>, reactor: &Reactor) -> Vec<Rc<Lane>> {
        let (lanes, mut found) = (self.lanes_on(reactor), Vec::new());
        for association in self.core.associations() {
            if association.is_usable() && association.facts.reactors.contains(&reactor.index()) {
                found.extend(lanes.lane_to(&association).await);
            }
        }
        found
    }

    fn registrar<'a>(&self, lane: &'a Lane) -> Registrar<'a> {
        Registrar::new(&self.core, &*lane.queue, &lane.association.facts)
    }

    fn registration(&self) -> Arc<Registration> {
        let name = self.core.namespace.get().expect("a path has been up").identity.clone();
        let mut all = self.core.host.registrations.lock();
        all.retain(|_, registration| registration.strong_count() > 0);
        let registration = all.get(&name).and_then(std::sync::Weak::upgrade).unwrap_or_default();
        all.insert(name, Arc::downgrade(&registration));
        // The device may have had an earlier registration.
        registration.lapses.fetch_max(self.core.lapses.load(Ordering::SeqCst), Ordering::SeqCst);
        self.core.registers.store(true, Ordering::Relaxed);
        self.core.registration.lock().insert(registration).clone()
    }

    /// The host's last writer of the namespace takes its registration away, and any reservation with it.
    pub(super) async fn unregister(self: &Arc<Self>, reactor: &Reactor) {
        self.core.registers.store(false, Ordering::Relaxed);
        if self.core.registration.lock().take().and_then(Arc::into_inner).is_some() {
            for lane in self.usable_lanes(reactor).await {
                // It is refused where it has been done through another path, or we were preempted.
                if lane.association.facts.limits.has_reservations {
                    let _ = self
                        .registrar(&lane)
                        .act(Opcode::RESERVATION_REGISTER, Action::UNREGISTER, Kind(0), 0)
                        .await;
                }
            }
        }
    }
}

impl RemoteNamespace {
    /// Keeps this host registered, across reconnections, or stops that. Call it before the first write.
    pub async fn set_registered(&self, reactor: &Reactor, is_wanted: bool) {
        if !is_wanted {
            return self.remote.unregister(reactor).await;
        }
        self.remote.registration();
        for lane in self.remote.usable_lanes(reactor).await {
            lane.has_renewed.set(false);
            // If it fails, the lane's first write tries again.
            self.remote.lanes_on(reactor).renew(&lane).await;
        }
    }

    /// For a user that can tell from the data whether it has been replaced. When the host's registration
    /// is found to be gone, the loss count rises, and writes that are pending fail with `LostWrites`
    /// instead of being sent again. Its next flush also covers what the last writer left in a cache. Call
    /// it before [`Self::set_registered`].
    pub fn set_sole_writer(&self, is_sole_writer: bool) {
        self.remote.core.is_sole_writer.store(is_sole_writer, Ordering::Relaxed);
        if is_sole_writer {
            self.remote.core.strays.add();
        }
    }

    /// Finds out, and changes nothing, whether [`Self::preempt`] would keep out that host and no other.
    pub async fn prospect(&self, reactor: &Reactor, old_host_id: Option<Uuid>) -> Prospect {
        let (core, lanes) = (&self.remote.core, self.remote.usable_lanes(reactor).await);
        let expected = [Some(key_of(core.host.id)), old_host_id.map(key_of)];
        let (mut obstacles, mut is_reserved) = (Vec::new(), false);
        for lane in &lanes {
            match self.remote.registrar(lane).standing().await {
                Ok(Standing { keys, holder, .. }) => {
                    is_reserved |= holder.is_some_and(|key| is_forebay(key) && Some(key) != expected[0]);
                    // Only a Forebay target also waits for the writes of hosts that are not registered.
                    if lane.association.facts.fence.is_none()
                        && expected[1].is_some_and(|old| !keys.contains(&old))
                    {
                        obstacles
                            .push("it is not registered, so its target would not abort its writes".into());
                    }
                    if keys.into_iter().any(|key| !expected.contains(&Some(key))) {
                        obstacles
                            .push("a reservation would also stop other hosts that use its namespace".into());
                    }
                }
                Err(cause) => obstacles.push(cause),
            }
        }
        let routes =
            core.paths().iter().filter(|path| matches!(path.role, Role::Listed | Role::Discovered)).count();
        if lanes.len() < routes.max(1) {
            obstacles
                .push(format!("the old writer may be using a path that is down here ({})", core.troubles()));
        }
        Prospect { obstacle: obstacles.into_iter().next(), is_reserved }
    }

    /// Reserves the namespace for this host's writes alone. When it returns, no other registered host's
    /// command can change data.
    pub async fn preempt(&self, reactor: &Reactor) -> Result<(), String> {
        let (registration, lanes) = (self.remote.registration(), self.remote.usable_lanes(reactor).await);
        if lanes.is_empty() {
            return Err(format!("no path is usable: {}", self.remote.core.troubles()));
        }
        for lane in lanes {
            self.remote.registrar(&lane).preempt().await?;
        }
        registration.was_holder.store(true, Ordering::Relaxed);
        Ok(())
    }
}
