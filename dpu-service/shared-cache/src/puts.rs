//! Seals drafts as they are written, and makes them values. A draft that the node has lost stores nothing, with no error.

use forebay_block::IoBuf;
use forebay_calls::{Call, Error, Group, Key, Placement, Reply};
use forebay_cipher::values::{CHUNK_BYTES, Trailer};
use forebay_nvme::key_value::{Part, WRITE_PART};
use forebay_reactor::Reactor;
use forebay_store::{Condition, SessionId};
use futures_util::{StreamExt, stream};

use crate::cache::{SharedCache, TRAILERS_IN_FLIGHT, or_empty};
use crate::session::{Owner, hold_number};

impl SharedCache {
    /// For each hidden key and draft in turn, holds the key's value or else makes the draft, as far as there is room.
    pub(crate) async fn reserve(
        &self,
        reactor: &Reactor,
        (owner, hold): (Owner, u64),
        group: Group,
        size_bytes: u64,
        mut values: Vec<(Key, Key)>,
    ) -> Result<Vec<Placement>, Error> {
        let id = {
            let mut session = self.session.lock();
            session.check_room_for_hold()?;
            let mut made = 0;
            while let Some((_, draft)) = values.get(made)
                && session.add_draft(owner, *draft, size_bytes, &self.draft_memory)?
            {
                made += 1;
            }
            values.truncate(made);
            session.id
        };
        let client = owner.unwrap_or_default();
        let size_bytes = Trailer::stored_bytes(size_bytes);
        let call =
            Call::Reserve { hold: hold_number(client, hold), group, size_bytes, values: values.clone() };
        let outcome = or_empty(self.forward(reactor, id, &call).await, Reply::Reserved(Vec::new()));
        let placements = match &outcome {
            Ok(Reply::Reserved(placements)) => &placements[..placements.len().min(values.len())],
            _ => &[],
        };
        let mut session = self.session.lock();
        for (position, (_, draft)) in values.iter().enumerate() {
            match placements.get(position) {
                Some(Placement::Drafted) => {}
                // The node may have made some of the drafts before it refused.
                _ if outcome.is_err() => session.abandon(owner, *draft),
                _ => _ = session.forget_draft(owner, draft),
            }
        }
        if placements.contains(&Placement::Stored) {
            session.add_hold(client, hold);
        }
        outcome.as_ref().map(|_| placements.into()).map_err(Error::clone)
    }

    /// Makes a draft whose key is still to be chosen.
    pub async fn create(
        &self,
        reactor: &Reactor,
        owner: Owner,
        draft: Key,
        size_bytes: u64,
    ) -> Result<(), Error> {
        let draft = self.hide(&draft);
        match self.reserve(reactor, (owner, 0), Group::NONE, size_bytes, vec![(draft, draft)]).await?[..] {
            [Placement::Stored] => Err(Error::KeyExists),
            _ => Ok(()),
        }
    }

    pub fn abandon(&self, owner: Owner, draft: Key) {
        self.session.lock().abandon(owner, self.hide(&draft));
    }

    /// Says whether the node has taken the chunks.
    async fn write_chunks(&self, reactor: &Reactor, draft: Key, first_chunk: u64, mut sealed: IoBuf) -> bool {
        let len_bytes = sealed.len() as u32;
        let part = Part { key: draft.padded(), version: 0, first_block: first_chunk as u32, len_bytes };
        self.node.submit(reactor, part.command(WRITE_PART), &mut sealed).await.is_ok()
    }

