//! Puts a volume's cipher on its slice of a back end. The work runs on the first reactor.

use std::path::Path;
use std::sync::Arc;

use forebay_backends::{Access, Slice};
use forebay_block::Device;
use forebay_cipher::{CipherError, Contents, Gcm, GcmInfo, GcmOptions, Key, Role, Writer, Xts};
use forebay_document::units::format_size;
use forebay_document::{Cipher, Volume};
use forebay_fabrics::ReadBack;
use uuid::Uuid;

use super::{Prepared, Problem, Store, takeover};
use crate::Service;

/// How much of its back end a volume takes. A size that [`check_size`] refuses counts as it is.
pub(crate) fn stored_bytes(cipher: &Cipher, size_bytes: u64) -> u64 {
    if cipher.has_header() { Gcm::backend_bytes(size_bytes).unwrap_or(size_bytes) } else { size_bytes }
}

/// Where the volume ends on its back end, if it has a size.
pub(super) fn end_of(spec: &Volume) -> Option<u64> {
    Some(spec.offset_bytes + stored_bytes(&spec.cipher, spec.size_bytes?))
}

pub(super) fn check_size(spec: &Volume) -> Result<(), Problem> {
    match spec.size_bytes.filter(|_| spec.cipher.has_header()) {
        Some(size_bytes) => Gcm::backend_bytes(size_bytes).map(drop).map_err(problem),
        None => Ok(()),
    }
}

/// The size of the largest volume that fits in `stored_bytes`.
pub(super) fn usable_bytes(cipher: &Cipher, stored_bytes: u64) -> Result<u64, Problem> {
    match cipher {
        Cipher::None => Ok(stored_bytes),
        Cipher::Gcm { .. } => Gcm::volume_bytes(stored_bytes).map_err(problem),
        Cipher::Xts { sector_size, .. } => Ok(stored_bytes - stored_bytes % u64::from(*sector_size)),
    }
}

/// Finds out, without writing, whether the volume would open. Gives its header if it has one.
pub(super) async fn check(
    service: &Service,
    name: &str,
    spec: &Volume,
    slice: Arc<dyn Device>,
    key: Option<&Arc<Key>>,
) -> Result<Option<GcmInfo>, Problem> {
    let Some(key) = key else { return Ok(None) };
    if let Some(sector_size) = spec.cipher.sector_size() {
        return Xts::new(slice, key, sector_size).map(|_| None).map_err(problem);
    }
    match read_header(service, slice, key).await {
        Err(CipherError::NotFormatted | CipherError::Erased) => Err(Problem::unformatted(name)),
        header => header.map(Some).map_err(problem),
    }
}

/// The other service that holds a volume which we are to write.
pub(super) fn rival(service: &Service, spec: &Volume, header: &GcmInfo) -> Option<String> {
    let is_rival = |writer: &Writer| !spec.read_only && writer.service_id != service.live().state.service_id;
    header.writer.clone().filter(is_rival).map(|writer| writer.name)
}

pub(super) fn held_by(writer: &str) -> Problem {
    Problem::mistake(
        "backend",
        format!(
            "the volume is held for writing by {writer:?}; drop it there, add `read_only = true` here or, to \
             replace that service, run `forebay takeover`"
        ),
    )
}

/// Adds to the refusal of a file whose service its header names, which a lock cannot tell.
pub(super) async fn name_the_holder(
    service: &Service,
    spec: &Volume,
    path: &Path,
    mut refusal: Problem,
) -> Problem {
    if spec.cipher.has_header()
        && !spec.read_only
        && let Ok(store) = Store::file(path, Access::ReadOnly, None).await
        && let Ok(slice) = Slice::new(store.device(), spec.offset_bytes, None)
        && let Ok(Contents::Gcm(header)) = contents(service, slice).await
        && let Some(writer) = rival(service, spec, &header)
    {
        refusal.reason += &format!(" (it is held for writing by {writer:?})");
    }
    refusal
}

/// Refuses to have a volume formatted that its key opens, or that cannot be read to find out.
pub(crate) async fn check_replaceable(
    service: &Service,
    slice: Arc<dyn Device>,
    key: &Arc<Key>,
) -> Result<(), Problem> {
    match read_header(service, slice, key).await {
        Err(
            CipherError::NotFormatted
            | CipherError::Erased
            | CipherError::DamagedHeader
            | CipherError::WrongKey,
        ) => Ok(()),
        Err(error) => Err(problem(error)),
        Ok(_) => {
            Err(Problem::unreachable("it is formatted already; `forebay status` says why it is not online"))
        }
    }
}

