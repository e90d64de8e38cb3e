//! `forebay::Client` as the host lays it out in the kernels' memory. Addresses are the kernels' own.

use std::mem::offset_of;
use std::time::Duration;

use forebay_queue::{Layout, MAX_REGIONS};
use zerocopy::{FromZeros, Immutable, IntoBytes};

// limit: state.volume-buckets
const VOLUME_BUCKETS: usize = 4096;
/// One bucket stays empty, which ends a search.
pub const MAX_VOLUMES: usize = VOLUME_BUCKETS - 1;

const REGIONS: usize = 128;
const VOLUMES: usize = REGIONS + 16 * MAX_REGIONS as usize;
const QUEUES: usize = (VOLUMES + 16 * VOLUME_BUCKETS).next_multiple_of(256);

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    version: u32,
    queue_count: u32,
    depth: u32,
    region_count: u32,
    deadline_ns: u64,
    poison: u64,
    abort: u64,
    doorbells: u64,
    progress: u64,
    completions: u64,
    entries: u64,
    held: u64,
    staging: u64,
    queues: u64,
    activity: u64,
    nonce: u64,
    drafts: u64,
    queue_step: u32,
    reserved: u32,
}

const _: () = assert!(offset_of!(Head, region_count) == 12 && offset_of!(Head, abort) == 32);
const _: () = assert!(offset_of!(Head, queues) == 88 && offset_of!(Head, nonce) == 104 && VOLUMES == 4224);

/// Bytes to store at an offset from the start of the state.
pub struct Patch {
    pub offset: usize,
    pub bytes: Vec<u8>,
}

/// The size of the state, which must start out zeroed and be aligned to 256 bytes.
pub fn len_bytes(layout: Layout) -> usize {
    QUEUES + 256 * layout.queues() as usize
}

/// Sets up the state at `address` for the rings at `rings`. Without `staging`, the path is direct. `nonce` is random.
pub fn initialize(
    address: u64,
    layout: Layout,
    rings: u64,
    staging: Option<u64>,
    deadline: Duration,
    nonce: u64,
) -> Patch {
    let head = Head {
        version: forebay_queue::VERSION,
        queue_count: layout.queues(),
        depth: layout.depth(),
        region_count: 1,
        deadline_ns: deadline.as_nanos() as u64,
        poison: 0,
        abort: rings + Layout::ABORT,
        doorbells: rings + layout.doorbell(0),
        progress: rings + layout.progress(0),
        completions: rings + layout.completion(0, 0),
        entries: rings + layout.entry(0, 0),
        held: rings + layout.held(0, 0),
        staging: staging.unwrap_or(0),
        queues: address + QUEUES as u64,
        activity: 0,
        nonce,
        drafts: 0,
        queue_step: queue_step(layout.queues()),
        reserved: 0,
    };
    Patch { offset: 0, bytes: head.as_bytes().to_vec() }
}

/// How far apart the queues of neighbouring warps are. Each reactor has a range of the queues. Any number of warps is
/// spread evenly over those by a step that, like the golden section, leaves small quotients in Euclid's algorithm.
fn queue_step(queues: u32) -> u32 {
    let divisor_and_cost = |&step: &u32| {
        let (mut divisor, mut rest, mut cost) = (queues, step, 0);
        while rest > 0 {
            (divisor, rest, cost) = (rest, divisor % rest, cost + (divisor / rest).pow(2));
        }
        (divisor, cost)
    };
    (1..=queues).min_by_key(divisor_and_cost).expect("there is a queue")
}

/// The offset of a 64-bit word: zero, or the status with which every call fails from now on.
pub const POISON: usize = offset_of!(Head, poison);

/// Sets a region, or with a length of zero clears it. `region_count` exceeds every region in use.
pub fn set_region(region: u32, address: u64, len_bytes: u64, region_count: u32) -> [Patch; 2] {
    assert!((1..MAX_REGIONS).contains(&region) && region_count <= MAX_REGIONS);
    [
        Patch { offset: REGIONS + 16 * region as usize, bytes: [address, len_bytes].as_bytes().to_vec() },
        Patch { offset: offset_of!(Head, region_count), bytes: region_count.as_bytes().to_vec() },
    ]
}

#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Bucket {
    nsid: u32,
    block_shift: u32,
    size_bytes: u64,
}

/// The volumes that kernels know. Entries never move, so running kernels can read on during an update.
pub struct Volumes {
    buckets: Vec<Bucket>,
    count: usize,
}

impl Default for Volumes {
    fn default() -> Self {
        Self { buckets: vec![Bucket::new_zeroed(); VOLUME_BUCKETS], count: 0 }
    }
}

impl Volumes {
    /// Adds or updates a volume, unless [`MAX_VOLUMES`] others are known.
    pub fn set(&mut self, nsid: u32, block_size: u32, size_bytes: u64) -> Option<Patch> {
        let mut probes = (0..VOLUME_BUCKETS).map(|step| (nsid as usize + step) % VOLUME_BUCKETS);
        let index = probes.find(|index| [0, nsid].contains(&self.buckets[*index].nsid))?;
        if self.buckets[index].nsid == 0 {
            self.count = Some(self.count + 1).filter(|count| *count <= MAX_VOLUMES)?;
        }
        self.buckets[index] = Bucket { nsid, block_shift: block_size.ilog2(), size_bytes };
        Some(Patch { offset: VOLUMES + 16 * index, bytes: self.buckets[index].as_bytes().to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_reactor_gets_two_warps_more_than_its_share_of_the_default_queues() {
        for reactors in 1..=64 {
            let (queues, mut warps_of) = (8 * reactors, vec![0; reactors as usize]);
            let step = queue_step(queues);
            for warp in 0..queues {
                let warps = &mut warps_of[(warp * step % queues / 8) as usize];
                *warps += 1;
                assert!(*warps <= (warp + 1).div_ceil(reactors) + 1, "warp {warp} of {reactors} reactors");
            }
            assert_eq!(warps_of, vec![8; reactors as usize]);
        }
    }
}
