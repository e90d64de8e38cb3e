//! The checks of a volume whose back end is another service's cache. It has no header, no extent of its own and no
//! single writer, so most of the others do not apply. No I/O.

use forebay_document::{Cipher, Kind, Volume};
use forebay_stack::StorageId;

use super::{CheckRequest, Continuity};
use crate::problem::Problem;
use crate::state::Holding;

const IS_A_CACHE: &str = "the back end is another service's cache";

fn shared_holding<'a>(request: CheckRequest<'a>) -> Option<&'a Holding> {
    request.holding().filter(|holding| holding.identity.storage == StorageId::SharedCache)
}

/// The size that the volume had, if it has been a shared cache on this back end.
pub(super) fn known_size(request: CheckRequest<'_>) -> Option<u64> {
    shared_holding(request).filter(|_| !request.is_moved()).map(|holding| holding.len_bytes)
}

pub(super) fn check_fields(spec: &Volume) -> Result<(), Problem> {
    let refuse = |field, remedy| Err(Problem::mistake(field, format!("{IS_A_CACHE}; {remedy}")));
    if spec.kind != Some(Kind::Cache) {
        refuse("kind", "to share it, write `kind = \"cache\"`")
    } else if spec.cipher != Cipher::Gcm {
        refuse("cipher", "its values are sealed with aes-256-gcm, so give a `key` and no other cipher")
    } else if spec.size_bytes.is_some() {
        refuse("size", "that service sets its size, so remove this one")
    } else if spec.offset_bytes > 0 {
        refuse("offset", "it has no slices, so remove this")
    } else {
        Ok(())
    }
}

/// Any cache may follow another. But one takes the place of a volume's own data only if that is confirmed.
pub(super) fn continuity(request: CheckRequest<'_>) -> Result<Continuity, Problem> {
    match request.usage() {
        None => Ok(Continuity::First),
        Some(_) if shared_holding(request).is_some() => Ok(Continuity::Same),
        Some(_) if request.is_confirmed() => Ok(Continuity::Replaced),
        Some(_) => {
            let risk = "is another service's cache, which would take the place of the volume's data";
            Err(Problem::unconfirmed(request.name, "backend", risk))
        }
    }
}