    /// Writes up to 1 MiB at `offset` of a draft.
    pub async fn write(&self, reactor: &Reactor, key: Key, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let key = self.hide(&key);
        let draft = self.session.lock().draft(&key);
        let Some(draft) = draft else {
            let is_value = matches!(Box::pin(self.stored(reactor, key)).await, Ok(Some(_)));
            return if is_value { Err(Error::Immutable) } else { Ok(()) };
        };
        let Some(run) = draft.lock().begin_write(offset, bytes)? else { return Ok(()) };
        let cipher = self.keys.cipher(&run.salt);
        let mut sealed = IoBuf::new((run.chunks.end - run.chunks.start) as usize * CHUNK_BYTES);
        let places = run.chunks.clone().zip(sealed.chunks_mut(CHUNK_BYTES));
        let seal = |(chunk, place)| cipher.seal(run.write, chunk, run.plain(chunk, offset, bytes), place);
        let tags: Vec<_> = places.map(seal).collect();
        drop(cipher);
        let is_written = self.write_chunks(reactor, key, run.chunks.start, sealed).await;
        draft.lock().end_write(run.chunks.start, is_written.then_some(&tags));
        Ok(())
    }

    /// Completes a draft on the node for a hidden key. The node publishes none that lacks its trailer.
    async fn write_trailer(
        &self,
        reactor: &Reactor,
        owner: Owner,
        (key, draft): (Key, Key),
    ) -> Result<(), Error> {
        let Some(found) = self.session.lock().own_draft(owner, &draft) else { return Ok(()) };
        let sign = |trailer: &Trailer| (trailer.tags.len() as u64, self.keys.sign(&key.padded(), trailer));
        let Some((chunks, signed)) = found.lock().seal()?.map(sign) else { return Ok(()) };
        self.write_chunks(reactor, draft, chunks, IoBuf::copy_of(&signed)).await;
        Ok(())
    }

    /// Has the node store each draft under its hidden key, unless that has a value by now.
    async fn hand_over(
        &self,
        reactor: &Reactor,
        owner: Owner,
        values: Vec<(Key, Key)>,
    ) -> Result<Reply, Error> {
        let id = {
            let mut session = self.session.lock();
            values.iter().for_each(|(_, draft)| _ = session.forget_draft(owner, draft));
            session.id
        };
        or_empty(self.forward(reactor, id, &Call::Publish { values }).await, Reply::Found(0))
    }

    pub(crate) async fn publish(
        &self,
        reactor: &Reactor,
        client: SessionId,
        values: Vec<(Key, Key)>,
    ) -> Result<Reply, Error> {
        let complete = async |value| drop(self.write_trailer(reactor, Some(client), value).await);
        stream::iter(values.iter().copied()).for_each_concurrent(TRAILERS_IN_FLIGHT, &complete).await;
        self.hand_over(reactor, Some(client), values).await
    }

    /// Stores a draft as the value of `key`. It fails while the node is down, since an older value may then stay.
    ///
    /// It takes several steps. What another writer does between them looks like an eviction, which may come at any time.
    pub async fn commit(
        &self,
        reactor: &Reactor,
        owner: Owner,
        (draft, key): (Key, Key),
        condition: Condition,
    ) -> Result<(), Error> {
        let value = (self.hide(&key), self.hide(&draft));
        self.check_condition(reactor, key, condition).await?;
        self.write_trailer(reactor, owner, value).await?;
        if condition != Condition::IfAbsent {
            self.remove(reactor, value.0).await?;
        }
        self.hand_over(reactor, owner, vec![value]).await.map(drop)
    }

    pub async fn check_condition(
        &self,
        reactor: &Reactor,
        key: Key,
        condition: Condition,
    ) -> Result<(), Error> {
        if condition == Condition::Always {
            return Ok(());
        }
        match (self.stored(reactor, self.hide(&key)).await?, condition) {
            (Some(_), Condition::IfAbsent) => Err(Error::KeyExists),
            (None, Condition::IfPresent) => Err(Error::NoSuchKey),
            _ => Ok(()),
        }
    }

    pub async fn delete(&self, reactor: &Reactor, key: Key) -> Result<(), Error> {
        self.remove(reactor, self.hide(&key)).await?.then_some(()).ok_or(Error::NoSuchKey)
    }
}
