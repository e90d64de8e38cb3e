//! NVMe/TCP's framing without digests, for peers that share none of the product's code.

use std::future::poll_fn;
use std::io::{IoSlice, IoSliceMut};

use forebay_net::Stream;
use forebay_nvme::tcp::PduKind;

pub fn pdu(kind: PduKind, flags: u8, fields: &[u8], data: &[u8]) -> Vec<u8> {
    let header_len = 8 + fields.len() as u8;
    let common = [kind.0, flags, header_len, if data.is_empty() { 0 } else { header_len }];
    [&common, &(u32::from(header_len) + data.len() as u32).to_le_bytes(), fields, data].concat()
}

pub async fn write_all(stream: &dyn Stream, mut bytes: &[u8]) -> Option<()> {
    while !bytes.is_empty() {
        bytes = &bytes[poll_fn(|cx| stream.poll_write(cx, &[IoSlice::new(bytes)])).await.ok()?..];
    }
    Some(())
}

/// A whole PDU, unless the connection ends.
pub async fn read_pdu(stream: &dyn Stream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 8];
    let mut filled = 0;
    while filled < bytes.len() {
        let read = poll_fn(|cx| stream.poll_read(cx, &mut [IoSliceMut::new(&mut bytes[filled..])]));
        filled += read.await.ok().filter(|len| *len > 0)?;
        if filled == 8 {
            bytes.resize(u32::from_le_bytes(bytes[4..8].try_into().unwrap()) as usize, 0);
        }
    }
    Some(bytes)
}
