//! Reads and writes of an object's bytes. The store finds their places, and its caller moves them.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use forebay_block::IoBuf;
use forebay_calls::{Error, Key, Kind};
use forebay_nvme::Status;
use smallvec::SmallVec;

use super::Store;
use super::recent::{Found, Recent};
use crate::disk::{BLOCK, Disk};
use crate::format::object::Object;
use crate::index::written::is_zeros;
use crate::released::has_checksum;
use crate::state::Mode;
use crate::state::space::Epoch;

/// What a write changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Its bytes count only after a commit, which fails if any may have been lost or torn.
    Draft,
    /// A published file, in place. That is like a write to raw blocks.
    File,
}

type Pieces = SmallVec<[Range<u64>; 2]>;

/// Where some bytes of an object lie, for as long as this lives.
struct Located {
    pieces: Pieces,
    version: u32,
    is_confirmed: bool,
    /// The whole value and its checksum, if it has yet to be checked.
    unchecked: Option<(Object, u64)>,
    #[allow(clippy::redundant_allocation)]
    _epoch: Rc<Epoch>,
}

fn locate(object: &Object, bytes: Range<u64>) -> Result<Pieces, Error> {
    if bytes.end <= object.size_bytes { Ok(object.locate(bytes)) } else { Err(Error::OutOfRange) }
}

impl Store {
    fn locate_for_read(
        &self,
        recent: &Recent,
        asked: (Key, u32),
        bytes: Range<u64>,
    ) -> Result<Located, Error> {
        let last = recent.found.borrow();
        if let Some(found) =
            last.as_ref().filter(|it| it.asked == asked && it.changes == self.state.changes())
            && found.bytes.start <= bytes.start
            && bytes.end <= found.bytes.end
            && !bytes.is_empty()
        {
            let start = found.start + (bytes.start - found.bytes.start);
            let pieces = Pieces::from_iter(std::iter::once(start..start + (bytes.end - bytes.start)));
            let Found { version, ref epoch, .. } = *found;
            return Ok(Located {
                pieces,
                version,
                is_confirmed: true,
                unchecked: None,
                _epoch: epoch.clone(),
            });
        }
        let state = self.view()?;
        let kept = last.as_ref().map(|it| &it.epoch).filter(|epoch| Arc::ptr_eq(epoch, &state.space.epoch));
        let epoch = kept.cloned().unwrap_or_else(|| Rc::new(state.space.epoch.clone()));
        drop(last);
        let located = |object: &Object, version, is_confirmed, checksum: Option<u64>| {
            let pieces = locate(object, bytes.clone())?;
            if is_confirmed && checksum.is_none() && !bytes.is_empty() {
                let (bytes, start) = object.extent_at(bytes.start);
                let (changes, epoch) = (self.state.changes(), epoch.clone());
                recent.keep(Found { changes, asked, version, bytes, start, epoch });
            }
            let unchecked = checksum.map(|checksum| (object.clone(), checksum));
            Ok(Located { pieces, version, is_confirmed, unchecked, _epoch: epoch })
        };
        let (key, version) = &asked;
        if let Some(file) = state.index.files.get(key).filter(|_| *version == 0) {
            return located(&file.object, 0, true, None);
        }
        let values = &state.index.values;
        let slot = values.slot_of(key).filter(|slot| [0, values.stat_at(*slot).version].contains(version));
        let slot = slot.ok_or(Error::NoSuchKey)?;
        let value = values.at(slot);
        located(&value.object, value.version, values.is_confirmed_at(slot), value.checksum)
    }

    /// Has `read` fetch each of the volume's ranges that hold `bytes` of an object, in order. With a `version`, the key
    /// must still have that value. After an error, what `read` got is of no use, and on a follower may be another's.
    pub async fn read(
        &self,
        disk: &dyn Disk,
        recent: &Recent,
        (key, version): (Key, u32),
        bytes: Range<u64>,
        mut read: impl AsyncFnMut(Range<u64>) -> Result<(), Status>,
    ) -> Result<(), Error> {
        // One that has a version has been counted by whoever found that.
        if version == 0 && self.kind == Kind::Cache {
            self.live()?.find(&key);
        }
        let mut located = self.locate_for_read(recent, (key, version), bytes.clone());
        if self.is_follower() && located.is_err() {
            Box::pin(self.refresh(disk)).await?;
            located = self.locate_for_read(recent, (key, version), bytes.clone());
        }
        let mut located = located?;
        if !located.is_confirmed {
            Box::pin(self.confirm(disk)).await?;
            located = self.locate_for_read(recent, (key, located.version), bytes)?;
        }
        let mut result = Ok(());
        for piece in std::mem::take(&mut located.pieces) {
            if result.is_ok() {
                result = read(piece).await;
            }
        }
        if result.is_ok() && located.unchecked.is_none() && !self.is_follower() {
            return Ok(());
        }
        Box::pin(self.check_read(disk, key, located, result)).await
    }

