//! How the front end reaches a client's memory.

use forebay_block::IoBuf;
use forebay_queue::DataPointer;
use forebay_reactor::Op;

/// The client's memory can no longer be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkDown;

pub type LinkOp<'a> = Op<'a, Result<(), LinkDown>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An offset that [`forebay_queue::Layout`] gave.
    Rings(u64),
    /// A place that [`Link::contains`] accepted.
    Data(DataPointer),
}

/// One reactor's access to one client's memory. It promises no more than RDMA verbs do:
///
/// - A read can tear between aligned 8-byte words, and a later write can overtake it.
/// - A write that has completed may not be visible to the client yet. It is once a later read of the
///   same region has completed.
/// - Writes to different memories become visible in any order, unless [`Self::orders_writes`].
///
/// Operations that are made together may travel together. Buffers are lent as they are to a [`forebay_block::Channel`].
pub trait Link {
    /// Whether these bytes lie in a region that the client has registered.
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool;

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a>;

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a>;

    /// Starts writing an aligned word of the rings, which the client sees whole. A failure shows in the
    /// next read.
    fn post(&self, offset: u64, word: u64);

    /// Whether a posted word becomes visible only after the writes that completed before it.
    fn orders_writes(&self) -> bool;

    /// Whether looking at the doorbells costs next to nothing.
    fn is_mapped(&self) -> bool {
        false
    }

    /// The client's bytes in place, where they are mapped: using this takes the place of a read or write.
    fn window(&self, _data: DataPointer, _len_bytes: usize) -> Option<IoBuf> {
        None
    }

    /// Lends such a window to `fill`, and gives its result. It is false for any place that has none.
    fn fill(&self, _data: DataPointer, _len_bytes: usize, _fill: &mut dyn FnMut(&mut [u8]) -> bool) -> bool {
        false
    }

    /// A hint that a window at any `data` may be filled next.
    fn prefetch(&self, _data: DataPointer) {}
}
