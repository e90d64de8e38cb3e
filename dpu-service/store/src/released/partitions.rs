//! The KV block store of format 1: a partition for each rank, with a header, an index and frames of one size.

use forebay_calls::{Error, Group, Key};
use zerocopy::FromBytes;
use zerocopy::little_endian::{U32, U64};

use super::Released;
use crate::disk::{BLOCK, Disk, read_index, read_or_zeros};
use crate::format::object::{MAX_OBJECT_BYTES, Object};
use crate::format::record::Value;
use crate::format::root::{Head, ROOT_BLOCKS};
use crate::index::Index;
use crate::index::values::MAX_VALUES;

const MAX_RANKS: u64 = 4096;
const MAX_FRAMES: u64 = 1 << 22;
const READ_BYTES: u64 = 256 << 10;

#[derive(FromBytes)]
#[repr(C)]
struct VolumeHeader {
    _magic: [u8; 8],
    version: U32,
    ranks: U32,
    partition_bytes: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct PartitionHeader {
    magic: [u8; 8],
    value_bytes: U64,
    frames: U64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    /// The start of a digest of 32 bytes.
    key: [u8; Key::MAX_BYTES],
    _rest_of_key: [u8; 16],
    checksum: U64,
    /// Zero if the frame is empty.
    used: U64,
    _reserved: [u8; 16],
}

pub(super) async fn load(disk: &dyn Disk, head: &Head) -> Result<Released, Error> {
    let (header, _) = VolumeHeader::read_from_prefix(&head.bytes).expect("two blocks");
    if header.version > 1 {
        return Err(Error::Newer(header.version.get()));
    }
    let ranks = u64::from(header.ranks.get());
    let partition_bytes = header.partition_bytes.get();
    let fits = ranks <= MAX_RANKS && ranks.saturating_mul(partition_bytes) < disk.size_bytes();
    if !fits || partition_bytes == 0 || !partition_bytes.is_multiple_of(BLOCK) {
        return Err(Error::Damaged);
    }
    let mut released = Released { index: Index::default(), metadata: Vec::new() };
    for rank in 0..ranks {
        load_partition(disk, rank, partition_bytes, &mut released).await?;
    }
    Ok(released)
}

/// One that was never opened has no header.
async fn load_partition(
    disk: &dyn Disk,
    rank: u64,
    len_bytes: u64,
    into: &mut Released,
) -> Result<(), Error> {
    let start = BLOCK + rank * len_bytes;
    let (header, _) =
        PartitionHeader::read_from_prefix(&read_or_zeros(disk, start, BLOCK).await?).expect("a block");
    let value_bytes = header.value_bytes.get();
    let frames = header.frames.get();
    if header.magic != *b"FOREBAYP" || !(1..=MAX_OBJECT_BYTES).contains(&value_bytes) || frames > MAX_FRAMES {
        return Ok(());
    }
    let index_bytes = frames * size_of::<Entry>() as u64;
    let frame_blocks = value_bytes.div_ceil(BLOCK);
    let first_frame = start / BLOCK + 1 + index_bytes.div_ceil(BLOCK);
    if frames == 0 || first_frame + frames * frame_blocks > (start + len_bytes) / BLOCK {
        return Ok(());
    }
    into.metadata.push((start / BLOCK).max(ROOT_BLOCKS)..first_frame);
    let mut frame = first_frame;
    // A block at a time, so that one which was torn costs only its own entries.
    for done in (0..index_bytes).step_by(BLOCK as usize) {
        let entries = read_or_zeros(disk, start + BLOCK + done, BLOCK.min(index_bytes - done)).await?;
        for bytes in entries.chunks(size_of::<Entry>()) {
            let entry = Entry::read_from_bytes(bytes).expect("whole entries");
            if entry.used != 0 && into.index.values.len() < MAX_VALUES {
                let value = Value {
                    key: entry.key.into(),
                    object: Object::contiguous(frame, value_bytes),
                    version: entry.checksum.get() as u32 | 1,
                    used: entry.used.get().min(1 << 60),
                    group: Group::released(rank as u32),
                    checksum: Some(entry.checksum.get()),
                };
                into.index.values.insert(value, false);
            }
            frame += frame_blocks;
        }
        disk.yield_now().await;
    }
    Ok(())
}

/// SplitMix64's output for a step, from the seed 0.
fn weight(step: u64) -> u64 {
    let bits = (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Whether a frame holds what its entry says. The checksum weighs each 32-bit word by its place in the volume.
pub(crate) async fn has_checksum(disk: &dyn Disk, object: &Object, checksum: u64) -> Result<bool, Error> {
    let mut sum = 0u64;
    for piece in object.locate(0..object.size_bytes) {
        for offset in piece.clone().step_by(READ_BYTES as usize) {
            let bytes = match read_index(disk, offset, READ_BYTES.min(piece.end - offset)).await {
                Err(Error::Damaged) => return Ok(false),
                bytes => bytes?,
            };
            for (step, word) in (offset / 4..).zip(bytes.chunks(4)) {
                let word = word.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
                sum = sum.wrapping_add(word.wrapping_mul(weight(step)));
            }
            disk.yield_now().await;
        }
    }
    Ok(sum == checksum)
}
