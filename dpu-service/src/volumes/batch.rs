//! Opens and checks the back ends of some volumes, without disturbing any that is serving.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use forebay_backends::{Access, BackendError};
use forebay_block::IoError;
use forebay_cipher::Key;
use forebay_document::{Backend, Cipher, Volume, describe_overlap};
use uuid::Uuid;

use super::store::{Identity, backend_problem};
use super::{Placement, Problem, Store, Supplies, Takeover, cipher};
use crate::Service;
use crate::identity::{START_OVER, cannot_shrink, same_storage};
use crate::live::Live;
use crate::state::{State, Usage};

/// A volume that has passed its checks.
pub(crate) struct Prepared {
    pub placement: Placement,
    pub uuid: Uuid,
    /// What tenants will see.
    pub size_bytes: u64,
    pub read_only: bool,
    /// The other service that it is to be taken over from.
    pub held_by: Option<String>,
    /// Set if its back end is to be reserved, and others' commands aborted, before it opens.
    pub(super) preempts: Option<Takeover>,
    /// Whether this storage has served this volume before, and so with the same cipher and key.
    pub(super) was_used: bool,
    pub(super) cipher: Cipher,
    pub(super) key: Option<Arc<Key>>,
}

/// Used within one turn, and always ended by [`Self::finish`].
pub(crate) struct Batch<'a> {
    service: &'a Service,
    live: &'a Live,
    /// The back ends that this batch opened.
    opened: Vec<Arc<Store>>,
    /// What each volume takes, or will.
    claims: BTreeMap<String, Placement>,
    /// Whether to stop short of creating files.
    dry_run: bool,
    pub takeover: Takeover,
}

impl<'a> Batch<'a> {
    pub fn new(service: &'a Service, live: &'a Live, dry_run: bool) -> Self {
        let online =
            live.volumes.iter().filter_map(|(name, slot)| Some((name.clone(), slot.placement()?.clone())));
        Self {
            service,
            live,
            opened: Vec::new(),
            claims: online.collect(),
            dry_run,
            takeover: Takeover::Refused,
        }
    }

    /// Frees the place of a volume that is to be dropped or prepared anew.
    pub fn vacate(&mut self, name: &str) {
        self.claims.remove(name);
    }

    pub fn adopt(&mut self, supplies: &Supplies) {
        self.opened.extend(supplies.remote.clone());
    }

