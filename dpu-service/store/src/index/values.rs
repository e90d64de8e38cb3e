//! The values by key, in their order of use. It is built for tens of millions: each takes a slot of 64 bytes, and 5
//! bytes in a hash table that is a half to an eighth empty.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;

use forebay_calls::{Group, Key, Stat};
use hashbrown::HashTable;

use crate::format::object::Object;
use crate::format::record::Value;

// limit: store.values
pub const MAX_VALUES: u64 = 1 << 24;
/// A table that grows holds the store's lock for as long as it takes, so there are many small ones.
const SHARDS: usize = 256;
const NONE: u32 = u32::MAX;
/// A slot, and its share of the table.
pub(crate) const SLOT_MEMORY_BYTES: u64 = 76;
/// Vacant slots are kept for new values. But more than these are freed with the last value.
const KEPT_SLOTS: u32 = 1024;

/// At most what a value's record takes. It depends on nothing that changes, nor on where the value lies.
pub(crate) fn record_bytes(extents: usize, has_checksum: bool) -> u64 {
    64 + 16 * extents.saturating_sub(1) as u64 + 10 * u64::from(has_checksum)
}

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Vacant,
    /// Its bytes are not flushed yet, so it has no record.
    Unconfirmed,
    Confirmed,
}

struct Slot {
    key: Key,
    condition: Condition,
    /// Whether `rare` has its object, in place of `start`.
    is_rare: bool,
    version: u32,
    size_bytes: u64,
    start: u64,
    used: u64,
    group: Group,
    older: u32,
    /// In a vacant slot, the next vacant one.
    newer: u32,
}

const _: () = assert!(size_of::<Slot>() == 64);

pub(crate) struct Values {
    slots: Vec<Slot>,
    shards: Vec<HashTable<u32>>,
    hasher: RandomState,
    /// By slot, the values that have several extents or a checksum.
    rare: HashMap<u32, (Object, Option<u64>)>,
    group_sizes: BTreeMap<Group, u64>,
    oldest: u32,
    newest: u32,
    vacant: u32,
    len: u64,
    blocks: u64,
    log_bytes: u64,
    /// The highest `used`.
    clock: u64,
}

impl Default for Values {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

/// The table itself uses the lowest and the highest bits.
fn shard_of(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}

impl Values {
    pub fn with_capacity(count: usize) -> Self {
        Self {
            slots: Vec::with_capacity(count),
            shards: (0..SHARDS).map(|_| HashTable::with_capacity(count / SHARDS)).collect(),
            hasher: RandomState::new(),
            rare: HashMap::new(),
            group_sizes: BTreeMap::new(),
            oldest: NONE,
            newest: NONE,
            vacant: NONE,
            len: 0,
            blocks: 0,
            log_bytes: 0,
            clock: 0,
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn len_of(&self, group: Group) -> u64 {
        self.group_sizes.get(&group).copied().unwrap_or(0)
    }

    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    pub fn log_bytes(&self) -> u64 {
        self.log_bytes
    }

    pub fn memory_bytes(&self) -> u64 {
        // The rest of the log's bytes stands for the extents of the rare ones.
        let rare_bytes = self.rare.len() as u64 * 96 + self.log_bytes - self.len * record_bytes(1, false);
        u64::from(self.slot_count()) * SLOT_MEMORY_BYTES + rare_bytes
    }

    pub fn has_vacant_slot(&self) -> bool {
        self.vacant != NONE
    }

    /// A value keeps its slot for as long as it stays.
    pub fn slot_of(&self, key: &Key) -> Option<u32> {
        self.find(self.hasher.hash_one(key), key)
    }

    fn find(&self, hash: u64, key: &Key) -> Option<u32> {
        self.shards[shard_of(hash)].find(hash, |slot| self.slots[*slot as usize].key == *key).copied()
    }

    /// It hashes all keys first, so that the CPU can wait for several of their cache lines at a time.
    pub fn slots_of<'a>(&self, keys: impl Iterator<Item = &'a Key>) -> impl Iterator<Item = Option<u32>> {
        let hashed: Vec<_> = keys.map(|key| (self.hasher.hash_one(key), key)).collect();
        hashed.into_iter().map(|(hash, key)| self.find(hash, key))
    }

    /// Brings the parts of the table that inserting these keys would write into the CPU's cache. That is many times faster
    /// than one insertion's misses after another's.
    pub fn warm<'a>(&self, keys: impl Iterator<Item = &'a Key>) {
        let hashed: Vec<_> = keys.map(|key| (self.hasher.hash_one(key), key)).collect();
        black_box(hashed.iter().filter_map(|(hash, key)| self.find(*hash, key)).count());
        for (hash, _) in hashed {
            let table = &self.shards[shard_of(hash)];
            // A search starts at this bucket, but only one that is in use can be read.
            let first = hash as usize & (table.num_buckets() - 1);
            black_box((0..8).find_map(|step| table.get_bucket(first ^ step)).copied());
        }
    }

    pub fn slot_count(&self) -> u32 {
        self.slots.len() as u32
    }

    /// The slots that have a value.
    pub fn slots(&self) -> impl Iterator<Item = u32> {
        (0..self.slot_count()).filter(|slot| self.key_at(*slot).is_some())
    }

    pub fn key_at(&self, slot: u32) -> Option<(Key, Group)> {
        let slot = self.slots.get(slot as usize)?;
        (slot.condition != Condition::Vacant).then_some((slot.key, slot.group))
    }

    pub fn is_confirmed_at(&self, slot: u32) -> bool {
        self.slots[slot as usize].condition == Condition::Confirmed
    }

