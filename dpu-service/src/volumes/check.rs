//! Opens a volume's back end and checks that the volume would work there, without disturbing any that serves.
//! It writes only a file's mark, and the rest of an erase that was cut off. A file that it creates is removed
//! unless the volume is admitted.

use std::path::Path;
use std::sync::Arc;

use forebay_backends::{BackendError, OpenMode, Slice};
use forebay_cipher::{CipherError, Gcm, GcmInfo, Role, Writer};
use forebay_document::units::format_size;
use forebay_document::{Backend, Volume};
use forebay_stack::{Encryption, Identity, Signature, Writers};
use forebay_volume::host_name;
use uuid::Uuid;

use super::provenance::{self, Continuity, Inheritance};
use super::takeover::{self, Place};
use super::{Placement, Problem, Store, Supplies, Takeover};
use crate::Service;
use crate::live::snapshot::Live;
use crate::state::saved::State;
use crate::state::usage::{Site, Usage, end_of, format_of, spelling};

/// Which volume to check, and on what terms.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub name: &'a str,
    /// The service as it is.
    pub live: &'a Live,
    /// The state that it is to have.
    pub next: &'a State,
    /// The volumes whose data may be destroyed, replaced or handed over.
    pub confirmed: &'a [String],
    /// Whether to stop short of creating or marking files.
    pub dry_run: bool,
    pub takeover: Takeover,
}

/// A volume that has passed its checks. End it with [`super::Slot::open`] or [`Self::discard`].
pub(crate) struct Checked {
    pub placement: Arc<Placement>,
    pub continuity: Continuity,
    /// The other service that it is to be taken over from.
    pub held_by: Option<String>,
    /// What the admin should know of it.
    pub notes: Vec<String>,
    /// That under which it serves now, if it does.
    pub(super) present_uuid: Option<Uuid>,
    pub(super) site: Site,
    /// It has no header yet if the volume is still to be formatted.
    pub(super) identity: Identity,
    pub(super) inheritance: Inheritance,
    pub(super) encryption: Encryption,
    pub(super) read_only: bool,
    /// The hosts whose unflushed writes only the service that it is taken from knew of.
    pub(super) uncertain_hosts: Vec<String>,
    /// Unless it is read-only.
    pub(super) place: Option<Place>,
}

impl Checked {
    /// Comes before the volume's first write.
    pub(super) async fn take_place(&self, service: &Service) -> Result<(), Problem> {
        match &self.place {
            Some(place) => takeover::take_place(service, &self.placement, place).await,
            None => Ok(()),
        }
    }

    pub async fn discard(self, service: &Service) {
        // Nothing was written, so nothing can be lost.
        let _ = self.placement.release(service).await;
    }
}

impl<'a> Request<'a> {
    /// For a volume that the running service has already, and with nothing allowed beyond that.
    pub fn as_saved(name: &'a str, live: &'a Live) -> Self {
        Self { name, live, next: &live.state, confirmed: &[], dry_run: false, takeover: Takeover::Refused }
    }

    pub fn spec(&self) -> &'a Volume {
        &self.next.document.volumes[self.name]
    }

    pub fn before(&self) -> Option<&'a Volume> {
        self.live.state.document.volumes.get(self.name)
    }

    pub fn usage(&self) -> Option<&'a Usage> {
        self.next.used.get(self.name)
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed.iter().any(|name| name == self.name)
    }

    /// Whether the document now spells its storage otherwise.
    pub fn is_moved(&self) -> bool {
        self.before().is_some_and(|before| !before.has_same_storage(self.spec()))
    }
}

pub(crate) async fn check(
    service: &Service,
    request: Request<'_>,
    supplies: Supplies,
) -> Result<Checked, Problem> {
    let encryption = supplies.encryption.clone();
    let placement = locate(service, request, supplies).await?;
    let store = placement.store.clone();
    let checked = check_placed(service, request, placement, encryption).await;
    let _ = store.release(service).await;
    checked
}

