//! A writer's registration, and a namespace's registrations as a report shows them. No I/O.

use std::ops::Range;

use forebay_nvme::fabrics::ANY_CONTROLLER;
use forebay_nvme::nvm::{Registrant, ReservationKind};
use forebay_nvme::writer::{Activity, Contents, MAX_END_BYTES, SECTOR_BYTES, WriterId, WriterKey};
use uuid::Uuid;

/// One run of a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub service_id: Uuid,
    /// Names a lock that it holds for as long as it runs. So an earlier process with the same one is dead.
    pub lock: u32,
    /// Differs from one start to the next.
    pub nonce: u32,
}

impl Process {
    pub(crate) fn writer_id(self, offset_bytes: u64) -> WriterId {
        WriterId::new()
            .with_signature(WriterId::SIGNATURE)
            .with_service((self.service_id.as_u128() >> 100) as u32)
            .with_lock(self.lock % (1 << 24))
            .with_process(self.nonce % (1 << 20))
            .with_start_sector(offset_bytes.min(MAX_END_BYTES) / SECTOR_BYTES)
    }
}

fn check_of(id: WriterId) -> u16 {
    crc_fast::crc32_iscsi(&id.into_bits().to_be_bytes()) as u16
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Writer {
    pub id: WriterId,
    pub key: WriterKey,
}

impl Writer {
    pub fn new(id: WriterId, end_bytes: u64, contents: Contents) -> Self {
        let key = WriterKey::new()
            .with_end_sector(end_bytes / SECTOR_BYTES)
            .with_check(check_of(id))
            .with_contents(contents)
            .with_activity(Activity::Writing);
        Self { id, key }
    }

    pub fn doing(self, activity: Activity) -> Self {
        Self { key: self.key.with_activity(activity), ..self }
    }

    pub fn extent(self) -> Range<u64> {
        self.id.start_sector() * SECTOR_BYTES..self.key.end_sector() * SECTOR_BYTES
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.id.start_sector() < other.key.end_sector() && other.id.start_sector() < self.key.end_sector()
    }

    /// Their ends may differ, since services grow a volume one after the other.
    pub fn has_volume_of(self, other: Self) -> bool {
        self.id.start_sector() == other.id.start_sector() && self.key.contents() == other.key.contents()
    }

    /// True also of a service that runs from a copy of the other's state folder.
    pub fn has_service_of(self, other: Self) -> bool {
        self.id.service() == other.id.service()
    }

    /// Whether they are two paths to one headerless volume.
    pub fn shares_with(self, other: Self) -> bool {
        self.has_volume_of(other) && self.key.contents().can_be_shared() && !self.has_service_of(other)
    }
}

/// One registrant of a report.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub host_id: Uuid,
    pub key: u64,
    pub is_holder: bool,
    /// Whether it has a controller. Only a Forebay target tells.
    pub is_connected: Option<bool>,
}

impl Entry {
    pub fn new(registrant: &Registrant, is_forebay_target: bool) -> Self {
        Self {
            host_id: Uuid::from_bytes(registrant.host_id),
            key: registrant.key.get(),
            is_holder: registrant.holds_reservation & 1 != 0,
            is_connected: is_forebay_target.then_some(registrant.cntlid.get() != ANY_CONTROLLER),
        }
    }

    pub fn writer(&self) -> Option<Writer> {
        let id = WriterId::from_bits(self.host_id.as_u128());
        let key = WriterKey::from_bits(self.key);
        (id.signature() == WriterId::SIGNATURE && key.check() == check_of(id)).then_some(Writer { id, key })
    }

    /// Version 0.1 registered under the service's ID, with a key that tells nothing of its slices.
    pub fn is_of_version_0_1(&self) -> bool {
        self.key == 0xf0ba << 48 | (self.host_id.as_u128() as u64 & ((1 << 48) - 1))
    }
}

/// A report, as one host sees it.
pub(crate) struct ReservationReport {
    pub own: Option<WriterKey>,
    pub others: Vec<Entry>,
    pub reservation: Option<ReservationKind>,
}

impl ReservationReport {
    pub fn lets_us_write(&self) -> bool {
        self.own.is_some_and(|key| key.activity().may_write())
    }

    /// The other writers whose slices overlap that of `ours`.
    pub fn overlapping(&self, ours: Writer) -> impl Iterator<Item = Writer> {
        self.others.iter().filter_map(Entry::writer).filter(move |other| ours.overlaps(*other))
    }
}
