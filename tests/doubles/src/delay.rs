//! A channel whose writes wait for something before they start.

use std::rc::Rc;

use forebay_block::{Channel, IoBuf, IoOp};
use forebay_reactor::Op;

/// Each write first awaits `delay` of its offset.
pub fn delay_writes(channel: Rc<dyn Channel>, delay: impl AsyncFn(u64) + 'static) -> Rc<dyn Channel> {
    Rc::new(Delayed { channel, delay })
}

struct Delayed<F> {
    channel: Rc<dyn Channel>,
    delay: F,
}

impl<F: AsyncFn(u64) + 'static> Channel for Delayed<F> {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.channel.read(offset, buf)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        Op::new(async move {
            (self.delay)(offset).await;
            self.channel.write(offset, buf, fua).await
        })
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
}
