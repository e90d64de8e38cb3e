//! The NVMe/TCP transport. A connection carries one queue and belongs to one reactor.

pub(crate) mod host;
mod receiver;
mod sender;
pub(crate) mod target;
mod tls;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_net::Stream;
use forebay_nvme::tcp::Terminate;

use sender::Sender;

/// How long a connection that is ending may take over its last PDUs.
const LINGER: Duration = Duration::from_secs(2);

/// Offsets in a PDU, by which a termination request names the field at fault.
mod field {
    pub const KIND: u32 = 0;
    pub const FLAGS: u32 = 1;
    pub const HEADER_LEN: u32 = 2;
    pub const DATA_OFFSET: u32 = 3;
    pub const PDU_LEN: u32 = 4;
    pub const VERSION: u32 = 8;
    pub const ALIGNMENT: u32 = 10;
    pub const DIGESTS: u32 = 11;
    pub const LIMIT: u32 = 12;
    pub const CID: u32 = 8;
    pub const TAG: u32 = 10;
    pub const DATA_LEN: u32 = 16;
    pub const RESPONSE_CID: u32 = 20;
}

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("the peer closed the connection")]
    Closed,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer ended the connection with NVMe/TCP error {0}")]
    Terminated(u16),
    /// The peer is owed a termination request.
    #[error("the peer sent {what}")]
    Protocol { status: u16, information: u32, what: &'static str },
}

impl Fault {
    fn new(status: u16, what: &'static str) -> Self {
        Self::Protocol { status, information: 0, what }
    }

    fn field(information: u32, what: &'static str) -> Self {
        Self::Protocol { status: Terminate::INVALID_HEADER_FIELD, information, what }
    }

    fn unsupported(information: u32, what: &'static str) -> Self {
        Self::Protocol { status: Terminate::UNSUPPORTED_PARAMETER, information, what }
    }
}

fn digest(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

/// Runs `work`, and after each of its turns sends all that has been queued, by it or by other tasks.
async fn while_sending<T, R>(
    stream: &dyn Stream,
    sender: &RefCell<Sender<T>>,
    mut sent: impl FnMut(IoBuf, T),
    work: impl Future<Output = Result<R, Fault>>,
) -> Result<R, Fault> {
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

#[cfg(test)]
mod tests {
    /// The examples of RFC 3720, whose CRC the specification uses.
    #[test]
    fn digests_match_the_published_examples() {
        assert_eq!(super::digest(&[0; 32]), [0xaa, 0x36, 0x91, 0x8a]);
        assert_eq!(super::digest(&[0xff; 32]), [0x43, 0xab, 0xa8, 0x62]);
    }
}
