//! One reactor's I/O to a file, on either engine: alignment, short transfers and retries.

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::{Channel, Exclusion, IoBuf, IoError, IoOp, Lead};
use forebay_reactor::{Op, Reactor};
use tokio::sync::Semaphore;

use super::File;
use super::descriptor::{Damage, Direction, Transfer};
use super::pool::{Call, Replies};
use super::uring::Ring;

/// The most calls that one reactor has in flight on one file.
// limit: channel.depth
const DEPTH: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_micros(200);
/// About 30 s of EAGAIN in a row.
const MAX_RETRIES: u32 = 150_000;
const DAMAGED: IoError = IoError::Os(libc::ESTALE);
const ZEROS_BYTES: u64 = 1 << 20;

pub(super) struct FileChannel {
    file: Arc<File>,
    reactor: Reactor,
    ring: Option<Rc<Ring>>,
    replies: Replies,
    room: Semaphore,
}

impl FileChannel {
    pub fn new(file: Arc<File>, reactor: &Reactor) -> Self {
        let ring = file.no_uring.get().is_none().then(|| Ring::of(reactor)).and_then(|ring| {
            ring.map_err(|error| file.no_uring.set(format!("a reactor could get no io_uring: {error}"))).ok()
        });
        let room = Semaphore::new(DEPTH);
        Self { file, reactor: reactor.clone(), ring, replies: Replies::default(), room }
    }

    async fn call(&self, call: Call, buf: &mut IoBuf) -> io::Result<usize> {
        let _room = self.room.acquire().await.expect("never closed");
        match (call, &self.ring) {
            (Call::Transfer(transfer), Some(ring)) => {
                ring.transfer(&self.file.descriptor, transfer, buf).await
            }
            _ => self.file.pool.run(&self.file.descriptor, call, buf, &self.replies).await,
        }
    }

    async fn transfer(&self, direction: Direction, offset: u64, buf: &mut IoBuf) -> Result<(), IoError> {
        let File { descriptor, block_size, .. } = &*self.file;
        let misaligned = !buf.as_ptr().addr().is_multiple_of(*block_size as usize);
        let mut bounce = (misaligned && descriptor.no_direct().is_none()).then(|| match direction {
            Direction::Read => IoBuf::new(buf.len()),
            Direction::Write => IoBuf::copy_of(buf),
        });
        let attempt = async |transfer, buf: &mut IoBuf| {
            let direct = descriptor.no_direct().is_none();
            match self.call(Call::Transfer(transfer), buf).await {
                // What the trial at open could not cover.
                Err(error) if direct && error.raw_os_error() == Some(libc::EINVAL) => {
                    tracing::warn!(path = ?self.file.path, "O_DIRECT was refused; using the page cache");
                    descriptor.use_page_cache(format!("O_DIRECT was refused in use: {error}"));
                    Err(ErrorKind::Interrupted.into())
                }
                result => result,
            }
        };
        let target = bounce.as_mut().unwrap_or(buf);
        let result = self.transfer_all(direction, offset, target, attempt).await;
        self.file.failures.note(result.map_err(IoError::from))?;
        if let (Some(bounce), Direction::Read) = (bounce, direction) {
            buf.copy_from_slice(&bounce);
        }
        Ok(())
    }

    /// Repeats `attempt` until all of `buf` has moved.
    async fn transfer_all(
        &self,
        direction: Direction,
        offset: u64,
        buf: &mut IoBuf,
        attempt: impl AsyncFn(Transfer, &mut IoBuf) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        let mut stalls = 0;
        loop {
            match attempt(Transfer { direction, offset: offset + done as u64, skip: done }, buf).await {
                // For a read: the file has been cut short behind our back.
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(moved) => (done, stalls) = (done + moved, 0),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
                        && stalls < MAX_RETRIES =>
                {
                    stalls += 1;
                    self.reactor.sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(error),
            }
            let at_end = offset + done as u64 >= self.file.len_bytes();
            if done == buf.len() || (direction == Direction::Read && at_end) {
                buf[done..].fill(0);
                return Ok(());
            }
            self.file.retries.fetch_add(1, Ordering::Relaxed);
        }
    }

    async fn sync(&self) -> Result<(), IoError> {
        let generation = self.file.descriptor.sync_generation();
        let _turn = self.file.flush_turn.lock().await;
        if self.file.read_only || self.file.descriptor.synced_since(generation) {
            return Ok(());
        }
        let result = self.call(Call::Sync, &mut IoBuf::default()).await;
        self.file.failures.note(result.map(drop).map_err(|_| IoError::LostWrites))
    }

    async fn zero(&self, offset: u64, len_bytes: u64, deallocate: bool) -> Result<(), IoError> {
        match self.call(Call::Zero { offset, len_bytes, deallocate }, &mut IoBuf::default()).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            result => return self.file.failures.note(result.map(drop).map_err(IoError::from)),
        }
        let mut zeros = IoBuf::zeroed(len_bytes.min(ZEROS_BYTES) as usize);
        for done in (0..len_bytes).step_by(ZEROS_BYTES as usize) {
            zeros.truncate((len_bytes - done) as usize);
            self.transfer(Direction::Write, offset + done, &mut zeros).await?;
        }
        Ok(())
    }

