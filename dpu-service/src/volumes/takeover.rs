//! A volume's place among the services that write its back end: whether we may write there, taking that
//! place, and leaving it. Runs on Tokio.
//!
//! A target with reservations and a file each keep a record of their writers. On other storage, only a GCM
//! header does.

use std::fs;
use std::os::unix::fs::MetadataExt;

use forebay_backends::{OwnedSlice, SliceError};
use forebay_cipher::Writer;
pub(crate) use forebay_fabrics::Takeover;
use forebay_fabrics::{Contents, Process, RegistrationError, RegistrationRequest};
use forebay_stack::Format;
use uuid::Uuid;

use super::store::StoreKey;
use super::{Placement, Problem, Store};
use crate::Service;
use crate::service::blocking;

const OVERLAP_REMEDY: &str = "choose another `offset` or `size`, drop that volume or, if its service is gone for \
                              good, run `forebay takeover --force`";

/// Leave to write a volume.
#[derive(Clone)]
pub(crate) struct Place {
    claim: RegistrationRequest,
    /// Whether taking it replaces a writer that may be alive.
    pub fences: bool,
}

/// This run of the service. A process that had the same lock file in the same boot cannot be alive beside it.
pub(crate) fn this_process(service_id: Uuid, lock_file: &fs::File) -> Process {
    let name_lock = || {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let file = lock_file.metadata().ok()?;
        Some(Uuid::new_v5(&service_id, format!("{boot_id} {} {}", file.dev(), file.ino()).as_bytes()))
    };
    let lock = name_lock().unwrap_or_else(Uuid::new_v4);
    Process { service_id, lock: lock.as_fields().0, nonce: Uuid::new_v4().as_fields().0 }
}

/// Whether another machine may reach the back end, with nothing there to admit one writer.
pub(super) fn lacks_arbiter(store: &Store) -> bool {
    match store.namespace() {
        Some(namespace) => !namespace.has_reservations(),
        None => matches!(store.key, StoreKey::BlockDevice(_) | StoreKey::Drive { .. }),
    }
}

/// Finds out, and changes nothing, whether we may write a volume whose header names `holder`, another service.
pub(crate) async fn may_write(
    service: &Service,
    placement: &Placement,
    format: Format,
    takeover: Takeover,
    holder: Option<&Writer>,
) -> Result<Place, Problem> {
    if let (Takeover::Refused, Some(holder)) = (takeover, holder) {
        return Err(Problem::held_by(&holder.name));
    }
    let contents = match format {
        Format::Plain => Contents::Plain,
        Format::Xts { .. } => Contents::Xts,
        Format::Gcm => Contents::Gcm,
    };
    let replaces = holder.map(|holder| holder.service_id);
    let claim = RegistrationRequest { extent: placement.extent.clone(), contents, takeover, replaces };
    let mut fences = holder.is_some();
    let mut obstacle = Some("its back end has no reservations".into());
    if let Some(namespace) = placement.store.namespace().cloned() {
        obstacle = namespace.fencing_obstacle();
        let claim = claim.clone();
        let check = |reactor| async move { namespace.check_registration(&reactor, &claim).await };
        fences |= service.on_reactor(check).await?;
    } else if let Some(file) = placement.store.as_file().cloned() {
        let slice = owned_slice(service, placement);
        blocking(move || file.check_slice(&slice, takeover == Takeover::Forced)).await?;
    }
    match obstacle {
        Some(obstacle) if fences && takeover == Takeover::Fenced => {
            let name = holder.map(|holder| format!(" {:?}", holder.name)).unwrap_or_default();
            let remedy = "make sure that it is powered off, and then pass --force";
            Err(Problem::mistake(
                "backend",
                format!("its writer{name} cannot be fenced, since {obstacle}; {remedy}"),
            ))
        }
        _ => Ok(Place { claim, fences }),
    }
}

/// Comes before a volume's first write, and before it grows.
pub(crate) async fn take_place(
    service: &Service,
    placement: &Placement,
    place: &Place,
) -> Result<(), Problem> {
    let claim = place.claim.clone();
    if let Some(namespace) = placement.store.namespace().cloned() {
        service
            .on_reactor(|reactor| async move { namespace.register_writer(&reactor, &claim).await })
            .await?;
    } else if let Some(file) = placement.store.as_file().cloned() {
        let slice = owned_slice(service, placement);
        blocking(move || file.claim_slice(&slice, claim.takeover == Takeover::Forced)).await?;
    }
    Ok(())
}

/// Lets other services use the space. The volume's device is closed, and its back end is not.
pub(super) async fn leave(service: &Service, placement: &Placement) {
    if let Some(namespace) = placement.store.namespace().cloned() {
        service.on_reactor(|reactor| async move { namespace.unregister_writer(&reactor).await }).await;
    } else if let Some(file) = placement.store.as_file().cloned() {
        let slice = owned_slice(service, placement);
        blocking(move || file.release_slice(&slice)).await;
    }
}

fn owned_slice(service: &Service, placement: &Placement) -> OwnedSlice {
    OwnedSlice { service_id: service.live().state.service_id, extent: placement.extent.clone() }
}

impl From<RegistrationError> for Problem {
    fn from(error: RegistrationError) -> Self {
        match error {
            RegistrationError::Overlap { .. } => {
                Self::mistake("backend", format!("{error}; {OVERLAP_REMEDY}"))
            }
            RegistrationError::Shared { .. } => Self::mistake(
                "backend",
                format!("{error}; make sure that it is powered off, and then pass --force"),
            ),
            RegistrationError::BadExtent => Self::mistake("offset", error),
            RegistrationError::Held { .. } | RegistrationError::Clone => Self::unreachable(format!(
                "{error}; stop that service or, to replace it, run `forebay takeover`"
            )),
            _ => Self::unreachable(error),
        }
    }
}

impl From<SliceError> for Problem {
    fn from(error: SliceError) -> Self {
        match error {
            SliceError::Overlap(_) => Self::mistake("backend", format!("{error}; {OVERLAP_REMEDY}")),
            SliceError::ReadModifyWrite | SliceError::Os(_) => Self::unreachable(error),
        }
    }
}
