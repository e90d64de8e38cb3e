//! Volumes as release 0.1 wrote them, with no block to spare. This follows `docs/formats.md`, and not the service.

use std::rc::Rc;

use crc_fast::crc32_iscsi;
use forebay_block::IoBuf;
use forebay_calls::{Key, Kind};
use forebay_reactor::Simulation;

use super::contents::{bytes_of, numbered};
use super::files::Names;
use super::service::Service;
use super::world::{BLOCK, Offer, World};

pub const FOLDER: &str = "released";
const TABLE_BYTES: u64 = 4 * BLOCK;
const VALUE_BYTES: u64 = BLOCK + 6;

fn place(image: &mut [u8], offset: u64, parts: &[&[u8]]) {
    let bytes = parts.concat();
    image[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
}

/// Empty files with long names fill its table.
fn catalogue(world: &World, image: &mut [u8]) -> Names {
    let mut names = Names::new();
    let mut table = Vec::new();
    let mut offset = 2 * BLOCK + 2 * TABLE_BYTES;
    for id in 1u64 << 32 | 1.. {
        let size_bytes = world.pick_size().min(image.len() as u64 - offset);
        let room = (TABLE_BYTES as usize - table.len()).saturating_sub(26);
        let folder = if size_bytes > 0 { FOLDER } else { "unused" };
        let width = if offset == image.len() as u64 { room.min(1000).saturating_sub(7) } else { 12 };
        if width < 12 {
            break;
        }
        let name = format!("{folder}/{id:0>width$}");
        let key = Key::new(&id.to_le_bytes()[..4]).unwrap();
        place(image, offset, &[&bytes_of(key, 0..size_bytes)]);
        table.extend([offset, size_bytes, id].map(u64::to_le_bytes).as_flattened());
        table.extend([&(name.len() as u16).to_le_bytes(), name.as_bytes()].concat());
        names.extend((size_bytes > 0).then_some((name, (key, size_bytes))));
        offset += size_bytes.next_multiple_of(BLOCK);
    }
    let generation = world.random.below(2);
    let [version, capacity, len, crc] =
        [1, TABLE_BYTES as u32, table.len() as u32, crc32_iscsi(&table)].map(u32::to_le_bytes);
    let root = [&b"FOREBAYF"[..], &version, &capacity, &generation.to_le_bytes(), &len, &crc].concat();
    place(image, 0, &[&root, &crc32_iscsi(&root).to_le_bytes()]);
    // A writer has died with its lease.
    (0..8).for_each(|sector| place(image, BLOCK + sector * 512, &[b"FBLS"]));
    place(image, 2 * BLOCK + generation * TABLE_BYTES, &[&table]);
    names
}

fn checksum(offset: u64, bytes: &[u8]) -> u64 {
    let weigh = |(word, step): (&[u8], u64)| {
        let mut bits = (step + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
            bits = (bits ^ bits >> shift).wrapping_mul(factor);
        }
        bits.wrapping_mul(u32::from_le_bytes(*[word, &[0; 3]].concat().first_chunk().unwrap()).into())
    };
    bytes.chunks(4).zip(offset / 4..).map(weigh).fold(0, u64::wrapping_add)
}

/// One partition, whose frames hold the keys from 0 on. The last is the most recently used, and disagrees with its
/// entry.
fn partitions(world: &World, image: &mut [u8]) -> u64 {
    let partition_bytes = image.len() as u64 - BLOCK;
    let frames = (partition_bytes - 2 * BLOCK) / (2 * BLOCK + 64);
    place(image, 0, &[b"FOREBAYK", &1u32.to_le_bytes(), &1u32.to_le_bytes(), &partition_bytes.to_le_bytes()]);
    place(image, BLOCK, &[b"FOREBAYP", &VALUE_BYTES.to_le_bytes(), &frames.to_le_bytes(), &[9; 16]]);
    for frame in 0..frames {
        let offset = 2 * BLOCK + (frames * 64).next_multiple_of(BLOCK) + frame * 2 * BLOCK;
        let (key, stamp) = (numbered(frame), world.new_stamp());
        let bytes = bytes_of(stamp, 0..VALUE_BYTES);
        let sum = checksum(offset, &bytes).to_le_bytes();
        place(image, 2 * BLOCK + frame * 64, &[key.as_bytes(), &[5; 16], &sum, &(frame + 1).to_le_bytes()]);
        place(image, offset + u64::from(frame + 1 == frames), &[&bytes]);
        world
            .offers
            .borrow_mut()
            .insert(stamp, Offer { key, size_bytes: VALUE_BYTES, clearings_before: Some(0) });
    }
    frames
}

/// Gives the files in [`FOLDER`], or how many KV blocks there are.
pub fn write(simulation: &Simulation, world: &Rc<World>) -> (Names, u64) {
    let mut image = IoBuf::zeroed((world.blocks.get() * BLOCK) as usize);
    let stored = match world.kind {
        Kind::Objects => (catalogue(world, &mut image), 0),
        Kind::Cache => (Names::new(), partitions(world, &mut image)),
    };
    let service = Service::start(simulation, world, false);
    let channel = service.volume.device().unwrap().channel(&service.reactors[0]);
    simulation
        .block_on(&service.reactors[0], async move { channel.write(0, &mut image, false).await })
        .unwrap();
    service.stop(simulation);
    stored
}