async fn read_header(
    service: &Service,
    slice: Arc<dyn Device>,
    key: &Arc<Key>,
) -> Result<GcmInfo, CipherError> {
    let key = key.clone();
    let read = |reactor| async move {
        let options = GcmOptions { cache_bytes: 4096, ..GcmOptions::new(Role::Reader) };
        let volume = Gcm::open(&reactor, slice, &key, &options).await?;
        let header = volume.info().clone();
        // A reader has nothing to lose.
        let _ = volume.close(&reactor).await;
        Ok(header)
    };
    service.on_reactor(read).await
}

async fn contents(service: &Service, slice: Arc<dyn Device>) -> Result<Contents, CipherError> {
    service.on_reactor(|reactor| async move { Gcm::inspect(&reactor, &slice).await }).await
}

/// What the slice holds, in words, and whether that is data.
pub(crate) async fn inspect(service: &Service, slice: Arc<dyn Device>) -> Result<(String, bool), Problem> {
    Ok(match contents(service, slice).await.map_err(problem)? {
        Contents::Blank => ("no data was found: its ends and the places sampled are all zeros".into(), false),
        Contents::Erased => ("a GCM volume that has been erased".into(), false),
        Contents::Data => ("IT HOLDS DATA".into(), true),
        Contents::Gcm(GcmInfo { uuid, size_bytes, writer, .. }) => {
            let held =
                writer.map(|writer| format!(", held for writing by {:?}", writer.name)).unwrap_or_default();
            (
                format!(
                    "IT HOLDS DATA: the GCM volume {uuid} of {}, under another key{held}",
                    format_size(size_bytes)
                ),
                true,
            )
        }
    })
}

/// Makes a GCM volume that fills the slice.
pub(crate) async fn format(
    service: &Service,
    slice: Arc<dyn Device>,
    key: &Arc<Key>,
    uuid: Uuid,
) -> Result<(), Problem> {
    let key = key.clone();
    let format = move |reactor| async move { Gcm::format(&reactor, &slice, &key, uuid, None).await };
    service.on_reactor(format).await.map(drop).map_err(problem)
}

/// Gives the device, and the same again as a GCM volume if it is one.
pub(super) async fn open(
    service: &Service,
    volume: &forebay_volume::Volume,
    prepared: &Prepared,
) -> Result<(Arc<dyn Device>, Option<Arc<Gcm>>), Problem> {
    takeover::take_place(service, prepared).await?;
    let mut slice = volume.metered(prepared.placement.slice()?);
    // GCM writes again what a lost controller may have lost. The others can only look.
    if prepared.placement.store.namespace().is_some() && !prepared.cipher.has_header() {
        slice = ReadBack::new(slice);
    }
    let Some(key) = prepared.key.clone() else { return Ok((slice, None)) };
    if let Some(sector_size) = prepared.cipher.sector_size() {
        return Ok((Xts::new(slice, &key, sector_size).map_err(problem)?, None));
    }
    let name = Writer { service_id: service.live().state.service_id, name: service.writer_name.clone() };
    let options = |role| {
        let default = GcmOptions::new(role);
        let cache_bytes = prepared.cipher.cache_bytes().unwrap_or(default.cache_bytes);
        GcmOptions { size_bytes: Some(prepared.size_bytes), cache_bytes, ..default }
    };
    let open = |options: GcmOptions| {
        let (slice, key) = (slice.clone(), key.clone());
        service.on_reactor(move |reactor| async move { Gcm::open(&reactor, slice, &key, &options).await })
    };
    let opened =
        match open(options(if prepared.read_only { Role::Reader } else { Role::Writer(name.clone()) })).await
        {
            Err(CipherError::HeldBy(writer)) if prepared.held_by.as_ref() == Some(&writer.name) => {
                open(options(Role::Takeover(name))).await
            }
            opened => opened,
        };
    let gcm = opened.map_err(problem)?;
    Ok((gcm.clone(), Some(gcm)))
}

fn problem(error: CipherError) -> Problem {
    match error {
        CipherError::WrongKey | CipherError::WeakKey => Problem::bad_key(error),
        // A damaged header is accepted, so that `forebay format` can be given the volume.
        CipherError::Io(_) | CipherError::DamagedHeader => Problem::unreachable(error),
        CipherError::BadSize(_) | CipherError::TooSmall { .. } | CipherError::Shrink { .. } => {
            Problem::mistake("size", error)
        }
        CipherError::HeldBy(writer) => held_by(&writer.name),
        _ => Problem::mistake("backend", error),
    }
}
