//! The arguments of the ready-made kernels. `builtin/moves.cu` describes their fields.

use zerocopy::{FromZeros, Immutable, IntoBytes};

macro_rules! source {
    () => {
        concat!(
            include_str!("../builtin/moves.cu"),
            include_str!("../builtin/sharing.cuh"),
            include_str!("../builtin/rows.cuh"),
            include_str!("../builtin/list.cuh"),
            include_str!("../builtin/columns.cuh")
        )
    };
}
pub(crate) use source;

/// Those that also have a CPU build.
pub const SOURCE: &str = source!();
pub const KERNELS: [&str; 5] =
    ["forebay_check_rows", "forebay_rank_rows", "forebay_rows", "forebay_columns", "forebay_list"];

// limit: moves.round-bytes
pub const ROUND_BYTES: u64 = 128 << 10;
pub const TEAM_WARPS: u64 = 4;
pub const BAD_INDEX: u16 = 0x8001;
/// What the host trips a latch with.
pub const INTERRUPTED: u64 = 2;

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Launch {
    pub client: u64,
    pub failure: u64,
    pub claims: u64,
    pub latch: u64,
    pub other_latch: u64,
    pub alarm: u64,
    pub bounce: u64,
    pub bounce_slots: u32,
    pub bounce_region: u32,
    pub opcode: u32,
    pub nsid: u32,
    pub lanes: u32,
    pub summed: u32,
    pub takes_turns: u32,
    pub checks_indices: u32,
}

#[derive(Clone, Copy, Default, PartialEq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    pub key: [u8; 16],
    pub key_len: u32,
    pub version: u32,
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rows {
    pub offset: u64,
    pub stride: u64,
    pub row_bytes: u64,
    pub table_rows: u64,
    pub count: u64,
    pub parts_per_row: u64,
    pub data: u64,
    pub indices: u64,
    pub index_bytes: u32,
    pub region: u32,
    pub last: u64,
    pub buckets: u64,
    pub target: Target,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Part {
    pub offset: u64,
    pub data: u64,
    pub len: u32,
    pub region: u32,
    pub run_bytes: u32,
    pub volume_stride: u32,
    /// A part that is summed has no runs.
    pub memory_stride_or_sum: u64,
    pub target: Target,
}

const _: () = assert!(size_of::<Launch>() == 88 && size_of::<Rows>() == 112 && size_of::<Part>() == 64);