/// Opens the volume's back end, and finds the place that the document gives it there.
pub(crate) async fn locate(
    service: &Service,
    request: Request<'_>,
    supplies: Supplies,
) -> Result<Placement, Problem> {
    let spec = request.spec();
    let store = match &spec.backend {
        Backend::Remote(_) => supplies.remote.expect("gathered for every remote volume"),
        Backend::File(path) => open_file(service, request, path).await?,
        Backend::Spdk { pci, nsid } => {
            service.volumes.stores.drive(*pci, *nsid, service.reactors().len()).await?
        }
        Backend::Ram => {
            let present = request.live.volumes.get(request.name).and_then(|slot| slot.store());
            match present.filter(|store| store.is_ram()) {
                Some(store) => store,
                None => Store::ram(end_of(spec).expect("ram: always has a size"))?,
            }
        }
    };
    let extent = spec.offset_bytes..end_of(spec).unwrap_or(store.size_bytes());
    let placement = Placement { volume: request.name.into(), store, extent, remote_header: None };
    if let Err(problem) = check_geometry(spec, &placement) {
        let _ = placement.store.release(service).await;
        return Err(problem);
    }
    Ok(placement)
}

fn check_geometry(spec: &Volume, placement: &Placement) -> Result<(), Problem> {
    let geometry = placement.store.device().geometry();
    if geometry.read_only && !spec.read_only {
        return Err(Problem::mistake("backend", "is write-protected; add `read_only = true`"));
    }
    let size_bytes = placement.extent.end.saturating_sub(placement.extent.start);
    if !size_bytes.is_multiple_of(geometry.block_size.into()) {
        return Err(BackendError::BadSize { size_bytes, block_size: geometry.block_size }.into());
    }
    placement.slice().map(drop)
}

async fn open_file(service: &Service, request: Request<'_>, path: &Path) -> Result<Arc<Store>, Problem> {
    let access = match request.spec() {
        Volume { resident: true, .. } => OpenMode::Resident,
        Volume { read_only: true, .. } => OpenMode::ReadOnly,
        Volume { shared: true, .. } => OpenMode::SharedWriter,
        _ => OpenMode::SoleWriter,
    };
    match service.volumes.stores.file(path, access, || size_to_create(request, path)).await {
        Ok(store) => Ok(store),
        Err(refusal) => Err(name_the_holder(service, request.spec(), path, refusal).await),
    }
}

/// Room for every volume that is to lie in the missing file.
fn size_to_create(request: Request<'_>, path: &Path) -> Result<Option<u64>, Problem> {
    let volumes = request.next.document.volumes.iter();
    let sharers = volumes.filter(|(_, other)| other.backend == request.spec().backend);
    let has_data = |(name, spec): &(&String, &Volume)| {
        let is_exported =
            spec.key_fingerprint.is_some() || (request.takeover != Takeover::Refused && spec.uuid.is_some());
        (request.next.used.contains_key(*name) || is_exported) && !request.confirmed.contains(name)
    };
    if let Some((name, _)) = sharers.clone().find(has_data) {
        let fate = if request.is_moved() { "does not exist" } else { "has vanished, and should be put back" };
        let stake =
            format!("{path:?} {fate}; creating it would put an empty volume in the place of the data");
        return Err(Problem::unconfirmed(name, "backend", stake));
    }
    let ends: Option<Vec<u64>> = sharers.map(|(_, other)| end_of(other)).collect();
    let size_bytes = ends.and_then(|ends| ends.into_iter().max());
    if request.dry_run && size_bytes.is_some() {
        return Err(match path.parent().is_some_and(Path::is_dir) {
            true => Problem { state: "new", ..Problem::unreachable(format!("{path:?} will be created")) },
            false => Problem::mistake("backend", format!("the folder for {path:?} does not exist")),
        });
    }
    Ok(size_bytes)
}

/// Adds to the refusal of a file the service that its header names, which a lock cannot tell.
async fn name_the_holder(service: &Service, spec: &Volume, path: &Path, mut refusal: Problem) -> Problem {
    if !spec.read_only
        && let Ok(store) = Store::file(path, OpenMode::ReadOnly, None).await
        && let Ok(Some(Signature::Gcm(header))) = signature_at(service, &store, spec.offset_bytes).await
        && let Some(writer) = rival(service, spec, &header)
    {
        refusal.reason += &format!(" (it is held for writing by {:?})", writer.name);
    }
    refusal
}

