//! What a kernel does with values, and what it must then find.

use std::collections::BTreeSet;

use forebay_calls::{Error, Key, Kind, Stat};

use super::client::Client;
use super::contents::bytes_of;
use super::world::Offer;

const DELETE: u8 = 0x10;
const CREATE: u8 = 0x80;
const COMMIT: u8 = 0x84;
const ABANDON: u8 = 0x88;
const IF_ABSENT: u16 = 2;

/// Reads a value, which must be one that was offered for its key and not cleared. Gives those that it can be.
pub async fn read(client: &Client, key: Key, stat: Stat, cleared: u64) -> Result<BTreeSet<Key>, Error> {
    let bytes = client.read(key, stat).await?;
    let offers = client.world.offers.borrow();
    let fitting = offers.iter().filter(|(_, offer)| offer.key == key && offer.size_bytes == stat.size_bytes);
    let live = fitting.filter(|(_, offer)| offer.clearings_before.is_none_or(|count| count >= cleared));
    let stamps: BTreeSet<_> =
        live.map(|(stamp, _)| *stamp).filter(|stamp| bytes == bytes_of(*stamp, 0..stat.size_bytes)).collect();
    assert!(!stamps.is_empty(), "the value of {key} has wrong bytes, or was cleared");
    Ok(stamps)
}

/// There is none on a miss.
pub async fn retrieve(client: &Client, key: Key) -> Result<Option<BTreeSet<Key>>, Error> {
    let cleared = client.world.cleared.get();
    match async { read(client, key, client.stat(key).await?, cleared).await }.await {
        Err(Error::NoSuchKey) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A key that only one client changes.
pub struct OwnValue {
    pub key: Key,
    /// The stamps that it may have. There are several after a command whose outcome is unknown, and in a cache.
    candidates: BTreeSet<Option<Key>>,
}

impl OwnValue {
    pub fn new(key: Key) -> Self {
        Self { key, candidates: [None].into() }
    }

    fn conclude(
        &mut self,
        client: &Client,
        outcome: Result<(), Error>,
        next: Option<Key>,
    ) -> Result<(), Error> {
        match outcome {
            Ok(()) if client.world.kind == Kind::Objects || next.is_none() => self.candidates = [next].into(),
            Ok(()) | Err(Error::Io(_) | Error::Lapsed) => _ = self.candidates.insert(next),
            Err(Error::KeyExists) => {
                assert!(self.candidates.iter().any(Option::is_some), "a store has run twice");
                return Ok(());
            }
            Err(Error::NoSuchKey) if next.is_none() => {
                assert!(
                    self.candidates.contains(&None) || client.world.kind == Kind::Cache,
                    "a delete has run twice"
                );
                return Ok(());
            }
            Err(_) => {}
        }
        outcome
    }

    pub async fn store(&mut self, client: &Client) -> Result<(), Error> {
        let world = &client.world;
        let (draft, size_bytes) = (world.new_stamp(), world.pick_size());
        world.offers.borrow_mut().insert(draft, Offer { key: self.key, size_bytes, clearings_before: None });
        let storing = async {
            client.on_key(CREATE, draft, (0, size_bytes, 0)).await?;
            client.write(draft, 0..size_bytes).await?;
            let [low, high] = [0, 1].map(|half| u64::from_le_bytes(draft.padded().as_chunks().0[half]));
            let options = world.random.pick(&[0, 0, IF_ABSENT]);
            let outcome = client.on_key(COMMIT, self.key, (low, high, options)).await;
            self.conclude(client, outcome, Some(draft))
        };
        let stored = storing.await;
        client.on_key(ABANDON, draft, (0, 0, 0)).await.and(stored)
    }

    pub async fn delete(&mut self, client: &Client) -> Result<(), Error> {
        let outcome = client.on_key(DELETE, self.key, (0, 0, 0)).await;
        self.conclude(client, outcome, None)
    }

    pub async fn check(&self, client: &Client) -> Result<(), Error> {
        let is_permitted = match retrieve(client, self.key).await? {
            Some(stamps) => stamps.into_iter().any(|stamp| self.candidates.contains(&Some(stamp))),
            None => {
                self.candidates.contains(&None)
                    || self.candidates.len() > 1
                    || client.world.kind == Kind::Cache
            }
        };
        assert!(is_permitted, "{} has none of {:?}", self.key, self.candidates);
        Ok(())
    }
}
