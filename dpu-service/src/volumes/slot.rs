//! A volume's place in the running service, and the steps that put it online and take it off. Those need the
//! volume's lock.

use std::sync::{Arc, Mutex, MutexGuard};

use forebay_block::{Device, IoError};
use forebay_cipher::Gcm;
use forebay_stack::{Encryption, Stack, StackSpec};
use forebay_volume::Volume;
use uuid::Uuid;

use super::{Admitted, Checked, Continuity, Placement, Problem, Store, clearing, records, takeover};
use crate::Service;

/// It stands for one UUID, and so for the same data, as long as it lives. Clones share its condition.
#[derive(Clone)]
pub(crate) struct Slot {
    pub volume: Arc<Volume>,
    condition: Arc<Mutex<Result<Online, Problem>>>,
}

struct Online {
    placement: Arc<Placement>,
    read_only: bool,
    cache_bytes: Option<u64>,
    gcm: Option<Arc<Gcm>>,
    /// Why the next start would not open it, if that is known.
    outlook: Option<String>,
}

impl Slot {
    /// It is opening. Without a UUID it is a stand-in, which never goes online.
    pub fn new(name: &str, uuid: Option<Uuid>) -> Self {
        let volume = uuid.map_or_else(|| Volume::stand_in(name), |uuid| Volume::new(name, uuid));
        volume.set_opening(true);
        Self { volume, condition: Arc::new(Mutex::new(Err(Problem::opening()))) }
    }

    pub fn uuid(&self) -> Option<Uuid> {
        (!self.volume.is_stand_in()).then(|| self.volume.uuid())
    }

