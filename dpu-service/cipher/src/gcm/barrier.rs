//! Data writes that are not yet durable, and the flushes that make them so. All reactors share it.
//!
//! The back end can lose such writes while we live on, so each is kept until a flush has covered it.
//! Its slot is durable already, and no block is written again before then, so a replay is the same
//! bytes to the same place, in any order.

use std::rc::Rc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use forebay_block::{Channel, IoBuf, IoError, IoOp};
use forebay_reactor::Op;
use parking_lot::Mutex;

use super::lane::Lane;
use super::layout::Run;
use crate::join;

/// Flushes are numbered from 1, so what needs flush 0 is durable from the start.
pub type Epoch = u64;

/// How often one flush tries again when writes are lost under it.
pub const ATTEMPTS: usize = 4;

pub enum Payload {
    Data(IoBuf),
    Zeroes { deallocate: bool },
}

pub struct DataWrite {
    pub run: Run,
    pub payload: Payload,
    /// The back end's loss count from before the write was issued; `None` if it is surely in question.
    pub losses: Option<u64>,
}

impl DataWrite {
    pub fn issue<'a>(&'a mut self, disk: &'a dyn Channel, fua: bool) -> IoOp<'a> {
        match &mut self.payload {
            Payload::Data(stored) => disk.write(self.run.offset(), stored, fua),
            Payload::Zeroes { deallocate } => {
                disk.write_zeroes(self.run.offset(), self.run.len_bytes() as u64, *deallocate)
            }
        }
    }

    fn held_bytes(&self) -> usize {
        match &self.payload {
            Payload::Data(_) => self.run.len_bytes().next_power_of_two(),
            Payload::Zeroes { .. } => size_of::<Self>(),
        }
    }
}

#[derive(Default)]
struct Open {
    flushes_started: Epoch,
    writes: Vec<DataWrite>,
}

#[derive(Default)]
pub struct Barrier {
    open: Mutex<Open>,
    /// The writes that the flush in progress covers, or that a failed one left behind.
    closing: tokio::sync::Mutex<Vec<DataWrite>>,
    durable: AtomicU64,
    /// Only a measure of pressure, so its accesses are relaxed.
    held_bytes: AtomicUsize,
}

impl Barrier {
    /// The last flush that succeeded.
    pub fn durable(&self) -> Epoch {
        // Pairs with the store in `Lane::flush_through`.
        self.durable.load(Ordering::Acquire)
    }

    /// The first flush that will cover all that has completed by now.
    pub fn next(&self) -> Epoch {
        self.open.lock().flushes_started + 1
    }

    /// Keeps a completed write until the flush that it returns.
    pub fn keep(&self, write: DataWrite) -> Epoch {
        self.held_bytes.fetch_add(write.held_bytes(), Ordering::Relaxed);
        let mut open = self.open.lock();
        open.writes.push(write);
        open.flushes_started + 1
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }
}

impl Lane {
    /// Returns once flush `epoch` or a later one has succeeded. All who wait share one.
    pub fn make_durable(self: &Rc<Self>, epoch: Epoch) -> IoOp<'static> {
        if self.volume.barrier.durable() >= epoch {
            return Op::ready(Ok(()));
        }
        self.unstoppable(async move |lane| lane.flush_through(epoch).await)
    }

    async fn flush_through(&self, epoch: Epoch) -> Result<(), IoError> {
        let barrier = &self.volume.barrier;
        let mut writes = barrier.closing.lock().await;
        if barrier.durable() >= epoch {
            return Ok(());
        }
        let ours = {
            let mut open = barrier.open.lock();
            writes.append(&mut open.writes);
            open.flushes_started += 1;
            open.flushes_started
        };
        let mut result = Ok(());
        for _ in 0..ATTEMPTS {
            result = self.replay_and_flush(&mut writes).await;
            if result.is_ok() {
                barrier
                    .held_bytes
                    .fetch_sub(writes.drain(..).map(|write| write.held_bytes()).sum(), Ordering::Relaxed);
                barrier.durable.store(ours, Ordering::Release);
                break;
            }
            writes.iter_mut().for_each(|write| write.losses = None);
            // The back end has waited as long as it was told to.
            if matches!(result, Err(IoError::Unreachable | IoError::Fenced)) {
                break;
            }
        }
        self.volume.note_flush(result)
    }

    async fn replay_and_flush(&self, writes: &mut [DataWrite]) -> Result<(), IoError> {
        let losses = self.volume.device.loss_count();
        self.confirm_tenure().await?;
        let lost = writes.iter_mut().filter(|write| write.losses != Some(losses));
        join::all::<32>(lost.map(|write| {
            self.volume.counters.replayed_writes.fetch_add(1, Ordering::Relaxed);
            write.issue(&*self.disk, false)
        }))
        .await?;
        self.disk.flush().await?;
        if self.volume.device.loss_count() == losses { Ok(()) } else { Err(IoError::LostWrites) }
    }
}