async fn check_placed(
    service: &Service,
    request: Request<'_>,
    mut placement: Placement,
    mut encryption: Encryption,
) -> Result<Checked, Problem> {
    let spec = request.spec();
    let format = encryption.format();
    let mut site = site_of(&placement.store, spec, false).await?;
    let header = read_header(service, request, &placement, &site, &encryption).await?;
    let mut identity = Identity {
        storage: site.storage.clone(),
        offset_bytes: spec.offset_bytes,
        format,
        header: header.as_ref().map(|header| header.uuid),
    };

    let mut notes = Vec::new();
    let continuity = provenance::continuity(request, &identity, &placement.store, &mut notes)?;
    let size_bytes = settle_size(request, continuity, header.as_ref(), &mut placement)?;
    let found = provenance::Found {
        site: &site,
        identity: &identity,
        header: header.as_ref(),
        placement: &placement,
    };
    let inheritance = provenance::inheritance(request, continuity, found, &mut notes)?;
    provenance::check_key(request, continuity, found, &inheritance, &encryption)?;
    if continuity != Continuity::Same && !placement.store.is_new() && !format.needs_formatting() {
        let own = signature_at(service, &placement.store, spec.offset_bytes).await?;
        let outer =
            if spec.offset_bytes > 0 { signature_at(service, &placement.store, 0).await? } else { None };
        provenance::check_reading(request, found, &encryption, [own, outer])?;
    }

    let holder = header.as_ref().and_then(|header| rival(service, spec, header));
    let held_by = holder.map(|holder| holder.name.clone());
    let place = match spec.read_only {
        true => None,
        false => Some(takeover::may_write(service, &placement, format, request.takeover, holder).await?),
    };
    // Without a header, nothing tells whether the last service stopped in order.
    let takes_shared = request.takeover != Takeover::Refused && format.writers() == Writers::Many;
    let is_taken =
        holder.is_some() || (takes_shared && continuity != Continuity::Same && !placement.store.is_new());
    let hosts =
        request.next.document.tenants[&spec.tenant].hosts.iter().filter(|_| is_taken && !spec.read_only);
    let uncertain_hosts = hosts.map(|host| host_name(&spec.tenant, &host.nqn)).collect();
    let is_sole_writer = header.is_some() && !spec.read_only && format.writers() == Writers::One;
    if is_sole_writer && placement.store.namespace().is_some() {
        placement.remote_header = identity.header;
    }
    if let Encryption::Gcm { options, .. } = &mut encryption {
        options.size_bytes = Some(size_bytes);
        options.role = role(service, request, continuity, header.as_ref())?;
    }

    // Only now, so that a file which is not this volume's stays untouched.
    if !request.dry_run {
        site = site_of(&placement.store, spec, true).await?;
        identity.storage = site.storage.clone();
    }
    Ok(Checked {
        placement: Arc::new(placement),
        continuity,
        held_by,
        notes,
        present_uuid: request.live.volumes.get(request.name).and_then(|slot| slot.uuid()),
        site,
        identity,
        inheritance,
        encryption,
        read_only: spec.read_only,
        uncertain_hosts,
        place,
    })
}

pub(crate) async fn site_of(store: &Store, spec: &Volume, marks: bool) -> Result<Site, Problem> {
    let spelled = spelling(&spec.backend);
    let storage = store.storage_id(marks).await?.unwrap_or_else(|| spelled.clone());
    Ok(Site { storage, spelled })
}

