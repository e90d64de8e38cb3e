//! Cuts a byte stream into checked PDUs, for both ends of a connection.
//!
//! Small PDUs arrive many to a system call in a staging buffer. Large data goes from the socket straight
//! to its destination.

use std::future::poll_fn;
use std::io::IoSliceMut;
use std::ops::Range;
use std::task::{Context, Poll, ready};

use forebay_net::Stream;
use forebay_nvme::Command;
use forebay_nvme::tcp::{CommonHeader, DIGEST_BYTES, Digests, PduKind, Terminate};
use zerocopy::FromBytes;

use super::pdu::{Pdu, digest, measure};
use crate::transport::Error;

const STAGING_BYTES: usize = 128 << 10;
/// Data from this size on is worth a system call of its own, to save the copy.
const BULK_BYTES: usize = 32 << 10;
/// What is read ahead while data is that large: room for headers, and little else.
const BULK_LOOKAHEAD_BYTES: usize = 512;
/// How much one connection may take in before other tasks, and its own sending, get a turn.
const TURN_PDUS: usize = 32;
const TURN_BYTES: usize = 256 << 10;
/// How much a turn's PDUs may ask for. That is then sent from the CPU's cache, in few partial segments, and
/// the peer works on it during the next turn.
const TURN_ANSWER_BYTES: usize = 512 << 10;

const COMMON_BYTES: usize = size_of::<CommonHeader>();

pub(super) struct Receiver<'a> {
    stream: &'a dyn Stream,
    pub digests: Digests,
    staging: Box<[u8]>,
    unread: Range<usize>,
    /// The latest header's place in `staging`, until more is read.
    header: Range<usize>,
    /// For how many more PDUs large data is expected.
    bulk: u8,
    /// What this turn has used of its `TURN_BYTES`, and of its `TURN_ANSWER_BYTES`.
    spent: usize,
    asked: usize,
}

impl<'a> Receiver<'a> {
    pub fn new(stream: &'a dyn Stream) -> Self {
        let staging = vec![0; STAGING_BYTES].into();
        let digests = Digests::new();
        Self { stream, digests, staging, unread: 0..0, header: 0..0, bulk: 0, spent: 0, asked: 0 }
    }

    /// Gives a new receiver the stream's first byte, which has been read on its behalf.
    pub fn preload(&mut self, byte: u8) {
        (self.staging[0], self.unread) = (byte, 0..1);
    }

    /// The next PDU's header. Its data must be received before the next call. A termination request
    /// comes back as an error.
    pub fn next(&mut self) -> impl Future<Output = Result<Pdu, Error>> {
        poll_fn(|cx| self.poll_next(cx))
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Pdu, Error>> {
        if self.spent >= TURN_BYTES || self.asked >= TURN_ANSWER_BYTES {
            (self.spent, self.asked) = (0, 0);
            return end_turn(cx);
        }
        ready!(self.poll_staged(cx, COMMON_BYTES))?;
        self.header = self.unread.start..self.unread.start + COMMON_BYTES;
        let common = CommonHeader::read_from_bytes(self.header()).expect("the size of a common header");
        let (pdu, lead_len) = measure(&common, self.digests)?;
        ready!(self.poll_staged(cx, lead_len))?;
        self.header = self.unread.start..self.unread.start + usize::from(common.header_len);
        self.unread.start += lead_len;
        if pdu.flags.header_digest()
            && self.staging[self.header.end..][..DIGEST_BYTES] != digest(self.header())
        {
            return Poll::Ready(Err(Error::pdu(
                Terminate::HEADER_DIGEST_ERROR,
                "a header with a wrong digest",
            )));
        }
        if matches!(pdu.kind, PduKind::H2C_TERM_REQ | PduKind::C2H_TERM_REQ) {
            return Poll::Ready(Err(Error::Terminated(self.fields::<Terminate>().status.get())));
        }
        self.bulk = if pdu.data_len >= BULK_BYTES { 2 } else { self.bulk.saturating_sub(1) };
        self.spent += pdu.data_len.max(TURN_BYTES / TURN_PDUS);
        Poll::Ready(Ok(pdu))
    }

    /// Counts the data that the latest PDU asks for against this turn.
    pub fn charge_answer(&mut self, len_bytes: usize) {
        self.asked += len_bytes;
    }

    /// The command that has arrived behind the latest PDU and its data. It is unchecked, so only a hint.
    pub fn staged_command(&self) -> Option<&Command> {
        let (common, fields) = CommonHeader::ref_from_prefix(&self.staging[self.unread.clone()]).ok()?;
        let (command, _) = Command::ref_from_prefix(fields).ok()?;
        (common.kind == PduKind::CAPSULE_CMD).then_some(command)
    }

    /// The latest header, or as much of it as was examined.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.staging[self.header.clone()]
    }

    /// What follows the latest common header. `T` must be the type for its kind.
    pub fn fields<T: FromBytes>(&self) -> T {
        T::read_from_bytes(&self.header()[COMMON_BYTES..]).expect("the header's length was checked")
    }

