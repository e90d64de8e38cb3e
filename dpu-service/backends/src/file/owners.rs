//! Which service has which slice of a file, also while it is stopped. Each slice is an extended attribute,
//! so a block device, or a file with no room for them, has only its locks. It all blocks.

use std::fs;
use std::ops::Range;

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr};
use uuid::Uuid;

use super::File;
use super::locks::SliceError;

/// The service's ID and the slice's start follow. The value is the slice's end.
const PREFIX: &str = "user.forebay.slice.";
/// Linux lists no more than this.
const MAX_LIST_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedSlice {
    pub service_id: Uuid,
    pub extent: Range<u64>,
}

impl OwnedSlice {
    fn name(&self) -> String {
        format!("{PREFIX}{}.{}", self.service_id.simple(), self.extent.start)
    }

    fn read(file: &fs::File, name: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name).ok()?;
        let (service_id, start) = name.strip_prefix(PREFIX)?.split_once('.')?;
        let mut value = [0; 20];
        let len = fgetxattr(file, name, &mut value).ok()?;
        let end = str::from_utf8(&value[..len]).ok()?.parse().ok()?;
        Some(Self { service_id: service_id.parse().ok()?, extent: start.parse().ok()?..end })
    }

    /// The recorded slices that share a byte with this one.
    fn overlapping(&self, file: &fs::File) -> Vec<Self> {
        let mut names = vec![0; MAX_LIST_BYTES];
        let len = flistxattr(file, &mut names[..]).unwrap_or(0);
        let all = names[..len].split(|byte| *byte == 0).filter_map(|name| Self::read(file, name));
        all.filter(|other| other.extent.start < self.extent.end && self.extent.start < other.extent.end)
            .collect()
    }

    /// Slices that start at one byte are one volume, which two services may both have.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.service_id != other.service_id && self.extent.start != other.extent.start
    }

    fn record(&self, file: &fs::File) {
        let _ = fsetxattr(file, self.name(), self.extent.end.to_string().as_bytes(), XattrFlags::empty());
    }

    fn erase(&self, file: &fs::File) {
        let _ = fremovexattr(file, self.name());
    }
}

impl File {
    /// Refuses a slice that overlaps another service's, unless they start at one byte. With `is_forced`, only
    /// a service that is running counts. It blocks.
    pub fn check_slice(&self, slice: &OwnedSlice, is_forced: bool) -> Result<(), SliceError> {
        let recorded = slice.overlapping(&self.descriptor.file);
        if let Some(other) = recorded.into_iter().find(|other| !is_forced && slice.conflicts_with(other)) {
            return Err(SliceError::Overlap(other.extent));
        }
        self.shared_slices.as_ref().map_or(Ok(()), |slices| slices.check(&slice.extent))
    }

    /// Tells other services that we write this slice. Call it before the first write, and again to grow.
    /// It blocks.
    pub fn claim_slice(&self, slice: &OwnedSlice, is_forced: bool) -> Result<(), SliceError> {
        self.check_slice(slice, is_forced)?;
        if let Some(slices) = &self.shared_slices {
            slices.claim(&slice.extent)?;
        }
        let file = &self.descriptor.file;
        let recorded = slice.overlapping(file);
        // A path that shares the volume keeps its record. A sole writer replaces whoever had it.
        let is_shared = self.shared_slices.is_some();
        let stays =
            |other: &&OwnedSlice| *other == slice || (is_shared && other.extent.start == slice.extent.start);
        recorded.iter().filter(|other| !stays(other)).for_each(|other| other.erase(file));
        if !recorded.contains(slice) {
            slice.record(file);
        }
        Ok(())
    }

    /// Gives the slice up, for any service to use. It blocks.
    pub fn release_slice(&self, slice: &OwnedSlice) {
        slice.erase(&self.descriptor.file);
        if let Some(slices) = &self.shared_slices {
            slices.give_up(slice.extent.start);
        }
    }
}
