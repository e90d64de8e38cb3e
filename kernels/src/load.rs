//! The arguments and results of the kernel in `builtin/load.cu`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Values of [`Plan::action`].
pub const CHECK: u32 = 0;
pub const RECORD: u32 = 1;
pub const WRITE: u32 = 2;

/// Eight to each doubling of the latency.
pub const BUCKETS: usize = 512;

/// The latency in the middle of a bucket.
pub fn bucket_ns(bucket: usize) -> f64 {
    2f64.powi(bucket as i32 / 8) * (8.5 + (bucket % 8) as f64) / 8.0
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Plan {
    pub first_unit: u64,
    pub units: u64,
    pub unit_bytes: u64,
    pub duration_ns: u64,
    pub seed: u64,
    pub nsid: u32,
    pub action: u32,
}

#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tally {
    pub operations: u64,
    pub mismatches: u64,
    /// The time spent inside calls, summed over the threads.
    pub waited_ns: u64,
    pub failure: u32,
    reserved: u32,
    /// How many operations fell in each bucket.
    pub latencies: [u64; BUCKETS],
}

const _: () = assert!(size_of::<Plan>() == 48 && size_of::<Tally>() == 4128);
