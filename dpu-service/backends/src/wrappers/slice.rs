//! A part of a back end as a device of its own.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Device, Exclusion, Geometry, IoBuf, IoError, IoOp, Lead, Mapped, Report};
use forebay_reactor::{Op, Reactor};

use crate::{BackendError, check_size};

/// Slices share their back end, so closing one only flushes. Whoever opened the back end closes it,
/// and sees to it that slices do not overlap.
pub struct Slice {
    whole: Arc<dyn Device>,
    offset: u64,
    size_bytes: u64,
}

impl Slice {
    /// With no size, the slice reaches to the back end's present end.
    pub fn new(whole: Arc<dyn Device>, offset: u64, size: Option<u64>) -> Result<Arc<Self>, BackendError> {
        let Geometry { size_bytes: available, block_size, .. } = whole.geometry();
        if !offset.is_multiple_of(block_size.into()) {
            return Err(BackendError::BadOffset { offset, block_size });
        }
        let size_bytes = size.unwrap_or(available.saturating_sub(offset).max(block_size.into()));
        check_size(size_bytes, block_size)?;
        let end = u128::from(offset) + u128::from(size_bytes);
        if end > available.into() {
            return Err(BackendError::BeyondEnd { end, size_bytes: available });
        }
        Ok(Arc::new(Self { whole, offset, size_bytes }))
    }
}

impl Device for Slice {
    fn geometry(&self) -> Geometry {
        Geometry { size_bytes: self.size_bytes, ..self.whole.geometry() }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        match (self.whole.clone().channel(reactor), self.offset) {
            (whole, 0) => whole,
            (whole, start) => Rc::new(SliceChannel { whole, start }),
        }
    }

    fn report(&self) -> Report {
        self.whole.report()
    }

    fn loss_count(&self) -> u64 {
        self.whole.loss_count()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        if self.geometry().read_only {
            return Op::ready(Ok(()));
        }
        let channel = self.channel(reactor);
        Op::new(async move { channel.flush().await })
    }
}

struct SliceChannel {
    whole: Rc<dyn Channel>,
    start: u64,
}

impl Channel for SliceChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.whole.read(self.start + offset, buf)
    }

    fn is_in_memory(&self) -> bool {
        self.whole.is_in_memory()
    }

    fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        self.whole.read_now(self.start + offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.whole.write(self.start + offset, buf, fua)
    }

    fn exclude_other_writers(&self, offset: u64) -> Op<'_, Result<Exclusion, IoError>> {
        self.whole.exclude_other_writers(self.start + offset)
    }

    fn flush(&self) -> IoOp<'_> {
        self.whole.flush()
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.whole.write_zeroes(self.start + offset, len_bytes, deallocate)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.whole.discard(self.start + offset, len_bytes)
    }

    fn skip_holes(&self, offset: u64) -> Op<'_, Result<u64, IoError>> {
        Op::new(async move { Ok(self.whole.skip_holes(self.start + offset).await? - self.start) })
    }

    fn mapped(&self, offset: u64, len_bytes: usize) -> Option<Mapped<'_>> {
        self.whole.mapped(self.start + offset, len_bytes)
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        self.whole.prefetch(self.start + offset, lead);
    }
}