    /// Checks the volume `name` of `next`, and notes there that it is in use and what its UUID is.
    /// The only thing that it writes to is storage that this batch created.
    pub async fn prepare(
        &mut self,
        next: &mut State,
        name: &str,
        supplies: Supplies,
    ) -> Result<Prepared, Problem> {
        let mut placement = self.locate(next, name, &supplies).await?;
        let spec = &next.document.volumes[name];
        let is_new = placement.store.was_created() && self.has_opened(&placement.store);
        let key = supplies.key.as_ref();
        let usage =
            Usage { key_fingerprint: key.filter(|_| !spec.cipher.has_header()).map(|key| key.fingerprint()) };
        if next.used.get(name).is_some_and(|before| *before != usage) {
            return Err(Problem::bad_key(
                "the key is wrong: it is not the one that this volume has been used with",
            ));
        }
        let header = match is_new && spec.cipher.has_header() {
            true => None,
            false => cipher::check(self.service, name, spec, placement.slice()?, key).await?,
        };

        let held_by = header.as_ref().and_then(|header| cipher::rival(self.service, spec, header));
        let preempts = header.is_some()
            && !spec.read_only
            && self.takeover.plan(self.service, &placement.store, held_by.as_deref()).await?;
        let preempts = preempts.then_some(self.takeover);

        // A file is made longer only for data that is known to be this volume's.
        let before = self.live.state.document.volumes.get(name);
        let asked_to_grow =
            next.used.contains_key(name) && before.is_some_and(|it| it.size_bytes != spec.size_bytes);
        let header_is_smaller =
            header.as_ref().is_some_and(|header| Some(header.size_bytes) < spec.size_bytes);
        if !(placement.store.can_grow() && (asked_to_grow || header_is_smaller)) {
            placement.check_fits()?;
        }
        placement.store.check_growth(placement.extent.end)?;
        let size_bytes = match spec.size_bytes.or(header.as_ref().map(|header| header.size_bytes)) {
            Some(size_bytes) => size_bytes,
            None => cipher::usable_bytes(&spec.cipher, placement.extent.end - placement.extent.start)?,
        };
        let serving = self.live.volumes.get(name).filter(|_| next.used.contains_key(name));
        let serving = serving.and_then(|slot| slot.volume.geometry()).map(|geometry| geometry.size_bytes);
        match header.as_ref().map(|header| header.size_bytes).or(serving) {
            Some(present) if size_bytes < present => {
                return Err(Problem::mistake("size", cannot_shrink(present)));
            }
            _ if header_is_smaller && spec.read_only => {
                return Err(Problem::mistake(
                    "size",
                    "is more than the volume has, and only its writer can grow it",
                ));
            }
            _ => {
                placement.extent.end = placement.extent.start + cipher::stored_bytes(&spec.cipher, size_bytes)
            }
        }

        if matches!(spec.backend, Backend::Remote(_)) && !spec.read_only {
            placement.remote_header = header.as_ref().map(|header| header.uuid);
            self.check_sole_writer(&placement)?;
        }

        // A copied image has the header of its original, but hosts must tell the two apart.
        let is_free = |uuid: &Uuid| next.document.volumes.values().all(|other| other.uuid != Some(*uuid));
        let natural = header
            .as_ref()
            .map(|header| header.uuid)
            .or_else(|| placement.store.uuid_of_slice(spec.offset_bytes));
        let uuid = spec.uuid.or(natural.filter(is_free)).unwrap_or_else(Uuid::new_v4);
        if let Some(key) = key.filter(|_| is_new && spec.cipher.has_header()) {
            cipher::format(self.service, placement.slice()?, key, uuid).await?;
        }

        let (read_only, cipher) = (spec.read_only, spec.cipher.clone());
        next.document.volumes.get_mut(name).expect("looked up above").uuid = Some(uuid);
        let was_used = next.used.insert(name.into(), usage).is_some();
        self.claims.insert(name.into(), placement.clone());
        Ok(Prepared {
            placement,
            uuid,
            size_bytes,
            read_only,
            held_by,
            preempts,
            was_used,
            cipher,
            key: supplies.key,
        })
    }

    /// The header cannot keep a second writer out if that is this service too.
    fn check_sole_writer(&self, placement: &Placement) -> Result<(), Problem> {
        let is_twin = |claim: &Placement| {
            claim.remote_header.is_some() && claim.remote_header == placement.remote_header
        };
        match self.claims.iter().find(|(_, claim)| is_twin(claim)) {
            Some((other, _)) => Err(Problem::mistake(
                "backend",
                format!("holds volume {other:?} or a copy of it; make one of the two `read_only`"),
            )),
            None => Ok(()),
        }
    }

    /// Opens the volume's back end and finds its place there, which may reach past the present end.
    pub async fn locate(
        &mut self,
        next: &State,
        name: &str,
        supplies: &Supplies,
    ) -> Result<Placement, Problem> {
        let spec = &next.document.volumes[name];

        let present =
            self.live.volumes.get(name).and_then(|slot| slot.placement()).map(|it| it.store.clone());
        let store = match &spec.backend {
            Backend::Remote(_) => supplies.remote.clone().or(present).expect("connected, or kept connected"),
            Backend::File(path) => self.file(next, spec, path).await?,
            &Backend::Spdk { pci, nsid } => {
                match self.known(|store| store.identity == Identity::Drive { pci, nsid }) {
                    Some(store) => store,
                    None => self.note(Store::drive(self.service, pci, nsid).await?),
                }
            }
            Backend::Ram => {
                match present.filter(|_| same_storage(&self.live.state.document.volumes[name], spec)) {
                    Some(store) => store,
                    None => self.note(Store::ram(cipher::end_of(spec).expect("ram: always has a size"))?),
                }
            }
        };
        let geometry = store.device().geometry();
        if geometry.read_only && !spec.read_only {
            return Err(Problem::mistake("backend", "is write-protected; add `read_only = true`"));
        }
        let extent = spec.offset_bytes..cipher::end_of(spec).unwrap_or(geometry.size_bytes);
        if !extent.end.saturating_sub(extent.start).is_multiple_of(geometry.block_size.into()) {
            let block_size = geometry.block_size;
            return Err(backend_problem(BackendError::BadSize {
                size_bytes: extent.end - extent.start,
                block_size,
            }));
        }
        let placement = Placement { store, extent, remote_header: None };
        placement.slice()?;
        match self.claims.iter().find(|(other, claim)| *other != name && claim.overlaps(&placement)) {
            Some((other, claim)) => {
                Err(Problem::mistake("backend", describe_overlap(&placement.extent, other, &claim.extent)))
            }
            None => Ok(placement),
        }
    }

