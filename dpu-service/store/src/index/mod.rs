//! What the log describes. A store's own changes, its replay and its followers all go through [`Index::apply`].

pub(crate) mod drafts;
pub(crate) mod files;
pub(crate) mod sessions;
pub(crate) mod values;
pub(crate) mod written;

use std::ops::Range;

use forebay_calls::{Error, Key, Limit, Stat};

use crate::format::object::Object;
use crate::format::record::Record;
use crate::memory::Charge;
use drafts::{Draft, Drafts};
use files::Files;
use sessions::Sessions;
use values::{MAX_VALUES, Values};

/// So few records touch no more pages of the table than the CPU keeps the addresses of.
const REPLAY_BATCH: usize = 64;

#[derive(Default)]
pub(crate) struct Index {
    pub values: Values,
    pub files: Files,
    pub drafts: Drafts,
    pub sessions: Sessions,
}

/// How far a sweep has got, which records everything again so that the log before it can go.
#[derive(Clone, Default)]
pub(crate) enum Cursor {
    #[default]
    Start,
    /// After this name. Names come first, since an object that loses its name must still be met.
    Names(String),
    Nameless(Option<Key>),
    /// At this slot.
    Values(u32),
    End,
}

impl Index {
    /// Gives the object that the record has displaced.
    pub fn apply(&mut self, record: Record<'_>) -> Option<Object> {
        match record {
            Record::Value(value) => return self.values.insert(value, false),
            Record::File { name, key, object } => self.files.put(&name, key, object),
            Record::Unlink { name } => self.files.unlink(&name),
            Record::Delete { key } => return self.values.remove(&key).or_else(|| self.files.delete(&key)),
            Record::Draft { key, session, losses, object, is_tracked } => {
                self.drafts.insert(key, Draft::resumed(session, losses, object.into_owned(), is_tracked));
            }
            Record::Written { key, bytes } => self.drafts.update(&key, |draft| {
                if draft.written.is_tracked() {
                    draft.written.replay(bytes);
                }
            }),
            Record::DropDraft { key } => return self.drafts.remove(&key).map(|draft| draft.object),
            Record::Hold { session, hold, key } => self.sessions.hold(session, hold, key, true),
            Record::Release { session, hold, key } => _ = self.sessions.release(session, hold, key),
            Record::Done { session, slot, sequence } => self.sessions.note_done(session, slot, sequence),
            Record::End { session } => self.sessions.forget_done(session),
        }
        None
    }

    /// The same for records from the volume, where a tenant may have put anything.
    pub fn replay(&mut self, records: Vec<Record<'_>>) -> Result<(), Error> {
        let mut records = records.into_iter();
        while records.len() > 0 {
            let next = records.as_slice().iter().take(REPLAY_BATCH);
            let keys = next.filter_map(|it| if let Record::Value(it) = it { Some(&it.key) } else { None });
            self.values.warm(keys);
            records.by_ref().take(REPLAY_BATCH).for_each(|record| drop(self.apply(record)));
        }
        self.check_limits()
    }

    /// No store writes a log that passes them at any point.
    pub fn check_limits(&self) -> Result<(), Error> {
        let is_within_limits = self.values.len() <= MAX_VALUES
            && self.files.has_room(0, 0)
            && self.drafts.has_room(0)
            && self.drafts.has_room_for_notes(0)
            && self.sessions.has_room(0);
        if is_within_limits { Ok(()) } else { Err(Error::Damaged) }
    }

    /// Brings `charge` up to about the memory that it takes, with `other_bytes` more for work.
    pub fn charge(&self, charge: &mut Charge, other_bytes: u64) {
        let working_bytes = self.drafts.memory_bytes() + self.sessions.memory_bytes() + other_bytes;
        charge.set(self.values.memory_bytes() + self.files.memory_bytes(), working_bytes);
    }

    /// The same for what has been read from the volume, which must fit its tenant's cap.
    pub fn admit(&self, charge: &mut Charge) -> Result<(), Error> {
        self.charge(charge, 0);
        if charge.memory.is_exceeded() { Err(Error::Limit(Limit::IndexMemory)) } else { Ok(()) }
    }

    /// At least what a log takes that records everything once.
    pub fn log_bytes(&self) -> u64 {
        self.values.log_bytes() + self.files.log_bytes() + self.drafts.log_bytes() + self.sessions.log_bytes()
    }

    pub fn stat(&self, key: &Key) -> Option<Stat> {
        let of_file = self.files.get(key).map(|file| Stat { size_bytes: file.object.size_bytes, version: 0 });
        of_file.or_else(|| self.values.stat(key))
    }

    /// How many blocks the objects have.
    pub fn blocks(&self) -> u64 {
        self.values.blocks() + self.files.blocks() + self.drafts.blocks()
    }

    /// The blocks of all objects.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        self.values.slots().for_each(|slot| ranges.extend(self.values.at(slot).object.ranges()));
        ranges.extend(self.files.after(None).flat_map(|(_, file)| file.object.ranges()));
        ranges.extend(self.drafts.iter().flat_map(|(_, draft)| draft.object.ranges()));
        ranges
    }

    /// Records up to about `count` more things in `log`.
    pub fn sweep(&self, cursor: &mut Cursor, count: usize, log: &mut Vec<u8>) {
        *cursor = match std::mem::take(cursor) {
            Cursor::Start => {
                let drafts = self.drafts.iter().flat_map(|(key, draft)| draft.records(*key));
                drafts.chain(self.sessions.records()).for_each(|record| record.append_to(log));
                Cursor::Names(String::new())
            }
            Cursor::Names(after) => {
                let mut last = None;
                for (name, key) in self.files.list("", &after).take(count) {
                    self.files.record(name, *key).append_to(log);
                    last = Some(name);
                }
                last.map_or(Cursor::Nameless(None), |name| Cursor::Names(name.into()))
            }
            Cursor::Nameless(after) => {
                let mut last = None;
                for (key, file) in self.files.after(after).take(count) {
                    if file.links == 0 {
                        self.files.record("", *key).append_to(log);
                    }
                    last = Some(*key);
                }
                last.map_or(Cursor::Values(0), |key| Cursor::Nameless(Some(key)))
            }
            Cursor::Values(first) => {
                let end = self.values.slot_count().min(first.saturating_add(count as u32));
                for slot in (first..end).filter(|slot| self.values.is_confirmed_at(*slot)) {
                    Record::Value(self.values.at(slot)).append_to(log);
                }
                if end == self.values.slot_count() { Cursor::End } else { Cursor::Values(end) }
            }
            Cursor::End => Cursor::End,
        };
    }
}
