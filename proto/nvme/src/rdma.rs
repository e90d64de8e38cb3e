//! NVMe/RDMA, "RDMA Private Data Format", and the data pointers that name a host's memory.

use zerocopy::little_endian::{U16, U32, U64};

use crate::{Sgl, SglKind};

/// "Transport Specific Address Subtype" in a discovery record: a reliable, connected queue pair, on any
/// provider, made by the RDMA IP connection manager.
pub const ADDRESS_SUBTYPE: [u8; 3] = [1, 1, 1];

wire_struct! {
    ConnectRequest[32] {
        pub format: U16,
        pub qid: U16,
        pub host_receive_entries: U16,
        /// Zero-based, unlike the other sizes.
        pub host_send_size: U16,
        /// Zero for an admin queue.
        pub cntlid: U16,
        pub reserved: [u8; 22],
    }
}

wire_struct! {
    ConnectAccept[32] {
        pub format: U16,
        pub controller_receive_entries: U16,
        pub reserved: [u8; 28],
    }
}

wire_struct! {
    ConnectReject[4] {
        pub format: U16,
        pub status: U16,
    }
}

impl ConnectReject {
    pub const INVALID_LENGTH: u16 = 1;
    pub const INVALID_FORMAT: u16 = 2;
    pub const INVALID_SEND_SIZE: u16 = 4;
    pub const INVALID_RECEIVE_SIZE: u16 = 5;
    pub const NO_RESOURCES: u16 = 6;

    pub fn new(status: u16) -> Self {
        Self { status: status.into(), ..Self::default() }
    }

    pub fn reason(&self) -> &'static str {
        match self.status.get() {
            Self::INVALID_LENGTH => "invalid length of private data",
            Self::INVALID_FORMAT => "unknown format",
            3 => "invalid queue ID",
            Self::INVALID_SEND_SIZE => "invalid send queue size",
            Self::INVALID_RECEIVE_SIZE => "invalid receive queue size",
            Self::NO_RESOURCES => "no resources",
            7 | 8 => "invalid limit on RDMA READs",
            9 => "invalid controller ID",
            _ => "no known reason",
        }
    }
}

wire_struct! {
    /// Base, "Keyed SGL Data Block descriptor".
    KeyedSgl[16] {
        pub address: U64,
        len_bytes: [u8; 3],
        pub key @ 11: U32,
        pub kind: SglKind,
    }
}

impl KeyedSgl {
    /// The length has 24 bits.
    #[inline]
    pub fn new(kind: SglKind, address: u64, len_bytes: u32, key: u32) -> Self {
        let [low, middle, high, beyond] = len_bytes.to_le_bytes();
        assert_eq!(beyond, 0, "a transfer of 16 MiB or more");
        Self { address: address.into(), len_bytes: [low, middle, high], key: key.into(), kind }
    }

    pub fn of(sgl: Sgl) -> Option<Self> {
        matches!(sgl.kind, SglKind::KEYED | SglKind::KEYED_INVALIDATE).then(|| zerocopy::transmute!(sgl))
    }

    pub fn len_bytes(&self) -> u32 {
        let [low, middle, high] = self.len_bytes;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

impl From<KeyedSgl> for Sgl {
    fn from(keyed: KeyedSgl) -> Self {
        zerocopy::transmute!(keyed)
    }
}
