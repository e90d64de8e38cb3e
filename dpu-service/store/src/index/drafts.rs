//! Drafts: objects that are being written, which nobody can read.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use forebay_calls::{Error, Group, Key, Limit};
use rangemap::RangeSet;

use super::values::record_bytes;
use crate::disk::BLOCK;
use crate::format::object::Object;
use crate::format::record::{Record, SessionId};

// limit: store.drafts
const MAX_DRAFTS: usize = 1 << 18;
// limit: store.written-ranges
const MAX_WRITTEN_RANGES: usize = 1 << 22;

pub(crate) struct Draft {
    /// A host's draft has none, and lasts for one command.
    pub session: Option<SessionId>,
    /// Whether the log has it, so that it outlasts a restart.
    pub is_logged: bool,
    /// The volume's count when it was made.
    pub losses: u64,
    pub object: Object,
    pub group: Group,
    /// Tells it from an earlier draft of its key.
    serial: u64,
    written: RangeSet<u64>,
    writes_in_flight: u32,
    is_sealed: bool,
}

impl Draft {
    pub fn new(session: Option<SessionId>, is_logged: bool, losses: u64, group: Group) -> Self {
        Self {
            session,
            is_logged,
            losses,
            object: Object::default(),
            group,
            serial: 0,
            written: RangeSet::new(),
            writes_in_flight: 0,
            is_sealed: false,
        }
    }

    /// Nobody has recorded which bytes were written before a restart, so all count. The others are zeros.
    pub fn resumed(session: SessionId, losses: u64, object: Object) -> Self {
        let written = (object.size_bytes > 0).then_some(0..object.size_bytes).into_iter().collect();
        Self { object, written, ..Self::new(Some(session), true, losses, Group::NONE) }
    }

    pub fn record(&self, key: Key) -> Option<Record<'_>> {
        let session = self.session.filter(|_| self.is_logged)?;
        Some(Record::Draft { key, session, losses: self.losses, object: Cow::Borrowed(&self.object) })
    }

    /// It covers the draft's own record, and that of the value which it may become.
    fn log_bytes(&self) -> u64 {
        draft_bytes(self.object.extents.len(), self.is_logged)
    }
}

pub(crate) fn draft_bytes(extents: usize, is_logged: bool) -> u64 {
    record_bytes(extents, false) + 8 * u64::from(is_logged)
}

#[derive(Default)]
pub(crate) struct Drafts {
    by_key: BTreeMap<Key, Draft>,
    /// How many each session has.
    counts: BTreeMap<SessionId, u64>,
    last_serial: u64,
    blocks: u64,
    written_ranges: usize,
    log_bytes: u64,
}

impl Drafts {
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    pub fn log_bytes(&self) -> u64 {
        self.log_bytes
    }

    pub fn has_room(&self, count: usize) -> bool {
        self.by_key.len() + count <= MAX_DRAFTS
    }

    pub fn get(&self, key: &Key) -> Option<&Draft> {
        self.by_key.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Draft)> {
        self.by_key.iter()
    }

    pub fn sessions(&self) -> impl Iterator<Item = SessionId> {
        self.counts.keys().copied()
    }

    /// A draft that was taken out stays the same one.
    pub fn insert(&mut self, key: Key, mut draft: Draft) {
        self.remove(&key);
        if draft.serial == 0 {
            self.last_serial += 1;
            draft.serial = self.last_serial;
        }
        if let Some(session) = draft.session {
            *self.counts.entry(session).or_default() += 1;
        }
        self.blocks += draft.object.blocks();
        self.written_ranges += draft.written.len();
        self.log_bytes += draft.log_bytes();
        self.by_key.insert(key, draft);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Draft> {
        let draft = self.by_key.remove(key)?;
        if let Some(session) = draft.session {
            match self.counts[&session] {
                1 => self.counts.remove(&session),
                count => self.counts.insert(session, count - 1),
            };
        }
        self.blocks -= draft.object.blocks();
        self.written_ranges -= draft.written.len();
        self.log_bytes -= draft.log_bytes();
        Some(draft)
    }

    /// Gives what [`Self::end_write`] takes. The draft is there, and has these bytes.
    pub fn begin_write(&mut self, key: &Key) -> Result<u64, Error> {
        let draft = self.by_key.get_mut(key).filter(|draft| !draft.is_sealed).ok_or(Error::Immutable)?;
        if self.written_ranges >= MAX_WRITTEN_RANGES {
            return Err(Error::Limit(Limit::WrittenRanges));
        }
        draft.writes_in_flight += 1;
        Ok(draft.serial)
    }

    pub fn end_write(&mut self, key: &Key, serial: u64, bytes: Range<u64>, has_succeeded: bool) {
        let Some(draft) = self.by_key.get_mut(key).filter(|draft| draft.serial == serial) else { return };
        draft.writes_in_flight -= 1;
        self.written_ranges -= draft.written.len();
        match has_succeeded {
            true => draft.written.insert(bytes),
            // It may have spoilt the rest of its blocks.
            false => draft.written.remove(bytes.start / BLOCK * BLOCK..bytes.end.next_multiple_of(BLOCK)),
        }
        self.written_ranges += draft.written.len();
    }

    /// Ends the writing of a session's draft, all of which must be written.
    pub fn seal(&mut self, key: &Key, session: Option<SessionId>) -> Result<&Draft, Error> {
        let draft = self.by_key.get_mut(key).filter(|draft| draft.session == session);
        let draft = draft.ok_or(Error::NoSuchKey)?;
        if draft.writes_in_flight > 0 || draft.written.gaps(&(0..draft.object.size_bytes)).next().is_some() {
            return Err(Error::Unwritten);
        }
        draft.is_sealed = true;
        Ok(draft)
    }

    pub fn is_sealed(&self, key: &Key) -> bool {
        self.get(key).is_some_and(|draft| draft.is_sealed)
    }
}
