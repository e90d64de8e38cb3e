//! A volume's store or shared cache, as one tenant's front ends use it on one reactor.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_block::IoBuf;
use forebay_calls::{Call, Error, Key, Kind, Reply, Stat, Step};
use forebay_nvme::Status;
use forebay_nvme::key_value::entry_bytes;
use forebay_reactor::{Op, Reactor};
use forebay_shared_cache::SharedCache;
use forebay_store::{Caller, Condition, Destination, SessionId};

use super::admission::Grant;
use super::dispatch;
use super::metadata::MetadataGrant;
use super::namespace::Namespace;
use crate::store::disk::VolumeDisk;
use crate::store::recent::LocalStore;

/// A volume that has no store passes for an empty one if this much of its start is zeros. That only words an error.
const LIKELY_BLANK_BYTES: u64 = 1 << 20;

/// The store for one command. The front end admits that: as a transfer if it moves bytes, or else as metadata.
pub struct Objects<'a> {
    namespace: &'a Namespace,
    index: Index,
}

/// Who knows where the objects lie.
enum Index {
    Own(LocalStore),
    Shared(Arc<SharedCache>),
}

impl Namespace {
    fn disk(&self) -> VolumeDisk<'_> {
        VolumeDisk { volume: self.volume(), reactor: &self.tenant.reactor, local: &self.local }
    }

    /// Opens the store if need be, which can take long. With `to_store`, a blank volume gets one. `is_wanted` can
    /// end the reading of a volume that may be blank.
    pub async fn objects(&self, to_store: bool, is_wanted: &dyn Fn() -> bool) -> Result<Objects<'_>, Status> {
        if to_store {
            self.check_writable()?;
        }
        if let Some(cache) = self.shared_cache()? {
            return Ok(Objects { namespace: self, index: Index::Shared(cache) });
        }
        if let Some(store) = self.recent_store.get() {
            return Ok(Objects { namespace: self, index: Index::Own(store) });
        }
        let store = self.disk().store(to_store.then_some(Kind::Objects), is_wanted).await?;
        let store = LocalStore::new(store.ok_or(Error::NoSuchKey)?);
        self.recent_store.keep(&self.tenant.reactor, store.clone());
        Ok(Objects { namespace: self, index: Index::Own(store) })
    }

    /// Changes while the store does I/O of its own, for which commands may be waiting.
    pub fn store_activity(&self) -> u64 {
        self.volume().contents.activity.load(Ordering::Relaxed)
    }

    pub(super) async fn flush_store(&self) -> Result<(), Status> {
        let disk = self.disk();
        match disk.open_store()? {
            Some(store) if !self.geometry().read_only => Ok(store.flush(&disk).await?),
            _ => Ok(()),
        }
    }
}

impl MetadataGrant<'_> {
    /// Answers a client's call, in up to `reply_bytes`.
    pub async fn call(
        self,
        caller: &Caller,
        call: Call,
        reply_bytes: usize,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Reply, Error> {
        let namespace = self.namespace;
        let disk = namespace.disk();
        let is_writable = !namespace.geometry().read_only;
        if call.is_change() && !is_writable {
            return Err(Error::ReadOnly);
        }
        namespace.count(|shard| shard.metadata_ops.add(1));
        if let Some(cache) = namespace.shared_cache()? {
            return Op::new(cache.call(disk.reactor, caller.session, call, reply_bytes)).await;
        }
        let store = match &call {
            Call::Erase { for_blocks } => return disk.erase(*for_blocks).await.map(|()| Reply::Done),
            Call::Open { kind, erase: true } => Some(disk.store_over(*kind).await?),
            Call::Sync | Call::Release { .. } | Call::Abandon { .. } if !disk.volume.is_store() => {
                return Ok(Reply::Done);
            }
            Call::Open { kind, .. } => {
                disk.check_declared(*kind)?;
                disk.store(is_writable.then_some(*kind), is_wanted).await?
            }
            _ => disk.store(None, is_wanted).await?,
        };
        match (store, call) {
            (Some(store), call) => store.call(&disk, caller, call, reply_bytes).await,
            (None, _) if !disk.is_blank(LIKELY_BLANK_BYTES, is_wanted).await? => Err(Error::Foreign),
            (None, Call::Open { .. }) => Err(Error::ReadOnly),
            (None, Call::List { name, .. }) if !name.is_empty() => Err(Error::not_found(&name)),
            (None, Call::Change { steps, .. }) => Err(match steps.first() {
                Some(Step::Remove { name } | Step::Rename { from: name, .. }) => Error::not_found(name),
                _ => Error::NoSuchKey,
            }),
            (None, Call::List { .. }) => {
                Ok(Reply::Files { files: Vec::new(), has_more: false, generation: 0 })
            }
            (None, Call::Usage | Call::Sync | Call::Release { .. } | Call::Abandon { .. }) => Ok(Reply::Done),
            (None, _) => Err(Error::Blank),
        }
    }
}