/// Gives none if the format has no header, or if the volume is to be formatted before it opens.
async fn read_header(
    service: &Service,
    request: Request<'_>,
    placement: &Placement,
    site: &Site,
    encryption: &Encryption,
) -> Result<Option<GcmInfo>, Problem> {
    let clearing = request.usage().and_then(|usage| usage.clearing.as_ref());
    let is_blank = placement.store.is_new() || clearing.is_some_and(|clearing| clearing.formats);
    if is_blank && encryption.format().needs_formatting() {
        return Ok(None);
    }
    let slice = placement.slice()?;
    let keyed = encryption.clone();
    let examine = |reactor| async move { forebay_stack::examine(&reactor, slice, &keyed).await };
    let examined = service.on_reactor(examine).await;
    let is_ours = request.usage().is_some() && !request.is_moved();
    if examined == Err(CipherError::Erased) && is_ours && !request.spec().read_only && !request.dry_run {
        let slice = placement.slice()?;
        let service_id = request.next.service_id;
        service
            .on_reactor(move |reactor| async move { Gcm::finish_erasing(&reactor, &slice, service_id).await })
            .await?;
    }
    match examined {
        Err(CipherError::NotFormatted | CipherError::Erased | CipherError::WrongKey)
            if provenance::starts_in_foreign_space(request, site) =>
        {
            Ok(None)
        }
        Err(CipherError::NotFormatted | CipherError::Erased) => {
            encryption.key().map_or(Ok(()), |key| key.check_new()).map_err(Problem::bad_key)?;
            let holding = request.usage().and_then(|usage| usage.holding.as_ref());
            let is_in_place =
                |saved: &Identity| site.storage.is_or_was(&saved.storage) && !request.is_moved();
            let saved = holding.map(|holding| &holding.identity).filter(|saved| !is_in_place(saved));
            if let Some(saved) = saved.filter(|_| !request.is_confirmed()) {
                let stake = format!(
                    "is {}, which has no GCM header, so it would put an empty volume in the place of the data: {saved}",
                    site.storage
                );
                return Err(Problem::unconfirmed(request.name, "backend", stake));
            }
            Err(Problem::unformatted(request.name))
        }
        header => Ok(header?),
    }
}

async fn signature_at(service: &Service, store: &Store, offset: u64) -> Result<Option<Signature>, Problem> {
    let rest = Slice::new(store.device(), offset, None)?;
    let find = |reactor| async move { forebay_stack::find_signature(&reactor, rest).await };
    Ok(service.on_reactor(find).await?)
}

/// Gives the size that tenants will see, and makes the extent fit it.
fn settle_size(
    request: Request<'_>,
    continuity: Continuity,
    header: Option<&GcmInfo>,
    placement: &mut Placement,
) -> Result<u64, Problem> {
    let spec = request.spec();
    let format = format_of(&spec.cipher);
    let holding =
        request.usage().and_then(|usage| usage.holding.as_ref()).filter(|_| continuity == Continuity::Same);
    let present = match (header, holding) {
        (Some(header), _) => Some(header.size_bytes),
        (None, Some(holding)) => Some(format.usable_bytes(holding.len_bytes)?),
        (None, None) => None,
    };

    // A file is made longer only for data that is known to be this volume's.
    let is_resized = request.before().is_some_and(|before| before.size_bytes != spec.size_bytes);
    let grows = match present {
        Some(present) => Some(present) < spec.size_bytes,
        None if continuity == Continuity::Replaced => header.is_none() && !request.is_moved(),
        None => continuity == Continuity::Same && is_resized,
    };
    if !(grows && placement.store.can_grow()) {
        placement.check_fits()?;
    }
    placement.store.check_growth(placement.extent.end)?;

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

/// The other service that holds a volume which we are to write.
fn rival<'a>(service: &Service, spec: &Volume, header: &'a GcmInfo) -> Option<&'a Writer> {
    let writer = header.writer.as_ref().filter(|_| !spec.read_only)?;
    (writer.service_id != service.live().state.service_id).then_some(writer)
}

/// A service that only comes back to a volume stays off it once another has written it, even if that one has
/// stopped: it may be restarting.
fn role(
    service: &Service,
    request: Request<'_>,
    continuity: Continuity,
    header: Option<&GcmInfo>,
) -> Result<Role, Problem> {
    let spec = request.spec();
    let us = Writer { service_id: request.next.service_id, name: service.writer_name.clone() };
    let was_writer =
        continuity == Continuity::Same && request.before().is_some_and(|before| !before.read_only);
    if spec.read_only {
        Ok(Role::Reader)
    } else if header.is_some_and(|header| rival(service, spec, header).is_some()) {
        Ok(Role::Takeover(us))
    } else if was_writer && request.takeover == Takeover::Refused {
        match header.and_then(|header| header.last_writer.clone()) {
            Some(other) if other.service_id != us.service_id => Err(CipherError::Replaced(other).into()),
            _ => Ok(Role::Returning(us)),
        }
    } else {
        Ok(Role::Writer(us))
    }
}