    /// Slices of one file share one descriptor, because each would be refused the other's lock.
    async fn file(&mut self, next: &State, spec: &Volume, path: &Path) -> Result<Arc<Store>, Problem> {
        let access = match spec {
            Volume { resident: true, .. } => Access::Resident,
            Volume { read_only: true, .. } => Access::ReadOnly,
            Volume { shared: true, .. } => Access::SharedWriter,
            _ => Access::SoleWriter,
        };
        let create_bytes = match Identity::of_path(path).await {
            Ok(identity) => {
                if let Some(store) = self.known(|store| store.is_file(identity, access)) {
                    store.grow(store.size_bytes()).await?;
                    return Ok(store);
                }
                None
            }
            Err(error) if error.kind() == ErrorKind::NotFound && !access.is_read_only() => {
                self.size_to_create(next, spec, path)?
            }
            Err(_) => None,
        };
        match Store::file(path, access, create_bytes).await {
            Ok(store) => Ok(self.note(store)),
            Err(problem) => Err(cipher::name_the_holder(self.service, spec, path, problem).await),
        }
    }

    /// Room for every volume that `next` puts in the missing file of `spec`.
    fn size_to_create(&self, next: &State, spec: &Volume, path: &Path) -> Result<Option<u64>, Problem> {
        let sharers = || next.document.volumes.iter().filter(|(_, other)| other.backend == spec.backend);
        if sharers().any(|(name, _)| next.used.contains_key(name)) {
            return Err(Problem::mistake(
                "backend",
                format!("{path:?} has vanished; put it back or, {START_OVER}"),
            ));
        }
        let ends: Option<Vec<u64>> = sharers().map(|(_, other)| cipher::end_of(other)).collect();
        let size_bytes = ends.and_then(|ends| ends.into_iter().max());
        if self.dry_run && size_bytes.is_some() {
            return Err(match path.parent().is_some_and(Path::is_dir) {
                true => Problem { state: "new", ..Problem::unreachable(format!("{path:?} will be created")) },
                false => Problem::mistake("backend", format!("the folder for {path:?} does not exist")),
            });
        }
        Ok(size_bytes)
    }

    fn known(&self, is_it: impl Fn(&Store) -> bool) -> Option<Arc<Store>> {
        self.live.stores().chain(&self.opened).find(|store| is_it(store)).cloned()
    }

    fn note(&mut self, store: Arc<Store>) -> Arc<Store> {
        self.opened.push(store.clone());
        store
    }

    fn has_opened(&self, store: &Arc<Store>) -> bool {
        self.opened.iter().any(|opened| Arc::ptr_eq(opened, store))
    }

    /// Closes every back end that `after` does not use. If the batch was abandoned, `after` is what it
    /// started from, and the files that it created are removed. Gives the first failure to flush.
    pub async fn finish(self, after: &Live) -> Result<(), IoError> {
        let mut seen: HashSet<usize> = after.stores().map(|store| Arc::as_ptr(store).addr()).collect();
        let mut result = Ok(());
        for store in self.live.stores().chain(&self.opened) {
            if seen.insert(Arc::as_ptr(store).addr()) {
                let closed = store.close(self.service).await;
                result = result
                    .and(closed.inspect_err(|error| tracing::error!("cannot flush a back end: {error}")));
                if std::ptr::eq(after, self.live) {
                    store.remove_if_created().await;
                }
            }
        }
        result
    }
}
