//! What one launch moves, and its checked form for the kernels.

use forebay_kernels::moves::{self, Part, ROUND_BYTES, Target};
use forebay_nvme::Status;

use super::list::List;
use crate::{Buffer, Client, DataPath, Error, Object, Volume};

/// Positions go into a table of 32-bit words.
// limit: work.scatter-rows
const MAX_SCATTER_ROWS: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// A range of a volume or of an object, and the memory that it moves to or from. Neither need be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset: u64,
    pub address: u64,
    pub len_bytes: u64,
}

/// Rows in a volume or in an object, which start `stride` bytes apart.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub offset: u64,
    pub rows: u64,
    pub row_bytes: u64,
    pub stride: u64,
}

impl Table {
    /// From its first byte to its last.
    pub(super) fn span_bytes(&self) -> Option<u64> {
        self.rows
            .checked_sub(1)
            .map_or(Some(0), |last| last.checked_mul(self.stride)?.checked_add(self.row_bytes))
    }
}

/// The address of signed numbers in the kernels' memory, and their count.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Indices {
    I32(u64, u64),
    I64(u64, u64),
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Work<'a> {
    /// The rows that `indices` name, or else all, which follow each other in memory from `address` on. A
    /// row that a write names twice gets its last source. A read may not overwrite its indices.
    Rows { table: Table, indices: Option<Indices>, address: u64 },
    /// With `summed`, the job gives a checksum of each extent. docs/kernels.md defines it. Those of a write
    /// may not overlap in the volume.
    List { extents: &'a [Extent], summed: bool },
    /// As `Rows`, for a table in an object of the volume's store.
    ObjectRows { object: Object, table: Table, indices: Option<Indices>, address: u64 },
    /// As `List`, for ranges of any objects of the volume's store.
    Objects { extents: &'a [(Object, Extent)] },
    /// The start of each object, which lies in memory in pieces. Each object in turn has an equal share of the
    /// `addresses`. Their `sizes` repeat, so those of one object may do for all.
    Pieces { objects: &'a [Object], addresses: &'a [u64], sizes: &'a [u64] },
    /// All rows of each table, in an object or else in the volume. They follow each other in memory from its address on.
    Tables { tables: &'a [(Option<Object>, Table, u64)] },
}

/// What offsets count in.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub volume: &'a Volume,
    pub object: Option<Object>,
}

impl Place<'_> {
    pub fn target(self) -> Target {
        let target = |Object { key, version, .. }| Target {
            key: key.padded(),
            key_len: key.as_bytes().len() as u32,
            version,
        };
        self.object.map(target).unwrap_or_default()
    }

    /// Lanes check only their own parts, and a bad call must do nothing at all.
    pub fn check_range(self, offset: u64, len_bytes: Option<u64>) -> Result<(), Error> {
        let size_bytes = self.object.map_or(self.volume.size_bytes(), |object| object.size_bytes);
        match len_bytes.and_then(|len| offset.checked_add(len)) {
            Some(end) if end <= size_bytes => Ok(()),
            _ => Err(Error::Io {
                volume: self.volume.name().into(),
                status: Status::LBA_OUT_OF_RANGE.do_not_retry(),
            }),
        }
    }
}

/// Checked work: a table's rows, or else the parts of a list.
#[derive(Default)]
pub(super) struct Plan {
    pub rows: Option<moves::Rows>,
    pub parts: Vec<Part>,
    /// How many parts each extent has.
    pub counts: Vec<u32>,
}

impl Work<'_> {
    pub(super) fn plan(
        self,
        volume: &Volume,
        direction: Direction,
        data_path: DataPath,
        regions: &Regions,
    ) -> Result<Plan, Error> {
        let list = List { volume, direction, data_path, regions };
        let place = |object| Place { volume, object };
        let of_rows = |object, table, indices, address| {
            let rows = rows(place(object), direction, table, indices, address, regions)?;
            Ok(Plan { rows: Some(rows), ..Plan::default() })
        };
        match self {
            Self::Rows { table, indices, address } => of_rows(None, table, indices, address),
            Self::ObjectRows { object, table, indices, address } => {
                of_rows(Some(object), table, indices, address)
            }
            Self::List { extents, .. } => list.plan(extents.iter().map(|it| (place(None), *it))),
            Self::Objects { extents } => {
                list.plan(extents.iter().map(|(object, it)| (place(Some(*object)), *it)))
            }
            Self::Pieces { objects, addresses, sizes } => list.plan_pieces(objects, addresses, sizes),
            Self::Tables { tables } => list.plan_tables(tables),
        }
    }
}

