//! The stored format: a root, the writers' lease, two places for the table of files, and then their data.

use std::time::Duration;

use crc_fast::crc32_iscsi;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::disk::BLOCK;
use crate::lease::LEASE;
use crate::{Disk, Error};

const TABLES: u64 = 2 * BLOCK;
const MAGIC: [u8; 8] = *b"FOREBAYF";
const VERSION: u32 = 1;
// limit: format.name-bytes
const MAX_NAME_BYTES: usize = 1024;
// limit: format.table-bytes
const MAX_TABLE_BYTES: u64 = 4 << 20;
/// A volume is blank if this much of its start is zeros. File systems and partition tables begin within it.
const BLANK_BYTES: u64 = 1 << 20;

/// A file's bytes follow each other in the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct File {
    pub name: String,
    pub offset: u64,
    pub size_bytes: u64,
    /// Tells it from an earlier or later file of the same name and place.
    pub id: u64,
}

/// It lies within one sector, so a write of it happens whole or not at all.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Root {
    magic: [u8; 8],
    version: U32,
    table_capacity: U32,
    generation: U64,
    table_len: U32,
    table_crc: U32,
    crc: U32,
}

/// Followed by the name.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    offset: U64,
    size_bytes: U64,
    id: U64,
    name_len: U16,
}

const _: () = assert!(size_of::<Root>() == 36 && size_of::<Record>() == 26);

impl Root {
    /// That of an empty catalogue.
    pub fn new(volume_bytes: u64) -> Self {
        let capacity = (volume_bytes / 256).clamp(4 * BLOCK, MAX_TABLE_BYTES).next_multiple_of(BLOCK) as u32;
        Self { magic: MAGIC, version: VERSION.into(), table_capacity: capacity.into(), ..Self::new_zeroed() }
            .sealed()
    }

    /// The root that follows this one, and publishes `table`.
    pub fn next(self, table: &[u8]) -> Self {
        let generation = self.generation.get().wrapping_add(1).into();
        let table_len = (table.len() as u32).into();
        Self { generation, table_len, table_crc: crc32_iscsi(table).into(), ..self }.sealed()
    }

    fn sealed(self) -> Self {
        Self { crc: crc32_iscsi(&self.as_bytes()[..32]).into(), ..self }
    }

    pub fn table_capacity(&self) -> u64 {
        self.table_capacity.get().into()
    }

    pub fn table_offset(&self) -> u64 {
        TABLES + self.generation.get() % 2 * self.table_capacity()
    }

    pub fn data_offset(&self) -> u64 {
        TABLES + 2 * self.table_capacity()
    }

    pub fn store(&self, disk: &dyn Disk) -> Result<(), Error> {
        let mut block = [0; BLOCK as usize];
        block[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        disk.write(0, &block)?;
        Ok(disk.flush()?)
    }
}

/// Names become paths when files are fetched, so none may lead out of its folder.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    let fault = if name.len() > MAX_NAME_BYTES {
        "it is longer than 1,024 bytes"
    } else if name.contains('\0') {
        "it holds a zero byte"
    } else if name.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        "it must be a relative path, with no part that is empty, `.` or `..`"
    } else {
        return Ok(());
    };
    Err(Error::BadName(name.into(), fault))
}

pub(crate) fn record_bytes(name: &str) -> u64 {
    (size_of::<Record>() + name.len()) as u64
}

pub(crate) fn encode<'a>(files: impl Iterator<Item = &'a File>) -> Vec<u8> {
    let encode = |File { name, offset, size_bytes, id }: &File| {
        let name_len = (name.len() as u16).into();
        let record =
            Record { offset: (*offset).into(), size_bytes: (*size_bytes).into(), id: (*id).into(), name_len };
        [record.as_bytes(), name.as_bytes()].concat()
    };
    files.flat_map(encode).collect()
}

fn decode(mut table: &[u8], data_offset: u64, volume_bytes: u64) -> Option<Vec<File>> {
    let mut files: Vec<File> = Vec::new();
    while !table.is_empty() {
        let (record, rest) = Record::read_from_prefix(table).ok()?;
        let (name, rest) = rest.split_at_checked(record.name_len.get().into())?;
        let name = str::from_utf8(name).ok()?;
        let offset = record.offset.get();
        let size_bytes = record.size_bytes.get();
        check_name(name).ok()?;
        let in_order = files.last().is_none_or(|last| last.name.as_str() < name);
        if !in_order || offset < data_offset || offset.checked_add(size_bytes)? > volume_bytes {
            return None;
        }
        files.push(File { name: name.into(), offset, size_bytes, id: record.id.get() });
        table = rest;
    }
    Some(files)
}

/// `None` for a blank volume.
pub(crate) fn load(disk: &dyn Disk) -> Result<Option<(Root, Vec<File>)>, Error> {
    // A writer can overtake a reader, so a fault counts only once the root has stood still.
    let mut root = read_root(disk)?;
    let mut still = 0;
    loop {
        match load_from(disk, root) {
            Err(Error::Damaged(_) | Error::Foreign(_)) if still < 3 => {}
            result => return result,
        }
        std::thread::sleep(Duration::from_millis(1));
        let before = std::mem::replace(&mut root, read_root(disk)?);
        still = if before == root { still + 1 } else { 0 };
    }
}

fn read_root(disk: &dyn Disk) -> Result<Root, Error> {
    let mut root = Root::new(0);
    disk.read(0, root.as_mut_bytes())?;
    Ok(root)
}

fn load_from(disk: &dyn Disk, root: Root) -> Result<Option<(Root, Vec<File>)>, Error> {
    let name = || disk.name().to_owned();
    let size = disk.size_bytes();
    if root.magic != MAGIC {
        let mut start = vec![0; size.min(BLANK_BYTES) as usize];
        disk.read(0, &mut start)?;
        // The first writer takes the lease before it writes a root.
        let mut blocks = start.chunks(BLOCK as usize).enumerate().filter(|(index, _)| *index != 1);
        let blank = blocks.all(|(_, block)| block == &[0; BLOCK as usize][..block.len()])
            && crate::lease::is_plausible(start.get(LEASE as usize..TABLES as usize).unwrap_or_default());
        return if blank { Ok(None) } else { Err(Error::Foreign(name())) };
    }
    if root.version.get() > VERSION {
        return Err(Error::Newer(name(), root.version.get()));
    }
    let fits = root.table_len <= root.table_capacity && root.table_capacity() <= MAX_TABLE_BYTES;
    if root != root.sealed() || !fits || root.data_offset() > size {
        return Err(Error::Damaged(name()));
    }
    let mut table = vec![0; root.table_len.get() as usize];
    disk.read(root.table_offset(), &mut table)?;
    let files =
        (crc32_iscsi(&table) == root.table_crc.get()).then(|| decode(&table, root.data_offset(), size));
    Ok(Some((root, files.flatten().ok_or_else(|| Error::Damaged(name()))?)))
}