    pub fn confirm_at(&mut self, slot: u32) {
        self.slots[slot as usize].condition = Condition::Confirmed;
    }

    pub fn stat_at(&self, slot: u32) -> Stat {
        let Slot { size_bytes, version, .. } = self.slots[slot as usize];
        Stat { size_bytes, version }
    }

    pub fn stat(&self, key: &Key) -> Option<Stat> {
        self.slot_of(key).map(|slot| self.stat_at(slot))
    }

    pub fn at(&self, slot: u32) -> Value {
        let Slot { key, is_rare, version, size_bytes, start, used, group, .. } = self.slots[slot as usize];
        let (object, checksum) =
            if is_rare { self.rare[&slot].clone() } else { (Object::contiguous(start, size_bytes), None) };
        Value { key, object, version, used, group, checksum }
    }

    pub fn oldest(&self) -> Option<u32> {
        (self.oldest != NONE).then_some(self.oldest)
    }

    /// The `used` of a value that is new.
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn touch(&mut self, slot: u32) {
        self.slots[slot as usize].used = self.tick();
        self.unlink(slot);
        self.link_as_newest(slot);
    }

    /// Makes it the newest, and gives the object that its key had.
    pub fn insert(&mut self, value: Value, is_unconfirmed: bool) -> Option<Object> {
        let Value { key, object, version, used, group, checksum } = value;
        let hash = self.hasher.hash_one(key);
        let displaced = self.remove_hashed(hash, &key);
        let is_rare = object.extents.len() > 1 || checksum.is_some();
        let entry = Slot {
            key,
            condition: if is_unconfirmed { Condition::Unconfirmed } else { Condition::Confirmed },
            is_rare,
            version,
            size_bytes: object.size_bytes,
            start: object.extents.first().map_or(0, |extent| extent.start),
            used,
            group,
            older: NONE,
            newer: NONE,
        };
        let mut slot = self.vacant;
        if slot == NONE {
            slot = self.slot_count();
            self.slots.push(entry);
        } else {
            self.vacant = std::mem::replace(&mut self.slots[slot as usize], entry).newer;
        }
        self.link_as_newest(slot);
        let rehash = |slot: &u32| self.hasher.hash_one(self.slots[*slot as usize].key);
        self.shards[shard_of(hash)].insert_unique(hash, slot, rehash);
        self.len += 1;
        self.blocks += object.blocks();
        self.clock = self.clock.max(used);
        self.log_bytes += record_bytes(object.extents.len(), checksum.is_some());
        *self.group_sizes.entry(group).or_default() += 1;
        if is_rare {
            self.rare.insert(slot, (object, checksum));
        }
        displaced
    }

    pub fn remove(&mut self, key: &Key) -> Option<Object> {
        self.remove_hashed(self.hasher.hash_one(key), key)
    }

    fn remove_hashed(&mut self, hash: u64, key: &Key) -> Option<Object> {
        let found =
            self.shards[shard_of(hash)].find_entry(hash, |slot| self.slots[*slot as usize].key == *key);
        let (slot, _) = found.ok()?.remove();
        let Value { object, group, checksum, .. } = self.at(slot);
        self.unlink(slot);
        let entry = &mut self.slots[slot as usize];
        if entry.is_rare {
            self.rare.remove(&slot);
        }
        entry.condition = Condition::Vacant;
        entry.newer = std::mem::replace(&mut self.vacant, slot);
        self.len -= 1;
        self.blocks -= object.blocks();
        self.log_bytes -= record_bytes(object.extents.len(), checksum.is_some());
        match self.len_of(group) {
            1 => self.group_sizes.remove(&group),
            size => self.group_sizes.insert(group, size - 1),
        };
        if self.len == 0 && self.slot_count() > KEPT_SLOTS {
            *self = Self { clock: self.clock, hasher: self.hasher.clone(), ..Self::default() };
        }
        Some(object)
    }

    /// Restores the order of use after a replay.
    pub fn sort_by_use(&mut self) {
        let mut order: Vec<_> = self.slots().map(|slot| (self.slots[slot as usize].used, slot)).collect();
        order.sort_unstable();
        self.oldest = NONE;
        self.newest = NONE;
        order.into_iter().for_each(|(_, slot)| self.link_as_newest(slot));
    }

    fn link_as_newest(&mut self, slot: u32) {
        let older = std::mem::replace(&mut self.newest, slot);
        self.slots[slot as usize].older = older;
        self.slots[slot as usize].newer = NONE;
        match older {
            NONE => self.oldest = slot,
            _ => self.slots[older as usize].newer = slot,
        }
    }

    fn unlink(&mut self, slot: u32) {
        let Slot { older, newer, .. } = self.slots[slot as usize];
        match older {
            NONE => self.oldest = newer,
            _ => self.slots[older as usize].newer = newer,
        }
        match newer {
            NONE => self.newest = older,
            _ => self.slots[newer as usize].older = older,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::object::{Extent, MAX_OBJECT_BYTES};
    use crate::format::record::Record;

    #[test]
    fn no_record_is_longer_than_what_is_set_aside_for_it() {
        for (extents, checksum) in [(1, None), (1, Some(u64::MAX)), (2, None), (20_000, None)] {
            let extent = Extent { start: (1 << 48) - 1, total: 1 << 32 };
            let object = Object { size_bytes: MAX_OBJECT_BYTES, extents: vec![extent; extents].into() };
            let key = [0; 16].into();
            let value = Value { key, object, version: 1, used: 1 << 61, group: Group::NONE, checksum };
            assert!(Record::Value(value).len_bytes() <= record_bytes(extents, checksum.is_some()));
        }
    }
}