    fn condition(&self) -> MutexGuard<'_, Result<Online, Problem>> {
        self.condition.lock().expect("nothing panics under it")
    }

    fn online<T>(&self, get: impl FnOnce(&Online) -> Option<T>) -> Option<T> {
        self.condition().as_ref().ok().and_then(get)
    }

    pub fn is_online(&self) -> bool {
        self.condition().is_ok()
    }

    pub fn problem(&self) -> Option<Problem> {
        self.condition().as_ref().err().cloned()
    }

    /// Its back end, while it is online.
    pub fn store(&self) -> Option<Arc<Store>> {
        self.online(|online| Some(online.placement.store.clone()))
    }

    /// The volume's cipher, if that is GCM and the volume is online.
    pub fn gcm(&self) -> Option<Arc<Gcm>> {
        self.online(|online| online.gcm.clone())
    }

    pub fn outlook(&self) -> Option<String> {
        self.online(|online| online.outlook.clone())
    }

    pub fn set_outlook(&self, outlook: Option<String>) {
        if let Ok(online) = &mut *self.condition() {
            online.outlook = outlook;
        }
    }

    /// Whether the volume can become `admitted` without going offline.
    pub fn can_become(&self, Admitted { checked, uuid, .. }: &Admitted) -> bool {
        let block_size = |placement: &Placement| placement.store.device().geometry().block_size;
        self.condition().as_ref().is_ok_and(|online| {
            checked.continuity == Continuity::Same
                && !checked.place.as_ref().is_some_and(|place| place.fences)
                && block_size(&online.placement) == block_size(&checked.placement)
                && online.read_only == checked.read_only
                && self.uuid() == Some(*uuid)
                && online.placement.extent.end <= checked.placement.extent.end
        })
    }

    /// Records why a volume that is not online stays so.
    pub fn wait(&self, problem: Problem) {
        debug_assert!(!self.is_online());
        self.set_problem(problem);
    }

    fn set_problem(&self, problem: Problem) -> Option<Online> {
        if self.problem().is_some_and(|known| known != problem) && !problem.is_opening() {
            tracing::warn!(volume = self.volume.name(), "{}: {}", problem.state, problem.reason);
        }
        self.volume.set_opening(problem.is_opening());
        std::mem::replace(&mut *self.condition(), Err(problem)).ok()
    }

    /// Makes the volume `admitted`: it is either closed, or [`Self::can_become`] that. Returns whether
    /// hosts should look at it again.
    pub async fn open(&self, service: &Service, admitted: Admitted) -> Result<bool, Problem> {
        let opened = self.serve(service, &admitted).await;
        let Checked { placement, read_only, encryption, .. } = admitted.checked;
        let is_altered = opened.as_ref().map(Option::is_some).map_err(Problem::clone);
        let gcm = match opened {
            Ok(Some(stack)) => stack.gcm,
            Ok(None) => self.gcm(),
            Err(problem) => {
                tracing::warn!(volume = self.volume.name(), "cannot open: {}", problem.reason);
                let _ = self.close(service, problem).await;
                let _ = placement.release(service).await;
                return is_altered;
            }
        };
        let online =
            Online { placement, read_only, cache_bytes: cache_bytes(&encryption), gcm, outlook: None };
        let before = std::mem::replace(&mut *self.condition(), Ok(online));
        if let Ok(before) = before {
            // Closing its stack has flushed it.
            let _ = before.placement.release(service).await;
        }
        is_altered
    }

    /// Gives the new stack, unless the one that serves will do.
    async fn serve(&self, service: &Service, admitted: &Admitted) -> Result<Option<Stack>, Problem> {
        let checked = &admitted.checked;
        clearing::clear(service, admitted).await?;
        let is_unchanged = self.condition().as_ref().is_ok_and(|online| {
            Arc::ptr_eq(&online.placement.store, &checked.placement.store)
                && online.placement.extent == checked.placement.extent
                && online.cache_bytes == cache_bytes(&checked.encryption)
        });
        if is_unchanged {
            return Ok(None);
        }
        let paused = self.volume.pause().await;
        let stack = match self.replace_stack(service, checked, paused.clone()).await {
            Ok(stack) => stack,
            Err(problem) => {
                // The device that it still has is closed already.
                self.volume.take_offline().await;
                return Err(problem);
            }
        };
        match paused {
            Some(_) => self.volume.resume(stack.device.clone()),
            None => self.volume.bring_online(stack.device.clone()),
        }
        tracing::info!(
            volume = self.volume.name(),
            size_bytes = stack.device.geometry().size_bytes,
            "online"
        );
        Ok(Some(stack))
    }

    async fn replace_stack(
        &self,
        service: &Service,
        checked: &Checked,
        old: Option<Arc<dyn Device>>,
    ) -> Result<Stack, Problem> {
        if let Some(device) = old {
            let closed = self.close_device(service, device).await;
            closed.map_err(|error| Problem::unreachable(format!("unflushed writes may be lost: {error}")))?;
        }
        checked.take_place(service).await?;
        let mut encryption = checked.encryption.clone();
        if let Encryption::Gcm { options, .. } = &mut encryption {
            options.is_shared_storage = takeover::lacks_arbiter(&checked.placement.store);
        }
        let spec = StackSpec {
            slice: checked.placement.slice()?,
            loses_writes: checked.placement.store.namespace().is_some(),
            encryption,
        };
        let volume = self.volume.clone();
        let build = |reactor| async move { forebay_stack::build(&reactor, &volume, spec).await };
        let stack = service.on_reactor(build).await?;
        if let Err(error) =
            records::open(service, &self.volume, &*stack.device, &checked.placement.store).await
        {
            // It has served nobody.
            let _ = service.on_reactor(move |reactor| stack.device.close(&reactor)).await;
            return Err(Problem::unreachable(error));
        }
        if !checked.uncertain_hosts.is_empty() {
            self.volume.presume_loss(checked.uncertain_hosts.clone()).await;
        }
        Ok(stack)
    }

    async fn close_device(&self, service: &Service, device: Arc<dyn Device>) -> Result<(), IoError> {
        let volume = self.volume.clone();
        let closed =
            service.on_reactor(|reactor| async move { volume.close_device(&reactor, device).await }).await;
        closed.inspect_err(|error| tracing::error!(volume = self.volume.name(), "cannot flush: {error}"))
    }

    /// Drains, flushes and lets go of the back end. `problem` is what the volume waits for from now on.
    pub async fn close(&self, service: &Service, problem: Problem) -> Result<(), IoError> {
        let leaves = problem.is_unformatted() || !self.is_to_be_written(service);
        let online = self.set_problem(problem);
        let closed = match self.volume.take_offline().await {
            Some(device) => self.close_device(service, device).await,
            None => Ok(()),
        };
        let Some(online) = online else { return closed };
        if leaves && !online.read_only {
            takeover::leave(service, &online.placement).await;
        }
        closed.and(online.placement.release(service).await)
    }

    /// Whether the document still has this data as a writable volume.
    fn is_to_be_written(&self, service: &Service) -> bool {
        let live = service.live();
        let name = self.volume.name();
        live.volumes.get(name).is_some_and(|slot| Arc::ptr_eq(&slot.volume, &self.volume))
            && live.state.document.volumes.get(name).is_some_and(|spec| !spec.read_only)
    }

    /// Ends the slot of a volume that is dropped, has other data now, or whose service stops.
    pub async fn retire(&self, service: &Service) -> Result<(), IoError> {
        let closed = match self.is_online() {
            true => self.close(service, Problem::unreachable("it is closed")).await,
            false => Ok(()),
        };
        self.volume.set_opening(false);
        if !service.is_stopping() {
            self.volume.clear_reservations(&service.records).await;
        }
        closed
    }
}

fn cache_bytes(encryption: &Encryption) -> Option<u64> {
    match encryption {
        Encryption::Gcm { options, .. } => Some(options.cache_bytes),
        _ => None,
    }
}
