//! Takes one of the volume's barriers out, on its way to the disk.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay_block::{Channel, Device, Geometry, IoBuf, IoOp, Report};
use forebay_doubles::disk::Disk;
use forebay_reactor::{Op, Reactor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    SlotBeforeData,
    DataBeforeSlotReuse,
    MarkersBeforeMap,
    MapBeforeData,
    FlushAtOpen,
    NoticingLostWrites,
    OneHeaderAtATime,
    OneSectorAtATime,
    DataBeforeProgress,
}

/// Stands for one open of the volume.
pub struct Sabotaged {
    pub disk: Arc<Disk>,
    pub missing: Barrier,
    pub has_flushed: AtomicBool,
    /// Whether the volume is left to its re-encryption, so that all flushes are for that.
    pub is_idle: bool,
}

impl Device for Sabotaged {
    fn geometry(&self) -> Geometry {
        let geometry = self.disk.geometry();
        Geometry { atomic_4k: geometry.atomic_4k || self.missing == Barrier::OneSectorAtATime, ..geometry }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(SabotagedChannel { disk: self.disk.clone().channel(reactor), device: self })
    }

    fn report(&self) -> Report {
        self.disk.report()
    }

    fn loss_count(&self) -> u64 {
        if self.missing == Barrier::NoticingLostWrites { 0 } else { self.disk.loss_count() }
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.disk.clone().close(reactor)
    }
}

struct SabotagedChannel {
    disk: Rc<dyn Channel>,
    device: Arc<Sabotaged>,
}

impl Channel for SabotagedChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.disk.read(offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        let barrier = match (offset / 4096).checked_sub(512).map(|block| block % 2080) {
            None if offset.is_multiple_of(1 << 20) => Some(Barrier::OneHeaderAtATime),
            None => Some(Barrier::MapBeforeData),
            Some(..32) if buf.len() == 4096 => Some(Barrier::SlotBeforeData),
            Some(..32) => Some(Barrier::MarkersBeforeMap),
            _ => None,
        };
        self.disk.write(offset, buf, fua && barrier != Some(self.device.missing))
    }

    fn flush(&self) -> IoOp<'_> {
        let at_open = !self.device.has_flushed.swap(true, Ordering::Relaxed);
        let barrier = match (at_open, self.device.is_idle) {
            (true, _) => Barrier::FlushAtOpen,
            (false, true) => Barrier::DataBeforeProgress,
            (false, false) => Barrier::DataBeforeSlotReuse,
        };
        if barrier == self.device.missing { Op::ready(Ok(())) } else { self.disk.flush() }
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.disk.write_zeroes(offset, len_bytes, deallocate)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.disk.discard(offset, len_bytes)
    }
}
