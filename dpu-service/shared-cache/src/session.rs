//! The drafts and holds that this service has on the node, and which of its clients each is for. No I/O.
//!
//! The node knows them all under one session, and reclaims that when it falls silent. So once a call has failed, and
//! nobody knows what the node has, the service forgets everything and goes on under a new session.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forebay_calls::{Call, Error, Key, Limit};
use forebay_store::SessionId;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::draft::Draft;

// limit: shared-cache.holds
const MAX_HOLDS: usize = 1 << 18;
/// So many drafts are abandoned by one call.
const ABANDONED_PER_CALL: usize = 4096;

/// A client's session. A host has none, and its draft lasts for one command.
pub(crate) type Owner = Option<SessionId>;

pub(crate) struct Session {
    pub id: SessionId,
    /// By their hidden keys.
    drafts: HashMap<Key, (Owner, Arc<Mutex<Draft>>)>,
    /// Those that may hold anything.
    holds: HashSet<(SessionId, u64)>,
    /// What has ended here, and the node has yet to hear of.
    abandoned: Vec<Key>,
    released: Vec<u64>,
}

/// The number under which the node knows a client's hold.
pub(crate) fn hold_number(client: SessionId, hold: u64) -> u64 {
    hold ^ u128::from_le_bytes(client) as u64
}

impl Session {
    pub fn new() -> Self {
        let (drafts, holds, abandoned, released) = Default::default();
        Self { id: rand::random(), drafts, holds, abandoned, released }
    }

    /// Makes a draft, unless its owner has it already. Says whether there was the memory.
    pub fn add_draft(
        &mut self,
        owner: Owner,
        key: Key,
        size_bytes: u64,
        memory: &Arc<Semaphore>,
    ) -> Result<bool, Error> {
        match self.drafts.entry(key) {
            Entry::Occupied(known) => {
                let (its_owner, draft) = known.get();
                let is_same = *its_owner == owner && draft.lock().size_bytes() == size_bytes;
                if is_same { Ok(true) } else { Err(Error::KeyExists) }
            }
            Entry::Vacant(place) => {
                let draft = Draft::new(size_bytes, memory)?;
                Ok(draft.map(|draft| place.insert((owner, Arc::new(draft.into())))).is_some())
            }
        }
    }

    /// Whoever knows a draft's key may write it.
    pub fn draft(&self, key: &Key) -> Option<Arc<Mutex<Draft>>> {
        self.drafts.get(key).map(|(_, draft)| draft.clone())
    }

    pub fn own_draft(&self, owner: Owner, key: &Key) -> Option<Arc<Mutex<Draft>>> {
        self.drafts.get(key).filter(|(its_owner, _)| *its_owner == owner).map(|(_, draft)| draft.clone())
    }

    /// For a draft that the node does not have, or is being told of. Says whether the owner had it.
    pub fn forget_draft(&mut self, owner: Owner, key: &Key) -> bool {
        self.own_draft(owner, key).is_some() && self.drafts.remove(key).is_some()
    }

    pub fn abandon(&mut self, owner: Owner, key: Key) {
        if self.forget_draft(owner, &key) {
            self.abandoned.push(key);
        }
    }

    pub fn check_room_for_hold(&self) -> Result<(), Error> {
        if self.holds.len() < MAX_HOLDS { Ok(()) } else { Err(Error::Limit(Limit::Holds)) }
    }

    pub fn add_hold(&mut self, client: SessionId, hold: u64) {
        self.holds.insert((client, hold));
    }

    pub fn has_hold(&self, client: SessionId, hold: u64) -> bool {
        self.holds.contains(&(client, hold))
    }

    pub fn forget_hold(&mut self, client: SessionId, hold: u64) {
        self.holds.remove(&(client, hold));
    }

    pub fn clients(&self) -> HashSet<SessionId> {
        let of_drafts = self.drafts.values().filter_map(|(owner, _)| *owner);
        of_drafts.chain(self.holds.iter().map(|(client, _)| *client)).collect()
    }

    pub fn end_client(&mut self, client: SessionId) {
        let drafts = self.drafts.extract_if(|_, (owner, _)| *owner == Some(client));
        self.abandoned.extend(drafts.map(|(key, _)| key));
        let holds = self.holds.extract_if(|(owner, _)| *owner == client);
        self.released.extend(holds.map(|(_, hold)| hold_number(client, hold)));
    }

    /// The calls that tell the node what has ended.
    pub fn take_owed(&mut self) -> Vec<Call> {
        let abandoned = std::mem::take(&mut self.abandoned);
        let abandons =
            abandoned.chunks(ABANDONED_PER_CALL).map(|drafts| Call::Abandon { drafts: drafts.into() });
        abandons.chain(self.released.drain(..).map(|hold| Call::Release { hold, keys: None })).collect()
    }
}
