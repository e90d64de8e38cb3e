//! Registers the slabs of pooled buffers as they are first used. Each thread has its own registrations.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{self, Rc};
use std::sync::{Arc, Weak};

use forebay_block::{IoBuf, Slab};
use forebay_rdma_sys::{AccessFlags, Error, Local, MemoryRegion, ProtectionDomain};

struct Registered {
    slab: Weak<Slab>,
    region: Rc<MemoryRegion>,
}

/// The keys of pooled memory in one protection domain. They give peers no access, since a slab holds the
/// buffers of every tenant. Dropping the last user drops the registrations.
pub struct PoolKeys {
    domain: Arc<ProtectionDomain>,
    by_slab: RefCell<BTreeMap<u64, Registered>>,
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
                let keys = Rc::new(Self { domain: domain.clone(), by_slab: RefCell::default() });
                in_use.push(Rc::downgrade(&keys));
                keys
            })
        })
    }

    /// All of `buf`, for a work request. The key holds for as long as both the buffer and `self` live.
    ///
    /// # Panics
    /// If the buffer [is shared](IoBuf::is_shared): copy those.
    pub fn local(&self, buf: &IoBuf) -> Result<Local, Error> {
        if buf.is_empty() {
            return Ok(Local::default());
        }
        Ok(Local { lkey: self.region(buf)?.lkey(), ..Local::unregistered(buf) })
    }

    /// The region around a pooled buffer, to bind a window to.
    pub fn region(&self, buf: &IoBuf) -> Result<Rc<MemoryRegion>, Error> {
        let slab = buf.slab().expect("only pooled buffers are registered");
        let mut by_slab = self.by_slab.borrow_mut();
        if let Some(known) = by_slab.get(&slab.id()) {
            return Ok(known.region.clone());
        }
        // An unmapped slab's pages stay pinned until now, so never more are pinned than were once in use.
        by_slab.retain(|_, known| known.slab.strong_count() > 0);
        let windows = self.domain.device().limits().windows;
        let access = if windows {
            AccessFlags::LOCAL_WRITE | AccessFlags::BIND_WINDOWS
        } else {
            AccessFlags::LOCAL_WRITE
        };
        // SAFETY: the region has no remote access.
        let region = Rc::new(unsafe {
            MemoryRegion::register(&self.domain, slab.address(), slab.len_bytes(), access)
        }?);
        by_slab.insert(slab.id(), Registered { slab: Arc::downgrade(slab), region: region.clone() });
        Ok(region)
    }
}
