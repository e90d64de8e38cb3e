//! Queue entries: Base, "Common Command Format" and "Common Completion Queue Entry".

use core::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};

use crate::Status;

/// The NSID that stands for every namespace.
pub const ALL_NAMESPACES: u32 = u32::MAX;

open_enum! {
    /// Admin and I/O queues give the same values different meanings.
    Opcode(u8) {
        FLUSH = 0x00,
        WRITE = 0x01,
        READ = 0x02,
        WRITE_ZEROES = 0x08,
        DATASET_MANAGEMENT = 0x09,
        RESERVATION_REGISTER = 0x0d,
        RESERVATION_REPORT = 0x0e,
        RESERVATION_ACQUIRE = 0x11,
        RESERVATION_RELEASE = 0x15,
        /// Forebay's own: Reservation Acquire with Preempt and Abort, which also ends the controllers of the
        /// hosts whose registrations it takes.
        EVICT = 0x81,

        GET_LOG_PAGE = 0x02,
        IDENTIFY = 0x06,
        ABORT = 0x08,
        SET_FEATURES = 0x09,
        GET_FEATURES = 0x0a,
        ASYNC_EVENT_REQUEST = 0x0c,
        KEEP_ALIVE = 0x18,
        /// Forebay's own; see [`crate::admin::Fence`].
        FENCE = 0xc0,

        FABRICS = 0x7f,
    }
}

open_enum! {
    /// The type of a Fabrics command.
    FabricsKind(u8) {
        PROPERTY_SET = 0x00,
        CONNECT = 0x01,
        PROPERTY_GET = 0x04,
        AUTHENTICATION_SEND = 0x05,
        AUTHENTICATION_RECEIVE = 0x06,
    }
}

impl FabricsKind {
    pub(crate) fn command(self) -> Command {
        Command::new(Opcode::FABRICS, self.0.into())
    }
}

open_enum! {
    /// A descriptor's type and subtype.
    SglKind(u8) {
        /// The data follows the command in its capsule.
        IN_CAPSULE = 0x01,
        /// The data is in the host's memory, under an RDMA key.
        KEYED = 0x40,
        /// The same, and the response invalidates the key.
        KEYED_INVALIDATE = 0x4f,
        /// The transport moves the data in its own messages.
        TRANSPORT = 0x5a,
    }
}

wire_struct! {
    /// Base, "Scatter Gather List".
    Sgl[16] {
        pub address: U64,
        pub len_bytes: U32,
        pub reserved: [u8; 3],
        pub kind: SglKind,
    }
}

impl Sgl {
    pub fn new(kind: SglKind, len_bytes: u32) -> Self {
        Self { kind, len_bytes: len_bytes.into(), ..Self::default() }
    }

    /// Where the data lies among the `capsule_len` bytes that follow its command, or why it cannot lie there.
    pub fn range_in_capsule(self, transfer: Transfer, capsule_len: usize) -> Result<Range<usize>, Status> {
        if self.kind != SglKind::IN_CAPSULE || transfer != Transfer::ToController {
            return Err(Status::SGL_TYPE_INVALID.do_not_retry());
        }
        let start = usize::try_from(self.address.get()).ok().filter(|start| *start <= capsule_len);
        let start = start.ok_or(Status::SGL_OFFSET_INVALID.do_not_retry())?;
        let end = start.saturating_add(self.len_bytes.get() as usize);
        (end <= capsule_len).then_some(start..end).ok_or(Status::DATA_SGL_LENGTH_INVALID.do_not_retry())
    }
}

/// Which way a command's data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    None,
    ToController,
    ToHost,
    Both,
}

wire_struct! {
    Command[64] {
        pub opcode: Opcode,
        pub flags: u8,
        pub cid: U16,
        /// A Fabrics command has its type in the low byte.
        pub nsid: U32,
        pub reserved: [u8; 16],
        pub sgl @ 24: Sgl,
        pub cdw10 @ 40: U32,
        pub cdw11: U32,
        pub cdw12: U32,
        pub cdw13: U32,
        pub cdw14: U32,
        pub cdw15: U32,
    }
}

impl Command {
    const USES_SGL: u8 = 0x40;
    const FUSED: u8 = 0x03;

    pub fn new(opcode: Opcode, nsid: u32) -> Self {
        Self { opcode, flags: Self::USES_SGL, nsid: nsid.into(), ..Self::default() }
    }

    pub fn is_fused(&self) -> bool {
        self.flags & Self::FUSED != 0
    }

    pub fn fabrics_kind(&self) -> Option<FabricsKind> {
        (self.opcode == Opcode::FABRICS).then_some(FabricsKind(self.nsid.get() as u8))
    }

    #[inline]
    pub fn transfer(&self) -> Transfer {
        match self.fabrics_kind().map_or(self.opcode.0, |kind| kind.0) & 3 {
            0 => Transfer::None,
            1 => Transfer::ToController,
            2 => Transfer::ToHost,
            _ => Transfer::Both,
        }
    }
}

pub(crate) fn join(low: U32, high: U32) -> u64 {
    u64::from(low.get()) | u64::from(high.get()) << 32
}

pub(crate) fn split(value: u64) -> (U32, U32) {
    ((value as u32).into(), ((value >> 32) as u32).into())
}

wire_struct! {
    Completion[16] {
        pub result: U64,
        pub sq_head: U16,
        pub sq_id: U16,
        pub cid: U16,
        /// The status, above a phase tag that fabrics do not use.
        pub status_and_phase: U16,
    }
}

impl Completion {
    /// The head pointer of a queue that runs without flow control.
    pub const NO_FLOW_CONTROL: u16 = 0xffff;

    pub fn new(cid: u16, status: Status, result: u64) -> Self {
        let status_and_phase = (status.0 << 1).into();
        Self { result: result.into(), cid: cid.into(), status_and_phase, ..Self::default() }
    }

    pub fn status(&self) -> Status {
        Status(self.status_and_phase.get() >> 1)
    }
}
