//! Answers a client's calls, by passing them on with hidden keys.

use forebay_calls::{Call, Error, Key, Kind, Reply};
use forebay_cipher::values::Trailer;
use forebay_reactor::Reactor;
use forebay_store::SessionId;

use crate::cache::{SharedCache, or_empty};
use crate::draft::MAX_VALUE_BYTES;
use crate::session::hold_number;

impl SharedCache {
    /// While the node is down, it answers as an empty cache with no room would. But a call that drops values fails.
    pub async fn call(
        &self,
        reactor: &Reactor,
        client: SessionId,
        call: Call,
        reply_bytes: usize,
    ) -> Result<Reply, Error> {
        let forward = async |call: Call| self.forward(reactor, self.session_id(), &call).await;
        let hide_pair = |(key, draft): &(Key, Key)| (self.hide(key), self.hide(draft));
        match call {
            Call::Open { kind: Kind::Objects, .. } | Call::Erase { for_blocks: true } => {
                Err(Error::Declared(Some(Kind::Cache)))
            }
            Call::List { .. } | Call::Create { .. } | Call::Grow { .. } | Call::Change { .. } => {
                Err(Error::OtherKind(Kind::Cache))
            }
            Call::Open { erase: true, .. } | Call::Erase { .. } => {
                forward(Call::Open { kind: Kind::Cache, erase: true }).await
            }
            Call::Clear { model } => forward(Call::Clear { model: self.hide_number(model) }).await,
            Call::Open { .. } | Call::Sync => or_empty(forward(call).await, Reply::Done),
            Call::Usage => {
                self.ask_for_usage(reactor).await;
                Ok(Reply::Usage(self.usage()))
            }
            Call::Lookup { keys } => {
                let lookup = forward(Call::Lookup { keys: self.hide_all(&keys) }).await;
                let found = match or_empty(lookup, Reply::Found(0))? {
                    Reply::Found(found) => keys.len().min(found as usize),
                    _ => 0,
                };
                self.count(found, keys.len() - found);
                Ok(Reply::Found(found as u64))
            }
            Call::Hold { hold, keys, .. } => self.hold(reactor, (client, hold), &keys).await.map(Reply::Held),
            Call::Release { hold, .. } if !self.session.lock().has_hold(client, hold) => Ok(Reply::Done),
            Call::Release { hold, keys } => {
                if keys.is_none() {
                    self.session.lock().forget_hold(client, hold);
                }
                let keys = keys.map(|keys| self.hide_all(&keys));
                or_empty(forward(Call::Release { hold: hold_number(client, hold), keys }).await, Reply::Done)
            }
            Call::Reserve { hold, group, size_bytes, values } => {
                let (group, values) = (self.hide_group(group), values.iter().map(hide_pair).collect());
                self.reserve(reactor, (Some(client), hold), group, size_bytes, values)
                    .await
                    .map(Reply::Reserved)
            }
            Call::Publish { values } => {
                self.publish(reactor, client, values.iter().map(hide_pair).collect()).await
            }
            Call::Abandon { drafts } => {
                drafts.into_iter().for_each(|draft| self.abandon(Some(client), draft));
                self.settle(reactor).await;
                Ok(Reply::Done)
            }
            Call::Count { size_bytes, .. } if size_bytes > MAX_VALUE_BYTES => {
                Ok(Reply::Count { values: 0, capacity: 0 })
            }
            Call::Count { group, rank, size_bytes } => {
                let (group, size_bytes) = (self.hide_group(group), Trailer::stored_bytes(size_bytes));
                or_empty(
                    forward(Call::Count { group, rank, size_bytes }).await,
                    Reply::Count { values: 0, capacity: 0 },
                )
            }
            Call::Evictions { next } => {
                let events = self.forward_listing(reactor, self.session_id(), &call, reply_bytes).await;
                let none = Reply::Evictions { keys: Vec::new(), next: next.unwrap_or(0), has_gap: false };
                let mut events = or_empty(events, none)?;
                if let Reply::Evictions { keys, .. } = &mut events {
                    keys.retain(|key| key.as_bytes().len() == Key::MAX_BYTES);
                    keys.iter_mut().for_each(|key| *key = self.keys.reveal(key.padded()).into());
                }
                Ok(events)
            }
        }
    }

    /// Tells the node of the drafts and holds that have ended here.
    pub(crate) async fn settle(&self, reactor: &Reactor) {
        let (id, owed) = {
            let mut session = self.session.lock();
            (session.id, session.take_owed())
        };
        for call in owed {
            if self.forward(reactor, id, &call).await.is_err() {
                break;
            }
        }
    }

    pub(crate) async fn ask_for_usage(&self, reactor: &Reactor) {
        let outcome = self.forward(reactor, self.session_id(), &Call::Usage).await;
        if let Ok(Reply::Usage(usage)) = outcome {
            *self.node_usage.lock() = Some(usage);
        }
        *self.fault.lock() = outcome.err();
    }
}
