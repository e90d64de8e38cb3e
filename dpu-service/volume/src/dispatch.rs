//! Takes a transfer to its device the long way: timed, or yielding to a higher class. Runs on one reactor.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use forebay_block::{Channel, IoBuf, IoError, IoOp, MAX_IO_BYTES};
use forebay_qos::SLICE_BYTES;
use forebay_reactor::{Instant, Op};

use crate::lease::Lease;
use crate::{Grant, Namespace};

/// Slices end at multiples of their size on the volume, so both ends of a transfer may be short ones.
const MAX_SLICES: usize = MAX_IO_BYTES.div_ceil(SLICE_BYTES) + 1;
/// The slices of an encrypted write start in strides of this many. Neighbours share a page of GCM's tags,
/// so they would wait for each other, and then reach the back end all at once.
const STRIDE: usize = (256 << 10) / SLICE_BYTES;

#[derive(Clone, Copy)]
pub(crate) enum Call {
    Read,
    Write { fua: bool },
}

impl Call {
    pub fn start<'a>(self, channel: &'a dyn Channel, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        match self {
            Self::Read => channel.read(offset, buf),
            Self::Write { fua } => channel.write(offset, buf, fua),
        }
    }
}

struct Dispatch<'a> {
    namespace: &'a Namespace,
    lease: Lease<'a>,
    channel: &'a dyn Channel,
    call: Call,
    is_timed: bool,
    /// When the device got the first piece.
    issued: Cell<Option<Instant>>,
    /// For how long an encrypted device has kept the reactor busy.
    computed: Cell<Duration>,
}

pub(crate) async fn run(
    grant: &Grant<'_>,
    channel: &dyn Channel,
    call: Call,
    buf: &mut IoBuf,
) -> Result<(), IoError> {
    let (&Grant { namespace, sample, lease, .. }, offset) = (grant, grant.blocks.start);
    let (is_timed, issued, computed) = (sample.is_some(), Cell::default(), Cell::default());
    let dispatch = Dispatch { namespace, lease, channel, call, is_timed, issued, computed };
    let timing = sample.map(|sample| (sample, dispatch.now()));
    match buf.len() > SLICE_BYTES && namespace.flow.must_slice() {
        true => Op::new(dispatch.in_slices(offset, buf)).await?,
        false => dispatch.piece(offset, buf, true).await?,
    }
    if let (Some((sample, ready)), Some(issued)) = (timing, dispatch.issued.get()) {
        let (now, cipher) = (dispatch.now(), dispatch.computed.get());
        namespace.flow.observe(issued, now);
        let (throttle, back_end) = (sample.waited + (issued - ready), (now - issued).saturating_sub(cipher));
        namespace.admission.latencies.record(sample.weight, throttle, cipher, back_end);
        namespace.latencies.record(sample.weight, throttle + cipher + back_end);
    }
    Ok(())
}

impl Dispatch<'_> {
    fn now(&self) -> Instant {
        self.namespace.admission.reactor.now()
    }

    async fn piece(&self, offset: u64, buf: &mut IoBuf, is_first: bool) -> Result<(), IoError> {
        let _room = self.namespace.flow.piece(buf.len(), is_first).await;
        self.lease.check()?;
        if self.is_timed && self.issued.get().is_none() {
            self.issued.set(Some(self.now()));
        }
        // In a block, since a device may do all its work when it is called.
        let mut call = pin!(async { self.call.start(self.channel, offset, buf).await });
        if !(self.is_timed && self.namespace.is_encrypted) {
            return call.await;
        }
        poll_fn(|cx| {
            let started = self.now();
            let outcome = call.as_mut().poll(cx);
            self.computed.set(self.computed.get() + (self.now() - started));
            outcome
        })
        .await
    }

    /// Runs all slices, as many at a time as the window allows, and gives the first error.
    async fn in_slices(&self, offset: u64, buf: &mut IoBuf) -> Result<(), IoError> {
        let (mut rest, mut next) = (std::mem::take(buf), offset);
        let mut slices: [(u64, IoBuf); MAX_SLICES] = std::array::from_fn(|_| {
            let (start, room) = (next, SLICE_BYTES - (next % SLICE_BYTES as u64) as usize);
            next += room as u64;
            (start, if rest.len() > room { rest.split_to(room) } else { std::mem::take(&mut rest) })
        });
        let mut running = slices.each_mut().map(|(start, slice)| {
            (!slice.is_empty()).then(|| Op::new(self.piece(*start, slice, *start == offset)))
        });
        let is_spread = self.namespace.is_encrypted && matches!(self.call, Call::Write { .. });
        let (stride, mut result) = (if is_spread { STRIDE } else { 1 }, Ok(()));
        poll_fn(|cx| {
            for index in (0..stride).flat_map(|first| (first..MAX_SLICES).step_by(stride)) {
                let place = &mut running[index];
                if let Some(Poll::Ready(outcome)) = place.as_mut().map(|op| Pin::new(op).poll(cx)) {
                    (*place, result) = (None, result.and(outcome));
                }
            }
            if running.iter().all(Option::is_none) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        drop(running);
        result.map(|()| slices.into_iter().for_each(|(_, slice)| buf.unsplit(slice)))
    }
}
