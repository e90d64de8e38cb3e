//! Seals drafts as they are written, and makes them values. A draft that the node has lost stores nothing, with no error.

use forebay_block::IoBuf;
use forebay_calls::{Call, Error, Group, Key, Placement, Reply};
use forebay_cipher::values::{CHUNK_BYTES, Trailer};
use forebay_nvme::key_value::{Part, WRITE_PART};
use forebay_reactor::Reactor;
use forebay_store::{Condition, SessionId};
use futures_util::{StreamExt, stream};

use crate::cache::{SharedCache, TRAILERS_IN_FLIGHT, or_empty};
use crate::session::Owner;

impl SharedCache {
    /// For each key and draft in turn, holds the key's value or else makes the draft, as far as there is room.
    pub(crate) async fn reserve(
        &self,
        reactor: &Reactor,
        hold: (SessionId, u64),
        group: Group,
        size_bytes: u64,
        values: &[(Key, Key)],
    ) -> Result<Vec<Placement>, Error> {
        let (number, is_new) = self.session.lock().add_hold(hold)?;
        let hidden: Vec<_> = values.iter().map(|(key, draft)| (Some(self.hide(key)), *draft)).collect();
        let placements =
            self.place(reactor, (Some(hold.0), number), self.hide_group(group), size_bytes, &hidden).await;
        if is_new && !placements.as_ref().is_ok_and(|it| it.contains(&Placement::Stored)) {
            self.session.lock().forget_hold(hold);
        }
        placements
    }

    /// Makes a draft whose key is still to be chosen.
    pub async fn create(
        &self,
        reactor: &Reactor,
        owner: Owner,
        draft: Key,
        size_bytes: u64,
    ) -> Result<(), Error> {
        match self.place(reactor, (owner, 0), Group::NONE, size_bytes, &[(None, draft)]).await?[..] {
            [Placement::Drafted] => Ok(()),
            _ => Err(Error::Full { wanted_bytes: size_bytes, free_bytes: self.usage().free_bytes }),
        }
    }

    /// Makes drafts here and on the node, each unless its hidden key has a value.
    async fn place(
        &self,
        reactor: &Reactor,
        (owner, hold): (Owner, u64),
        group: Group,
        size_bytes: u64,
        drafts: &[(Option<Key>, Key)],
    ) -> Result<Vec<Placement>, Error> {
        let mut values = Vec::new();
        let id = {
            let mut session = self.session.lock();
            for (key, draft) in drafts {
                let Some(name) = session.add_draft(owner, *draft, size_bytes, &self.draft_memory)? else {
                    break;
                };
                values.push((key.unwrap_or(name), name));
            }
            session.id
        };
        let made = values.len();
        let call = Call::Reserve { hold, group, size_bytes: Trailer::stored_bytes(size_bytes), values };
        let outcome = self.forward(reactor, id, &call).await.map(|reply| match reply {
            Reply::Reserved(placements) => placements.into_iter().take(made).collect(),
            _ => Vec::new(),
        });
        let mut session = self.session.lock();
        for (position, (_, draft)) in drafts[..made].iter().enumerate() {
            match outcome.as_ref().map(|placements| placements.get(position)) {
                Ok(Some(Placement::Drafted)) => {}
                Ok(_) => _ = session.forget_draft(owner, draft),
                // The node may have made some of them.
                Err(_) => session.abandon(owner, *draft),
            }
        }
        outcome
    }

    pub fn abandon(&self, owner: Owner, draft: Key) {
        self.session.lock().abandon(owner, draft);
    }

    /// Says whether the node has taken the chunks.
    async fn write_chunks(&self, reactor: &Reactor, draft: Key, first_chunk: u64, mut sealed: IoBuf) -> bool {
        let len_bytes = sealed.len() as u32;
        let part = Part { key: draft.padded(), version: 0, first_block: first_chunk as u32, len_bytes };
        matches!(self.submit(reactor, part.command(WRITE_PART), &mut sealed).await, Ok(Some(_)))
    }

