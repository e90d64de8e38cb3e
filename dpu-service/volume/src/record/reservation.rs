//! The rules of NVMe's reservations, for one namespace. No I/O.

use std::collections::BTreeMap;

use forebay_nvme::Status;
use forebay_nvme::log::ReservationNotice;
use forebay_nvme::nvm::ReservationKind as Kind;
use forebay_qos::Direction;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

// limit: reservation.registrants
const MAX_REGISTRANTS: usize = 256;
const CONFLICT: Status = Status::RESERVATION_CONFLICT.do_not_retry();
const INVALID_FIELD: Status = Status::INVALID_FIELD.do_not_retry();

/// A host's 128-bit identifier.
pub type HostId = Uuid;

/// The hosts that a change concerns, and how.
pub type Notices = Vec<(HostId, ReservationNotice)>;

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
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub generation: u32,
    pub keys: BTreeMap<HostId, u64>,
    pub held: Option<Held>,
    /// Persist Through Power Loss: whether it all outlasts a boot of the machine.
    pub persists: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Held {
    #[serde(with = "KindNumber")]
    pub kind: Kind,
    /// The host that acquired it.
    holder: HostId,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind")]
struct KindNumber(u8);

impl Default for Reservation {
    fn default() -> Self {
        Self { generation: 0, keys: BTreeMap::new(), held: None, persists: true }
    }
}

impl Reservation {
    pub fn is_holder(&self, host: HostId) -> bool {
        self.held.is_some_and(|held| match is_for_all(held.kind) {
            true => self.keys.contains_key(&host),
            false => held.holder == host,
        })
    }

    /// Without a `host`, for whoever cannot register.
    pub fn allows(&self, host: Option<HostId>, direction: Direction) -> bool {
        self.held.is_none_or(|Held { kind, .. }| {
            let is_admitted =
                |host| self.is_holder(host) || (admits_registrants(kind) && self.keys.contains_key(&host));
            host.is_some_and(is_admitted) || (admits_readers(kind) && direction == Direction::Read)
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
        let passes_on = self.held.is_some_and(|held| is_for_all(held.kind)) && self.keys.len() > 1;
        let notices = if self.is_holder(host) && !passes_on { self.give_up(host) } else { Vec::new() };
        self.keys.remove(&host);
        self.advance(notices)
    }

    fn give_up(&mut self, host: HostId) -> Notices {
        match self.held.take() {
            Some(Held { kind, .. }) if admits_registrants(kind) => {
                self.tell_others(host, ReservationNotice::RESERVATION_RELEASED)
            }
            _ => Vec::new(),
        }
    }

    pub fn acquire(&mut self, host: HostId, key: u64, kind: Kind) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        match self.held {
            None => self.held = Some(Held { kind, holder: host }),
            Some(held) if held.kind == kind && self.is_holder(host) => {}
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
        let everyone = victim_key == 0 && self.held.is_some_and(|held| is_for_all(held.kind));
        let takes_over = everyone
            || self.held.is_some_and(|held| {
                !is_for_all(held.kind) && self.keys.get(&held.holder) == Some(&victim_key)
            });
        if !takes_over && !self.keys.values().any(|key| *key == victim_key) {
            return Err(if victim_key == 0 { INVALID_FIELD } else { CONFLICT });
        }
        let victims =
            self.keys.extract_if(.., |other, key| *other != host && (everyone || *key == victim_key));
        let mut notices: Notices =
            victims.map(|(victim, _)| (victim, ReservationNotice::REGISTRATION_PREEMPTED)).collect();
        if takes_over && self.held.replace(Held { kind, holder: host }).is_some_and(|held| held.kind != kind)
        {
            notices.extend(self.tell_others(host, ReservationNotice::RESERVATION_RELEASED));
        }
        self.advance(notices)
    }

    pub fn release(&mut self, host: HostId, key: u64, kind: Kind) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        match self.held {
            Some(held) if self.is_holder(host) && held.kind == kind => Ok(self.give_up(host)),
            Some(_) if self.is_holder(host) => Err(INVALID_FIELD),
            _ => Ok(Vec::new()),
        }
    }

    pub fn clear(&mut self, host: HostId, key: u64) -> Result<Notices, Status> {
        self.check(host, Some(key))?;
        let notices = self.tell_others(host, ReservationNotice::RESERVATION_PREEMPTED);
        self.keys.clear();
        self.held = None;
        self.advance(notices)
    }
}
