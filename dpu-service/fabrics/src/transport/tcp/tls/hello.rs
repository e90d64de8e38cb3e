//! Reads a ClientHello just far enough to learn which keys it offers: RFC 8446, 4.1.2 and 4.2.11. The
//! library then gets the same bytes, and checks them.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSliceMut};

use forebay_net::Stream;

/// The first byte from a host that speaks TLS. No PDU has this type.
pub(crate) const HANDSHAKE_RECORD: u8 = 22;
/// With their headers. A ClientHello with a post-quantum key share takes an eighth of it.
// limit: hello.records-bytes
const MAX_RECORDS_BYTES: usize = 16 << 10;
// limit: hello.identities
const MAX_IDENTITIES: usize = 8;
/// More than two NQNs and a digest take.
const MAX_IDENTITY_BYTES: usize = 600;
const PRE_SHARED_KEY: [u8; 2] = [0, 41];

pub(super) struct Hello {
    /// All that has been read.
    pub records: Vec<u8>,
    pub identities: Vec<String>,
}

impl Hello {
    /// Goes on from the first byte, which has been read.
    pub async fn read(stream: &dyn Stream) -> io::Result<Self> {
        let mut records = Vec::new();
        let mut message = Vec::new();
        loop {
            let mut header = [HANDSHAKE_RECORD; 5];
            read_exact(stream, &mut header[usize::from(records.is_empty())..]).await?;
            records.extend(header);
            let start = records.len();
            let len = usize::from(u16::from_be_bytes([header[3], header[4]]));
            if header[0] != HANDSHAKE_RECORD || start + len > MAX_RECORDS_BYTES {
                return Err(io::Error::other("the host's greeting is malformed or too long"));
            }
            records.resize(start + len, 0);
            read_exact(stream, &mut records[start..]).await?;
            message.extend(&records[start..]);
            if let Some(body) = message.get(1..).and_then(|mut rest| vector(&mut rest, 3)) {
                return Ok(Self { identities: identities(body).unwrap_or_default(), records });
            }
        }
    }
}

/// Takes a field that starts with its length, in so many bytes, off the front of `rest`.
fn vector<'a>(rest: &mut &'a [u8], len_bytes: usize) -> Option<&'a [u8]> {
    let len = rest.split_off(..len_bytes)?.iter().fold(0, |len, byte| len << 8 | usize::from(*byte));
    rest.split_off(..len)
}

fn identities(body: &[u8]) -> Option<Vec<String>> {
    // Past the version and the random bytes, and then the session, the suites and the compressions.
    let mut rest = body.get(2 + 32..)?;
    for len_bytes in [1, 2, 1] {
        vector(&mut rest, len_bytes)?;
    }
    let mut extensions = vector(&mut rest, 2)?;
    let mut offered = loop {
        let kind = extensions.split_off(..2)?;
        let mut data = vector(&mut extensions, 2)?;
        if kind == PRE_SHARED_KEY {
            break vector(&mut data, 2)?;
        }
    };
    let next = || {
        let identity = vector(&mut offered, 2)?;
        let _ticket_age = offered.split_off(..4)?;
        Some(String::from_utf8_lossy(&identity[..identity.len().min(MAX_IDENTITY_BYTES)]).into_owned())
    };
    Some(std::iter::from_fn(next).take(MAX_IDENTITIES).collect())
}

pub(super) fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection")
}

pub(crate) async fn read_exact(stream: &dyn Stream, mut buf: &mut [u8]) -> io::Result<()> {
    while !buf.is_empty() {
        match poll_fn(|cx| stream.poll_read(cx, &mut [IoSliceMut::new(buf)])).await? {
            0 => return Err(closed()),
            len => buf = &mut buf[len..],
        }
    }
    Ok(())
}
