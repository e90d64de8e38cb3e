//! Data that says whose it is. A cell repeats one stamp, so a fragment of it gives its owner away too.

use forebay_block::{IoBuf, MAX_IO_BYTES};

/// The unit of the model, which every disk writes whole. Rings read and write cells, and hosts whole blocks.
pub const CELL: u64 = 512;
pub const BLOCK: u64 = 4096;
pub const BLOCK_CELLS: u64 = BLOCK / CELL;

const MAGIC: [u8; 4] = *b"\xf0rby";
const STAMP_BYTES: usize = 16;
/// Stands for a volume in the stamps of [`soil_pool`].
const NO_VOLUME: usize = 0xdead;

/// What `version` puts in a cell. Version 0 is zeros.
pub fn content(volume: usize, cell: u64, version: u32) -> Vec<u8> {
    let stamp = [MAGIC, (volume as u32).to_le_bytes(), (cell as u32).to_le_bytes(), version.to_le_bytes()];
    match version {
        0 => vec![0; CELL as usize],
        _ => stamp.as_flattened().repeat(CELL as usize / STAMP_BYTES),
    }
}

/// The version that `bytes` are, if they belong in that cell.
pub fn version_of(volume: usize, cell: u64, bytes: &[u8]) -> Option<u32> {
    let version = u32::from_le_bytes(bytes.as_chunks().0[3]);
    (bytes == content(volume, cell, version)).then_some(version)
}

/// The volume of the first stamp in `bytes` that is not of `own`.
pub fn foreign_volume(bytes: &[u8], own: Option<usize>) -> Option<usize> {
    let is_marked = |piece: &&[u8]| piece.contains(&MAGIC[0]);
    let stamps = bytes.chunks(CELL as usize).filter(is_marked).flat_map(|piece| piece.windows(8));
    let volumes = stamps.filter_map(|it| Some(u32::from_le_bytes(*it.strip_prefix(&MAGIC)?.first_chunk()?)));
    volumes.map(|volume| volume as usize).find(|volume| Some(*volume) != own)
}

/// Leaves stamps in this thread's free buffers, as a service that has run for long would have.
pub fn soil_pool() {
    let stale = content(NO_VOLUME, 0, 1).repeat(MAX_IO_BYTES / CELL as usize);
    let sizes = (12..=MAX_IO_BYTES.ilog2()).map(|shift| 1 << shift);
    let buffers = sizes.flat_map(|size| std::iter::repeat_n(size, (MAX_IO_BYTES / size).min(32)));
    drop(buffers.map(|size| IoBuf::copy_of(&stale[..size])).collect::<Vec<_>>());
}
