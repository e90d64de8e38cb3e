//! Checks the work that is a list, and cuts it into the parts that lanes move.

use forebay_kernels::moves::{Part, ROUND_BYTES};

use super::work::{Direction, Extent, Place, Plan, Regions, Table};
use crate::{DataPath, Error, Object, Volume};

/// A part has at most 128 KiB, and takes 64 bytes of pinned memory.
// limit: work.parts
const MAX_PARTS: usize = 1 << 22;
/// What a part spans that has many rows.
const COLUMNS_BYTES: u64 = 64 << 10;
/// Fewer are better spread over the reactors than joined.
const LEAST_PIECES_TO_JOIN: usize = 1024;
/// What a lane loads at once.
const LINE_BYTES: u64 = 16;

pub(super) struct List<'a> {
    pub volume: &'a Volume,
    pub direction: Direction,
    pub data_path: DataPath,
    pub regions: &'a Regions,
}

impl<'a> List<'a> {
    pub fn plan(&self, extents: impl ExactSizeIterator<Item = (Place<'a>, Extent)>) -> Result<Plan, Error> {
        let mut plan = Plan { parts: Vec::with_capacity(extents.len()), ..Plan::default() };
        for (place, extent) in extents {
            let before = plan.parts.len();
            self.add(&mut plan.parts, place, extent)?;
            plan.counts.push((plan.parts.len() - before) as u32);
        }
        self.refuse_overlap(plan)
    }

    pub fn plan_pieces(&self, objects: &[Object], addresses: &[u64], sizes: &[u64]) -> Result<Plan, Error> {
        let share = (addresses.len() / objects.len().max(1)).max(1);
        let has_sizes = objects.is_empty() || [share, addresses.len()].contains(&sizes.len());
        if addresses.len() != share * objects.len() || !has_sizes {
            let [objects, addresses, sizes] = [objects.len(), addresses.len(), sizes.len()];
            return Err(Error::InvalidArgument(format!(
                "{objects} objects cannot share {addresses} addresses with {sizes} sizes"
            )));
        }
        let joins = self.data_path == DataPath::Staged && addresses.len() >= LEAST_PIECES_TO_JOIN;
        let mut plan = Plan { parts: Vec::with_capacity(addresses.len()), ..Plan::default() };
        let rows = addresses.chunks(share).zip(sizes.chunks(share).cycle());
        for (&object, (addresses, sizes)) in objects.iter().zip(rows) {
            let place = Place { volume: self.volume, object: Some(object) };
            let mut offset = 0;
            for (&address, &len_bytes) in addresses.iter().zip(sizes) {
                let piece = Extent { offset, address, len_bytes };
                place.check_range(offset, Some(len_bytes))?;
                if !(joins && offset > 0 && plan.parts.last_mut().is_some_and(|last| join(last, piece))) {
                    self.add(&mut plan.parts, place, piece)?;
                }
                offset += len_bytes;
            }
        }
        self.refuse_overlap(plan)
    }

    pub fn plan_tables(&self, tables: &[(Option<Object>, Table, u64)]) -> Result<Plan, Error> {
        let mut plan = Plan::default();
        for &(object, table @ Table { offset, rows, row_bytes, stride }, address) in tables {
            let place = Place { volume: self.volume, object };
            place.check_range(offset, table.span_bytes())?;
            let step = self.rows_per_part(table);
            for first in (0..if row_bytes > 0 { rows } else { 0 }).step_by(step as usize) {
                let count = step.min(rows - first);
                let extent = Extent {
                    offset: offset + first * stride,
                    address: address + first * row_bytes,
                    len_bytes: (count - 1) * stride + row_bytes,
                };
                self.add(&mut plan.parts, place, extent)?;
                if count > 1 && stride > row_bytes {
                    let part = plan.parts.last_mut().expect("it has become one");
                    (part.run_bytes, part.volume_stride) = (row_bytes as u32, stride as u32);
                }
            }
        }
        self.refuse_overlap(plan)
    }

    /// Several rows share a part only if that reads no block which they would not read one by one.
    fn rows_per_part(&self, Table { row_bytes, stride, .. }: Table) -> u64 {
        let are_close =
            stride.checked_sub(row_bytes).is_some_and(|gap| gap < self.volume.block_size().into());
        let can_share = (self.direction, self.data_path) == (Direction::Read, DataPath::Staged)
            && are_close
            && (row_bytes | stride).is_multiple_of(LINE_BYTES);
        if can_share { (COLUMNS_BYTES / stride.max(1)).max(1) } else { 1 }
    }

    /// Cuts an extent into parts that meet on block boundaries.
    fn add(&self, parts: &mut Vec<Part>, place: Place, extent: Extent) -> Result<(), Error> {
        let Extent { offset, address, len_bytes } = extent;
        place.check_range(offset, Some(len_bytes))?;
        let region = self.regions.find(address, len_bytes);
        let end = offset + len_bytes;
        let mut from = offset;
        while from < end {
            if parts.len() == MAX_PARTS {
                return Err(Error::InvalidArgument(format!(
                    "one launch moves at most {MAX_PARTS} parts of up to 128 KiB; split the list"
                )));
            }
            let to = if end - from <= ROUND_BYTES { end } else { from / 4096 * 4096 + ROUND_BYTES };
            parts.push(Part {
                offset: from,
                data: address + (from - offset),
                len: (to - from) as u32,
                region,
                target: place.target(),
                ..Part::default()
            });
            from = to;
        }
        Ok(())
    }

    /// Lanes write in no order, so the volume would get a mix.
    fn refuse_overlap(&self, plan: Plan) -> Result<Plan, Error> {
        if self.direction == Direction::Read {
            return Ok(plan);
        }
        let mut ranges = Vec::new();
        for Part { offset, len, target, .. } in &plan.parts {
            let (key, end) = ((target.key, target.key_len), offset + u64::from(*len));
            // Most parts continue the one before, which leaves little to sort.
            match ranges.last_mut() {
                Some((last_key, _, last_end)) if (*last_key, *last_end) == (key, *offset) => *last_end = end,
                _ => ranges.push((key, *offset, end)),
            }
        }
        ranges.sort_unstable();
        match ranges
            .array_windows()
            .find(|[(key, _, end), (next_key, start, _)]| key == next_key && start < end)
        {
            Some([_, (_, start, _)]) => {
                Err(Error::InvalidArgument(format!("two extents write byte {start}")))
            }
            None => Ok(plan),
        }
    }
}

/// Makes the `piece` that follows `last` in its object a further run of it, if one command can take both. Says whether
/// it has.
fn join(last: &mut Part, piece: Extent) -> bool {
    let run_bytes = if last.run_bytes == 0 { last.len } else { last.run_bytes };
    let distance = piece.address.wrapping_sub(last.data);
    let stride = if last.run_bytes == 0 { distance } else { last.memory_stride_or_sum };
    let fits = piece.len_bytes == u64::from(run_bytes)
        && distance == stride.wrapping_mul((last.len / run_bytes).into())
        && u64::from(last.len + run_bytes) <= ROUND_BYTES
        && last.offset.is_multiple_of(4096)
        && piece.len_bytes.is_multiple_of(LINE_BYTES);
    if fits {
        last.len += run_bytes;
        (last.run_bytes, last.volume_stride, last.memory_stride_or_sum) = (run_bytes, run_bytes, stride);
    }
    fits
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many runs each part has, for pieces of one size that follow each other from `offset` on.
    fn runs(offset: u64, len: u32, addresses: &[u64]) -> Vec<u32> {
        let mut parts = Vec::new();
        for (&address, offset) in addresses.iter().zip((offset..).step_by(len as usize)) {
            let piece = Extent { offset, address, len_bytes: len.into() };
            if !parts.last_mut().is_some_and(|last| join(last, piece)) {
                parts.push(Part { offset, data: address, len, ..Part::default() });
            }
        }
        parts.iter().map(|part| part.len / len).collect()
    }

    #[test]
    fn pieces_are_joined_while_they_are_evenly_spaced_and_fit_a_command() {
        assert_eq!(runs(0, 32 << 10, &[1, 2, 3, 4, 5, 6].map(|it| it << 20)), [4, 2]);
        assert_eq!(runs(0, 4096, &[9, 8, 7, 1, 3, 4].map(|it| it << 20)), [3, 2, 1]);
        assert_eq!(runs(0, 128 << 10, &[1 << 20, 2 << 20]), [1, 1]);
        assert_eq!(runs(2048, 2048, &[1 << 20, 2 << 20, 3 << 20]), [1, 2]);
        assert_eq!(runs(0, 4088, &[1 << 20, 2 << 20]), [1, 1]);
    }
}
