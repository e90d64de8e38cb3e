//! How many threads a load may have, and how a launch spreads them over blocks and warps.

use forebay_gpu_client::Client;

/// The CPU build runs this many threads at once, and a timed run needs all of them to.
// limit: load.cpu-threads
const MAX_CPU_THREADS: u32 = 64;
// limit: load.gpu-threads
const MAX_GPU_THREADS: u32 = 1 << 16;
/// Meant to leave room for two more such kernels on a data-centre GPU. `accept` checks that its readers overlap.
// limit: load.sharing-warps
const MAX_CONCURRENT_WARPS: u32 = 256;
/// A block runs on one multiprocessor. Warps are packed into this many, so that most of the GPU stays free.
const BLOCKS: u32 = 16;
/// The kernel's launch bound.
const MAX_BLOCK_WARPS: u32 = 16;

pub struct Grid {
    pub blocks: u32,
    pub block_lanes: u32,
    /// How many lanes of each warp make requests. The others help to copy.
    pub active_lanes: u32,
}

impl Grid {
    /// On a GPU, threads are spread over two warps for each queue, since a warp copies its lanes' payloads
    /// one after the other.
    pub fn new(client: &Client, io_bytes: u64, threads: u32) -> Self {
        if client.gpu().is_none() {
            return Self { blocks: threads, block_lanes: 1, active_lanes: 1 };
        }
        let wanted_warps = (2 * client.queues()).min(BLOCKS * MAX_BLOCK_WARPS);
        let active_lanes = threads.div_ceil(wanted_warps).min(max_active_lanes(io_bytes));
        let warps = threads.div_ceil(active_lanes);
        let block_warps = warps.div_ceil(BLOCKS).min(MAX_BLOCK_WARPS);
        Self { blocks: warps.div_ceil(block_warps), block_lanes: 32 * block_warps, active_lanes }
    }
}

pub fn max_threads(client: &Client) -> u32 {
    if client.gpu().is_some() { MAX_GPU_THREADS } else { MAX_CPU_THREADS }
}

/// The same for a load that runs beside others.
pub fn max_concurrent_threads(client: &Client, io_bytes: u64) -> u32 {
    max_threads(client).min(MAX_CONCURRENT_WARPS * max_active_lanes(io_bytes))
}

/// A warp takes at most 32 ring slots at once, and each 4 KiB of an I/O needs one.
fn max_active_lanes(io_bytes: u64) -> u32 {
    (32 / io_bytes.div_ceil(4096)).max(1) as u32
}
