//! The checks of a PDU that both ends make alike: its lengths, its flags and its digests. No I/O.

use forebay_nvme::tcp::{CommonHeader, DIGEST_BYTES, Digests, Initialize, PduFlags, PduKind};

use crate::transport::Error;

/// Offsets in a PDU, by which a termination request names the field at fault.
pub(super) mod field {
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

#[derive(Clone, Copy)]
pub(super) struct Pdu {
    pub kind: PduKind,
    pub flags: PduFlags,
    pub data_len: usize,
}

pub(super) fn digest(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

/// Checks that a header's lengths and flags agree, and says how many bytes precede the data.
pub(super) fn measure(common: &CommonHeader, agreed: Digests) -> Result<(Pdu, usize), Error> {
    let kind = common.kind;
    let flags = PduFlags::from_bits(common.flags);
    let header_len =
        kind.header_len().ok_or_else(|| Error::field(field::KIND, "a PDU of an unknown type"))?;
    if usize::from(common.header_len) != header_len {
        return Err(Error::field(field::HEADER_LEN, "a header of the wrong length"));
    }
    if matches!(kind, PduKind::H2C_TERM_REQ | PduKind::C2H_TERM_REQ) {
        return Ok((Pdu { kind, flags: PduFlags::new(), data_len: 0 }, header_len));
    }
    let digests = if kind.has_digests() { agreed } else { Digests::new() };
    let bare_len = header_len + usize::from(digests.header()) * DIGEST_BYTES;
    let pdu_len = common.pdu_len.get() as usize;
    let has_data = pdu_len > bare_len;
    if flags.header_digest() != digests.header() || (has_data && flags.data_digest() != digests.data()) {
        return Err(Error::field(field::FLAGS, "digest flags other than those agreed on"));
    }
    if pdu_len == bare_len && !matches!(kind, PduKind::H2C_DATA | PduKind::C2H_DATA) {
        return Ok((Pdu { kind, flags, data_len: 0 }, bare_len));
    }
    if !has_data || !matches!(kind, PduKind::CAPSULE_CMD | PduKind::H2C_DATA | PduKind::C2H_DATA) {
        return Err(Error::field(field::PDU_LEN, "a PDU of the wrong length"));
    }
    let data_offset = usize::from(common.data_offset);
    match pdu_len.checked_sub(data_offset + usize::from(digests.data()) * DIGEST_BYTES) {
        Some(data_len @ 1..) if data_offset >= bare_len => Ok((Pdu { kind, flags, data_len }, data_offset)),
        _ => Err(Error::field(field::DATA_OFFSET, "data that starts outside its PDU")),
    }
}

/// Checks what an ICReq and an ICResp have in common.
pub(super) fn check_parameters(parameters: &Initialize) -> Result<(), Error> {
    if parameters.version.get() != 0 {
        return Err(Error::unsupported(field::VERSION, "an unknown PDU format version"));
    }
    if parameters.alignment > Initialize::MAX_ALIGNMENT {
        return Err(Error::field(field::ALIGNMENT, "an alignment that is too large"));
    }
    Ok(())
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
