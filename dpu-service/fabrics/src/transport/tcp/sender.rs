//! Queues PDUs and sends them many to a system call, for both ends of a connection.
//!
//! Headers and digests are copied into one run of bytes. Data stays in its buffer, which is handed back
//! once it has been sent.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};

use forebay_block::IoBuf;
use forebay_net::Stream;
use forebay_nvme::tcp::{CommonHeader, DIGEST_BYTES, Digests, PduFlags, PduKind, Terminate};
use zerocopy::{Immutable, IntoBytes};

use super::pdu::digest;
use crate::transport::Error;

const MAX_SLICES: usize = 256;
/// How many sent bytes may stay at the front of `framing` while the queue never runs empty.
const COMPACT_BYTES: usize = 32 << 10;

/// One PDU's data.
struct Piece {
    /// Where in `framing` it goes.
    at: usize,
    unsent: Range<usize>,
    /// Whether it is the last piece of its buffer.
    last: bool,
}

/// `T` says whose a buffer is.
#[derive(Default)]
pub(super) struct Sender<T> {
    digests: Digests,
    /// Where the peer wants data to start, as a zero-based count of dwords.
    peer_alignment: u8,
    framing: Vec<u8>,
    framing_sent: usize,
    pieces: VecDeque<Piece>,
    buffers: VecDeque<(IoBuf, T)>,
    pub total_sent: u64,
    /// The connection's task, while it has nothing to send.
    waker: Option<Waker>,
}

impl<T: Default> Sender<T> {
    /// Applies what the connection's first two PDUs agreed on.
    pub fn configure(&mut self, digests: Digests, peer_alignment: u8) {
        self.digests = digests;
        self.peer_alignment = peer_alignment;
    }

    pub fn is_empty(&self) -> bool {
        self.unsent_framing_bytes() == 0 && self.pieces.is_empty()
    }

    pub fn unsent_framing_bytes(&self) -> usize {
        self.framing.len() - self.framing_sent
    }

    /// Queues a PDU without data.
    pub fn push(&mut self, kind: PduKind, fields: &(impl IntoBytes + Immutable)) {
        self.push_header(kind, PduFlags::new(), fields.as_bytes(), 0);
    }

    /// Queues `range` of `buf` in PDUs of at most `max_bytes`. `header` describes each one's share.
    pub fn push_data<F: IntoBytes + Immutable>(
        &mut self,
        kind: PduKind,
        (buf, owner): (IoBuf, T),
        range: Range<usize>,
        max_bytes: usize,
        header: impl Fn(&Range<usize>) -> (PduFlags, F),
    ) {
        assert!(!range.is_empty(), "a buffer is handed back with its last piece");
        for start in range.clone().step_by(max_bytes) {
            let unsent = start..range.end.min(start + max_bytes);
            let (flags, fields) = header(&unsent);
            self.push_header(kind, flags, fields.as_bytes(), unsent.len());
            let at = self.framing.len();
            if self.digests.data() {
                self.framing.extend(digest(&buf[unsent.clone()]));
            }
            self.pieces.push_back(Piece { at, last: unsent.end == range.end, unsent });
        }
        self.buffers.push_back((buf, owner));
    }

    /// Queues a termination request that quotes the header at fault.
    pub fn push_termination(&mut self, kind: PduKind, status: u16, information: u32, quote: &[u8]) {
        let fields = Terminate { status: status.into(), information: information.into(), reserved: [0; 10] };
        let header_len = size_of::<CommonHeader>() + size_of::<Terminate>();
        let pdu_len = ((header_len + quote.len()) as u32).into();
        let common = CommonHeader { kind, header_len: header_len as u8, pdu_len, ..CommonHeader::default() };
        self.framing.extend([common.as_bytes(), fields.as_bytes(), quote].concat());
    }