    fn change<'a>(&self, change: impl Future<Output = Result<(), IoError>> + 'a) -> IoOp<'a> {
        if self.file.read_only {
            Op::ready(Err(IoError::ReadOnly))
        } else if self.file.descriptor.damage().is_some() {
            Op::ready(Err(DAMAGED))
        } else {
            Op::new(change)
        }
    }

    /// Then even its start may be another file's, and a later write may have put a hole where data was.
    fn is_cut_short(&self) -> bool {
        self.file.descriptor.damage() == Some(Damage::CutShort)
    }
}

impl Channel for FileChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        if self.read_now(offset, buf) {
            return Op::ready(Ok(()));
        } else if self.is_cut_short() {
            return Op::ready(Err(DAMAGED));
        }
        Op::new(self.transfer(Direction::Read, offset, buf))
    }

    fn is_in_memory(&self) -> bool {
        self.file.resident.is_some()
    }

    fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        self.file.resident.as_ref().is_some_and(|resident| !self.is_cut_short() && resident.read(offset, buf))
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        if offset + buf.len() as u64 >= self.file.len_bytes() && !self.file.descriptor.is_block_device {
            // It would give a file that has been cut short its length back.
            self.file.examine();
        }
        self.change(async move {
            self.transfer(Direction::Write, offset, buf).await?;
            // Not RWF_DSYNC, which could swallow the one report of an earlier write's failure.
            if fua { self.sync().await } else { Ok(()) }
        })
    }

    fn exclude_other_writers(&self, offset: u64) -> Op<'_, Result<Exclusion, IoError>> {
        Op::ready(match &self.file.shared_slices {
            Some(slices) => slices.exclude_other_writers(offset),
            None => Ok(Exclusion::default()),
        })
    }

    fn flush(&self) -> IoOp<'_> {
        Op::new(self.sync())
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.change(self.zero(offset, len_bytes, deallocate))
    }

    fn skip_holes(&self, offset: u64) -> Op<'_, Result<u64, IoError>> {
        Op::ready(Ok(self.file.descriptor.next_data(offset)))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        if !self.file.descriptor.is_block_device {
            return self.write_zeroes(offset, len_bytes, true);
        }
        self.change(async move {
            let result = self.call(Call::Discard { offset, len_bytes }, &mut IoBuf::default()).await;
            self.file.failures.note(result.map(drop).map_err(IoError::from))
        })
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        if let Some(resident) = &self.file.resident {
            resident.prefetch(offset, lead);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use forebay_reactor::Simulation;

    use super::*;
    use crate::FileOptions;

    #[test]
    fn short_transfers_and_eagain_are_carried_through() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        let options = FileOptions { create_bytes: Some(1 << 16), page_cache: true, ..FileOptions::default() };
        let file = File::open(&path, &options).unwrap();
        let simulation = Simulation::new(1);
        let reactor = simulation.add_service(1).remove(0);
        let channel = FileChannel::new(file.clone(), &reactor);
        let data: Vec<u8> = (0..16384u32).map(|at| (at % 251) as u8).collect();
        let mut buf = IoBuf::copy_of(&data);
        let read = simulation.block_on(&reactor, async move {
            let calls = Cell::new(0usize);
            let grudging = async |transfer: Transfer, buf: &mut IoBuf| {
                calls.set(calls.get() + 1);
                if !calls.get().is_multiple_of(3) {
                    return Err([ErrorKind::WouldBlock, ErrorKind::Interrupted][calls.get() % 2].into());
                }
                let mut head = buf.split_to((transfer.skip + 37 * calls.get()).min(buf.len()));
                let moved = file.descriptor.transfer(transfer, &mut head);
                head.unsplit(std::mem::take(buf));
                *buf = head;
                moved
            };
            channel.transfer_all(Direction::Write, 4096, &mut buf, &grudging).await.unwrap();
            buf.fill(0);
            channel.transfer_all(Direction::Read, 4096, &mut buf, &grudging).await.unwrap();
            buf
        });
        assert_eq!(*read, *data);
        assert_eq!(std::fs::read(path).unwrap()[4096..][..data.len()], data);
    }
}
