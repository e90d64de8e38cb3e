//! Keeps objects from removal and from eviction.

use std::sync::Arc;

use forebay_calls::{Call, Key, Reply};

use crate::calls::{KEY_BYTES, NUMBER_BYTES, batches, call, unexpected};
use crate::{Disk, Error, Object};

const STAT_BYTES: usize = NUMBER_BYTES + 5;

/// It ends when it is dropped, and at the latest with the attachment.
pub(crate) struct Hold {
    pub disk: Arc<dyn Disk>,
    pub number: u64,
    /// Whether the service may have anything under it.
    pub is_in_use: bool,
}

impl Hold {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, number: rand::random(), is_in_use: false }
    }

    /// Holds the objects before the first key that is missing. A `lasting` hold outlasts a restart of the service.
    pub fn add(&mut self, keys: &[Key], lasting: bool) -> Result<Vec<Object>, Error> {
        let mut objects = Vec::new();
        for keys in batches(&*self.disk, keys, |_| KEY_BYTES + STAT_BYTES) {
            self.is_in_use = true;
            let request = Call::Hold { hold: self.number, keys: keys.into(), lasting };
            let Reply::Held(found) = call(&*self.disk, &request, keys.len() * STAT_BYTES)? else {
                return Err(unexpected());
            };
            let held = keys.iter().zip(&found);
            objects.extend(held.map(|(&key, stat)| Object {
                key,
                version: stat.version,
                size_bytes: stat.size_bytes,
            }));
            if found.len() < keys.len() {
                break;
            }
        }
        Ok(objects)
    }

    pub fn remove(&self, keys: &[Key]) -> Result<(), Error> {
        let release = |keys: &[Key]| {
            call(&*self.disk, &Call::Release { hold: self.number, keys: Some(keys.into()) }, 0)
        };
        batches(&*self.disk, keys, |_| KEY_BYTES).into_iter().try_for_each(|keys| release(keys).map(drop))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_in_use {
            // If that fails, the attachment or the store is ending.
            let _ = call(&*self.disk, &Call::Release { hold: self.number, keys: None }, 0);
        }
    }
}

/// Drafts that end when this is dropped, unless they have been taken out.
pub(crate) struct Drafts {
    pub disk: Arc<dyn Disk>,
    pub keys: Vec<Key>,
}

impl Drafts {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, keys: Vec::new() }
    }

    /// The key of one more. Nobody can guess it, and no other object has ever had it.
    pub fn add(&mut self) -> Key {
        let key = Key::from(rand::random::<[u8; Key::MAX_BYTES]>());
        self.keys.push(key);
        key
    }
}

impl Drop for Drafts {
    fn drop(&mut self) {
        let abandon =
            |drafts: &[Key]| call(&*self.disk, &Call::Abandon { drafts: drafts.into() }, 0).map(drop);
        // If that fails, the attachment or the store is ending.
        let _ = batches(&*self.disk, &self.keys, |_| KEY_BYTES).into_iter().try_for_each(abandon);
    }
}