impl Grant<'_> {
    /// Points the grant at some of an object's bytes in the volume.
    fn aim(&mut self, bytes: Range<u64>, destination: Option<Destination>) -> Result<(), Status> {
        let geometry = self.namespace.geometry();
        // The volume may have grown since the command began, and a follower's log may name any blocks.
        if bytes.end > geometry.size_bytes
            && self.namespace.volume().geometry().is_none_or(|now| bytes.end > now.size_bytes)
        {
            return Err(Status::LBA_OUT_OF_RANGE.do_not_retry());
        }
        let block_size = u64::from(geometry.block_size);
        let start = bytes.start / block_size * block_size;
        self.admission.blocks = start..bytes.end.next_multiple_of(block_size);
        self.admission.bytes = (bytes.start - start) as usize..(bytes.end - start) as usize;
        self.admission.destination = destination;
        Ok(())
    }
}

/// Cuts a buffer into the pieces of an object, and joins them again.
struct Pieces<'a> {
    done: &'a mut IoBuf,
    rest: IoBuf,
}

impl<'a> Pieces<'a> {
    fn of(buf: &'a mut IoBuf) -> Self {
        Self { rest: std::mem::take(buf), done: buf }
    }

    fn next(&mut self, bytes: &Range<u64>) -> IoBuf {
        match (bytes.end - bytes.start) as usize {
            len if len < self.rest.len() => self.rest.split_to(len),
            _ => std::mem::take(&mut self.rest),
        }
    }
}

