//! The catalogue of format 1: a root, a lease, and two areas for a table of files.
//!
//! The area that is not in use holds the first log, even if the volume has no other free block. For that, a file's
//! record must be no longer than its entry in the table, which is why these files get short keys.

use std::borrow::Cow;

use crc_fast::crc32_iscsi;
use forebay_calls::{Error, Key, check_name};
use zerocopy::FromBytes;
use zerocopy::little_endian::{U16, U32, U64};

use super::Released;
use crate::disk::{BLOCK, Disk, read_index};
use crate::format::object::Object;
use crate::format::root::{Head, ROOT_BLOCKS};
use crate::index::Index;

const MAX_TABLE_BYTES: u64 = 4 << 20;
const READ_BYTES: u64 = 1 << 20;

#[derive(FromBytes)]
#[repr(C)]
struct Root {
    _magic: [u8; 8],
    version: U32,
    table_capacity: U32,
    generation: U64,
    table_len: U32,
    table_crc: U32,
    crc: U32,
}

/// Followed by the name.
#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    offset: U64,
    size_bytes: U64,
    id: U64,
    name_len: U16,
}

pub(super) async fn load(disk: &dyn Disk, head: &Head) -> Result<Released, Error> {
    let (root, _) = Root::read_from_prefix(&head.bytes).expect("two blocks");
    if root.version > 1 {
        return Err(Error::Newer(root.version.get()));
    }
    let capacity = u64::from(root.table_capacity.get());
    let len = u64::from(root.table_len.get());
    let fits = len <= capacity && capacity <= MAX_TABLE_BYTES && capacity.is_multiple_of(BLOCK);
    if root.crc != crc32_iscsi(&head.bytes[..32]) || !fits {
        return Err(Error::Damaged);
    }
    let offset = ROOT_BLOCKS * BLOCK + root.generation.get() % 2 * capacity;
    let mut table = Vec::new();
    for done in (0..len).step_by(READ_BYTES as usize) {
        table.extend(&*read_index(disk, offset + done, READ_BYTES.min(len - done)).await?);
    }
    let index = (root.table_crc == crc32_iscsi(&table)).then(|| decode(&table)).flatten();
    let table_blocks = (len > 0).then(|| offset / BLOCK..(offset + len).div_ceil(BLOCK));
    Ok(Released { index: index.ok_or(Error::Damaged)?, metadata: table_blocks.into_iter().collect() })
}

fn decode(mut table: &[u8]) -> Option<Index> {
    let mut index = Index::default();
    while !table.is_empty() {
        let (entry, rest) = Entry::read_from_prefix(table).ok()?;
        let (name, rest) = rest.split_at_checked(entry.name_len.get().into())?;
        let name = str::from_utf8(name).ok().filter(|name| check_name(name).is_ok())?;
        let object = Object::contiguous(entry.offset.get() / BLOCK, entry.size_bytes.get());
        if !entry.offset.get().is_multiple_of(BLOCK) || !object.is_well_formed() {
            return None;
        }
        // The same table always gives the same keys. The step keeps a table of equal identifiers quick.
        let step = 2 * index.files.len() as u32 + 1;
        let numbers = (0..).map(|count: u32| (entry.id.get() as u32).wrapping_add(count.wrapping_mul(step)));
        let mut keys = numbers.filter_map(|number| Key::new(&number.to_le_bytes()));
        let key = keys.find(|key| index.files.get(key).is_none())?;
        index.files.put(name, key, Cow::Owned(object));
        table = rest;
    }
    Some(index)
}