    /// Goes on with [`Self::data`], of which `filled` bytes have arrived.
    #[inline(always)]
    pub fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        data: &mut [u8],
        filled: &mut usize,
    ) -> Poll<Result<bool, Error>> {
        let staged = self.unread.len().min(data.len() - *filled);
        data[*filled..][..staged].copy_from_slice(&self.staging[self.unread.start..][..staged]);
        self.unread.start += staged;
        *filled += staged;
        while *filled < data.len() {
            let missing = data.len() - *filled;
            let lookahead = self.lookahead();
            let mut bufs =
                [IoSliceMut::new(&mut data[*filled..]), IoSliceMut::new(&mut self.staging[..lookahead])];
            let len = ready!(self.stream.poll_read(cx, &mut bufs))?;
            if len == 0 {
                return Poll::Ready(Err(Error::Closed));
            }
            *filled += len.min(missing);
            (self.header, self.unread) = (0..0, 0..len.saturating_sub(missing));
        }
        if !self.digests.data() {
            return Poll::Ready(Ok(true));
        }
        ready!(self.poll_staged(cx, DIGEST_BYTES))?;
        let stated = &self.staging[self.unread.start..][..DIGEST_BYTES];
        self.unread.start += DIGEST_BYTES;
        Poll::Ready(Ok(stated == digest(data)))
    }

    /// Receives all of a PDU's data, and its digest if digests are on. Says whether the data is intact.
    pub fn data(&mut self, data: &mut [u8]) -> impl Future<Output = Result<bool, Error>> {
        let mut filled = 0;
        poll_fn(move |cx| self.poll_data(cx, data, &mut filled))
    }

    /// Discards input until the peer closes. Closing with input unread would reset the connection, and
    /// could cost the peer our last PDUs.
    pub async fn discard_rest(&mut self) {
        poll_fn(|cx| {
            self.unread = 0..0;
            if ready!(self.poll_staged(cx, 1)).is_ok() { end_turn(cx) } else { Poll::Ready(()) }
        })
        .await;
    }

    fn lookahead(&self) -> usize {
        if self.bulk > 0 { BULK_LOOKAHEAD_BYTES } else { STAGING_BYTES }
    }

    /// Waits until `len` bytes, at most a header and its padding, are unread. Most are there already.
    #[inline]
    fn poll_staged(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<Result<(), Error>> {
        while self.unread.len() < len {
            ready!(self.poll_more(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    #[inline(never)]
    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.staging.copy_within(self.unread.clone(), 0);
        (self.header, self.unread) = (0..0, 0..self.unread.len());
        let room = self.unread.end..self.lookahead();
        let len = ready!(self.stream.poll_read(cx, &mut [IoSliceMut::new(&mut self.staging[room])]))?;
        self.unread.end += len;
        Poll::Ready(if len == 0 { Err(Error::Closed) } else { Ok(()) })
    }
}

/// Lets every other ready task run first.
fn end_turn<T>(cx: &Context<'_>) -> Poll<T> {
    cx.waker().wake_by_ref();
    Poll::Pending
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::io::{self, IoSlice, Read};

    use forebay_doubles::wire::pdu;
    use forebay_nvme::Opcode;
    use futures_util::FutureExt;
    use zerocopy::IntoBytes;

    use super::*;

    /// A stream on which everything has arrived.
    struct Arrived(RefCell<io::Cursor<Vec<u8>>>);

    impl Stream for Arrived {
        fn poll_read(&self, _: &mut Context<'_>, bufs: &mut [IoSliceMut<'_>]) -> Poll<io::Result<usize>> {
            Poll::Ready(self.0.borrow_mut().read_vectored(bufs))
        }

        fn poll_write(&self, _: &mut Context<'_>, _: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
            unreachable!("a receiver sends nothing")
        }

        fn finish(&self) {}

        fn abort(self: Box<Self>) {}
    }

    fn receiving<T>(bytes: Vec<u8>, test: impl FnOnce(Receiver<'_>) -> T) -> T {
        test(Receiver::new(&Arrived(io::Cursor::new(bytes).into())))
    }

    fn capsule(nsid: u32, data: &[u8]) -> Vec<u8> {
        pdu(PduKind::CAPSULE_CMD, 0, Command::new(Opcode::READ, nsid).as_bytes(), data)
    }

    #[test]
    fn a_turn_ends_sooner_when_its_commands_ask_for_much() {
        let turn = |answer_bytes| {
            receiving(capsule(1, &[]).repeat(100), |mut receiver| {
                let next = || receiver.next().now_or_never().map(|_| receiver.charge_answer(answer_bytes));
                std::iter::from_fn(next).take(100).count()
            })
        };
        assert_eq!([4096, 128 << 10, 1 << 20].map(turn), [TURN_PDUS, 4, 1]);
    }

    #[test]
    fn only_a_whole_command_behind_the_data_is_a_hint() {
        let hint = |behind: &[u8]| {
            receiving([&capsule(1, &[7; 512]), behind].concat(), |mut receiver| {
                receiver.next().now_or_never().unwrap().unwrap();
                receiver.data(&mut [0; 512]).now_or_never().unwrap().unwrap();
                receiver.staged_command().map(|command| command.nsid.get())
            })
        };
        let command = capsule(2, &[]);
        let data = pdu(PduKind::H2C_DATA, 0, &[0; 16], &[0; 512]);
        assert_eq!([&command, &command[..71], &data, &[]].map(hint), [Some(2), None, None, None]);
    }
}
