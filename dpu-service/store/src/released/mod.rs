//! Reads what release 0.1 stored into an index. The objects stay where they are, so a migration only adds a log and
//! a root.

mod catalogue;
mod partitions;

use std::ops::Range;

use forebay_calls::{Error, Kind};
pub(crate) use partitions::has_checksum;

use crate::disk::Disk;
use crate::format::root::Head;
use crate::index::Index;

pub(crate) struct Released {
    pub index: Index,
    /// The blocks beside the first two that describe it, and that must stay until a root has taken over.
    pub metadata: Vec<Range<u64>>,
}

pub(crate) async fn load(disk: &dyn Disk, head: &Head, kind: Kind) -> Result<Released, Error> {
    match kind {
        Kind::Objects => catalogue::load(disk, head).await,
        Kind::Cache => partitions::load(disk, head).await,
    }
}
