//! Settles a volume's size from its document, its header and what it had before. No I/O.

use forebay_cipher::GcmInfo;
use forebay_units::format_size;

use super::{CheckRequest, Continuity};
use crate::problem::Problem;
use crate::state::format_of;
use crate::storage::Placement;

/// Gives the size that tenants will see, and makes the extent fit it.
pub(super) fn settle_size(
    request: CheckRequest<'_>,
    continuity: Continuity,
    header: Option<&GcmInfo>,
    placement: &mut Placement,
) -> Result<u64, Problem> {
    let spec = request.spec();
    let format = format_of(spec);
    let present = match (header, request.holding(), continuity) {
        (Some(header), ..) => Some(header.size_bytes),
        (None, Some(holding), Continuity::Same) => Some(format.usable_bytes(holding.len_bytes)?),
        _ => None,
    };

    // A file is made longer only for data that is known to be this volume's.
    let is_resized = request.before().is_some_and(|before| before.size_bytes != spec.size_bytes);
    let grows = match present {
        Some(present) => Some(present) < spec.size_bytes,
        None if continuity == Continuity::Replaced => header.is_none() && !request.is_moved(),
        None => continuity == Continuity::Same && is_resized,
    };
    if !(grows && placement.backend.can_grow()) {
        placement.check_fits()?;
    }
    placement.backend.check_growth(placement.extent.end)?;

    let size_bytes = match spec.size_bytes.or(header.map(|header| header.size_bytes)) {
        Some(size_bytes) => size_bytes,
        None => format.usable_bytes(placement.extent.end - placement.extent.start)?,
    };
    if let Some(present) = present.filter(|present| size_bytes < *present) {
        return Err(Problem::mistake("size", cannot_shrink(present)));
    }
    if grows && header.is_some() && spec.read_only {
        return Err(Problem::mistake("size", "is more than the volume has, and only its writer can grow it"));
    }
    placement.extent.end = placement.extent.start + format.stored_bytes(size_bytes)?;
    Ok(size_bytes)
}

pub(crate) fn cannot_shrink(size_bytes: u64) -> String {
    format!("the volume has {}, and shrinking it would cut off data", format_size(size_bytes))
}
