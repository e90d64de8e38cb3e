//! The rules of reservations, and each subsystem's record of them. All reactors share the record; each
//! queue keeps a copy of what its host may not do.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_nvme::Status;
use forebay_nvme::log::ReservationNotice;
use forebay_nvme::nvm::ReservationKind as Kind;
use forebay_volume::Direction;
use parking_lot::Mutex;
use uuid::Uuid;

use super::admin::INVALID_FIELD;
use super::controller::HostId;

const MAX_REGISTRANTS: usize = 256;
const CONFLICT: Status = Status::RESERVATION_CONFLICT.do_not_retry();

/// The hosts that a change concerns, and how.
pub(super) type Notices = Vec<(HostId, ReservationNotice)>;

fn is_for_all(kind: Kind) -> bool {
    matches!(kind, Kind::WRITE_EXCLUSIVE_ALL_REGISTRANTS | Kind::EXCLUSIVE_ACCESS_ALL_REGISTRANTS)
}

fn admits_registrants(kind: Kind) -> bool {
    !matches!(kind, Kind::WRITE_EXCLUSIVE | Kind::EXCLUSIVE_ACCESS)
}

fn admits_readers(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::WRITE_EXCLUSIVE
            | Kind::WRITE_EXCLUSIVE_REGISTRANTS_ONLY
            | Kind::WRITE_EXCLUSIVE_ALL_REGISTRANTS
    )
}

/// One namespace's registrations and reservation.
#[derive(Clone, Default)]
pub(super) struct Reservation {
    pub generation: u32,
    pub keys: BTreeMap<HostId, u64>,
    /// Its kind, and the host that acquired it.
    pub held: Option<(Kind, HostId)>,
}

impl Reservation {
    pub fn is_holder(&self, host: HostId) -> bool {
        self.held.is_some_and(
            |(kind, holder)| if is_for_all(kind) { self.keys.contains_key(&host) } else { holder == host },
        )
    }

    pub fn allows(&self, host: HostId, direction: Direction) -> bool {
        self.held.is_none_or(|(kind, _)| {
            self.is_holder(host)
                || (admits_registrants(kind) && self.keys.contains_key(&host))
                || (admits_readers(kind) && direction == Direction::Read)
        })
    }

    /// Checks that `host` is registered, and with `key` if one is given.
    fn check(&self, host: HostId, key: Option<u64>) -> Result<(), Status> {
        self.keys.get(&host).filter(|ours| key.is_none_or(|key| key == **ours)).map(drop).ok_or(CONFLICT)
    }

    fn tell_others(&self, host: HostId, notice: ReservationNotice) -> Notices {
        self.keys.keys().filter(|other| **other != host).map(|other| (*other, notice)).collect()
    }

    fn advance(&mut self, notices: Notices) -> Result<Notices, Status> {
        self.generation = self.generation.wrapping_add(1);
        Ok(notices)
    }

    pub fn register(&mut self, host: HostId, key: u64) -> Result<Notices, Status> {
        match self.keys.get(&host) {
            Some(ours) if *ours != key => return Err(CONFLICT),
            None if self.keys.len() == MAX_REGISTRANTS => return Err(Status::INTERNAL_ERROR.do_not_retry()),
            _ => self.keys.insert(host, key),
        };
        self.advance(Vec::new())
    }

    pub fn replace(&mut self, host: HostId, key: Option<u64>, new_key: u64) -> Result<Notices, Status> {
        // With the key ignored, this also registers a host that is not yet.
        if key.is_some() {
            self.check(host, key)?;
        }
        self.keys.remove(&host);
        self.register(host, new_key)
    }

    pub fn unregister(&mut self, host: HostId, key: Option<u64>) -> Result<Notices, Status> {
        self.check(host, key)?;
        let passes_on = self.held.is_some_and(|(kind, _)| is_for_all(kind)) && self.keys.len() > 1;
        let notices = if self.is_holder(host) && !passes_on { self.give_up(host) } else { Vec::new() };
        self.keys.remove(&host);
        self.advance(notices)
    }

