//! Finds values on the node, and opens their chunks. Whatever goes wrong on the way is a miss.

use std::ops::Range;
use std::sync::Arc;

use forebay_block::IoBuf;
use forebay_calls::{Call, Error, Key, Reply, Stat};
use forebay_cipher::values::{CHUNK_BYTES, Trailer};
use forebay_nvme::Opcode;
use forebay_nvme::key_value::{DELETE, Part, READ_PART, STAT};
use forebay_reactor::Reactor;
use forebay_store::SessionId;
use futures_util::{StreamExt, future, stream};

use crate::cache::{SharedCache, TRAILERS_IN_FLIGHT, Verified, or_empty};
use crate::draft::MAX_VALUE_BYTES;

/// One value of a key. All that is read through it was stored together.
pub struct Value(Arc<Verified>);

impl Value {
    pub fn stat(&self) -> Stat {
        Stat { size_bytes: self.0.trailer.size_bytes, version: self.0.trailer.version() }
    }
}

impl SharedCache {
    /// With a `version` other than zero, the key must still have that value. Without one, it counts a hit or a miss.
    pub async fn find(&self, reactor: &Reactor, key: Key, version: u32) -> Result<Value, Error> {
        let key = self.hide(&key);
        let is_wanted = |value: &Arc<Verified>| value.trailer.version() == version;
        if let Some(known) = self.recent.lock().get(&key).filter(is_wanted) {
            return Ok(Value(known));
        }
        let found = match self.stored(reactor, key).await {
            Ok(Some(stored)) => self.verify(reactor, key, stored).await,
            _ => None,
        };
        if version == 0 {
            self.count(found.is_some().into(), found.is_none().into());
        }
        found.filter(|value| version == 0 || is_wanted(value)).map(Value).ok_or(Error::NoSuchKey)
    }

    /// Runs a command without data on a hidden key.
    async fn on_key(&self, reactor: &Reactor, opcode: Opcode, key: Key) -> Result<Option<u64>, Error> {
        let command = Part { key: key.padded(), ..Part::default() }.command(opcode);
        self.submit(reactor, command, &mut IoBuf::default()).await
    }

    /// What the node says that it has under a hidden key.
    pub(crate) async fn stored(&self, reactor: &Reactor, key: Key) -> Result<Option<Stat>, Error> {
        let stat = |result| Stat { size_bytes: u64::from(result as u32), version: (result >> 32) as u32 };
        Ok(self.on_key(reactor, STAT, key).await?.map(stat))
    }

    /// Says whether the hidden key had a value.
    pub(crate) async fn remove(&self, reactor: &Reactor, key: Key) -> Result<bool, Error> {
        Ok(self.on_key(reactor, DELETE, key).await?.is_some())
    }

    /// Otherwise lookups would go on finding it, and no put would replace it.
    async fn drop_damaged(&self, reactor: &Reactor, key: Key) {
        self.faults.note_damage(reactor);
        if !self.is_read_only {
            // If the node is down, the next reader tries again.
            let _ = self.remove(reactor, key).await;
        }
    }

    async fn read_chunks(
        &self,
        reactor: &Reactor,
        key: Key,
        version: u32,
        chunks: Range<u64>,
    ) -> Option<IoBuf> {
        let mut sealed = IoBuf::new((chunks.end - chunks.start) as usize * CHUNK_BYTES);
        let first_block = chunks.start as u32;
        let part = Part { key: key.padded(), version, first_block, len_bytes: sealed.len() as u32 };
        self.submit(reactor, part.command(READ_PART), &mut sealed).await.ok()??;
        Some(sealed)
    }

    async fn verify(&self, reactor: &Reactor, key: Key, stored: Stat) -> Option<Arc<Verified>> {
        if let Some(known) = self.recent.lock().get(&key).filter(|it| it.stored_version == stored.version) {
            return Some(known);
        }
        let is_possible = stored.size_bytes <= Trailer::stored_bytes(MAX_VALUE_BYTES);
        let trailer = match is_possible.then(|| Trailer::chunks_in(stored.size_bytes)).flatten() {
            Some(chunks) => {
                let end = stored.size_bytes / CHUNK_BYTES as u64;
                let bytes = self.read_chunks(reactor, key, stored.version, chunks..end).await?;
                self.keys.verify(&key.padded(), chunks as usize, &bytes)
            }
            None => None,
        };
        let Some(trailer) = trailer else {
            self.drop_damaged(reactor, key).await;
            return None;
        };
        let value = Arc::new(Verified { key, stored_version: stored.version, trailer });
        self.recent.lock().insert(value.clone());
        Some(value)
    }

    /// Fills `buf`, of at most 1 MiB, from `offset` of the value. It gets no byte that has not been verified.
    pub async fn read(
        &self,
        reactor: &Reactor,
        value: &Value,
        offset: u64,
        buf: &mut [u8],
    ) -> Result<(), Error> {
        let Verified { key, stored_version, trailer } = &*value.0;
        let end = offset + buf.len() as u64;
        if end > trailer.size_bytes {
            return Err(Error::OutOfRange);
        }
        let chunks = offset / CHUNK_BYTES as u64..end.div_ceil(CHUNK_BYTES as u64);
        let sealed = self.read_chunks(reactor, *key, *stored_version, chunks.clone()).await;
        let sealed = sealed.ok_or(Error::NoSuchKey)?;
        let cipher = self.keys.cipher(&trailer.salt);
        // `buf` may be a client's, and a chunk is decrypted before its tag is known to hold.
        let mut plain = IoBuf::new(CHUNK_BYTES);
        let mut skip = offset as usize % CHUNK_BYTES;
        let mut rest = buf;
        for (chunk, sealed) in chunks.zip(sealed.chunks(CHUNK_BYTES)) {
            if !cipher.open(&trailer.tags[chunk as usize], chunk, sealed, &mut plain) {
                Box::pin(self.drop_damaged(reactor, *key)).await;
                return Err(Error::NoSuchKey);
            }
            let wanted = &plain[std::mem::take(&mut skip)..];
            let place = rest.split_off_mut(..wanted.len().min(rest.len())).expect("no more than is left");
            place.copy_from_slice(&wanted[..place.len()]);
        }
        Ok(())
    }

    /// Holds the values before the first key that is missing or damaged. No hold outlasts the session.
    pub(crate) async fn hold(
        &self,
        reactor: &Reactor,
        hold: (SessionId, u64),
        keys: &[Key],
    ) -> Result<Vec<Stat>, Error> {
        let (id, (number, is_new)) = {
            let mut session = self.session.lock();
            (session.id, session.add_hold(hold)?)
        };
        let keys = self.hide_all(keys);
        let call = Call::Hold { hold: number, keys: keys.clone(), lasting: false };
        let outcome = or_empty(self.forward(reactor, id, &call).await, Reply::Held(Vec::new()));
        if is_new && !matches!(&outcome, Ok(Reply::Held(held)) if !held.is_empty()) {
            self.session.lock().forget_hold(hold);
        }
        let Reply::Held(held) = outcome? else { return Ok(Vec::new()) };
        let values =
            stream::iter(keys.into_iter().zip(held)).map(|(key, stored)| self.verify(reactor, key, stored));
        let whole = values.buffered(TRAILERS_IN_FLIGHT).scan((), |(), value| future::ready(value));
        Ok(whole.map(|value| Value(value).stat()).collect().await)
    }
}
