//! The device header, the built-in kernels and their CPU build.

pub mod load;
pub mod moves;
pub mod state;

use std::ffi::c_void;

/// The files that a kernel may include, by name.
pub const HEADERS: [(&str, &str); 2] = [
    ("forebay.cuh", include_str!("../include/forebay.cuh")),
    ("forebay_cpu.h", include_str!("../include/forebay_cpu.h")),
];

/// The source of the built-in kernels, for NVRTC.
pub const BUILTIN_SOURCE: &str = concat!(
    include_str!("../builtin/transfer.cu"),
    include_str!("../builtin/load.cu"),
    moves::source!(),
    include_str!("../builtin/teams.cuh")
);

/// What `FOREBAY_CPU_ENTRY` defines: runs a grid to its end, given a pointer to each argument. It returns
/// false if it could not start the threads.
pub type CpuEntry = unsafe extern "C" fn(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;

unsafe extern "C" {
    /// That of `builtin/call.hpp`, which has only a CPU build.
    pub fn forebay_launch_forebay_call(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_check_rows(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_rank_rows(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_end_replay(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_list(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_rows(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_columns(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_load(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_ping(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
    fn forebay_launch_forebay_transfer(grid: &[u32; 3], block: &[u32; 3], args: *mut *mut c_void) -> bool;
}

/// The built-in kernels by name, with their CPU build.
pub const BUILTIN: [(&str, CpuEntry); 9] = [
    ("forebay_check_rows", forebay_launch_forebay_check_rows),
    ("forebay_rank_rows", forebay_launch_forebay_rank_rows),
    ("forebay_end_replay", forebay_launch_forebay_end_replay),
    ("forebay_list", forebay_launch_forebay_list),
    ("forebay_rows", forebay_launch_forebay_rows),
    ("forebay_columns", forebay_launch_forebay_columns),
    ("forebay_load", forebay_launch_forebay_load),
    ("forebay_ping", forebay_launch_forebay_ping),
    ("forebay_transfer", forebay_launch_forebay_transfer),
];

/// Their names, and then those of the kernels that have no CPU build.
pub fn builtin_names() -> Vec<&'static str> {
    BUILTIN.iter().map(|(name, _)| *name).chain(["forebay_teams"]).collect()
}
