//! Lets gRPC's C core, and so its Python and C++ clients, call over a Unix socket. No I/O.
//!
//! It sends the socket's percent-encoded path as `:authority`, for which our HTTP/2 library resets the
//! stream. The header means nothing here, so its `%` become `-` on the way in. Lengths stay the same, and
//! with them both ends' compression tables.

/// RFC 9113, 3.4 and 4.1.
const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
/// The name as a literal, with its length, which is how the C core sends it. RFC 7541, 5.2.
const NAME: &[u8] = b"\x0a:authority";
const HUFFMAN_OR_MORE: u8 = 0x80;

/// Follows the bytes of a connection, however they are split.
pub(crate) struct AuthorityRewriter {
    header: [u8; FRAME_HEADER_BYTES],
    header_len: usize,
    /// Of the preface, or of a frame's payload.
    bytes_left: usize,
    /// `None` outside a frame of headers.
    field: Option<Field>,
}

#[derive(Clone, Copy)]
enum Field {
    /// So many bytes of [`NAME`] have matched.
    Name(usize),
    Length,
    /// A length of 127 or more. A socket's path needs no more than three bytes for it.
    LongLength {
        len: usize,
        shift: u32,
    },
    Value {
        bytes_left: usize,
    },
}

impl Default for AuthorityRewriter {
    fn default() -> Self {
        Self { header: [0; FRAME_HEADER_BYTES], header_len: 0, bytes_left: PREFACE_BYTES, field: None }
    }
}

impl AuthorityRewriter {
    pub fn rewrite(&mut self, mut bytes: &mut [u8]) {
        while let Some(first) = bytes.first() {
            if self.bytes_left > 0 {
                let (payload, rest) = bytes.split_at_mut(self.bytes_left.min(bytes.len()));
                self.bytes_left -= payload.len();
                bytes = rest;
                self.field = self.field.map(|field| payload.iter_mut().fold(field, Field::step));
                continue;
            }
            self.header[self.header_len] = *first;
            self.header_len = (self.header_len + 1) % FRAME_HEADER_BYTES;
            bytes = &mut bytes[1..];
            if let (0, [high, middle, low, kind, ..]) = (self.header_len, self.header) {
                self.bytes_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                self.field = (kind == HEADERS).then_some(Field::Name(0));
            }
        }
    }
}

impl Field {
    fn step(self, byte: &mut u8) -> Self {
        let low = usize::from(*byte & !HUFFMAN_OR_MORE);
        let is_flagged = *byte & HUFFMAN_OR_MORE != 0;
        match self {
            Self::Name(matched) if *byte == NAME[matched] && matched + 1 == NAME.len() => Self::Length,
            Self::Name(matched) if *byte == NAME[matched] => Self::Name(matched + 1),
            Self::Length if !is_flagged && low == 0x7f => Self::LongLength { len: low, shift: 0 },
            Self::Length if !is_flagged => Self::Value { bytes_left: low },
            Self::LongLength { len, shift: 0 } if is_flagged => Self::LongLength { len: len + low, shift: 7 },
            Self::LongLength { len, shift } if !is_flagged => {
                Self::Value { bytes_left: len + (low << shift) }
            }
            Self::Value { bytes_left: bytes_left @ 1.. } => {
                if *byte == b'%' {
                    *byte = b'-';
                }
                Self::Value { bytes_left: bytes_left - 1 }
            }
            _ => Self::Name(usize::from(*byte == NAME[0])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 0, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn only_the_authority_changes_wherever_reads_end() {
        for (length, len) in [(&[9][..], 9), (&[0x7f, 0], 127), (&[0x7f, 0x80 | 45, 1], 300)] {
            let block = |filler| [b"\x40", NAME, length, &vec![filler; len], b"%%"].concat();
            let stream = |filler| {
                let frames =
                    [frame(4, b""), frame(0, &block(b'%')), frame(HEADERS, &block(filler)), frame(0, b"%")];
                [vec![b'%'; PREFACE_BYTES], frames.concat()].concat()
            };
            for step in [1, 2, 7, 10, 4096] {
                let mut bytes = stream(b'%');
                let mut rewriter = AuthorityRewriter::default();
                bytes.chunks_mut(step).for_each(|chunk| rewriter.rewrite(chunk));
                assert_eq!(bytes, stream(b'-'));
            }
        }
    }
}