impl Objects<'_> {
    fn reactor(&self) -> &Reactor {
        &self.namespace.tenant.reactor
    }

    /// Fills `buf` from `offset` of an object. With a `version` other than zero, the key must still have that value.
    /// `buf` is no longer than the admitted read, and after an error holds nothing of use.
    pub async fn read(
        &self,
        grant: &mut Grant<'_>,
        (key, version): (Key, u32),
        offset: u64,
        buf: &mut IoBuf,
    ) -> Result<(), Status> {
        let store = match &self.index {
            Index::Own(store) => store,
            Index::Shared(cache) => {
                let value = Op::new(cache.find(self.reactor(), key, version)).await?;
                return grant.forward(dispatch::Call::ReadValue(cache, &value), offset, buf).await;
            }
        };
        if store.is_follower() && buf.is_shared() {
            // Only afterwards is it known whose bytes they were.
            let mut private = IoBuf::new(buf.len());
            Box::pin(self.read(grant, (key, version), offset, &mut private)).await?;
            buf.copy_from_slice(&private);
            return Ok(());
        }
        let bytes = offset..offset + buf.len() as u64;
        let mut pieces = Pieces::of(buf);
        let read = async |bytes: Range<u64>| {
            let mut piece = pieces.next(&bytes);
            grant.aim(bytes, None)?;
            grant.read(&mut piece).await?;
            grant.admission.sample = None;
            pieces.done.unsplit(piece);
            Ok(())
        };
        Ok(store.read(&self.namespace.disk(), store.recent(), (key, version), bytes, read).await?)
    }

    /// Writes `buf` at `offset` of a draft or a file. It is as long as the admitted write.
    pub async fn write(
        &self,
        grant: &mut Grant<'_>,
        key: Key,
        offset: u64,
        mut buf: IoBuf,
        fua: bool,
    ) -> Result<Destination, Status> {
        let store = match &self.index {
            Index::Own(store) => store,
            Index::Shared(cache) => {
                grant.forward(dispatch::Call::WriteDraft(cache, &key), offset, &mut buf).await?;
                return Ok(Destination::Draft);
            }
        };
        let write = async |bytes: Range<u64>, mut piece: IoBuf, destination| {
            grant.aim(bytes, Some(destination))?;
            grant.write(&mut piece, fua).await?;
            grant.admission.sample = None;
            Ok(())
        };
        Ok(store.write(&self.namespace.disk(), (key, offset), buf, write).await?)
    }

    pub async fn stat(&self, key: Key) -> Result<Stat, Status> {
        Ok(match &self.index {
            Index::Own(store) => store.stat(&self.namespace.disk(), key).await?,
            Index::Shared(cache) => cache.find(self.reactor(), key, 0).await?.stat(),
        })
    }

    /// The same for a service that lists this cache, which so uses no value.
    pub async fn peek(&self, key: Key) -> Result<Stat, Status> {
        match &self.index {
            Index::Own(store) => Ok(store.peek(&self.namespace.disk(), key).await?),
            Index::Shared(_) => self.stat(key).await,
        }
    }

    /// See [`forebay_store::Store::keys`]. Unless they end, it gives at least those that a List has room for in `room_bytes`.
    pub async fn keys(&self, first: Option<Key>, room_bytes: usize) -> Result<Vec<Key>, Status> {
        Ok(match &self.index {
            Index::Own(store) => store.keys(&self.namespace.disk(), first, room_bytes / entry_bytes(1)).await,
            Index::Shared(cache) => cache.keys(self.reactor(), first, room_bytes).await,
        }?)
    }

    /// Whether a value could be stored now, which saves moving one that cannot. Its commit decides, and only that asks
    /// a shared cache's node.
    pub fn check_condition(&self, key: Key, condition: Condition) -> Result<(), Status> {
        match &self.index {
            Index::Own(store) => Ok(store.check_condition(key, condition)?),
            Index::Shared(_) => Ok(()),
        }
    }

    pub async fn create(
        &self,
        session: Option<SessionId>,
        draft: Key,
        size_bytes: u64,
    ) -> Result<(), Status> {
        self.namespace.check_writable()?;
        Ok(match &self.index {
            Index::Own(store) => store.create(&self.namespace.disk(), session, &[(draft, size_bytes)]).await,
            Index::Shared(cache) => cache.create(self.reactor(), session, draft, size_bytes).await,
        }?)
    }

    pub fn abandon(&self, session: Option<SessionId>, draft: Key) {
        match &self.index {
            Index::Own(store) => store.abandon(session, draft),
            Index::Shared(cache) => cache.abandon(session, draft),
        }
    }

    /// Stores a draft, the first of `keys`, as the value of the second.
    pub async fn commit(
        &self,
        caller: Option<&Caller>,
        keys: (Key, Key),
        condition: Condition,
    ) -> Result<(), Status> {
        self.namespace.check_writable()?;
        Ok(match &self.index {
            Index::Own(store) => store.commit(&self.namespace.disk(), caller, keys, condition).await,
            Index::Shared(cache) => {
                cache.commit(self.reactor(), caller.map(|caller| caller.session), keys, condition).await
            }
        }?)
    }

    pub async fn delete(&self, caller: Option<&Caller>, key: Key) -> Result<(), Status> {
        self.namespace.check_writable()?;
        Ok(match &self.index {
            Index::Own(store) => store.delete(&self.namespace.disk(), caller, key).await,
            Index::Shared(cache) => cache.delete(self.reactor(), key).await,
        }?)
    }
}
