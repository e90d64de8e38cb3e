//! The arguments of the kernels in `builtin/moves.cu`, which describes their fields.

use zerocopy::{Immutable, IntoBytes};

pub const SOURCE: &str = include_str!("../builtin/moves.cu");
pub const KERNELS: [&str; 3] = ["forebay_check_rows", "forebay_rows", "forebay_list"];

pub const ROUND_BYTES: u64 = 128 << 10;
pub const BAD_INDEX: u16 = 0x8001;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Launch {
    pub client: u64,
    pub failure: u64,
    pub bounce: u64,
    pub bounce_slots: u32,
    pub bounce_region: u32,
    pub opcode: u32,
    pub nsid: u32,
    pub lanes: u32,
    pub summed: u32,
}

#[derive(IntoBytes, Immutable)]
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
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Part {
    pub offset: u64,
    pub data: u64,
    pub len: u32,
    pub region: u32,
    pub sum: u64,
}

const _: () = assert!(size_of::<Launch>() == 48 && size_of::<Rows>() == 72 && size_of::<Part>() == 32);