    fn give_up(&mut self, host: HostId) -> Notices {
        match self.held.take() {
            Some((kind, _)) if admits_registrants(kind) => {
                self.tell_others(host, ReservationNotice::RESERVATION_RELEASED)
            }
            _ => Vec::new(),
        }
    }

    pub fn acquire(&mut self, host: HostId, key: u64, kind: Kind) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        match self.held {
            None => self.held = Some((kind, host)),
            Some((held, _)) if held == kind && self.is_holder(host) => {}
            Some(_) => return Err(CONFLICT),
        }
        Ok(Vec::new())
    }

    pub fn preempt(
        &mut self,
        host: HostId,
        key: u64,
        kind: Kind,
        victim_key: u64,
    ) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        let everyone = victim_key == 0 && self.held.is_some_and(|(held, _)| is_for_all(held));
        let takes_over = everyone
            || self.held.is_some_and(|(held, holder)| !is_for_all(held) && self.keys[&holder] == victim_key);
        if !takes_over && !self.keys.values().any(|key| *key == victim_key) {
            return Err(if victim_key == 0 { INVALID_FIELD } else { CONFLICT });
        }
        let victims =
            self.keys.extract_if(.., |other, key| *other != host && (everyone || *key == victim_key));
        let mut notices: Notices =
            victims.map(|(victim, _)| (victim, ReservationNotice::REGISTRATION_PREEMPTED)).collect();
        if takes_over && self.held.replace((kind, host)).is_some_and(|(held, _)| held != kind) {
            notices.extend(self.tell_others(host, ReservationNotice::RESERVATION_RELEASED));
        }
        self.advance(notices)
    }

    pub fn release(&mut self, host: HostId, key: u64, kind: Kind) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        match self.held.filter(|_| self.is_holder(host)) {
            None => Ok(Vec::new()),
            Some((held, _)) if held == kind => Ok(self.give_up(host)),
            Some(_) => Err(INVALID_FIELD),
        }
    }

    pub fn clear(&mut self, host: HostId, key: u64) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        let notices = self.tell_others(host, ReservationNotice::RESERVATION_PREEMPTED);
        (self.keys, self.held) = Default::default();
        self.advance(notices)
    }
}

/// By NSID and volume.
#[derive(Default)]
pub(super) struct Reservations {
    all: Mutex<BTreeMap<(u32, Uuid), Reservation>>,
    /// Rises with each change, under the lock.
    version: AtomicU64,
}

impl Reservations {
    pub fn with<T>(&self, nsid: u32, uuid: Uuid, access: impl FnOnce(&mut Reservation) -> T) -> T {
        let mut all = self.all.lock();
        self.version.fetch_add(1, Ordering::Relaxed);
        access(all.entry((nsid, uuid)).or_default())
    }

    pub fn retain(&self, exists: impl Fn(u32, Uuid) -> bool) {
        let mut all = self.all.lock();
        self.version.fetch_add(1, Ordering::Relaxed);
        all.retain(|&(nsid, uuid), _| exists(nsid, uuid));
    }
}

/// The namespaces that one host may not write, and whether it may still read each.
#[derive(Default)]
pub(super) struct Restrictions {
    version: Cell<u64>,
    may_read: RefCell<BTreeMap<u32, bool>>,
}

impl Restrictions {
    pub fn check(
        &self,
        reservations: &Reservations,
        host: HostId,
        nsid: u32,
        direction: Direction,
    ) -> Result<(), Status> {
        // Relaxed: the lock orders the record itself, and a preemption's order to settle comes by channel.
        let version = reservations.version.load(Ordering::Relaxed);
        if self.version.replace(version) != version {
            let all = reservations.all.lock();
            let restricted =
                all.iter().filter(|(_, reservation)| !reservation.allows(host, Direction::Write));
            self.may_read.replace(
                restricted
                    .map(|(&(nsid, _), reservation)| (nsid, reservation.allows(host, Direction::Read)))
                    .collect(),
            );
        }
        match self.may_read.borrow().get(&nsid) {
            Some(&may_read) if !(may_read && direction == Direction::Read) => Err(CONFLICT),
            _ => Ok(()),
        }
    }
}