    /// Writes up to 1 MiB at `offset` of a draft.
    pub async fn write(&self, reactor: &Reactor, key: Key, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let draft = self.session.lock().draft(&key);
        let Some(draft) = draft else {
            let is_value = matches!(Box::pin(self.stored(reactor, self.hide(&key))).await, Ok(Some(_)));
            return if is_value { Err(Error::Immutable) } else { Ok(()) };
        };
        let Some(run) = draft.lock().begin_write(offset, bytes)? else { return Ok(()) };
        let cipher = self.keys.cipher(&run.salt);
        let mut sealed = IoBuf::new((run.chunks.end - run.chunks.start) as usize * CHUNK_BYTES);
        let places = run.chunks.clone().zip(sealed.chunks_mut(CHUNK_BYTES));
        let seal = |(chunk, place)| cipher.seal(run.write, chunk, run.plain(chunk, offset, bytes), place);
        let tags: Vec<_> = places.map(seal).collect();
        drop(cipher);
        let name = draft.lock().name();
        let is_written = self.write_chunks(reactor, name, run.chunks.start, sealed).await;
        draft.lock().end_write(run.chunks.start, is_written.then_some(&tags));
        Ok(())
    }

    /// Completes a draft on the node, for a key. Says whether that has worked. The node stores none without it.
    async fn write_trailer(
        &self,
        reactor: &Reactor,
        owner: Owner,
        (key, draft): (Key, Key),
    ) -> Result<bool, Error> {
        let Some(draft) = self.session.lock().own_draft(owner, &draft) else { return Ok(false) };
        let sign = |it: &Trailer| (it.tags.len() as u64, self.keys.sign(&self.hide(&key).padded(), it));
        let Some((chunks, signed)) = draft.lock().seal()?.map(sign) else { return Ok(false) };
        let name = draft.lock().name();
        Ok(self.write_chunks(reactor, name, chunks, IoBuf::copy_of(&signed)).await)
    }

    /// Stores each draft under its key, unless that has a value by now.
    pub(crate) async fn publish(
        &self,
        reactor: &Reactor,
        client: SessionId,
        values: &[(Key, Key)],
    ) -> Result<Reply, Error> {
        let complete = async |value| drop(self.write_trailer(reactor, Some(client), value).await);
        stream::iter(values.iter().copied()).for_each_concurrent(TRAILERS_IN_FLIGHT, &complete).await;
        let (id, values) = {
            let mut session = self.session.lock();
            // A key without a draft is still passed on, which counts as a use.
            let mut for_node =
                |key: Key, draft| (key, session.forget_draft(Some(client), draft).unwrap_or(key));
            let values = values.iter().map(|(key, draft)| for_node(self.hide(key), draft)).collect();
            (session.id, values)
        };
        or_empty(self.forward(reactor, id, &Call::Publish { values }).await, Reply::Found(0))
    }

    /// Stores a draft as the value of `key`. It fails unless the node says so, since an older value may then stay.
    pub async fn commit(
        &self,
        reactor: &Reactor,
        owner: Owner,
        (draft, key): (Key, Key),
        condition: Condition,
    ) -> Result<(), Error> {
        let is_complete = self.write_trailer(reactor, owner, (key, draft)).await?;
        let (id, name) = {
            let session = self.session.lock();
            (session.id, session.own_draft(owner, &draft).map(|draft| draft.lock().name()))
        };
        // As in any cache, a draft that is gone takes the old value with it, as if it had been stored and evicted.
        let name = name.filter(|_| is_complete).unwrap_or_else(|| rand::random::<[u8; 16]>().into());
        self.forward(
            reactor,
            id,
            &Call::Commit { draft: name, key: self.hide(&key), options: condition as u16 },
        )
        .await?;
        match is_complete {
            true => _ = self.session.lock().forget_draft(owner, &draft),
            false => self.abandon(owner, draft),
        }
        Ok(())
    }

    /// Whether a value could be stored now. Its commit decides.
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