    async fn check_read(
        &self,
        disk: &dyn Disk,
        key: Key,
        located: Located,
        result: Result<(), Status>,
    ) -> Result<(), Error> {
        let is_damaged = match (result, &located.unchecked) {
            (Ok(()), Some((object, checksum))) => !has_checksum(disk, object, *checksum).await?,
            (Ok(()), None) => false,
            (Err(status), _) => self.kind == Kind::Cache && status.kind() == Status::UNRECOVERED_READ_ERROR,
        };
        self.refresh(disk).await?;
        let mut state = self.live()?;
        let is_there = state.index.stat(&key).is_some_and(|stat| stat.version == located.version);
        if self.is_follower() {
            return if is_there && !is_damaged { Ok(result?) } else { Err(Error::NoSuchKey) };
        }
        if is_there && is_damaged {
            state.drop_value(key, true);
        } else if is_there && result.is_ok() {
            state.forget_checksum(&key);
        }
        if is_damaged { Err(Error::NoSuchKey) } else { Ok(result?) }
    }

    /// Has `write` put each piece of `buf` into the volume's range for it, in order. They go to `offset` of a draft or
    /// a file.
    pub async fn write(
        &self,
        disk: &dyn Disk,
        (key, offset): (Key, u64),
        buf: IoBuf,
        write: impl AsyncFnMut(Range<u64>, IoBuf, Destination) -> Result<(), Status>,
    ) -> Result<Destination, Error> {
        let bytes = offset..offset + buf.len() as u64;
        let needs_note = self.kind == Kind::Objects && {
            // Before the lock is taken, since each block is a miss in the CPU's cache.
            let has_zeros = buf.chunks(BLOCK as usize).any(is_zeros);
            self.view()?.needs_note(&key, &bytes, has_zeros)
        };
        let writing = async {
            if needs_note {
                Box::pin(self.note_write(disk, key, bytes.clone())).await?;
            }
            self.write_pieces(disk, key, bytes, buf, write).await
        };
        let result = writing.await;
        // Its note, or what it has left in its blocks, would pass for a write.
        let has_left_traces = result.as_ref().is_err_and(|error| needs_note || matches!(error, Error::Io(_)));
        if has_left_traces && self.live()?.untrack(key) {
            // The upkeep tries again.
            let _ = Box::pin(self.sync(disk)).await;
        }
        result
    }

    async fn write_pieces(
        &self,
        disk: &dyn Disk,
        key: Key,
        bytes: Range<u64>,
        mut buf: IoBuf,
        mut write: impl AsyncFnMut(Range<u64>, IoBuf, Destination) -> Result<(), Status>,
    ) -> Result<Destination, Error> {
        let (pieces, serial, _epoch) = loop {
            if let Some(located) = self.locate_for_write(&key, bytes.clone())? {
                break located;
            }
            Box::pin(self.begin_writing(disk)).await?;
        };
        let destination =
            if serial.is_some() || self.kind == Kind::Cache { Destination::Draft } else { Destination::File };
        let mut result = Ok(());
        for piece in pieces {
            if result.is_ok() {
                let payload = match (piece.end - piece.start) as usize {
                    len if len < buf.len() => buf.split_to(len),
                    _ => std::mem::take(&mut buf),
                };
                result = write(piece, payload, destination).await;
            }
        }
        if let Some(serial) = serial {
            self.state.write().end_write(key, serial, bytes, result.is_ok());
        }
        Ok(result.map(|()| destination)?)
    }

    /// Also gives a draft's serial number. There is no place before the store is being written.
    fn locate_for_write(
        &self,
        key: &Key,
        bytes: Range<u64>,
    ) -> Result<Option<(Pieces, Option<u64>, Epoch)>, Error> {
        let mut state = self.live()?;
        if state.mode != Mode::Writing {
            return Ok(None);
        }
        let epoch = state.space.epoch.clone();
        if let Some(draft) = state.index.drafts.get(key) {
            let pieces = locate(&draft.object, bytes.clone())?;
            return Ok(Some((pieces, Some(state.begin_write(key, &bytes)?), epoch)));
        }
        match state.index.files.get(key) {
            Some(file) if file.links <= 1 => Ok(Some((locate(&file.object, bytes)?, None, epoch))),
            None if state.index.values.slot_of(key).is_none() => match self.kind {
                // A restart or a clearing has taken the draft, and nothing will be stored.
                Kind::Cache => Ok(Some((Pieces::new(), None, epoch))),
                Kind::Objects => Err(Error::NoSuchKey),
            },
            _ => Err(Error::Immutable),
        }
    }
}
