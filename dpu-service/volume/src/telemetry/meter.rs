//! Counts what a volume asks of its back end, beneath any cipher. Each reactor counts for itself.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Device, Exclusion, Geometry, IoBuf, IoError, IoOp, Lead, Mapped, Report};
use forebay_nvme::key_value::{READ_PART, WRITE_PART};
use forebay_nvme::{Command, Status};
use forebay_reactor::{Op, Reactor};
use forebay_shared_cache::{Node, Order};
use forebay_store::SessionId;

use super::stats::{Counter, Shards};

/// One reactor's share of the traffic to a back end, or over one path to it.
#[derive(Default)]
#[repr(align(128))]
pub struct Tally {
    pub read_bytes: Counter,
    pub written_bytes: Counter,
    pub errors: Counter,
}

pub type Meter = Shards<Tally>;

pub(crate) struct MeteredDevice<D: ?Sized> {
    pub device: Arc<D>,
    pub meter: Arc<Meter>,
}

impl<D: Device + ?Sized> Device for MeteredDevice<D> {
    fn geometry(&self) -> Geometry {
        self.device.geometry()
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(MeteredChannel {
            channel: self.device.clone().channel(reactor),
            tally: self.meter.on(reactor),
        })
    }

    fn report(&self) -> Report {
        self.device.report()
    }

    fn loss_count(&self) -> u64 {
        self.device.loss_count()
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        self.device.clone().close(reactor)
    }
}

impl Node for MeteredDevice<dyn Node> {
    fn submit<'a>(
        &'a self,
        reactor: &'a Reactor,
        order: Order,
        command: Command,
        buf: &'a mut IoBuf,
    ) -> Op<'a, Result<u64, Status>> {
        match command.opcode {
            READ_PART => self.meter.on(reactor).read_bytes.add(buf.len() as u64),
            WRITE_PART => self.meter.on(reactor).written_bytes.add(buf.len() as u64),
            _ => {}
        }
        self.device.submit(reactor, order, command, buf)
    }

    fn call<'a>(
        &'a self,
        reactor: &'a Reactor,
        order: Order,
        session: SessionId,
        call: &'a [u8],
        list_bytes: usize,
    ) -> Op<'a, Result<IoBuf, Status>> {
        self.device.call(reactor, order, session, call, list_bytes)
    }
}

struct MeteredChannel {
    channel: Rc<dyn Channel>,
    tally: Arc<Tally>,
}

impl Channel for MeteredChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.tally.read_bytes.add(buf.len() as u64);
        self.channel.read(offset, buf)
    }

    fn is_in_memory(&self) -> bool {
        self.channel.is_in_memory()
    }

    fn read_now(&self, offset: u64, buf: &mut [u8]) -> bool {
        let has_read = self.channel.read_now(offset, buf);
        if has_read {
            self.tally.read_bytes.add(buf.len() as u64);
        }
        has_read
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.tally.written_bytes.add(buf.len() as u64);
        self.channel.write(offset, buf, fua)
    }

    fn exclude_other_writers(&self, offset: u64) -> Op<'_, Result<Exclusion, IoError>> {
        self.channel.exclude_other_writers(offset)
    }

    fn flush(&self) -> IoOp<'_> {
        self.channel.flush()
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        self.channel.write_zeroes(offset, len_bytes, deallocate)
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        self.channel.discard(offset, len_bytes)
    }

    fn skip_holes(&self, offset: u64) -> Op<'_, Result<u64, IoError>> {
        self.channel.skip_holes(offset)
    }

    fn mapped(&self, offset: u64, len_bytes: usize) -> Option<Mapped<'_>> {
        self.channel.mapped(offset, len_bytes)
    }

    fn prefetch(&self, offset: u64, lead: Lead) {
        self.channel.prefetch(offset, lead);
    }
}
