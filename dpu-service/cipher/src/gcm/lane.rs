//! One reactor's access to a volume. Its reads, writes and cleaning are in files of their own.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use forebay_block::{Channel, IoBuf, IoError, IoOp, Lead};
use forebay_reactor::{Op, Reactor};

use super::Gcm;
use super::layout::{BLOCK, BLOCK_BYTES, data_offset};
use super::seal::Sealer;
use super::tenure::Guarded;

/// The most metadata pages that one read or write touches.
pub const MAX_RUNS: usize = 5;

pub struct Lane {
    pub volume: Arc<Gcm>,
    pub disk: Rc<dyn Channel>,
    /// The same without the checks of a writer's tenure, for those checks themselves.
    pub unguarded: Rc<dyn Channel>,
    pub reactor: Reactor,
    pub sealer: RefCell<Sealer>,
    /// The back end is memory that only we write to: reads decrypt it in place, and nothing is volatile.
    pub in_memory: bool,
    /// Whether the back end may tear a block.
    pub tears: bool,
    pub cleaner_armed: Cell<bool>,
    pub cleaning_early: Cell<bool>,
    /// Kept between checkpoints for its capacity.
    pub page_list: Cell<Vec<u64>>,
}

impl Lane {
    pub fn new(volume: Arc<Gcm>, reactor: &Reactor) -> Rc<Self> {
        let unguarded = volume.device.clone().channel(reactor);
        let mut disk = unguarded.clone();
        let in_memory = !volume.read_only && disk.mapped(0, BLOCK_BYTES).is_some();
        if !volume.read_only && !in_memory {
            disk = Rc::new(Guarded { volume: volume.clone(), disk, reactor: reactor.clone() });
        }
        Rc::new(Self {
            in_memory,
            tears: !volume.device.geometry().atomic_4k,
            sealer: Sealer::new(volume.keys.clone()).into(),
            volume,
            disk,
            unguarded,
            reactor: reactor.clone(),
            cleaner_armed: Cell::new(false),
            cleaning_early: Cell::new(false),
            page_list: Cell::default(),
        })
    }

    /// An operation that goes on as a task if its caller drops it. One that stopped halfway would give
    /// up its blocks with a write still at the back end, where a later one could overtake it.
    pub fn unstoppable(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(&Rc<Self>) -> Result<(), IoError> + 'static,
    ) -> IoOp<'static> {
        let lane = self.clone();
        Op::new(Unstoppable { op: Some(Op::new(async move { work(&lane).await })), lane: self.clone() })
    }
}

struct Unstoppable {
    op: Option<IoOp<'static>>,
    lane: Rc<Lane>,
}

impl Future for Unstoppable {
    type Output = Result<(), IoError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut op = self.op.take().expect("polled after completion");
        let poll = Pin::new(&mut op).poll(cx);
        self.op = poll.is_pending().then_some(op);
        poll
    }
}

impl Drop for Unstoppable {
    fn drop(&mut self) {
        let Some(op) = self.op.take() else { return };
        let volume = self.lane.volume.clone();
        volume.orphans.fetch_add(1, Ordering::Relaxed);
        self.lane.reactor.spawn(async move {
            let _ = op.await;
            // Pairs with the load in `Lane::close`.
            volume.orphans.fetch_sub(1, Ordering::Release);
        });
    }
}

pub struct GcmChannel(pub Rc<Lane>);

impl GcmChannel {
    fn change<'a>(&self, change: impl FnOnce() -> IoOp<'a>) -> IoOp<'a> {
        if self.0.volume.read_only { Op::ready(Err(IoError::ReadOnly)) } else { change() }
    }
}

impl Channel for GcmChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        if self.read_now(offset, buf) {
            return Op::ready(Ok(()));
        }
        self.0.read(offset, buf)
    }

    fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        self.0.in_memory && self.0.read_in_place(offset, buf)
    }

    /// The tag is made from the ciphertext, which is private. So it matches, whatever plaintext was read.
    fn takes_shared_writes(&self) -> bool {
        true
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.change(|| Op::new(self.0.write(offset, buf, fua)))
    }

    fn prepare_partial_write<'a>(&'a self, offset: u64, old: &'a [u8], new: &'a [u8]) -> IoOp<'a> {
        if !self.0.tears {
            return Op::ready(Ok(()));
        }
        self.change(|| Op::new(self.0.prepare_partial_write(offset, old, new)))
    }

    fn flush(&self) -> IoOp<'_> {
        if self.0.volume.read_only { Op::ready(Ok(())) } else { self.0.unstoppable(Lane::flush) }
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.change(|| Op::new(self.0.trim(offset, len_bytes, deallocate)))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.write_zeroes(offset, len_bytes, true)
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        self.0.volume.cache.prefetch(offset / BLOCK);
        self.0.disk.prefetch(data_offset(offset / BLOCK), lead);
    }
}