/// The registered buffers of one call, by address. Memory that has replaced a buffer's counts as not registered.
pub(super) struct Regions(Vec<(u64, u64, u32)>);

impl Regions {
    pub fn new(client: &Client, buffers: &[&Buffer]) -> Result<Self, Error> {
        let describe = |buffer: &&Buffer| {
            buffer
                .locate(client, ..)
                .map(|(address, len)| (address, address + len, buffer.data_pointer(0).region))
        };
        let current = buffers.iter().filter(|buffer| !buffer.bounces());
        let mut regions = current.map(describe).collect::<Result<Vec<_>, _>>()?;
        regions.sort_unstable();
        Ok(Self(regions))
    }

    /// Zero if no buffer holds the whole range.
    pub fn find(&self, address: u64, len_bytes: u64) -> u32 {
        let before = &self.0[..self.0.partition_point(|(start, ..)| *start <= address)];
        before
            .iter()
            .rfind(|(_, end, _)| address.saturating_add(len_bytes) <= *end)
            .map_or(0, |found| found.2)
    }
}

/// The caller finds the memory for a table of `buckets` words.
fn rows(
    place: Place,
    direction: Direction,
    table @ Table { offset, rows, row_bytes, stride }: Table,
    indices: Option<Indices>,
    address: u64,
    regions: &Regions,
) -> Result<moves::Rows, Error> {
    place.check_range(offset, table.span_bytes())?;
    let (indices, count, index_bytes) = match indices {
        None => (0, rows, 0),
        Some(Indices::I32(address, count)) => (address, count, 4),
        Some(Indices::I64(address, count)) => (address, count, 8),
    };
    if index_bytes > 0 && count > 0 && (indices == 0 || !indices.is_multiple_of(index_bytes.into())) {
        return Err(Error::InvalidArgument(format!("the indices are not aligned to {index_bytes} bytes")));
    }
    let too_many = || Error::InvalidArgument(format!("{count} rows of {row_bytes} bytes fit in no memory"));
    let len_bytes = count.checked_mul(row_bytes).ok_or_else(too_many)?;
    let indices_end = indices.saturating_add(count.saturating_mul(index_bytes.into()));
    if direction == Direction::Read
        && indices.max(address) < indices_end.min(address.saturating_add(len_bytes))
    {
        return Err(Error::InvalidArgument("the rows would overwrite their own indices".into()));
    }
    let can_repeat = direction == Direction::Write && index_bytes > 0 && count > 1;
    if can_repeat && count > MAX_SCATTER_ROWS {
        return Err(Error::InvalidArgument(format!(
            "one scatter takes at most {MAX_SCATTER_ROWS} rows, not {count}"
        )));
    }
    if direction == Direction::Write && rows > 1 && stride < row_bytes {
        return Err(Error::InvalidArgument(format!(
            "rows of {row_bytes} bytes that start {stride} apart overlap, so they cannot be written"
        )));
    }
    Ok(moves::Rows {
        offset,
        stride,
        row_bytes,
        // A negative index must never pass for a row.
        table_rows: rows.min(i64::MAX as u64),
        count,
        parts_per_row: match row_bytes {
            0..=ROUND_BYTES => row_bytes.min(1),
            _ => (row_bytes + 4095).div_ceil(ROUND_BYTES),
        },
        data: address,
        indices,
        index_bytes,
        region: regions.find(address, len_bytes),
        last: 0,
        buckets: if can_repeat { (2 * count).next_power_of_two() } else { 0 },
        target: place.target(),
    })
}