    /// Inlined, since each caller knows the kind, the length of the fields, and whether there is data.
    #[inline(always)]
    fn push_header(&mut self, kind: PduKind, flags: PduFlags, fields: &[u8], data_len: usize) {
        let digests = if kind.has_digests() { self.digests } else { Digests::new() };
        let flags =
            flags.with_header_digest(digests.header()).with_data_digest(digests.data() && data_len > 0);
        let header_len = size_of::<CommonHeader>() + fields.len();
        let bare_len = header_len + usize::from(flags.header_digest()) * DIGEST_BYTES;
        let alignment_bytes = 4 * (usize::from(self.peer_alignment) + 1);
        let lead_len = if data_len > 0 { bare_len.next_multiple_of(alignment_bytes) } else { bare_len };
        let common = CommonHeader {
            kind,
            flags: flags.into_bits(),
            header_len: header_len as u8,
            data_offset: if data_len > 0 { lead_len as u8 } else { 0 },
            pdu_len: ((lead_len + data_len + usize::from(flags.data_digest()) * DIGEST_BYTES) as u32).into(),
        };
        let start = self.framing.len();
        self.framing.extend_from_slice(common.as_bytes());
        self.framing.extend_from_slice(fields);
        if flags.header_digest() {
            let digest = digest(&self.framing[start..]);
            self.framing.extend_from_slice(&digest);
        }
        if lead_len > bare_len {
            self.framing.resize(start + lead_len, 0);
        }
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Sends until nothing is queued. `sent` gets each buffer that is no longer needed.
    fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        stream: &dyn Stream,
        sent: &mut impl FnMut(IoBuf, T),
    ) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            let len = ready!(self.poll_write(cx, stream))?;
            self.advance(len, sent);
        }
        Poll::Ready(Ok(()))
    }

    /// Sends the last PDUs of a connection that is ending, and drops their buffers.
    pub async fn flush(&mut self, stream: &dyn Stream) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx, stream, &mut |_, _| {})).await
    }

    /// Gives up the buffers that were never sent. Nothing may be sent after this.
    pub fn abandon(&mut self) -> VecDeque<(IoBuf, T)> {
        std::mem::take(self).buffers
    }

    fn poll_write(&self, cx: &mut Context<'_>, stream: &dyn Stream) -> Poll<io::Result<usize>> {
        let mut slices = heapless::Vec::<IoSlice<'_>, MAX_SLICES>::new();
        let mut from = self.framing_sent;
        let mut buffer = 0;
        let batch = self.pieces.len().min((MAX_SLICES - 1) / 2);
        for piece in self.pieces.range(..batch) {
            let parts = [&self.framing[from..piece.at], &self.buffers[buffer].0[piece.unsent.clone()]];
            slices.extend(parts.into_iter().filter(|part| !part.is_empty()).map(IoSlice::new));
            (from, buffer) = (piece.at, buffer + usize::from(piece.last));
        }
        let to = self.pieces.get(batch).map_or(self.framing.len(), |piece| piece.at);
        slices.extend((from < to).then(|| IoSlice::new(&self.framing[from..to])));
        stream.poll_write(cx, &slices)
    }

    fn advance(&mut self, mut len: usize, sent: &mut impl FnMut(IoBuf, T)) {
        self.total_sent += len as u64;
        while let Some(piece) = self.pieces.front_mut() {
            let framing = len.min(piece.at - self.framing_sent);
            let data = (len - framing).min(piece.unsent.len());
            self.framing_sent += framing;
            piece.unsent.start += data;
            len -= framing + data;
            if !piece.unsent.is_empty() {
                break;
            }
            if piece.last {
                let (buf, owner) = self.buffers.pop_front().expect("each piece has its buffer");
                sent(buf, owner);
            }
            self.pieces.pop_front();
        }
        self.framing_sent += len;
        if self.is_empty() || self.framing_sent >= COMPACT_BYTES {
            let done = std::mem::take(&mut self.framing_sent);
            self.framing.drain(..done);
            self.pieces.iter_mut().for_each(|piece| piece.at -= done);
        }
    }
}

/// Runs `work`, and after each of its turns sends all that has been queued, by it or by other tasks.
pub(super) async fn while_sending<T: Default, R>(
    stream: &dyn Stream,
    sender: &RefCell<Sender<T>>,
    mut sent: impl FnMut(IoBuf, T),
    work: impl Future<Output = Result<R, Error>>,
) -> Result<R, Error> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        let waker = sender.borrow_mut().waker.take();
        if let Poll::Ready(result) = work.as_mut().poll(cx) {
            return Poll::Ready(result);
        }
        let mut sender = sender.borrow_mut();
        if sender.poll_flush(cx, stream, &mut sent)?.is_ready() {
            let reusable = waker.filter(|waker| waker.will_wake(cx.waker()));
            sender.waker = Some(reusable.unwrap_or_else(|| cx.waker().clone()));
        }
        Poll::Pending
    })
    .await
}
