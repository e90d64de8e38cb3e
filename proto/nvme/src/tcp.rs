//! NVMe/TCP, "Protocol Data Units". Each structure is what follows the common header in its PDU.

use bitfield_struct::bitfield;
use zerocopy::little_endian::{U16, U32};

pub const DIGEST_BYTES: usize = 4;
/// The data that every admin and Fabrics command may carry in its capsule.
// limit: tcp.admin-in-capsule-bytes
pub const ADMIN_IN_CAPSULE_BYTES: usize = 8192;

open_enum! {
    PduKind(u8) {
        IC_REQ = 0,
        IC_RESP = 1,
        H2C_TERM_REQ = 2,
        C2H_TERM_REQ = 3,
        CAPSULE_CMD = 4,
        CAPSULE_RESP = 5,
        H2C_DATA = 6,
        C2H_DATA = 7,
        R2T = 9,
    }
}

impl PduKind {
    /// The length of the whole header, if this is a kind that the specification defines.
    pub fn header_len(self) -> Option<usize> {
        match self {
            Self::IC_REQ | Self::IC_RESP => Some(128),
            Self::CAPSULE_CMD => Some(72),
            Self::H2C_TERM_REQ | Self::C2H_TERM_REQ | Self::CAPSULE_RESP => Some(24),
            Self::H2C_DATA | Self::C2H_DATA | Self::R2T => Some(24),
            _ => None,
        }
    }

    /// Whether digests apply to it, once they are agreed on.
    pub fn has_digests(self) -> bool {
        self >= Self::CAPSULE_CMD
    }
}

#[bitfield(u8)]
pub struct PduFlags {
    pub header_digest: bool,
    pub data_digest: bool,
    pub last: bool,
    /// On the last C2HData: the command succeeded, and no response follows.
    pub success: bool,
    #[bits(4)]
    __: u8,
}

wire_struct! {
    /// "PDU Common Header".
    CommonHeader[8] {
        pub kind: PduKind,
        pub flags: u8,
        pub header_len: u8,
        pub data_offset: u8,
        pub pdu_len: U32,
    }
}

#[bitfield(u8)]
#[derive(PartialEq, Eq)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
    #[bits(6)]
    __: u8,
}

wire_struct! {
    /// ICReq and ICResp.
    Initialize[120] {
        pub version: U16,
        /// Data sent to this side starts at a multiple of 4 bytes times one more than this.
        pub alignment: u8,
        pub digests: u8,
        /// From a host, MAXR2T less one. From a controller, MAXH2CDATA.
        pub limit: U32,
        pub reserved: [u8; 112],
    }
}

impl Initialize {
    pub const MAX_ALIGNMENT: u8 = 31;
}

wire_struct! {
    /// H2CData, C2HData and R2T.
    DataRange[16] {
        pub cid: U16,
        /// Chosen by an R2T and echoed by its H2CData.
        pub tag: U16,
        pub offset: U32,
        pub len_bytes: U32,
        pub reserved: [u8; 4],
    }
}

wire_struct! {
    /// H2CTermReq and C2HTermReq. The header at fault follows as data.
    Terminate[16] {
        pub status: U16,
        /// The offset of the field at fault, where the status names one.
        pub information: U32,
        pub reserved: [u8; 10],
    }
}

impl Terminate {
    pub const INVALID_HEADER_FIELD: u16 = 1;
    pub const SEQUENCE_ERROR: u16 = 2;
    pub const HEADER_DIGEST_ERROR: u16 = 3;
    pub const DATA_OUT_OF_RANGE: u16 = 4;
    pub const DATA_LIMIT_EXCEEDED: u16 = 5;
    pub const UNSUPPORTED_PARAMETER: u16 = 6;
}
