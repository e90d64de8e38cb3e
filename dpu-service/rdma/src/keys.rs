//! Registers the slabs of pooled buffers as they are first used. Each thread has its own registrations.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{self, Rc};
use std::sync::{Arc, Weak};

use forebay_block::{IoBuf, Slab};
use forebay_rdma_sys::{AccessFlags, Error, Local, MemoryRegion, MemoryWindow, ProtectionDomain};
use forebay_reactor::Op;

use crate::control::{self, OffReactor};

pub type SlabRegion = Arc<OffReactor<MemoryRegion>>;

struct Registered {
    slab: Weak<Slab>,
    region: SlabRegion,
}

/// The keys of pooled memory in one protection domain. They give peers no access, since a slab holds the
/// buffers of every tenant. Dropping the last user drops the registrations.
pub struct PoolKeys {
    domain: OffReactor<Arc<ProtectionDomain>>,
    by_slab: RefCell<BTreeMap<u64, Registered>>,
    /// The ID and the key of the slab that was last looked up. A slab keeps its key, and most buffers share a slab.
    recent: Cell<Option<(u64, u32)>>,
    /// Held while a control thread registers a slab, so that none is registered twice.
    registering: tokio::sync::Mutex<()>,
    /// Closed windows, which connections have left to later ones.
    pub spare_windows: RefCell<Vec<OffReactor<MemoryWindow>>>,
}

impl PoolKeys {
    /// This thread's keys for `domain`. With [`forebay_rdma_sys::Device::shared_domain`], all of a reactor's
    /// connections on a device share them.
    pub fn of(domain: &Arc<ProtectionDomain>) -> Rc<Self> {
        thread_local! {
            static IN_USE: RefCell<Vec<rc::Weak<PoolKeys>>> = const { RefCell::new(Vec::new()) };
        }
        IN_USE.with_borrow_mut(|in_use| {
            in_use.retain(|keys| keys.strong_count() > 0);
            let known =
                in_use.iter().filter_map(rc::Weak::upgrade).find(|keys| Arc::ptr_eq(&keys.domain, domain));
            known.unwrap_or_else(|| {
                let (by_slab, recent, registering, spare_windows) = Default::default();
                let domain = OffReactor::new(domain.clone());
                let keys = Rc::new(Self { domain, by_slab, recent, registering, spare_windows });
                in_use.push(Rc::downgrade(&keys));
                keys
            })
        })
    }

    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    /// All of `buf`, for a work request. The key holds for as long as both the buffer and `self` live. It blocks
    /// unless the buffer [is registered](Self::register).
    ///
    /// # Panics
    /// If the buffer [is shared](IoBuf::is_shared): copy those.
    #[inline]
    pub fn local(&self, buf: &IoBuf) -> Result<Local, Error> {
        if buf.is_empty() {
            return Ok(Local::default());
        }
        let lkey = match buf.slab().and_then(|slab| self.key_of(slab)) {
            Some(lkey) => lkey,
            None => self.region(buf)?.lkey(),
        };
        Ok(Local { lkey, ..Local::unregistered(buf) })
    }

    #[inline]
    fn key_of(&self, slab: &Slab) -> Option<u32> {
        if self.recent.get().is_none_or(|(id, _)| id != slab.id()) {
            self.recent.set(self.by_slab.borrow().get(&slab.id()).map(|it| (slab.id(), it.region.lkey())));
        }
        self.recent.get().map(|(_, lkey)| lkey)
    }

    /// The region around a pooled buffer, to bind a window to. It blocks as [`Self::local`] does.
    pub fn region(&self, buf: &IoBuf) -> Result<SlabRegion, Error> {
        let slab = buf.slab().expect("only pooled buffers are registered");
        match self.region_of(slab) {
            Some(region) => Ok(region),
            None => Ok(self.insert(slab, register_slab(&self.domain, slab)?)),
        }
    }

    /// The slab's region, if it has been registered.
    #[inline]
    pub fn region_of(&self, slab: &Slab) -> Option<SlabRegion> {
        self.by_slab.borrow().get(&slab.id()).map(|known| known.region.clone())
    }

    /// The slab that must be registered before `buf` has a key.
    #[inline]
    pub fn missing(&self, buf: &IoBuf) -> Option<Arc<Slab>> {
        buf.slab().filter(|slab| !buf.is_empty() && self.key_of(slab).is_none()).cloned()
    }

    /// Has a control thread register the slab. It stays registered for as long as it holds a buffer.
    pub fn register(&self, slab: Arc<Slab>) -> Op<'_, Result<(), Error>> {
        Op::new(async move {
            let _turn = self.registering.lock().await;
            if !self.by_slab.borrow().contains_key(&slab.id()) {
                let (domain, owned) = (self.domain().clone(), slab.clone());
                self.insert(&slab, control::run(move || register_slab(&domain, &owned)).await?);
            }
            Ok(())
        })
    }

    fn insert(&self, slab: &Arc<Slab>, region: SlabRegion) -> SlabRegion {
        let mut by_slab = self.by_slab.borrow_mut();
        // An unmapped slab's pages stay pinned until now, so never more are pinned than were once in use.
        by_slab.retain(|_, known| known.slab.strong_count() > 0);
        by_slab.entry(slab.id()).or_insert(Registered { slab: Arc::downgrade(slab), region }).region.clone()
    }
}

fn register_slab(domain: &Arc<ProtectionDomain>, slab: &Slab) -> Result<SlabRegion, Error> {
    let access = match domain.device().limits().windows {
        true => AccessFlags::LOCAL_WRITE | AccessFlags::BIND_WINDOWS,
        false => AccessFlags::LOCAL_WRITE,
    };
    // SAFETY: the region has no remote access.
    let region = unsafe { MemoryRegion::register(domain, slab.address(), slab.len_bytes(), access) }?;
    Ok(Arc::new(OffReactor::new(region)))
}
